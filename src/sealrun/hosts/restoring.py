"""Brings a run back from a store: staged, verified, and then swapped in."""

import json
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from sealrun.errors import InputError, SealrunError
from sealrun.hosts.snapshots import checkpoint_name, read_record, sealed_steps, step_in
from sealrun.hosts.stores import FolderStore, Store
from sealrun.plans.given import given_files
from sealrun.runs import layout
from sealrun.runs.admission import first_record, require_own_plan, stored_record
from sealrun.runs.chain import pruned_steps, sealed_chain, sealed_names
from sealrun.runs.checkpoints import protected
from sealrun.runs.interfaces import Notify, say_nothing
from sealrun.runs.job import Job
from sealrun.runs.layout import CHECKPOINTS, EVENTS, PLAN, RECORD, RESULT, SEAL, SEALS
from sealrun.runs.lock import Hold
from sealrun.runs.originals import known_plan, original_plan
from sealrun.runs.seals import CheckpointSeal, Damaged, FinalSeal, Problem, Seal, read_checkpoint, read_stamped
from sealrun.runs.verify import require_finished
from sealrun.storage import hash_file, json_text, move, sync


def require_own_store(job: Job, store: Store, names: set[str]) -> None:
    """The store must be empty, or hold this plan's run, or one that never got as far as its first update."""
    if PLAN not in names:
        if names:
            raise InputError(f"{store} holds files that are not this run's ({min(names)}). Give the run its own place.")
        return
    if names - {PLAN, RECORD}:
        with suppress(ValueError, AttributeError):  # the seals will tell whose a damaged plan is
            advice = "Put that back to resume the run, or give this one its own place."
            require_own_plan(job, store, json.loads(store.read(PLAN)), advice)


