"""Repairs a run's records. What cannot be put back as it was sealed is recorded as a loss."""

import os
import shutil
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from sealrun.runs import layout, logs, originals
from sealrun.runs.admission import first_record
from sealrun.runs.chain import (
    describe_gap,
    each_seal,
    final_seal,
    gaps,
    is_of,
    newest_seal,
    own_checkpoint,
    pruned_steps,
    read_record,
    sealed_chain,
)
from sealrun.runs.checkpoints import remove_checkpoint, set_aside
from sealrun.runs.interfaces import Notify
from sealrun.runs.job import Job
from sealrun.runs.layout import CHECKPOINTS, EVENTS, METRICS, PLAN, RECORD, RESULT, SEAL, SEALS
from sealrun.runs.lock import Hold
from sealrun.runs.originals import matching, original_stamped, spellings
from sealrun.runs.results import is_completed
from sealrun.runs.resume import clear_litter, litter
from sealrun.runs.seals import (
    CheckpointSeal,
    Damaged,
    Digest,
    FinalSeal,
    Loss,
    Pruning,
    RunRecord,
    Seal,
    digest_of,
)
from sealrun.runs.verify import is_pruned, model_problems, verify_run
from sealrun.storage import json_text, timestamp


def needs_mending(run: Path) -> bool:
    """Whether a finished run has anything to repair or to clear away that shows without reading its weights."""
    if not (os.access(run, os.W_OK) and is_completed(run)):
        return False
    final, found = final_seal(run), verify_run(run, quick=True)
    return bool(found.problems or litter(run) or (final and set(found.checkpoints) - set(final.checkpoints)))


