"""Seals checkpoints, and decides which of them stay."""

import math
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from sealrun.runs import layout
from sealrun.runs.chain import readable
from sealrun.runs.job import Goal, Job
from sealrun.runs.lock import Hold
from sealrun.runs.seals import CheckpointSeal, Standing, digest_files, written_files
from sealrun.storage import sync

_WORTH_OVERLAPPING = 32 << 20


class Sealer:
    """Training waits only while the files are written. Hashing, syncing and renaming go on beside it."""

    def __init__(self, hold: Hold, on_sealed: Callable[[CheckpointSeal], None]) -> None:
        self._hold, self._run, self._on_sealed = hold, hold.run, on_sealed
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="sealer")
        self._pending: Future[None] | None = None
        self._staging = ExitStack()

    def begin(self, step: int) -> Path:
        """The folder to write into."""
        self.wait()
        partial = self._staging.enter_context(self._hold.staged(layout.checkpoint_path(self._run, step)))
        partial.mkdir()
        return partial

    def commit(self, partial: Path, draft: CheckpointSeal) -> None:
        """`draft` is the seal but for its files."""
        names = written_files(partial)
        size = sum((partial / name).lstat().st_size for name in names)
        self._pending = self._thread.submit(self._seal, self._staging.pop_all(), partial, names, draft)
        if size < _WORTH_OVERLAPPING:
            self.wait()

    def _seal(self, staging: ExitStack, partial: Path, names: list[str], draft: CheckpointSeal) -> None:
        with staging:
            seal = draft.model_copy(update={"files": digest_files(partial, names)})
            for name in seal.logs:
                sync(self._run / name)
            (partial / layout.SEAL).write_bytes(seal.text().encode())
        self._hold.write(layout.seal_copy_path(self._run, seal.step), seal.text())
        self._on_sealed(seal)

    @property
    def busy(self) -> bool:
        return self._pending is not None and not self._pending.done()

    def wait(self) -> None:
        """Raises what went wrong with the last seal."""
        if pending := self._pending:
            pending.exception()  # an interruption here must leave it pending
            self._pending = None
            pending.result()

    def abandon(self, error: BaseException) -> None:
        """Removes a folder that was begun and not committed."""
        self._staging.__exit__(type(error), error, None)

    def close(self) -> None:
        self._thread.shutdown()


def merit(evaluation: Mapping[str, float], step: int, goal: Goal) -> tuple[float, float, int]:
    """Less is better. A tie goes to the lower held-out loss, and then to the later step."""
    sign = 1 if goal[1] == "min" else -1
    return sign * evaluation[goal[0]], evaluation.get("eval_loss", math.inf), -step


def standing_after(standing: Standing, evaluation: dict[str, float], goal: Goal | None) -> Standing:
    """An evaluation that only equals the best is no new best."""
    if goal is None or goal[0] not in evaluation:
        return standing
    if standing.best and merit(evaluation, 0, goal) >= merit(standing.best, 0, goal):
        return Standing(best=standing.best, stale=standing.stale + 1)
    return Standing(best={name: float(evaluation[name]) for name in (goal[0], "eval_loss") if name in evaluation})


def ranked(seals: Iterable[CheckpointSeal], goal: Goal | None) -> list[CheckpointSeal]:
    """The evaluated ones, best first."""
    if goal is None:
        return []
    scored = [seal for seal in seals if goal[0] in seal.evaluation]
    return sorted(scored, key=lambda seal: merit(seal.evaluation, seal.step, goal))


def retained(job: Job, seals: Mapping[int, CheckpointSeal], *, finished: bool = False) -> set[int]:
    """Which of these checkpoints stay: the newest, the best, and those that end a stage."""
    if finished and not job.checkpoint.keep:
        return seals.keys() & job.boundaries
    return protected(job, seals) | set(sorted(seals)[-max(job.checkpoint.keep, 1) :])


def protected(job: Job, seals: Mapping[int, CheckpointSeal]) -> set[int]:
    """Those that stay however old they are."""
    return (seals.keys() & job.boundaries) | {seal.step for seal in ranked(seals.values(), job.best)[:1]}


def remove_checkpoint(hold: Hold, seal: CheckpointSeal) -> None:
    """Removes the files that the seal names. They are renamed first, so that a kill leaves no half of a checkpoint."""
    path = layout.checkpoint_path(hold.run, seal.step)
    ours = {path / name for name in (layout.SEAL, *seal.files)}
    if files := [file for file in layout.files_in(path) if file in ours]:
        with hold.scratch(path.with_name("pruned")) as folder:
            layout.withdraw(path, files, folder / path.name)


def set_aside(run: Path, step: int, quarantine: layout.Quarantine) -> None:
    path = layout.checkpoint_path(run, step)
    seals = [readable(CheckpointSeal, run, place) for place in (path / layout.SEAL, layout.seal_copy_path(run, step))]
    quarantine.take(path, {f"{layout.CHECKPOINTS}/{path.name}/{name}" for seal in seals if seal for name in seal.files})