class Restorer:
    def __init__(self, job: Job, store: Store, notify: Notify, hold: Hold, names: set[str] | None = None) -> None:
        self._job, self._store, self._notify, self._hold = job, store, notify, hold
        self._names = store.names() if names is None else names
        require_own_store(job, store, self._names)
        self.damage: dict[int, str] = {}
        """What is wrong with each stored checkpoint that was tried in vain."""
        self.final_is_damaged = False

    def restore(self, have: int | None) -> int | None:
        """Takes the newest whole state that is newer than step `have`, and returns its step."""
        with self._hold.scratch(self._job.folder / "restore") as self._staging:
            head = self._stage_final() or self._stage_checkpoint(have or 0)
            if head:
                self._swap_in()
                self._notify("restored", f"Restored step {head.step:,} from {self._store}.", source=str(self._store))
                return head.step
        self._keep_first_start()
        return None

    def _fetch(self, names: Iterable[str]) -> None:
        """What is missing is left for the seals to name."""
        for name in names:
            (self._staging / name).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):
                self._store.get(name, self._staging / name)

    def _fetch_checkpoint(self, step: int) -> CheckpointSeal | None:
        path = layout.checkpoint_path(self._staging, step)
        try:
            self._fetch([checkpoint_name(step)])
            seal = read_stamped(CheckpointSeal, self._staging, path / SEAL)
            self._fetch(checkpoint_name(step, file) for file in seal.files)
            return read_checkpoint(self._staging, path, first_record(self._job).owns, step)
        except Damaged as damage:
            shutil.rmtree(path)
            self.damage[step] = str(damage)
            self._notify("copy_damaged", f"Step {step:,} in {self._store} is damaged ({damage}).", damaged=step)
            return None

    def _fetch_history(self, head: Seal) -> None:
        seals = [name for name in self._names if name.startswith(SEALS) and 0 < (step_in(name) or 0) <= head.step]
        self._fetch({PLAN, EVENTS, *head.logs, *(name for name in seals if name.count("/") == 1)})
        if isinstance(head, CheckpointSeal):  # the copy of its seal may be that of a later attempt, which was cut off
            head.write(layout.seal_copy_path(self._staging, head.step))
        if not (self._staging / PLAN).exists() or hash_file(self._staging / PLAN) != head.plan_sha256:
            (self._staging / PLAN).write_bytes(original_plan(self._staging) or json_text(self._job.plan).encode())
        self._fetch(name for name in given_files(known_plan(self._staging)) if not (self._job.folder / name).exists())

    def _stage_final(self) -> Seal | None:
        if SEAL not in self._names:
            return None
        try:
            self._fetch([SEAL])
            final = read_stamped(FinalSeal, self._staging, self._staging / SEAL)
            if final.plan_id in self._job.extends:
                return None
            if final.plan_id != self._job.plan_id:
                raise Damaged([Problem(SEAL, "changed", "it is of another plan")])
            self._fetch_history(final)
            self._fetch([*final.files, *self._names & {layout.PRUNED}])
            require_finished(self._staging)
        except SealrunError as error:
            self.final_is_damaged = True
            cause = " ".join(str(error).splitlines()[1:-1]).strip() or error
            self._notify("copy_damaged", f"The finished run in {self._store} is damaged ({cause}).")
            shutil.rmtree(self._staging)
            self._staging.mkdir()
            return None
        for step in sorted(set(final.checkpoints) - (pruned_steps(self._staging) - set(sealed_steps(self._names)))):
            self._fetch_checkpoint(step)
        return final

    def _stage_checkpoint(self, have: int) -> Seal | None:
        steps = sealed_steps(self._names)
        seal = next(filter(None, (self._fetch_checkpoint(step) for step in reversed(steps) if step > have)), None)
        if seal is None:
            return None
        self._fetch_history(seal)
        # A later start may have moved the deadline, which holds. What it chose left no checkpoint, and does not.
        record = read_record(self._store)
        record = record if record and record.plan_id == seal.plan_id else seal.run
        record.model_copy(update={"choices": seal.run.choices}).write(self._staging / RECORD)
        chain = sealed_chain(self._staging, seal.plan_id, (step for step in steps if step < seal.step))
        for step in sorted(protected(self._job, chain | {seal.step: seal}) - {seal.step}):
            self._fetch_checkpoint(step)
        ours, theirs = self._job.folder / EVENTS, self._staging / EVENTS
        if ours.exists() and (not theirs.exists() or ours.read_bytes().startswith(theirs.read_bytes())):
            shutil.copyfile(ours, theirs)
        return seal

    def _swap_in(self) -> None:
        """What makes a state count leaves first and arrives last, so a kill in here only leads to another restore."""
        run, quarantine = self._job.folder, self._hold.quarantine()
        for path in self._staging.rglob("*"):
            sync(path)

        def in_order(paths: Iterable[Path]) -> list[Path]:
            last = [CHECKPOINTS, SEAL, RESULT]
            paths = [path for path in paths if path.name != PLAN]
            return sorted(paths, key=lambda path: last.index(path.name) if path.name in last else -1)

        sealed, staged = sealed_names(run), list(self._staging.iterdir())
        ours = {*layout.OWN, *(name.partition("/")[0] for name in sealed), *(path.name for path in staged)}
        for path in reversed(in_order(run / name for name in sorted(ours))):
            quarantine.take(path, sealed)
        if (run / PLAN).exists():  # without a plan.json, the folder would look like someone else's
            shutil.copyfile(run / PLAN, quarantine.place_for(PLAN))
        self._hold.require()
        for path in [self._staging / PLAN, *in_order(staged)]:
            move(path, run / path.name)
        sync(run)

    def _keep_first_start(self) -> None:
        """The deadline counts from the earliest start on any machine, even if that left no checkpoint."""
        theirs, ours, run = read_record(self._store), stored_record(self._job), self._job.folder
        if not theirs or theirs.plan_id != self._job.plan_id or (ours and ours.started <= theirs.started):
            return
        clock = {"started": theirs.started, "max_wall_seconds": theirs.max_wall_seconds}
        self._hold.write(run / RECORD, (ours.model_copy(update=clock) if ours else theirs).text())


def require_restart(job: Job, place: str, damage: Iterable[str]) -> None:
    if not job.restart:
        raise SealrunError(
            "\n  ".join([f"No checkpoint in {place} is whole:", *damage])
            + "\nRepair one, or give --restart to train from the beginning."
        )


def copy_newest(source: Path, target: Path, plan_id: str) -> int | None:
    """Starts a new folder from the newest whole state of a run, which is only read, and may still be going."""
    if (plan := known_plan(source)).get("plan_id") != plan_id:
        return None
    target.mkdir(parents=True, exist_ok=True)
    return Restorer(Job(plan, target, {}), FolderStore(source), say_nothing, Hold(target)).restore(None)
