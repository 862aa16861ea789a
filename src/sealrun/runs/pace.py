"""The clocks: when a checkpoint is due, when an allocation is nearly over, and the run's deadline."""

import time
from collections import deque
from datetime import UTC, datetime

from sealrun.errors import SealrunError
from sealrun.runs.job import Job
from sealrun.runs.seals import RunRecord


class DeadlinePassed(SealrunError):
    pass


def iso(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")


def deadline_of(record: RunRecord) -> float | None:
    # A budget of centuries is as good as none, and no date could show it.
    return None if record.max_wall_seconds is None else record.started + min(record.max_wall_seconds, 1e10)


def require_time_left(record: RunRecord) -> None:
    if (deadline := deadline_of(record)) is not None and time.time() >= deadline:
        raise DeadlinePassed(
            f"The run's deadline passed at {iso(deadline)}: runtime.max_wall_seconds is {record.max_wall_seconds:g}, "
            f"counted from its first start at {iso(record.started)}.\n"
            "To go on from its last checkpoint, raise runtime.max_wall_seconds and give --allow-environment-change."
        )


class Pace:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._updates: deque[float] = deque([0.0], maxlen=1000)
        self._last_seal = time.monotonic()
        self.seal_seconds = 0.0
        """The longest that a checkpoint has taken, from its first byte to its seal."""

    def updated(self, seconds: float, *, adds_to_last: bool = False) -> None:
        self._updates.append(seconds + (self._updates.pop() if adds_to_last else 0))

    def saved(self) -> None:
        self._last_seal = time.monotonic()

    def seal_is_due(self, step: int) -> bool:
        steps, seconds = self._job.checkpoint.every_steps, self._job.checkpoint.every_seconds
        return bool(steps and step % steps == 0) or bool(seconds and time.monotonic() - self._last_seal >= seconds)

    def allocation_is_ending(self, upload_seconds: float) -> bool:
        """Whether one more update, and then a seal and its upload behind those in flight, might not fit."""
        if (budget := self._job.max_invocation_seconds) is None:
            return False
        # A twentieth is held back for what has not been timed: a first seal and upload, and the exit.
        needed = max(self._updates) + 2 * (self.seal_seconds + upload_seconds) + budget / 20
        return time.time() - self._job.invoked + needed >= budget
