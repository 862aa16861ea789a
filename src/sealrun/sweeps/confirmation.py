"""A second, small sweep: the best settings of the first, on seeds that had no part in picking them."""

from pathlib import Path

from sealrun.errors import InputError, SealrunError
from sealrun.operations.planning import plan_recipe
from sealrun.plans.difference import differences
from sealrun.plans.plan import Plan
from sealrun.storage import Json, timestamp
from sealrun.sweeps.audit import examine
from sealrun.sweeps.evidence import input_hashes
from sealrun.sweeps.frozen import Sweep, freeze
from sealrun.sweeps.planning import existing, seed_picks_rows
from sealrun.sweeps.records import settings_key
from sealrun.sweeps.status import SETTLED, rank_sweep


def prepare_confirmation(sweep: Sweep, top: int, seeds: int) -> Sweep:
    """It lies inside the sweep's folder. Call this from the code that the sweep froze."""
    settings, used = _best(sweep, top), set(sweep.protocol.seeds)
    following = ((max(used) + step) % 2**32 for step in range(1, len(used) + seeds + 1))
    fresh = [seed for seed in following if seed not in used][:seeds]
    protocol = sweep.protocol.model_copy(update={"seeds": fresh, "only": settings, "confirms": sweep.manifest.sweep_id})
    root = sweep.root / f"confirm-{len(settings)}x{seeds}"
    if found := existing(root, protocol):
        return found
    earlier = {settings_key(cell.settings): cell for cell in sweep.cells}
    plans = [_reseeded(sweep.plan(earlier[settings_key(cell.settings)]), cell.seed, root) for cell in protocol.cells]
    return freeze(root, protocol, plans)


def _best(sweep: Sweep, top: int) -> list[Json]:
    if sweep.protocol.confirms:
        raise InputError(f"{sweep.root} is itself a confirmation. Confirm the sweep that holds it, with more --seeds.")
    found = examine(sweep)
    found.require_unspoilt(sweep, "confirmed")
    if left := sum(run.state not in SETTLED for run in found.runs):
        raise SealrunError(f"{left:,} runs of {sweep.root} have not finished. Finish them with `sealrun sweep run`.")
    ranked = [group["settings"] for group in rank_sweep(sweep, found.records)["groups"] if group["rank"]]
    if len(ranked) < 2:
        raise InputError(f"{sweep.root} has fewer than two ranked settings to compare. See `sealrun sweep audit`.")
    return ranked[:top]


def _reseeded(plan: Plan, seed: int, root: Path) -> Plan:
    checkpoint = plan.recipe.checkpoint
    if checkpoint.remote:  # without the earlier run's name, it is the place of the sweep that is confirmed
        checkpoint = checkpoint.model_copy(update={"remote": checkpoint.remote.rpartition("/")[0]})
    recipe = plan.recipe.model_copy(update={"seed": seed, "output_dir": str(root), "checkpoint": checkpoint})
    if not seed_picks_rows(recipe):
        return plan.identified(recipe=recipe, created=timestamp())
    again = plan_recipe(recipe, beside=[plan])
    if changes := differences(input_hashes(plan), input_hashes(again)):
        raise InputError("\n  ".join(["The inputs changed after the sweep:", *changes]) + "\nPut them back.")
    return again.model_copy(update={"environment": plan.environment})
