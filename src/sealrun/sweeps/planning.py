"""Plans the runs of a sweep, and freezes them."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from sealrun.addresses import shown
from sealrun.errors import InputError, near_miss
from sealrun.operations.planning import plan_recipe
from sealrun.plans.cluster import SlurmSettings
from sealrun.plans.difference import differences
from sealrun.plans.environment import source_hash
from sealrun.plans.methods.table import spec_of
from sealrun.plans.plan import Plan
from sealrun.plans.recipe import Recipe
from sealrun.runs.layout import is_content
from sealrun.storage import Json, hash_file, timestamp
from sealrun.sweeps.definition import Protocol, expand, read_sweep
from sealrun.sweeps.frozen import Sweep, freeze, is_sweep, open_sweep
from sealrun.sweeps.records import describe
from sealrun.usercode import UserFunction

_OPTIMIZER_KEYS = {
    "learning_rate",
    "min_lr_rate",
    "weight_decay",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
    "max_grad_norm",
}


def prepare(path: Path, overrides: Iterable[str] = (), say: Callable[[str], None] = lambda _: None) -> Sweep:
    """The frozen sweep of a sweep file, which is frozen now if it is new, or of a sweep's folder."""
    if path.is_dir():
        if list(overrides):
            raise InputError(f"{path} is a frozen sweep, which --set cannot change. Give the sweep file instead.")
        return open_sweep(path)
    file, protocol = read_sweep(path, overrides)
    root = Path(file.output_dir)
    recipes = expand(file, protocol)
    if sweep := existing(root, protocol):
        sweep.require_whole()
        for note in _drift(sweep, recipes):
            say(f"note: {note}")
        return sweep
    plans = _plan_all(protocol, recipes)
    for note in _notes(plans):
        say(f"note: {note}")
    return freeze(root, protocol, plans)


def locate(path: Path) -> Sweep:
    """The frozen sweep in a folder, or in the output_dir of a sweep file."""
    if path.suffix.lower() == ".csv":
        raise InputError(
            f"{path} is a CSV file, not a sweep. Rank it with: sealrun sweep summary {path} --metric COLUMN"
        )
    return open_sweep(Path(read_sweep(path)[0].output_dir) if path.is_file() else path)


def preview(path: Path, overrides: Iterable[str] = ()) -> Json:
    """What `prepare` would freeze, or has frozen. Nothing is written."""
    if path.is_dir():
        return _frozen_listing(prepare(path, overrides))
    file, protocol = read_sweep(path, overrides)
    root, recipes = Path(file.output_dir), expand(file, protocol)
    sweep = existing(root, protocol)
    return _frozen_listing(sweep) if sweep else _listing(root, protocol, _plan_all(protocol, recipes))


def slurm_settings(sweep: Sweep, path: Path, overrides: Iterable[str] = ()) -> SlurmSettings:
    """Where and for how long to run is not frozen: a sweep file has the last word."""
    recipe = sweep.plan(sweep.cells[0]).recipe if path.is_dir() else expand(*read_sweep(path, overrides))[0]
    return recipe.slurm or SlurmSettings()


def _notes(plans: list[Plan]) -> list[str]:
    return list(dict.fromkeys(note for plan in plans for note in plan.notes))


def _drift(sweep: Sweep, recipes: list[Recipe]) -> Iterator[str]:
    """Edits that a user may expect to take effect, and that a frozen sweep does not see."""
    if source_hash() != sweep.manifest.environment["sealrun_source"]:
        yield "Sealrun has changed since this sweep was frozen. Its runs use the frozen copy."
    names = {name for recipe in recipes for name in spec_of(recipe).code}
    for file in sorted({function.file for name in names if (function := UserFunction.parse(name))}):
        beside = {path.partition("/")[2].partition("/")[2] for path in sweep.manifest.files if path.startswith("code/")}
        for each in sorted({file, *(file.parent / path for path in beside)}):
            if each.is_file() and hash_file(each) not in sweep.manifest.files.values():
                yield f"{each} has changed since this sweep was frozen. Its runs use the frozen copy."
    for name, digest in sweep.plan(sweep.cells[0]).data_files.items():
        if Path(name).is_file() and hash_file(Path(name)) != digest:
            yield f"{name} has changed since this sweep was frozen. Its results are of the earlier contents."


def _frozen_listing(sweep: Sweep) -> Json:
    return _listing(sweep.root, sweep.protocol, [sweep.plan(cell) for cell in sweep.cells])


def _listing(root: Path, protocol: Protocol, plans: list[Plan]) -> Json:
    return {
        "status": "planned",
        "sweep": str(root),
        "total_updates": sum(plan.total_updates for plan in plans),
        "notes": _notes(plans),
        "runs": [
            {"run": cell.name, "settings": cell.settings, "seed": cell.seed, "plan_id": plan.plan_id}
            for cell, plan in zip(protocol.cells, plans, strict=True)
        ],
    }


def existing(root: Path, protocol: Protocol) -> Sweep | None:
    """The sweep at `root`, which must be this one. None if the place is free."""
    if is_sweep(root):
        sweep = open_sweep(root)
        if changes := differences(
            *(each.model_dump(exclude={"recipe": {"slurm"}}) for each in (sweep.protocol, protocol))
        ):
            raise InputError(
                "\n  ".join([f"{root} holds another sweep, and is never overwritten:", *changes])
                + f"\nChoose a new output_dir, or go on with the frozen sweep: sealrun sweep run {root}"
            )
        return sweep
    held = [path for path in root.glob("*") if is_content(path.name)]
    if held or root.is_file():
        raise InputError(f"output_dir {root} is not empty, and is not a sweep. Give the sweep a folder of its own.")
    return None


def _plan_all(protocol: Protocol, recipes: list[Recipe]) -> list[Plan]:
    """Reads and hashes the inputs once for all the recipes that differ only in their seed and optimizer."""
    planned: dict[str, Plan] = {}
    plans: list[Plan] = []
    for cell, recipe in zip(protocol.cells, recipes, strict=True):
        free: dict[str, Any] = {"training": _OPTIMIZER_KEYS} | ({} if seed_picks_rows(recipe) else {"seed": True})
        if (key := recipe.model_dump_json(exclude=free)) not in planned:
            try:
                _require_sweepable(recipe, protocol.metric)
                planned[key] = plan_recipe(recipe, beside=plans)
            except InputError as error:
                raise InputError(f"{error}\n(With {describe(cell.settings)}.)") from error
        plans.append(planned[key].identified(recipe=recipe, created=timestamp()))
    return plans


def _require_sweepable(recipe: Recipe, metric: str) -> None:
    if recipe.evaluation is None:
        raise InputError(
            f"The sweep selects by {metric}, and its recipe has no evaluation to measure that.\n"
            "Add evaluation.dataset or evaluation.split to the recipe."
        )
    metrics = spec_of(recipe).metrics
    if metric not in metrics:
        hint = "Add evaluation.scorer to the recipe." if metric == "eval_score" else near_miss(metric, metrics)
        raise InputError(f"select.metric is {metric}, which these runs will not measure. {hint}")
    if (remote := recipe.checkpoint.remote) and shown(remote) != remote:
        raise InputError(
            f"checkpoint.remote ({shown(remote)}) has parts that may be secret, and a sweep's files hold all of it.\n"
            "Leave those out of the address, and give them in the environment."
        )
    if recipe.runtime.require_go:
        raise InputError("runtime.require_go asks for a go for each run. Add `set: {runtime.require_go: false}`.")


def seed_picks_rows(recipe: Recipe) -> bool:
    return any(stage.max_rows for stage in recipe.ladder)
