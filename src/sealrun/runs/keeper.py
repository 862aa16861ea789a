"""The leading worker's part of a session: every write to the run's folder but the stepper's own."""

import hashlib
import json
import os
import shutil
import socket
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from sealrun.errors import InputError, SealrunError
from sealrun.plans.difference import differences
from sealrun.runs import admission, layout, resume
from sealrun.runs.checkpoints import Sealer, ranked, remove_checkpoint, retained
from sealrun.runs.events import Events
from sealrun.runs.host import Host
from sealrun.runs.interfaces import Choices, Update
from sealrun.runs.job import Job
from sealrun.runs.lock import take_lock
from sealrun.runs.logs import Logs, RunningDigest
from sealrun.runs.pace import Pace, deadline_of, iso, require_time_left
from sealrun.runs.results import Best, Result, is_completed, read_result
from sealrun.runs.seals import (
    FORMAT,
    CheckpointSeal,
    Damaged,
    Digest,
    FinalSeal,
    digest_files,
    entries,
    read_checkpoint,
)
from sealrun.runs.verify import require_finished
from sealrun.storage import Json, hash_file, sync, timestamp, write_json, write_text


class Keeper:
    def __init__(self, job: Job, host: Host, events: Events) -> None:
        self.job, self.run, self._host, self.events = job, job.folder, host, events
        self.record = admission.first_record(job)
        self.pace = Pace(job)
        self.sealer = Sealer(self.run, self._sealed)
        self.newest: CheckpointSeal | None = None
        self.step = self.tokens = self.peak_memory = 0
        self.seconds = 0.0
        self.same_bits = job.deterministic
        self.execution: Json = {}
        self.admitted = self.begun = False
        self._present: dict[int, CheckpointSeal] = {}
        self._evaluation: dict[str, float] = {}
        self._lock = ExitStack()
        self._results = threading.Lock()
        self._save_began = 0.0

    def open(self) -> Result | None:
        """Takes the folder and brings it to its newest whole checkpoint. A finished run gives its result."""
        admission.require_own_folder(self.job)
        self._host.open(self.events.notify)
        if result := self._finished():
            return result
        self._lock.enter_context(take_lock(self.run))
        admission.require_own_folder(self.job)
        found = resume.survey(self.run, self.job.plan_id)
        if not self._finished() and self._host.restore(found.step if (self.run / layout.RECORD).exists() else None):
            found = resume.survey(self.run, self.job.plan_id)
        if result := self._finished():
            return result
        self._admit(found)
        resume.roll_back(self.run, found, self.events.notify)
        self._take_up(found.seal)
        if not read_result(self.run):
            self.write_result("running")
        self._host.publish()
        require_time_left(self.record)
        return None

    def _finished(self) -> Result | None:
        if not is_completed(self.run):
            return None
        result = require_finished(self.run)
        self.events.step = result.steps
        self.events.start_recording()  # its copy may yet have to catch up
        return result

    def _admit(self, found: resume.Survey) -> None:
        job, notify = self.job, self.events.notify
        stored = admission.stored_record(job)
        record = stored or (found.seal.run if found.seal else self.record)
        record = admission.accept_deadline(job, admission.accept_environment(job, record, notify), notify)
        if found.damage and not found.seal and not job.restart:
            raise SealrunError(
                "\n  ".join([f"No checkpoint of {self.run} is whole:", *found.damage.values()])
                + "\nRestore one from a copy, or give --restart to train from the beginning. Nothing was moved."
            )
        if not (self.run / layout.PLAN).exists():
            write_json(self.run / layout.PLAN, job.plan)
        if record != stored:
            record.write(self.run / layout.RECORD)
        shutil.rmtree(self.run / layout.FAILURES, ignore_errors=True)
        self.record, self.admitted = record, True
        self.events.step = found.step
        self.events.start_recording()

    def _take_up(self, seal: CheckpointSeal | None) -> None:
        self._logs = Logs(self.run)
        self._plan_sha256 = seal.plan_sha256 if seal else hash_file(self.run / layout.PLAN)
        chain = resume.sealed_chain(self.run, self.job.plan_id)
        self._present = {step: chain[step] for step in layout.steps_in(self.run / layout.CHECKPOINTS) if step in chain}
        if seal:
            self.newest, self.step, self.tokens, self.seconds = seal, seal.step, seal.tokens, seal.seconds
            self.peak_memory, self.execution = seal.peak_memory_bytes, seal.execution
            self.same_bits &= seal.same_bits and seal.run.environment == self.record.environment

    def begin(self, choices: Choices, execution: Json) -> None:
        if choices != self.record.choices:
            self.record = self.record.model_copy(update={"choices": choices})
            self.record.write(self.run / layout.RECORD)
        execution = execution if self.job.deterministic else execution | {"deterministic": False}
        before, self.execution, self.begun = self.execution, json.loads(json.dumps(execution)), True
        if self.newest and (changes := differences(before, self.execution)):
            self.same_bits = False
            message = f"This start differs from the last ({'; '.join(changes)}). The run sees the same batches, "
            self.events.notify("execution_changed", message + "but no longer claims the same bits.", changes=changes)
        start = {"machine": socket.gethostname(), "pid": os.getpid(), **self._host.describe()}
        start |= {"environment": self.record.environment, "execution": self.execution}
        if self.newest:
            self.events.notify("resumed", f"Resuming after step {self.step:,} of {self.job.total:,}.", **start)
        else:
            self.events.write("started", "Started.", **start)
        self.write_result("running")
        self.pace.saved()

    def log(self, step: int, update: Update, seconds: float) -> None:
        self._require_folder()
        self._logs.append(update.logs)
        self._evaluation = (self._evaluation if step == self.step else {}) | update.evaluation
        self.step = self.events.step = step
        self.tokens += update.tokens
        self.seconds += seconds
        self._host.report(step, update)

    def _require_folder(self) -> None:
        if not (self.run / layout.RECORD).exists():
            raise SealrunError(f"{self.run} was removed while the run was going. Run the same command again.")

    def seal_is_due(self) -> bool:
        if not self.sealer.busy:
            self.sealer.wait()
        if self.step in (self.job.total, *self.job.boundaries) or self.pace.seal_is_due(self.step):
            return True
        return bool(self.job.checkpoint.keep or self.job.finish_with_best) and self._improved()

    def _improved(self) -> bool:
        if not self.job.best or (value := self._evaluation.get(self.job.best[0])) is None:
            return False
        self.sealer.wait()
        metric, goal = self.job.best
        so_far = [seal.evaluation[metric] for seal in ranked(self._present.values(), self.job.best)]
        return not so_far or (value < so_far[0] if goal == "min" else value > so_far[0])

    def begin_checkpoint(self) -> Path:
        self._require_folder()
        partial = self.sealer.begin(self.step)
        self._save_began = time.monotonic()
        return partial

    def commit_checkpoint(self, partial: Path, peak_memory: int) -> None:
        self.peak_memory = max(self.peak_memory, peak_memory)
        draft = CheckpointSeal(
            plan_id=self.job.plan_id,
            step=self.step,
            previous=self.newest.sha256 if self.newest else None,
            plan_sha256=self._plan_sha256,
            files={},
            logs=self._logs.digests(),
            created=timestamp(),
            run=self.record,
            execution=self.execution,
            same_bits=self.same_bits,
            tokens=int(self.tokens),
            seconds=round(self.seconds, 6),
            peak_memory_bytes=self.peak_memory,
            evaluation={name: float(value) for name, value in self._evaluation.items()},
        )
        self.sealer.commit(partial, draft)
        self.pace.saved()

    def _sealed(self, seal: CheckpointSeal) -> None:
        self.newest = self._present[seal.step] = seal
        self.pace.seal_seconds = max(self.pace.seal_seconds, time.monotonic() - self._save_began)
        self._host.publish()
        self.prune()
        self.write_result("running")

    def prune(self, *, finished: bool = False) -> None:
        kept = retained(self.job, self._present, finished=finished)
        with self._host.reading() as in_use:
            for step in sorted(self._present.keys() - kept - in_use):
                remove_checkpoint(self.run, step)
                del self._present[step]

    def best_checkpoint(self) -> Path | None:
        """The best one that is whole, if the final model is to be the best."""
        self.sealer.wait()
        if not self.job.finish_with_best:
            return None
        for seal in ranked(resume.sealed_chain(self.run, self.job.plan_id).values(), self.job.best):
            path = layout.checkpoint_path(self.run, seal.step)
            try:
                read_checkpoint(self.run, path, self.job.plan_id, seal.step)
                return path
            except Damaged as damage:
                message = f"Step {seal.step:,} scored best, but cannot be the final model ({damage})."
                self.events.notify("best_damaged", message, damaged=seal.step)
                layout.Quarantine(self.run).take(path)
                self._present.pop(seal.step, None)
                self.same_bits = False
        return None

    def result(self, status: str, **more: Any) -> Result:
        best = ranked(list(self._present.values()), self.job.best)
        deadline = deadline_of(self.record)
        return Result(
            format=FORMAT,
            status=status,
            plan_id=self.job.plan_id,
            steps=self.step,
            total_updates=self.job.total,
            sealed_step=self.newest.step if self.newest else 0,
            tokens=int(self.tokens),
            seconds=round(self.seconds, 3),
            peak_memory_bytes=self.peak_memory,
            started=iso(self.record.started),
            finished=timestamp() if status == "completed" else None,
            deadline=iso(deadline) if deadline else None,
            best=Best(step=best[0].step, metrics=best[0].evaluation) if best else None,
            same_bits=self.same_bits,
            environment=self.record.environment,
            execution=self.execution,
            **more,
        )

    def write_result(self, status: str, **more: Any) -> Result:
        with self._results:
            self._require_folder()
            result = self.result(status, **more)
            write_json(self.run / layout.RESULT, result.to_json())
        return result

    def complete(self, part: Json, peak_memory: int) -> Result:
        """Writes the last seal, and then the result that it covers: only that makes the run complete."""
        assert self.newest and self.newest.step == self.job.total
        self._require_folder()
        self._host.flush()
        self.prune()
        self.peak_memory = max(self.peak_memory, peak_memory)
        text = json.dumps(self.result("completed").to_json() | part, indent=2, allow_nan=False) + "\n"
        result = Result.model_validate(json.loads(text))
        self.events.write("completed", f"Completed {self.step:,} updates.")
        sync(self.run / layout.EVENTS)
        names = [layout.RECORD, *(f"{layout.MODEL}/{name}" for name in entries(self.run / layout.MODEL))]
        digest = Digest(size=len(text), sha256=hashlib.sha256(text.encode()).hexdigest())
        FinalSeal(
            plan_id=self.job.plan_id,
            step=self.step,
            previous=self.newest.sha256,
            plan_sha256=self._plan_sha256,
            files=digest_files(self.run, names) | {layout.RESULT: digest},
            logs=self._logs.digests() | {layout.EVENTS: RunningDigest().read(self.run / layout.EVENTS).digest},
            checkpoints=sorted(retained(self.job, self._present, finished=True)),
        ).write(self.run / layout.SEAL)
        write_text(self.run / layout.RESULT, text)
        self.prune(finished=True)
        return result

    def refuse(self, error: InputError) -> None:
        """A run that never began leaves nothing behind, so that a corrected recipe can use its folder."""
        if self.record.choices is not None:
            self.events.write("refused", str(error))
            return
        self._host.flush()
        self.events.stop_recording()
        for name in (layout.RESULT, layout.EVENTS, layout.RECORD, layout.PLAN):
            (self.run / name).unlink(missing_ok=True)

    def release(self) -> None:
        self.sealer.close()
        with suppress(OSError):
            self._lock.close()
