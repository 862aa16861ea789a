"""Copies a run to a store, which then has the layout of a run's folder. The remote copy and Determined share this."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from sealrun.errors import SealrunError
from sealrun.hosts.stores import Store, Target
from sealrun.plans.given import given_files
from sealrun.runs import layout
from sealrun.runs.chain import sealed_chain
from sealrun.runs.checkpoints import protected
from sealrun.runs.job import Job
from sealrun.runs.layout import CHECKPOINTS, EVENTS, PLAN, RECORD, RESULT, SEAL, SEALS
from sealrun.runs.originals import known_plan
from sealrun.runs.results import is_completed
from sealrun.runs.seals import CheckpointSeal, Damaged, FinalSeal, RunRecord, Seal, parse_stamped, read_stamped

_IN_MEMORY = 32 << 20


@dataclass(frozen=True)
class Snapshot:
    """What another machine needs of a run, at one moment."""

    run: Path
    record: RunRecord
    checkpoints: list[CheckpointSeal]
    """The newest, the best and those that end a stage, oldest first."""
    final: FinalSeal | None

    @property
    def head(self) -> Seal | None:
        return self.final or (self.checkpoints[-1] if self.checkpoints else None)

    @property
    def step(self) -> int:
        return self.head.step if self.head else 0


def take_snapshot(job: Job) -> Snapshot:
    run, final = job.folder, None
    if (record := read_stamped(RunRecord, run, run / RECORD)).plan_id != job.plan_id:
        raise SealrunError(f"{run} now holds another run")
    seals = sealed_chain(run, job.plan_id, layout.steps_in(run / CHECKPOINTS))
    steps = protected(job, seals) | set(sorted(seals)[-1:])
    if is_completed(run):
        final = read_stamped(FinalSeal, run, run / SEAL)
        steps = seals.keys() & final.checkpoints
    return Snapshot(run, record, [seals[step] for step in sorted(steps)], final)


def checkpoint_name(step: int, file: str = SEAL) -> str:
    return f"{CHECKPOINTS}/{layout.step_name(step)}/{file}"


def step_in(name: str) -> int | None:
    """The step that a stored file of a checkpoint, or a stored seal, belongs to."""
    folder, _, rest = name.partition("/")
    return layout.step_of(rest.partition("/")[0]) if folder in (CHECKPOINTS, SEALS) else None


def sealed_steps(names: Collection[str]) -> list[int]:
    return sorted(step for name in names if (step := step_in(name)) and name == checkpoint_name(step))


def read_record(store: Store) -> RunRecord | None:
    with suppress(FileNotFoundError, Damaged):
        return parse_stamped(RunRecord, store.read(RECORD), RECORD)
    return None


def send(snapshot: Snapshot, store: Target, *, held: Collection[int] = ()) -> None:
    """Each seal goes after all that it covers. `held` are checkpoints of this run that the store has already."""
    run, head = snapshot.run, snapshot.head
    store.put(run / PLAN, PLAN)
    for name in () if held else given_files(known_plan(run)):
        with suppress(FileNotFoundError):
            store.put(run / name, name)
    store.write(RECORD, snapshot.record.text().encode())
    sizes = {name: digest.size for name, digest in head.logs.items()} | {EVENTS: -1} if head else {}
    for name, size in sizes.items():
        with suppress(FileNotFoundError):
            _send_start(run, name, size, store)
    for step in layout.steps_in(run / SEALS):
        if max(held, default=0) < step <= snapshot.step:
            path = layout.seal_copy_path(run, step)
            store.put(path, f"{SEALS}/{path.name}")
    for seal in snapshot.checkpoints:
        if seal.step not in held:
            for file in seal.files:
                store.put(run / checkpoint_name(seal.step, file), checkpoint_name(seal.step, file))
            store.write(checkpoint_name(seal.step), seal.text().encode())
    if snapshot.final:
        pruning = [layout.PRUNED] if (run / layout.PRUNED).exists() else []
        for name in [*snapshot.final.files.keys() - {RECORD, RESULT}, *pruning, RESULT, SEAL]:
            store.put(run / name, name)


def _send_start(run: Path, name: str, size: int, store: Target) -> None:
    """The first `size` bytes of a log, which may be growing."""
    with (run / name).open("rb") as log:
        if size <= _IN_MEMORY:
            return store.write(name, log.read(size))
        with TemporaryDirectory() as folder:
            with (start := Path(folder, "log")).open("wb") as file:
                for done in range(0, size, _IN_MEMORY):
                    file.write(log.read(min(_IN_MEMORY, size - done)))
            store.put(start, name)
