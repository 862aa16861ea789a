"""Reads a run's seals and its record, passing over those that are damaged."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from sealrun.runs import layout
from sealrun.runs.seals import (
    CheckpointSeal,
    Damaged,
    FinalSeal,
    Problem,
    Pruning,
    RunRecord,
    S,
    Seal,
    read_checkpoint,
    read_stamped,
)


def readable(kind: type[S], run: Path, path: Path) -> S | None:
    with suppress(Damaged):
        return read_stamped(kind, run, path)
    return None


def is_of(run: Path, plan_id: str, seal: Seal) -> bool:
    """Whether a seal is of that plan, or of one that the run had before it was extended to that plan."""
    if seal.plan_id == plan_id:
        return True
    record = read_record(run)
    if not (record and record.plan_id == plan_id):
        record = next((each.run for each in each_seal(run, newest_first=True) if each.plan_id == plan_id), None)
    return bool(record and record.owns(seal))


def sealed_chain(run: Path, plan_id: str, steps: Iterable[int] | None = None) -> dict[int, CheckpointSeal]:
    """The readable seals, by step, including those of pruned checkpoints."""
    chain = {}
    for step in layout.steps_in(run / layout.SEALS) if steps is None else steps:
        seal = readable(CheckpointSeal, run, layout.seal_copy_path(run, step))
        if seal and seal.step == step and is_of(run, plan_id, seal):
            chain[step] = seal
    return chain


def own_checkpoint(run: Path, plan_id: str, step: int, *, quick: bool = False) -> CheckpointSeal:
    """As `read_checkpoint`. A whole one is damaged too if the chain has another seal for its step."""
    path = layout.checkpoint_path(run, step)
    seal = read_checkpoint(run, path, partial(is_of, run, plan_id), step, quick=quick)
    if sealed_chain(run, plan_id, [step]).get(step, seal) != seal:
        own, copy = (
            each.relative_to(run).as_posix() for each in (path / layout.SEAL, layout.seal_copy_path(run, step))
        )
        raise Damaged([Problem(own, "changed", f"it is not {copy}")])
    return seal


def each_seal(run: Path, *, newest_first: bool = False) -> Iterator[CheckpointSeal]:
    """Each readable seal of a checkpoint, from its copy or else from the checkpoint itself."""
    steps = {step for folder in (layout.SEALS, layout.CHECKPOINTS) for step in layout.steps_in(run / folder)}
    for step in sorted(steps, reverse=newest_first):
        places = layout.seal_copy_path(run, step), layout.checkpoint_path(run, step) / layout.SEAL
        if seal := next(filter(None, (readable(CheckpointSeal, run, path) for path in places)), None):
            yield seal


def newest_seal(run: Path) -> CheckpointSeal | None:
    return next(each_seal(run, newest_first=True), None)


def final_seal(run: Path) -> FinalSeal | None:
    return readable(FinalSeal, run, run / layout.SEAL)


def sealed_names(run: Path) -> set[str]:
    """Every file that a readable seal names, by its path in the run."""
    names = {*final.files, *final.logs} if (final := final_seal(run)) else set()
    for seal in each_seal(run):
        names |= {*seal.logs, *(f"{layout.CHECKPOINTS}/{layout.step_name(seal.step)}/{name}" for name in seal.files)}
    return names


def read_record(run: Path) -> RunRecord | None:
    return readable(RunRecord, run, run / layout.RECORD)


def pruned_steps(run: Path) -> set[int]:
    """Those whose checkpoint, as the chain has it, was removed by `sealrun prune`."""
    record = readable(Pruning, run, run / layout.PRUNED)
    return {
        each.step
        for each in (record.removed if record else [])
        if (seal := readable(CheckpointSeal, run, layout.seal_copy_path(run, each.step)))
        and seal.sha256 == each.seal_sha256
    }


def gaps(seals: Iterable[Seal]) -> Iterator[tuple[int, int]]:
    """The steps of each two neighbours between which the chain is broken."""
    previous: Seal | None = None
    for seal in seals:
        if seal.previous != (previous and previous.sha256):
            yield previous.step if previous else 0, seal.step
        previous = seal


def describe_gap(after: int, step: int) -> str:
    return f"the seals between step {after:,} and step {step:,} are lost"
