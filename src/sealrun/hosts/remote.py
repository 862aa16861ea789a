"""The copy of a run in `checkpoint.remote`."""

from contextlib import suppress
from dataclasses import replace

from sealrun.addresses import scrubbed
from sealrun.errors import InputError, SealrunError
from sealrun.hosts.copying import CopyingHost
from sealrun.hosts.fencing import Fence, Replaced
from sealrun.hosts.mounts import NotMounted, require_mounted
from sealrun.hosts.places import open_store
from sealrun.hosts.restoring import Restorer, require_own_store, require_restart
from sealrun.hosts.snapshots import Snapshot, checkpoint_name, read_record, sealed_steps, send, step_in
from sealrun.hosts.stores import FolderStore, Store
from sealrun.plans.difference import differences
from sealrun.runs import layout
from sealrun.runs.admission import stored_record
from sealrun.runs.chain import sealed_chain
from sealrun.runs.checkpoints import retained
from sealrun.runs.interfaces import Update
from sealrun.runs.job import Job
from sealrun.runs.layout import CHECKPOINTS, MODEL, RESULT, SEAL, SEALS
from sealrun.runs.results import Result
from sealrun.runs.seals import CheckpointSeal, Damaged, FinalSeal, parse_stamped
from sealrun.storage import Json


