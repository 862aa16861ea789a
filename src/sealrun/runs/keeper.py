"""The leading worker's part of a session: every write to the run's folder but the stepper's own."""

import json
import os
import re
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from sealrun.addresses import shown
from sealrun.errors import SealrunError
from sealrun.plans.difference import execution_changes
from sealrun.processes import memory_kills
from sealrun.runs import admission, extending, failures, layout, resume
from sealrun.runs.chain import each_seal, final_seal, own_checkpoint, sealed_chain
from sealrun.runs.checkpoints import Sealer, merit, ranked, remove_checkpoint, retained, set_aside, standing_after
from sealrun.runs.events import Events
from sealrun.runs.host import Host
from sealrun.runs.interfaces import Choices, Update
from sealrun.runs.job import Job
from sealrun.runs.lock import Hold
from sealrun.runs.logs import Logs, RunningDigest
from sealrun.runs.mending import Mender, needs_mending
from sealrun.runs.pace import Pace, deadline_of, iso, require_time_left
from sealrun.runs.results import Best, Result, is_completed, read_result
from sealrun.runs.seals import (
    FORMAT,
    CheckpointSeal,
    Damaged,
    FinalSeal,
    RunRecord,
    Standing,
    digest_files,
    digest_of,
)
from sealrun.runs.verify import is_pruned, model_problems, require_finished
from sealrun.storage import Json, json_text, sync, timestamp


