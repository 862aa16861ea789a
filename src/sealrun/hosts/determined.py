"""A run inside a Determined trial. The client comes from the master, so it is imported only here, and late."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from sealrun.errors import InputError
from sealrun.hosts.copying import CopyingHost
from sealrun.hosts.restoring import Restorer, require_restart
from sealrun.hosts.snapshots import Snapshot, send
from sealrun.hosts.stores import FolderStore
from sealrun.hosts.trials import require_one_team, time_metric
from sealrun.plans.plan import Plan, read_plan
from sealrun.runs.interfaces import Notify, Update
from sealrun.runs.job import Job
from sealrun.runs.layout import METRICS, PLAN
from sealrun.runs.lock import Hold
from sealrun.runs.results import Result
from sealrun.storage import Json, hash_value

_PREEMPTED = "preempted by Determined"
_PROGRESS_SECONDS = 10


def _client() -> Any:
    try:
        import determined
        import determined.core
    except ImportError as error:
        raise InputError(
            f"This is a Determined trial, but its client cannot be imported ({error}). "
            "Install Sealrun into the Python that Determined sets up in the container."
        ) from error
    return determined


def _context() -> Any:
    """Only our leading worker reports to the master, so the client sees a team of one."""
    core = _client().core
    return core.init(distributed=core.DummyDistributedContext(), tensorboard_mode=core.TensorboardMode.MANUAL)


def trial_hash() -> str:
    """The same in every allocation of this trial, and in no other trial."""
    info = _client().get_cluster_info()
    return hash_value([info.cluster_id, info.trial.trial_id])


def published_plan() -> Plan | None:
    """That of the trial's newest checkpoint which has a whole one. Only that file is downloaded."""
    determined = _client()
    if not (storage_id := determined.get_cluster_info().latest_checkpoint):
        return None
    checkpoints = _context().checkpoint  # the context is not entered, so it starts no threads and reports nothing
    while storage_id:
        with suppress(determined.errors.CheckpointNotFound, InputError), TemporaryDirectory() as folder:
            checkpoints.download(storage_id, folder, selector=lambda name: name == PLAN)
            return read_plan(Path(folder, PLAN))
        storage_id = checkpoints.get_metadata(storage_id).get("previous")
    return None


class DeterminedHost(CopyingHost):
    def __init__(self, job: Job) -> None:
        super().__init__(job, "Determined's checkpoint storage")
        require_one_team()
        self._time_metric = time_metric()
        self._cleanup = ExitStack()
        self._published, self._finished = -1, False
        self._reporting = True
        self._progress = ThreadPoolExecutor(1)
        self._last_progress: tuple[float, Future[None]] | None = None

    def open(self, notify: Notify, hold: Hold) -> None:
        determined = _client()
        self._info = determined.get_cluster_info()
        self._latest: str | None = self._info.latest_checkpoint
        self._not_found = determined.errors.CheckpointNotFound
        self._core: Any = self._cleanup.enter_context(_context())
        if self._latest:
            metadata = self._own_metadata(self._latest)
            self._published, self._finished = metadata["steps_completed"], bool(metadata.get("finished"))
        super().open(notify, hold)

    def describe(self) -> Json:
        return {"determined_trial": self._info.trial.trial_id, "determined_allocation": self._info.allocation_id}

    def _own_metadata(self, storage_id: str) -> Json:
        metadata: Json = self._core.checkpoint.get_metadata(storage_id)
        for key, ours in (("trial_id", self._info.trial.trial_id), ("plan_id", self.job.plan_id)):
            if metadata.get(key) != ours:
                raise InputError(
                    f"Determined's checkpoint {storage_id} has {key} {metadata.get(key)}, and this run has {ours}.\n"
                    "Put the recipe back, or start a new experiment. To build on a finished run, name it as the model."
                )
        return metadata

    def restore(self, step: int | None) -> int | None:
        storage_id = self._latest
        damage: list[str] = []
        while storage_id:
            metadata = self._own_metadata(storage_id)
            if step and metadata["steps_completed"] <= step and not metadata.get("finished"):
                return None
            try:
                with self._core.checkpoint.restore_path(storage_id) as path:
                    restorer = Restorer(self.job, FolderStore(path), self.notify, self.hold)
                    restored = restorer.restore(step)
                if restored or not metadata["steps_completed"]:
                    if restored or step or not damage:
                        return restored
                    break
                damage += [f"{storage_id}: {problem}" for problem in restorer.damage.values() or ["no seal"]]
            except self._not_found:
                damage.append(f"{storage_id}: missing")
            storage_id = metadata.get("previous")
        if damage and not step:
            require_restart(self.job, self.place, damage)
        return None

    def pause_reason(self) -> str | None:
        return _PREEMPTED if self._core.preempt.should_preempt(auto_ack=False) else None

    def report(self, step: int, update: Update) -> None:
        lines = [line for line in update.logs.get(METRICS, []) if "loss" in line or update.loss is None]
        lines = [line for line in lines if "loss" in line or not any(key.startswith("eval_") for key in line)]
        numbers = {key: value for line in lines for key, value in line.items() if isinstance(value, int | float)}
        training = {key: value for key, value in numbers.items() if key not in {"step", "format", *update.evaluation}}
        try:
            if self._reporting and training:
                self._core.train.report_training_metrics(step, training)
            if self._reporting and update.evaluation:
                clock = {self._time_metric: step} if self._time_metric else {}
                self._core.train.report_validation_metrics(step, update.evaluation | clock)
        except Exception as error:
            # The client's sender has stopped for good, and more reports would fill its queue and then block.
            self._reporting = False
            message = f"Determined takes no more metrics ({self.cause(error)}). {METRICS} has them all."
            self.notify("metrics_failed", message)
        last = self._last_progress
        if not last or (last[1].done() and time.monotonic() > last[0] + _PROGRESS_SECONDS):
            self._last_progress = time.monotonic(), self._progress.submit(self._report_progress, step)

    def _report_progress(self, step: int) -> None:
        with suppress(Exception):  # it only moves a bar
            self._core.train.report_progress(step / self.job.total)

    def send(self, snapshot: Snapshot) -> None:
        """A step is published once. So the last one waits for its model, and step 0 goes only to fix a deadline.

        Only a run that ends early may find that it has published its last step without the model.
        """
        step, finished = snapshot.step, snapshot.final is not None
        if (step, finished) <= (self._published, self._finished) or (step == self.job.total and not finished):
            return
        if step == 0 and snapshot.record.max_wall_seconds is None:
            return
        metadata = {
            "format": 1,
            "steps_completed": step,
            "finished": finished,
            "trial_id": self._info.trial.trial_id,
            "plan_id": self.job.plan_id,
            "previous": self._latest,
        }
        with self._core.checkpoint.store_path(metadata) as (path, storage_id):
            send(snapshot, FolderStore(path))
        self._published, self._finished, self._latest = step, finished, storage_id

    def settle(self, result: Result) -> Json:
        step = result.sealed_step
        self._progress.submit(self._report_progress, step).result()
        published = step == max(self._published, 0)
        if result.status != "paused" or not published or not self.pause_reason():
            return {}
        self._core.preempt.acknowledge_preemption_signal()
        return {"preemption_acknowledged": True}

    def close(self) -> None:
        super().close()
        self._progress.shutdown()
        with suppress(Exception):  # a report that failed to arrive must not fail a run that is sealed
            self._cleanup.close()