class Mender:
    def __init__(self, hold: Hold, job: Job, notify: Notify) -> None:
        self._hold, self._run, self._job, self._notify = hold, hold.run, job, notify
        self.changed = False

    def restore_originals(self) -> None:
        """Puts back each small file whose sealed bytes can be found again. That loses nothing."""
        run, present = self._run, layout.steps_in(self._run / CHECKPOINTS)
        for step in sorted({*present, *layout.steps_in(run / SEALS)}):
            self._restore_seal(step, present)
        if pruning := original_stamped(Pruning, run / layout.PRUNED):
            self._put_back(layout.PRUNED, pruning.text().encode())
        if record := original_stamped(RunRecord, run / RECORD):
            self._put_back(RECORD, record.text().encode())
        if (final := original_stamped(FinalSeal, run / SEAL)) and final.plan_id == self._job.plan_id:
            self._put_back(SEAL, final.text().encode())
            self._restore_final_files(final)
        self._put_back(PLAN, originals.original_plan(run, json_text(self._job.plan).encode()))

    def _restore_seal(self, step: int, present: list[int]) -> None:
        folder, copy = f"{CHECKPOINTS}/{layout.step_name(step)}", f"{SEALS}/{layout.step_name(step)}.json"
        copied = original_stamped(CheckpointSeal, self._run / copy)
        own = original_stamped(CheckpointSeal, self._run / folder / SEAL)
        if any(
            seal and not (seal.step == step and is_of(self._run, self._job.plan_id, seal)) for seal in (own, copied)
        ):
            return
        # The newest checkpoint is the one that a crash may have torn, so an older one is preferred to it.
        if not own and copied and step in present and (step < present[-1] or len(present) == 1):
            own = copied if all((self._run / folder / name).exists() for name in copied.files) else None
        if seal := copied or own:
            # A kill can come between the newest checkpoint and its copy, which is no damage.
            self._put_back(copy, seal.text().encode(), is_due=step == max(present, default=0))
        if own:
            self._put_back(f"{folder}/{SEAL}", own.text().encode())
            self._undo_formatting({f"{folder}/{name}": digest for name, digest in own.files.items()})

    def _undo_formatting(self, sealed: dict[str, Digest]) -> None:
        for name, digest in sealed.items():
            path = self._run / name
            if name.endswith(".json") and path.is_file() and path.stat().st_size != digest.size:
                self._put_back(name, matching(digest.sha256, spellings(path)))

    def _restore_final_files(self, final: FinalSeal) -> None:
        self._undo_formatting(final.files)
        # With a damaged model the run is not complete, and a result that was removed to say so stays away.
        result = (final.result or "").encode()
        if result and not self._holds(RESULT, result) and not model_problems(self._run, final):
            self._put_back(RESULT, result)
        if final.record and (is_completed(self._run) or not read_record(self._run)):  # or a later start changed it
            self._put_back(RECORD, final.record.encode())

    def _holds(self, name: str, content: bytes) -> bool:
        path = self._run / name
        return path.is_file() and path.read_bytes() == content

    def _put_back(self, name: str, content: bytes | None, *, is_due: bool = False) -> None:
        if content is not None and not self._holds(name, content):
            existed = (self._run / name).exists()
            self._replace(name, content)
            if existed or not is_due:
                self._repaired(
                    name, f"{name} {'had changed' if existed else 'was missing'}, and is again as it was written."
                )

    def _replace(self, name: str, content: bytes) -> None:
        path, self.changed = self._run / name, True
        if path.is_file():
            shutil.copyfile(path, self._hold.quarantine().place_for(name))
        else:
            self._hold.quarantine().take(path)
        self._hold.write(path, content)

    def _repaired(self, name: str, message: str) -> None:
        self.changed = True
        self._notify("repaired", message, path=name)

    def _lost(self, kind: str, path: str, step: int, detail: str, now: Digest | None = None, **more: object) -> Loss:
        self.changed = True
        self._notify(kind, f"{path}: {detail}. The run records that loss.", path=path, **more)
        return Loss(path=path, step=step, detail=detail, time=timestamp(), now=now)

    def settle(self, record: RunRecord, head: Seal | None) -> RunRecord:
        """Brings the plan, the logs and the chain to `head`, and returns the record with what was lost."""
        step = head.step if head else 0
        # A repair that lies beyond the checkpoint to go on from no longer says what its file holds.
        losses = [loss.model_copy(update={"now": None}) if loss.step > step else loss for loss in record.losses]
        known = record.model_copy(update={"losses": losses})
        if head:
            losses = [*losses, *self._plan(known, head), *self._seals(known, head), *self._logs(known, head)]
            losses += self._checkpoints(head)
        else:
            self._first_plan()
        if not (head and METRICS in head.logs):
            self._hold.quarantine().take(self._run / METRICS)
        return record if losses == record.losses else record.model_copy(update={"losses": losses})

    def _first_plan(self) -> None:
        stored, existed = originals.known_plan(self._run), (self._run / PLAN).exists()
        is_ours = stored.get("plan_id") == self._job.plan_id
        content = json_text(stored if is_ours else self._job.plan).encode()
        if not self._holds(PLAN, content):
            self._replace(PLAN, content)
            if existed:
                self._repaired(PLAN, f"{PLAN} had changed, and was written again.")

    def _plan(self, record: RunRecord, head: Seal) -> Iterator[Loss]:
        kept = (seal.plan.encode() for seal in each_seal(self._run) if seal.plan)
        if original := matching(record.plan_hash(head), chain(spellings(self._run / PLAN), kept)):
            self._put_back(PLAN, original)
            return
        content = json_text(self._job.plan).encode()
        self._replace(PLAN, content)
        detail = "the sealed text is lost, and it was written again for the same plan id"
        yield self._lost("plan_damaged", PLAN, head.step, detail, digest_of(content))

    def _seals(self, record: RunRecord, head: Seal) -> Iterator[Loss]:
        seals = sealed_chain(self._run, self._job.plan_id)
        for step in set(layout.steps_in(self._run / SEALS)) - seals.keys():
            self._hold.quarantine().take(layout.seal_copy_path(self._run, step))
        for after, step in gaps([*seals.values(), *([head] if isinstance(head, FinalSeal) else [])]):
            if (detail := describe_gap(after, step)) not in {loss.detail for loss in record.losses}:
                yield self._lost("seals_lost", f"{SEALS}/", step, detail)

    def _logs(self, record: RunRecord, head: Seal) -> Iterator[Loss]:
        for name, sealed in head.logs.items():
            path, (step, repaired) = self._run / name, record.repaired().get(name, (0, None))
            sealed = repaired if repaired and step >= head.step and name != EVENTS else sealed
            if not logs.begins_with(path, sealed):
                if name.startswith(layout.APPENDED):
                    logs.copy_again(self._hold, name, sealed, self._job.appended.get(name))
                else:
                    logs.salvage(self._hold, name, head.step)
                if logs.begins_with(path, sealed):
                    self._repaired(name, f"{name} had changed, and is again as it was written.")
                else:
                    sealed, whole = logs.RunningDigest().read(path).digest, self._whole_until(name)
                    detail = f"in steps {whole + 1:,} to {head.step:,}, lines were lost or changed"
                    yield self._lost("log_damaged", name, head.step, detail, sealed, log=name)
            if name != EVENTS and path.stat().st_size > sealed.size:
                logs.cut_back(self._hold, name, sealed.size)
                if isinstance(head, FinalSeal):
                    self._repaired(name, f"{name} had lines after the last seal, which went to quarantine.")

    def _whole_until(self, name: str) -> int:
        """The last step up to which a log is as it was sealed."""
        running, whole = logs.RunningDigest(), 0
        for seal in each_seal(self._run):
            if digest := seal.logs.get(name):
                if running.read(self._run / name, digest.size).digest != digest:
                    break
                whole = seal.step
        return whole

    def _checkpoints(self, head: Seal) -> Iterator[Loss]:
        """Those that are kept beside the newest. Their weights are not read."""
        steps = head.checkpoints if isinstance(head, FinalSeal) else layout.steps_in(self._run / CHECKPOINTS)
        for step in sorted(set(steps) - pruned_steps(self._run)):
            path = layout.checkpoint_path(self._run, step)
            try:
                own_checkpoint(self._run, self._job.plan_id, step, quick=True)
            except Damaged as damage:
                if not damage.only_extra and (isinstance(head, FinalSeal) or not is_pruned(self._run, step)):
                    detail = "it was damaged, and went to quarantine" if path.exists() else "it was deleted"
                    set_aside(self._run, step, self._hold.quarantine())
                    yield self._lost("checkpoint_lost", f"{CHECKPOINTS}/{path.name}", step, detail)

    def mend_finished(self, final: FinalSeal) -> None:
        """For a run whose model and result are whole. If anything is lost, the last seal is made anew to say so."""
        run, newest = self._run, newest_seal(self._run)
        self.changed |= bool(litter(run))
        clear_litter(self._hold, self._notify)
        unpruned = set(layout.steps_in(run / CHECKPOINTS)) - set(final.checkpoints)
        for seal in sealed_chain(run, final.plan_id, unpruned).values():
            remove_checkpoint(self._hold, seal)
        stored = read_record(run)
        earlier = newest.record if newest else first_record(self._job)
        record = stored if stored and stored.plan_id == final.plan_id else earlier
        if digest_of(record.text().encode()) != final.files[RECORD]:
            loss = self._lost("record_damaged", RECORD, final.step, "the sealed text is lost, and it was written again")
            record = record.model_copy(update={"losses": [*record.losses, loss]})
        record = self.settle(record, final)
        content = record.text().encode()
        if digest_of(content) == final.files[RECORD]:
            self._put_back(RECORD, content)
        else:
            self._reseal(final, record)

    def _reseal(self, final: FinalSeal, record: RunRecord) -> None:
        content, kept = record.text().encode(), set(layout.steps_in(self._run / CHECKPOINTS))
        changes = {
            "plan_sha256": digest_of((self._run / PLAN).read_bytes()).sha256,
            "files": final.files | {RECORD: digest_of(content)},
            "logs": {name: logs.RunningDigest().read(self._run / name).digest for name in final.logs},
            "record": record.text(),
            "checkpoints": [step for step in final.checkpoints if step in kept],
        }
        self._replace(RECORD, content)
        self._replace(SEAL, final.model_copy(update=changes).text().encode())