class Keeper:
    def __init__(self, job: Job, host: Host, hold: Hold, events: Events) -> None:
        self.job, self.run, self._host, self.hold, self.events = job, job.folder, host, hold, events
        self.mender = Mender(hold, job, events.record)
        self.record = admission.first_record(job)
        self.pace = Pace(job)
        self.sealer = Sealer(hold, self._sealed)
        self.newest: CheckpointSeal | None = None
        self.step = self.tokens = self.peak_memory = 0
        self.seconds = 0.0
        self.same_bits = job.deterministic
        self.execution: Json = {}
        self.admitted = self.begun = self._wants_seal = False
        self._present: dict[int, CheckpointSeal] = {}
        self._evaluation: dict[str, float] = {}
        self.standing = Standing()
        self._results = threading.Lock()
        self._save_began = 0.0

    def open(self) -> Result | None:
        """Takes the folder and brings it to its newest whole checkpoint. A finished run gives its result."""
        admission.require_own_folder(self.job)
        self._host.open(self.events.notify, self.hold)
        if is_completed(self.run) and not extending.is_due(self.job) and not needs_mending(self.run):
            return self._finished(locked=False)
        self.hold.take()
        admission.require_own_folder(self.job)
        self._extend()
        self.mender.restore_originals()
        if is_completed(self.run):
            return self._finished(locked=True)
        found = resume.survey(self.run, self.job.plan_id)
        if self._host.restore(found.step if found.seal or (self.run / layout.RECORD).exists() else None):
            self._extend()
            if is_completed(self.run):
                return self._finished(locked=True)
            found = resume.survey(self.run, self.job.plan_id)
        self._admit(found)
        resume.roll_back(self.hold, found, self.events.notify)
        self._write_record(self.mender.settle(self.record, found.seal))
        self._take_up(found.seal)
        if not read_result(self.run):
            self.write_result("running")
        self._host.publish()
        require_time_left(self.record)
        return None

    def _extend(self) -> None:
        if extending.is_due(self.job):
            extending.hand_over(self.hold, self.job, self.events.record)

    def _finished(self, *, locked: bool) -> Result:
        result = require_finished(self.run)
        self.events.step = result.steps
        if locked and (final := final_seal(self.run)):
            self.mender.mend_finished(final)
        if record := admission.stored_record(self.job):
            self.hold.settle(record.plan_id, record.started)
        self.events.start_recording()  # its copy may yet have to catch up
        return result

    def _admit(self, found: resume.Survey) -> None:
        job, notify = self.job, self.events.notify
        stored = admission.stored_record(job)
        record = stored or (found.seal.run if found.seal else self.record)
        if record.plan_id != job.plan_id:  # the checkpoint is from before an extension
            record = next(seal.run for seal in each_seal(self.run, newest_first=True) if seal.plan_id == job.plan_id)
        record = admission.accept_deadline(job, admission.accept_environment(job, record, notify), notify)
        record = admission.accept_settings(job, record, notify)
        if found.damage and not found.seal:
            self._require_restart(list(found.damage.values()))
        if not stored and (found.seal or (self.run / layout.RECORD).exists()):
            self.hold.quarantine().take(self.run / layout.RECORD)
            notify("repaired", f"{layout.RECORD} was damaged or missing, and was written again.", path=layout.RECORD)
        self._write_record(record)
        self.hold.settle(record.plan_id, record.started)
        failures.forget(self.run)
        self.admitted = True
        self.events.step = found.step
        self.events.start_recording()

    def _require_restart(self, damage: list[Damaged]) -> None:
        if any(each.only_extra for each in damage):
            remedy = (
                "Move the extra files out of it, since a loader could pick them up, and run the same command again."
            )
        elif self.job.restart:
            return
        else:
            remedy = "Restore one from a copy, or give --restart to train from the beginning."
            if (final := final_seal(self.run)) and not model_problems(self.run, final):
                remedy = f"Its model is whole, and `sealrun export` takes it as it is. To train again: {remedy.lower()}"
        lines = [f"No checkpoint of {self.run} is whole:", *map(str, damage)]
        raise SealrunError("\n  ".join(lines) + f"\n{remedy} Nothing was moved.")

    def _write_record(self, record: RunRecord) -> None:
        self.record = record
        if record != admission.stored_record(self.job):
            self.hold.write(self.run / layout.RECORD, record.text())

    def _take_up(self, seal: CheckpointSeal | None) -> None:
        self._logs = Logs(self.hold, seal.logs if seal else (), self.events.notify)
        chain, plan = sealed_chain(self.run, self.job.plan_id), (self.run / layout.PLAN).read_bytes()
        self._plan_sha256 = digest_of(plan).sha256
        is_kept = any(each.plan and each.plan_sha256 == self._plan_sha256 for each in chain.values())
        text = plan.decode(errors="replace")
        # An earlier release wrote the whole address into its plan, and a secret there must not spread to the seals.
        is_secret = any(shown(remote) != remote for remote in re.findall(r'"remote": "(.*)"', text))
        self._plan_to_keep = None if is_kept or is_secret else text
        steps = chain.keys() & layout.steps_in(self.run / layout.CHECKPOINTS)
        self._present = {step: chain[step] for step in sorted(steps) if not is_pruned(self.run, step)}
        if seal:
            self.newest, self.step, self.tokens, self.seconds = seal, seal.step, seal.tokens, seal.seconds
            self.peak_memory, self.execution = seal.peak_memory_bytes, seal.execution
            self.standing = seal.standing
            self.same_bits &= seal.same_bits and seal.run.environment == self.record.environment

    @property
    def choices(self) -> Choices | None:
        """Those of the last start. The cut is that of the checkpoint, so a start that sealed nothing changes none."""
        last, sealed = self.record.choices, self.newest and self.newest.run.choices
        if not (last and sealed):
            return last
        return last.model_copy(update=sealed.model_dump(include={"shares", "shares_asked", "threads"}))

    def begin(self, choices: Choices, execution: Json) -> None:
        if choices != self.record.choices:
            self._write_record(self.record.model_copy(update={"choices": choices}))
        execution = execution if self.job.deterministic else execution | {"deterministic": False}
        before, self.execution, self.begun = self.execution, json.loads(json.dumps(execution)), True
        if self.newest and (changes := execution_changes(before, self.execution)):
            self.same_bits = False
            message = f"This start differs from the last ({'; '.join(changes)}). The run sees the same batches, "
            self.events.notify("execution_changed", message + "but no longer claims the same bits.", changes=changes)
        start = {"machine": socket.gethostname(), "pid": os.getpid(), "memory_kills": memory_kills()}
        start |= self._host.describe()
        start |= {"environment": self.record.environment, "execution": self.execution}
        if self.newest:
            self.events.notify("resumed", f"Resuming after step {self.step:,} of {self.job.total:,}.", **start)
        else:
            self.events.write("started", "Started.", **start)
        self.write_result("running")
        self.pace.saved()

    def log(self, step: int, update: Update, seconds: float) -> None:
        self.hold.require()
        self._logs.append(update.logs)
        self._wants_seal = update.seals
        self._evaluation = (self._evaluation if step == self.step else {}) | update.evaluation
        self.standing = standing_after(self.standing, update.evaluation, self.job.best)
        self.step = self.events.step = step
        self.tokens += update.tokens
        self.seconds += seconds
        self._host.report(step, update)

    def follow(self, names: list[str]) -> None:
        self._logs.follow(names)

    @property
    def is_out_of_patience(self) -> bool:
        return bool(self.job.patience and self.standing.stale >= self.job.patience and self.step < self.job.total)

    def seal_is_due(self) -> bool:
        if not self.sealer.busy:
            self.sealer.wait()
        if self._wants_seal or self.step in (self.job.total, *self.job.boundaries) or self.pace.seal_is_due(self.step):
            return True
        return bool(self.job.checkpoint.keep or self.job.finish_with_best) and self._improved()

    def _improved(self) -> bool:
        if not (goal := self.job.best) or goal[0] not in self._evaluation:
            return False
        self.sealer.wait()
        so_far = [merit(seal.evaluation, seal.step, goal) for seal in ranked(self._present.values(), goal)]
        return not so_far or merit(self._evaluation, self.step, goal) < so_far[0]

    def begin_checkpoint(self) -> Path:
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
            plan=self._plan_to_keep,
            standing=self.standing,
        )
        self._plan_to_keep = None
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
                remove_checkpoint(self.hold, self._present[step])
                del self._present[step]

    def best_checkpoint(self) -> Path | None:
        """The best one that is whole, if the final model is to be the best."""
        self.sealer.wait()
        if not (self.job.finish_with_best and (goal := self.job.best)):
            return None
        first = {self._present[step].evaluation.get(goal[0]): step for step in sorted(self._present, reverse=True)}
        for seal in ranked(sealed_chain(self.run, self.job.plan_id).values(), goal):
            path = layout.checkpoint_path(self.run, seal.step)
            # Runs that were begun when the earlier step won a tie have pruned the later one.
            if seal.step not in self._present and first.get(seal.evaluation[goal[0]], seal.step) < seal.step:
                continue
            try:
                own_checkpoint(self.run, self.job.plan_id, seal.step)
                return path
            except Damaged as damage:
                if damage.only_extra:
                    raise SealrunError(
                        f"Step {seal.step:,} scored best, but holds files that a loader could pick up ({damage}).\n"
                        "Move them out of it, and run the same command again."
                    ) from None
                message = f"Step {seal.step:,} scored best, but cannot be the final model ({damage})."
                self.events.notify("best_damaged", message, damaged=seal.step)
                set_aside(self.run, seal.step, self.hold.quarantine())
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
            result = self.result(status, **more)
            self.hold.write(self.run / layout.RESULT, json_text(result.to_json()))
        return result

    def complete(self, part: Json, model_files: list[str], peak_memory: int) -> Result:
        """Writes the last seal, and then the result that it covers: only that makes the run complete."""
        assert self.newest and self.newest.step == self.job.total
        self._write_record(self.record)
        self._host.flush()
        self.prune()
        self.peak_memory = max(self.peak_memory, peak_memory)
        text = json.dumps(self.result("completed").to_json() | part, indent=2, allow_nan=False) + "\n"
        result = Result.model_validate(json.loads(text))
        self.events.write("completed", f"Completed {self.step:,} updates.")
        sync(self.run / layout.EVENTS)
        names = [layout.RECORD, *(f"{layout.MODEL}/{name}" for name in model_files)]
        seal = FinalSeal(
            plan_id=self.job.plan_id,
            step=self.step,
            previous=self.newest.sha256,
            plan_sha256=self._plan_sha256,
            files=digest_files(self.run, names) | {layout.RESULT: digest_of(text.encode())},
            logs=self._logs.digests() | {layout.EVENTS: RunningDigest().read(self.run / layout.EVENTS).digest},
            checkpoints=sorted(retained(self.job, self._present, finished=True)),
            result=text,
            record=self.record.text(),
        )
        self.hold.write(self.run / layout.SEAL, seal.text())
        self.hold.write(self.run / layout.RESULT, text)
        self.prune(finished=True)
        return result

    def refuse(self, error: SealrunError) -> None:
        """A run that never began leaves nothing behind, so that a corrected recipe can use its folder."""
        if self.record.choices is not None:
            self.events.write("refused", str(error))
            return
        self._host.flush()
        self.events.stop_recording()
        with suppress(SealrunError, OSError), self.hold.scratch(self.run / "refused") as folder:
            for name in (layout.RESULT, layout.EVENTS, layout.PLAN, layout.RECORD):
                with suppress(FileNotFoundError):
                    (self.run / name).rename(folder / name)
