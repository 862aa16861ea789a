"""Frees the disk that a run's checkpoints take, and records which ones went."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from sealrun.errors import InputError, SealrunError, counted
from sealrun.runs import layout, resume
from sealrun.runs.chain import each_seal, final_seal, readable, sealed_chain
from sealrun.runs.checkpoints import remove_checkpoint
from sealrun.runs.job import Job
from sealrun.runs.lock import Hold
from sealrun.runs.logs import append_event
from sealrun.runs.originals import known_plan
from sealrun.runs.results import read_result
from sealrun.runs.seals import FinalSeal, Pruning, Removal
from sealrun.runs.verify import Verification, remedies, verify_run
from sealrun.storage import Json, remove, timestamp


@dataclass(frozen=True)
class Wish:
    keep: Collection[str] = ()
    """Steps, "best" or "last"."""
    everything: bool = False
    """Also the checkpoints whose weights are nowhere else, unless the run needs them."""
    dry_run: bool = False


def prune_run(run: Path, wish: Wish) -> Json:
    layout.require_run(run)
    hold = Hold(run)
    try:
        if not wish.dry_run:
            hold.take()
        return _prune(hold, wish)
    finally:
        hold.release()


def _prune(hold: Hold, wish: Wish) -> Json:
    run, found = hold.run, verify_run(hold.run)
    if not found.ok:  # what would go may be all that a repair has to work from
        lines = [f"{run} fails verification, so nothing was removed:", *map(str, found.problems)]
        raise SealrunError("\n".join(["\n  ".join(lines), *remedies(run, found.problems)]))
    seals, kept = sealed_chain(run, found.plan_id, found.checkpoints), _kept(run, found, wish)
    gone = [seal for step, seal in seals.items() if step not in kept]
    leftovers = [*resume.litter(run), *_quarantined_weights(run, wish)]
    freed = sum(digest.size for seal in gone for digest in seal.files.values())
    freed += sum(file.lstat().st_size for path in leftovers for file in layout.files_in(path))
    steps = [seal.step for seal in gone]
    if not wish.dry_run and (gone or leftovers):
        earlier = readable(Pruning, run, run / layout.PRUNED)
        removed = [each for each in (earlier.removed if earlier else []) if each.step not in steps]
        removed += [Removal(step=seal.step, seal_sha256=seal.sha256, time=timestamp()) for seal in gone]
        # The record comes first, so that a kill leaves no checkpoint missing without one.
        hold.write(run / layout.PRUNED, Pruning(plan_id=found.plan_id, removed=removed).text())
        message = f"Pruned {counted(len(gone), 'checkpoint')}, which frees {freed:,} bytes."
        append_event(hold, "pruned", message, {"step": found.steps, "removed": steps, "freed_bytes": freed})
        for seal in gone:
            remove_checkpoint(hold, seal)
        for path in leftovers:
            hold.require()
            remove(path)
    return {
        "run": str(run),
        "removed": steps,
        "kept": [{"step": step, "reason": reason} for step, reason in sorted(kept.items())],
        "freed_bytes": freed,
        "extensible": not found.finished or kept.keys() >= {found.steps, _model_step(run, found)},
    }


def _kept(run: Path, found: Verification, wish: Wish) -> dict[int, str]:
    """Why each checkpoint stays."""
    result, final = read_result(run), final_seal(run) if found.finished else None
    best = [result.best.step] if result and result.best else []
    plan = known_plan(run)
    kept = dict.fromkeys(Job(plan, run, {}).boundaries if plan else [], "it ends a stage, or a shorter plan")
    kept |= dict.fromkeys(best, "the best") | {found.steps: "the last"}
    if final is None:
        kept = dict.fromkeys(best, "the best") if wish.everything else kept
        kept[found.steps] = "the run resumes from it"
    elif wish.everything:
        kept = {}
    elif result and any(name.startswith(f"{layout.MODEL}/") for name in final.files):
        kept.pop(result.model_step or 0, None)
    names = {"last": found.steps} | ({"best": result.best.step} if result and result.best else {})
    for name in wish.keep:
        step = int(name) if name.isascii() and name.isdecimal() and len(name) < 19 else names.get(name)
        if step not in found.checkpoints:
            held = ", ".join(map(str, found.checkpoints)) or "none"
            raise InputError(f'{run} has no checkpoint "{name}" to keep, so nothing was removed. Its steps: {held}.')
        assert step is not None
        kept.setdefault(step, "you asked for it")
        if final and step == found.steps:
            kept.setdefault(_model_step(run, found), "an extension needs the best too")
    return {step: reason for step, reason in kept.items() if step in found.checkpoints}


def _model_step(run: Path, found: Verification) -> int:
    result = read_result(run)
    return (result.model_step if result else None) or found.steps


def _quarantined_weights(run: Path, wish: Wish) -> list[Path]:
    """Files there that bear the names of sealed ones. Logs and records stay, as does whatever a user had put in."""
    quarantine, files = run / layout.QUARANTINE, list[Path]()
    names = {name for seal in each_seal(run) for name in seal.files}
    # A model from before an extension may be the start of another run, or the base of an adapter.
    earlier = () if wish.everything else Job(known_plan(run), run, {}).extends
    for start in [] if quarantine.is_symlink() else quarantine.glob("*"):
        files += [folder / name for folder in start.glob(f"{layout.CHECKPOINTS}/step-*") for name in names]
        if (final := readable(FinalSeal, run, start / layout.SEAL)) and final.plan_id not in earlier:
            files += [start / name for name in final.files if name.startswith(f"{layout.MODEL}/")]
    return [file for file in files if file.is_file() and file.resolve().is_relative_to(run.resolve())]