class RemoteHost(CopyingHost):
    def __init__(self, job: Job, store: Store | None = None) -> None:
        self._store = store or open_store(str(job.checkpoint.remote), job.folder)
        super().__init__(job, str(self._store))
        self._fence = Fence(self._store)
        self._replaced: Replaced | None = None
        self._damaged: set[int] = set()
        self._final_is_damaged = False

    def cause(self, error: Exception) -> str:
        return scrubbed(super().cause(error), self.job.checkpoint.remote)

    def _names(self) -> set[str]:
        names = self._store.names()
        if isinstance(self._store, FolderStore):  # asked after the listing, so that it also holds for that
            require_mounted(self._store.root, self.job.plan_id)
        require_own_store(self.job, self._store, names)
        return names

    # A client's error may quote the address, so none is chained to ours.
    def restore(self, step: int | None) -> int | None:
        try:
            self._take_over()
            restorer = Restorer(self.job, self._store, self.notify, self.hold, self._names())
        except (InputError, Replaced):
            raise
        except Exception as error:
            if not step and (refusal := self._refusal(error)):
                raise SealrunError(refusal) from None
            self.outage(error)
            return None
        try:
            restored = restorer.restore(step)
        except SealrunError:
            raise
        except Exception as error:
            if not step:  # we know that there is something to go on from, so starting anew would be a waste
                raise SealrunError(
                    f"Restoring from {self.place} broke off ({self.cause(error)}). Run the same command again."
                ) from None
            self.outage(error)
            return None
        self._damaged, self._final_is_damaged = set(restorer.damage), restorer.final_is_damaged
        if (self._damaged or self._final_is_damaged) and not (restored or step):
            require_restart(self.job, self.place, restorer.damage.values())
        return restored

    def _take_over(self) -> None:
        """Before the restore, so that an earlier start cannot prune what is being fetched."""
        names = self._names()
        self._fence.begin()
        record = None if self.job.allow_environment_change else read_record(self._store)
        # A start that may yet be refused must not stop a healthy one. If it goes on, its first upload takes over.
        if self._final(names) or (record and differences(record.environment, self.job.environment)):
            return
        try:
            self._fence.claim()
        except OSError:  # a store that is full, or keys that can only read, still restore
            if not names:
                raise

    def _refusal(self, error: Exception) -> str | None:
        """Why a folder with no checkpoint cannot start while the store is silent."""
        if self.job.max_wall_seconds is not None and stored_record(self.job) is None:
            risk, otherwise = "could reset runtime.max_wall_seconds", ""
        elif self.job.restart:
            return None
        else:
            risk, otherwise = "could repeat what it holds", ", or give --restart to train from the beginning without it"
        if isinstance(error, NotMounted):
            return f"Nothing was run, since checkpoint.remote {error}"
        return (
            f"{self.place} cannot be used ({self.cause(error)}). Starting now {risk}, so nothing was run.\n"
            f"Check the store's address and keys, and run the same command again{otherwise}."
        )

    def outage(self, error: Exception) -> None:
        if not isinstance(error, Replaced):
            super().outage(error)
        elif not self._replaced:
            self.notify("copy_failed", str(error))
            self._replaced = error

    def report(self, step: int, update: Update) -> None:
        if self._replaced:
            raise self._replaced

    def settle(self, result: Result) -> Json:
        """After a pause a scheduler would start us again, and we would take the copy back."""
        if self._replaced and result.status == "paused":
            raise self._replaced
        return {}

    def send(self, snapshot: Snapshot) -> None:
        store, fence, names = self._store, self._fence, self._names()
        if snapshot.final and SEAL in names and store.read(SEAL) == snapshot.final.text().encode():
            return
        claimed = fence.is_claimed()
        stored = [step for step in sealed_steps(names) if step not in self._damaged]
        self._require_behind(snapshot, stored, None if self._final_is_damaged else self._final(names))
        if not claimed:
            fence.claim()
            return self.send(snapshot)
        ours = sealed_chain(self.job.folder, self.job.plan_id, stored)
        held = {step for step, seal in ours.items() if self._holds(seal, names)}
        if (record := read_record(store)) and record.plan_id == self.job.plan_id and not snapshot.final:
            started = min(record.started, snapshot.record.started)
            snapshot = replace(snapshot, record=snapshot.record.model_copy(update={"started": started}))
        replaced = {seal.step for seal in snapshot.checkpoints} - held
        for name in names & {*map(checkpoint_name, replaced), *([SEAL] if snapshot.final else [])}:
            fence.remove(name)
        send(snapshot, fence, held=held)
        self._damaged -= replaced
        if snapshot.head:
            self._prune(snapshot, held | replaced)

    def _final(self, names: set[str]) -> FinalSeal | None:
        """The last seal of the copy, unless the run has been extended since."""
        with suppress(Damaged):
            if SEAL in names:
                final = parse_stamped(FinalSeal, self._store.read(SEAL), SEAL)
                return None if final.plan_id in self.job.extends else final
        return None

    def _require_behind(self, snapshot: Snapshot, stored: list[int], final: FinalSeal | None) -> None:
        """This start may be unaware of another. What that one left stays until we have caught up."""
        if (ahead := final.step if final else max(stored, default=0)) > snapshot.step:
            raise SealrunError(f"it holds step {ahead:,}, which the next start will restore")
        if (
            final
            and snapshot.head
            and final.previous != (snapshot.final.previous if snapshot.final else snapshot.head.sha256)
        ):
            raise SealrunError("it holds this run as another start finished it, and stays so")

    def _holds(self, seal: CheckpointSeal, names: set[str]) -> bool:
        with suppress(FileNotFoundError):
            whole = names.issuperset(checkpoint_name(seal.step, file) for file in seal.files)
            return whole and self._store.read(checkpoint_name(seal.step)) == seal.text().encode()
        return False

    def _prune(self, snapshot: Snapshot, whole: set[int]) -> None:
        """Removes what `keep` no longer covers, and what torn uploads and abandoned attempts left."""
        final, run = snapshot.final, self.job.folder
        kept = set(final.checkpoints) if final else retained(self.job, sealed_chain(run, self.job.plan_id, whole))
        chain = set(layout.steps_in(run / SEALS))

        def is_ours(name: str, step: int) -> bool:
            """Unlike a note that somebody has left there."""
            seals = sealed_chain(run, self.job.plan_id, [step]).values()
            return not layout.is_stray(name) or any(name == checkpoint_name(step, f) for s in seals for f in s.files)

        def is_stale(name: str) -> bool:
            folder = name.partition("/")[0]
            if (step := step_in(name)) is not None:
                return step not in (kept if folder == CHECKPOINTS else chain) and is_ours(name, step)
            is_final = folder in (SEAL, RESULT, MODEL) and not layout.is_stray(name)
            return is_final and not (final and name in {SEAL, *final.files})

        for name in sorted(filter(is_stale, self._store.names()), key=lambda name: not name.endswith(SEAL)):
            self._fence.remove(name)
        self._damaged &= kept
