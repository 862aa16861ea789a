"""Trains a stretch of a run again, and compares what comes out with each seal on the way."""

import gc
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from itertools import groupby
from pathlib import Path

from sealrun.plans.difference import execution_changes
from sealrun.runs import layout
from sealrun.runs.chain import own_checkpoint, read_record
from sealrun.runs.interfaces import Alone, Stepper, Team, Update
from sealrun.runs.logs import RunningDigest, encode, read_lines
from sealrun.runs.seals import CheckpointSeal, Digest, Problem, digest_files, written_files
from sealrun.runs.stretches import Stretch, choose_stretches
from sealrun.storage import Json, remove, scratch

StepperFor = Callable[[CheckpointSeal], Stepper]
"""Makes one that computes and saves as the start which made that seal did."""


def replay(folder: Path, stepper_for: StepperFor, team: Team | None = None, stretch: Stretch | None = None) -> Json:
    """Leaves the run as it is, and ends at the first seal that differs.

    `deterministic` and `execution_changes` say what may explain a mismatch.
    """
    team, stretch = team or Alone(), stretch or choose_stretches(folder)[0]
    with _shared_scratch(folder, team) as again:
        for end, execution, problems in _checked_seals(folder, stepper_for, team, stretch, again):  # noqa: B007
            if problems:
                break
    deterministic = end.execution.get("deterministic", True)
    execution = execution | {"workers": team.size} | ({} if deterministic else {"deterministic": False})
    return {
        "ok": not problems,
        "from_step": stretch.start.step if stretch.start else 0,
        "to_step": end.step,
        "workers": team.size,
        "files": len(end.files),
        "problems": problems,
        "deterministic": deterministic,
        "execution_changes": execution_changes(end.execution, execution),
    }


def _checked_seals(
    folder: Path, stepper_for: StepperFor, team: Team, stretch: Stretch, again: Path
) -> Iterator[tuple[CheckpointSeal, Json, list[Json]]]:
    """Each seal, with the execution that repeated it and what differs. `again` holds the latest state."""
    state, done, logs = None, 0, _Logs(folder)
    if start := stretch.start:
        own_checkpoint(folder, start.plan_id, start.step)
        state, done = layout.checkpoint_path(folder, start.step), start.step
        logs.take_from_files(start.logs)
    for _, alike in groupby(stretch.seals, _how_it_ran):
        seals = list(alike)
        stepper = stepper_for(seals[0])
        if state:
            stepper.load(state)
        logs.keep_to_fields(seals[-1], range(done + 1, seals[-1].step + 1))
        for seal in seals:
            # What a start repaired at the last seal is what this one went on from.
            repaired = {loss.path: loss.now for loss in seal.run.losses if loss.now and loss.step == done}
            logs.take_from_files({name: now for name, now in repaired.items() if name in logs.running})
            for step in range(done + 1, seal.step + 1):
                logs.add(stepper.advance(step))
            team.gather(None)
            if team.rank == 0:
                for path in again.iterdir():
                    remove(path)
            team.gather(None)
            stepper.save(again)
            team.gather(None)
            state, done = again, seal.step
            yield seal, stepper.execution, team.gather(_compare(again, logs, seal) if team.rank == 0 else [])[0]
        del stepper
        gc.collect()  # or two models would have to fit


def _how_it_ran(seal: CheckpointSeal) -> object:
    return seal.execution, seal.run.choices, seal.run.settings, seal.run.environment


class _Logs:
    """The digests of the logs as the replay would write them."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.record = folder, read_record(folder)
        self.running: dict[str, RunningDigest] = {}
        self._taken: set[str] = set()
        self._fields: dict[str, set[str]] = {}

    def take_from_files(self, prefixes: dict[str, Digest]) -> None:
        self.running |= {name: RunningDigest().read(self.folder / name, log.size) for name, log in prefixes.items()}
        self._taken |= prefixes.keys()

    def keep_to_fields(self, seal: CheckpointSeal, steps: range) -> None:
        """Those that the run logged. A later release may log more, and that is no difference in the training."""
        self._fields = {
            name: {key for line in read_lines(self.folder / name) if line.get("step") in steps for key in line}
            for name in seal.logs
        }

    def add(self, update: Update) -> None:
        for name, lines in update.logs.items():
            if known := self._fields.get(name):
                lines = [{key: value for key, value in line.items() if key in known} for line in lines]
            if lines:
                self.running.setdefault(name, RunningDigest()).add(encode(lines))

    def lost_since(self, step: int) -> set[str]:
        """Those whose beginning was taken from a file that is no longer as it was sealed at `step`."""
        return self._taken & {loss.path for loss in (self.record.losses if self.record else []) if loss.step >= step}


@contextmanager
def _shared_scratch(folder: Path, team: Team) -> Iterator[Path]:
    """The run's folder is the one place that workers on several machines are sure to share."""
    parent = folder if team.size > 1 else Path(tempfile.gettempdir())
    with ExitStack() as cleanup:
        if made := team.rank == 0 and cleanup.enter_context(scratch(parent / "sealrun-replay")):
            made.mkdir(mode=0o700)
        yield parent / team.gather(made.name if made else "")[0]


def _compare(folder: Path, logs: _Logs, seal: CheckpointSeal) -> list[Json]:
    prefix = f"{layout.CHECKPOINTS}/{layout.step_name(seal.step)}/"
    sealed = {prefix + name: digest for name, digest in seal.files.items()} | seal.logs
    again = {prefix + name: digest for name, digest in digest_files(folder, written_files(folder)).items()}
    again |= {name: running.digest for name, running in logs.running.items()}
    names = sorted((sealed.keys() | again.keys()) - logs.lost_since(seal.step))
    differing = [name for name in names if sealed.get(name) != again.get(name)]
    return [asdict(Problem(name, "changed", "training again gave other bytes")) for name in differing]
