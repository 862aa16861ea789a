"""The copy of a run in `checkpoint.remote`."""

from contextlib import suppress
from dataclasses import replace

from sealrun.errors import SealrunError
from sealrun.hosts.copying import CopyingHost
from sealrun.hosts.restoring import Restorer, require_own_store, require_restart
from sealrun.hosts.snapshots import Snapshot, checkpoint_name, read_record, sealed_steps, send, step_in
from sealrun.hosts.stores import Store, open_store
from sealrun.runs import layout
from sealrun.runs.admission import stored_record
from sealrun.runs.checkpoints import retained
from sealrun.runs.job import Job
from sealrun.runs.layout import CHECKPOINTS, MODEL, RESULT, SEAL, SEALS
from sealrun.runs.resume import sealed_chain


class RemoteHost(CopyingHost):
    def __init__(self, job: Job, store: Store | None = None) -> None:
        self._store = store or open_store(str(job.checkpoint.remote), job.folder)
        super().__init__(job, str(self._store))
        self._damaged: set[int] = set()
        self._final_is_damaged = False

    def restore(self, step: int | None) -> int | None:
        try:
            restorer = Restorer(self.job, self._store, self.notify)
        except SealrunError:
            raise
        except Exception as error:
            if self.job.max_wall_seconds is not None and not step and stored_record(self.job) is None:
                raise SealrunError(
                    f"{self.place} does not answer ({type(error).__name__}: {error}), and only it can tell when this "
                    "run first started. Starting now could reset runtime.max_wall_seconds, so nothing was run.\n"
                    "Check the store's address and keys, and run the same command again."
                ) from error
            self.outage(error)
            return None
        try:
            restored = restorer.restore(step)
        except SealrunError:
            raise
        except Exception as error:
            if not step:  # we know that there is something to go on from, so starting anew would be a waste
                raise SealrunError(
                    f"Restoring from {self.place} broke off ({error}). Run the same command again."
                ) from error
            self.outage(error)
            return None
        self._damaged, self._final_is_damaged = set(restorer.damage), restorer.final_is_damaged
        if (self._damaged or self._final_is_damaged) and not (restored or step):
            require_restart(self.job, self.place, restorer.damage.values())
        return restored

    def send(self, snapshot: Snapshot) -> None:
        store, names = self._store, self._store.names()
        require_own_store(self.job, store, names)
        if snapshot.final and SEAL in names and store.read(SEAL) == snapshot.final.text().encode():
            return
        stored = [step for step in sealed_steps(names) if step not in self._damaged]
        held = {step for step in stored if self._is_ours(step)}
        # This run began during an outage, unaware of an earlier one. That one stays until we have caught up.
        ahead = self.job.total if SEAL in names and not self._final_is_damaged else max(stored, default=0)
        if ahead > snapshot.step:
            raise SealrunError(f"it holds step {ahead:,}, which the next start will restore")
        if (record := read_record(store)) and record.plan_id == self.job.plan_id and not snapshot.final:
            started = min(record.started, snapshot.record.started)
            snapshot = replace(snapshot, record=snapshot.record.model_copy(update={"started": started}))
        replaced = {seal.step for seal in snapshot.checkpoints} - held
        for name in names & {*map(checkpoint_name, replaced), *([SEAL] if snapshot.final else [])}:
            store.remove(name)
        send(snapshot, store, held=held)
        self._damaged -= replaced
        if snapshot.head:
            self._prune(snapshot, held | replaced)

    def _is_ours(self, step: int) -> bool:
        with suppress(FileNotFoundError):
            return layout.seal_copy_path(self.job.folder, step).read_bytes() == self._store.read(checkpoint_name(step))
        return False

    def _prune(self, snapshot: Snapshot, whole: set[int]) -> None:
        """Removes what `keep` no longer covers, and what torn uploads and abandoned attempts left."""
        final, run = snapshot.final, self.job.folder
        kept = set(final.checkpoints) if final else retained(self.job, sealed_chain(run, self.job.plan_id, whole))
        chain = set(layout.steps_in(run / SEALS))

        def is_stale(name: str) -> bool:
            folder = name.partition("/")[0]
            if (step := step_in(name)) is not None:
                return step not in (kept if folder == CHECKPOINTS else chain)
            return folder in (SEAL, RESULT, MODEL) and not (final and name in {SEAL, *final.files})

        for name in sorted(filter(is_stale, self._store.names()), key=lambda name: not name.endswith(SEAL)):
            self._store.remove(name)
        self._damaged &= kept
