"""One invocation of a run, for whoever owns the loop: our driver, or a Trainer through its callback.

Every worker makes every call, in this order:

    open, begin, then for each update log, decide and perhaps seal, then pause or finish, and close.

After an exception, call `fail` before `close`.
"""

import resource
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar, cast

from sealrun.errors import InputError, SealrunError, counted, is_out_of_memory
from sealrun.processes import memory_kills
from sealrun.runs import failures, layout
from sealrun.runs.events import Events
from sealrun.runs.grace import ALLOCATION, DEADLINE, Grace
from sealrun.runs.host import Host
from sealrun.runs.interfaces import Alone, Choices, Diverged, NotBegun, Progress, Team, Update, WorkerLost
from sealrun.runs.job import Job
from sealrun.runs.keeper import Keeper
from sealrun.runs.lock import Hold
from sealrun.runs.pace import DeadlinePassed, deadline_of, require_time_left
from sealrun.runs.results import Result
from sealrun.runs.seals import written_files
from sealrun.runs.signals import catch_signals
from sealrun.storage import Json

T = TypeVar("T")


@dataclass(frozen=True)
class Decision:
    seal: bool
    pause: str | None
    """The reason to stop here, if there is one."""


class Session:
    def __init__(
        self, job: Job, *, host: Host | None = None, team: Team | None = None, progress: Progress | None = None
    ) -> None:
        self.job, self.team, self._host = job, team or Alone(), host or Host()
        self._leads = self.team.rank == 0
        self._progress = progress if progress and self._leads else Progress()
        self.hold = Hold(job.folder)
        self._events = Events(self.hold, self._progress)
        self._keeper = Keeper(job, self._host, self.hold, self._events)
        self._cleanup = ExitStack()
        self._told_everyone: BaseException | None = None
        self.notify = self._events.notify
        self.result: Result | None = None
        self.step, self._memory_kills = 0, memory_kills()
        self.choices: Choices | None = None
        self._ending: Json = {}
        """What the result says of an end that came before the plan's."""
        self.signals = self._cleanup.enter_context(catch_signals())
        self.grace = Grace(job, self.signals, self.team, self._host if self._leads else Host())

    def lead(self, work: Callable[[], T]) -> T:
        """The leader does the work. Every worker gets its value, or its error."""
        value, problem, cause = None, None, None
        if self._leads:
            try:
                value = work()
            except Exception as error:
                cause, problem = error, failures.explain(error, self.job.folder)
        value, shared = self.team.gather((value, problem and (isinstance(problem, InputError), str(problem))))[0]
        if shared:
            self._told_everyone = cause or (InputError if shared[0] else SealrunError)(shared[1])
            raise self._told_everyone
        return cast(T, value)

    def open(self) -> None:
        """Takes the folder. Afterwards `result` is set if the run had finished; else go on from `checkpoint`."""
        self._cleanup.callback(self.hold.release)
        if self._leads:
            self._cleanup.callback(self._keeper.sealer.close)
            self._cleanup.callback(self._host.close)
        plan_ids = set(self.team.gather(self.job.plan_id))
        self.result, self.step, self.choices = self.lead(lambda: self._open(plan_ids))
        self.grace.deadline = self.lead(lambda: deadline_of(self._keeper.record))
        if self._leads:
            # The host's client may have put handlers of its own in place of ours.
            self._cleanup.enter_context(catch_signals())
        if finished := self.result:
            changes = "Its records were repaired" if self._keeper.mender.changed else "Nothing was changed"
            self._progress.say(f"{self.job.folder} is already finished. {changes}.")
            self._end(lambda: finished)
        elif not self._leads:
            self.hold.watch()
        elif failures.was_killed_for_memory(self.job.folder):
            cause = "The last start vanished, and Linux has ended a process for want of memory since it began."
            self.notify("killed_for_memory", f"{cause} If that was this run, it may happen again.{self._advice()}")

    def _open(self, plan_ids: set[str]) -> tuple[Result | None, int, Choices | None]:
        if len(plan_ids) > 1:  # under torchrun or srun, each worker plans by itself
            raise SealrunError(
                "The workers arrived at different plans, so nothing was run.\n"
                "Check that every machine sees the same recipe, inputs and stores, and run the same command again."
            )
        return self._keeper.open(), self._keeper.step, self._keeper.choices

    @property
    def checkpoint(self) -> Path | None:
        """Just after `open`, the verified checkpoint to load."""
        return layout.checkpoint_path(self.job.folder, self.step) if self.step else None

    def begin(self, choices: Choices, execution: Json) -> str | None:
        """Call it when the state is loaded. It returns a reason to pause, if one came meanwhile."""
        self.lead(lambda: self._keeper.begin(choices, execution | {"workers": self.team.size}))
        self.choices = choices
        self.grace.loading = False
        self._progress.begin(self.step, self.job.total)
        self._cleanup.callback(self._progress.end)
        self._clock = time.monotonic()
        self._watch_patience()
        reasons = self.team.gather((self._lead_reason(fresh=True) if self._leads else None) or self.signals.received)
        return self._first(reasons)

    def log(self, step: int, update: Update) -> None:
        """Records update `step`. Another call for the same step adds to it."""
        now, advanced = time.monotonic(), step != self.step
        seconds, self._clock, self.step = now - self._clock, now, step
        self.grace.updated(seconds)
        if self._leads:
            self._keeper.log(step, update, seconds)
            self._keeper.pace.updated(seconds, adds_to_last=not advanced)
            if advanced:
                self._progress.advance(step, update, seconds)

    def follow(self, names: list[str]) -> None:
        """Has the next seal cover these logs as they are now. The caller has appended to them by itself."""
        if self._leads:
            self._keeper.follow(names)

    def decide(self) -> Decision:
        """What to do after the update that was just logged. It is the same on every worker."""
        self._watch_patience()
        ours = (self._keeper.seal_is_due(), self._lead_reason()) if self._leads else (False, None)
        answers = self.team.gather((ours[0], ours[1] or self.signals.received))
        reason = self._first(reason for _, reason in answers)
        return Decision(seal=answers[0][0] or reason is not None, pause=reason)

    def _watch_patience(self) -> None:
        if not (self.job.patience and self.lead(lambda: self._keeper.is_out_of_patience)):
            return
        self._ending = {"total_updates": self.job.total, "reason": "patience"}
        if self._leads:
            stale = counted(self._keeper.standing.stale, "evaluation")
            self.notify("out_of_patience", f"Ending at step {self.step:,}, after {stale} with no new best.")
        self.stop_early()

    def _first(self, reasons: Iterable[str | None]) -> str | None:
        """After the last update nothing pauses: finishing is the quickest way out."""
        return next(filter(None, reasons), None) if self.step < self.job.total else None

    def _lead_reason(self, *, fresh: bool = False) -> str | None:
        try:
            require_time_left(self._keeper.record)
        except DeadlinePassed:
            return DEADLINE
        if reason := self._host.pause_reason():
            return reason
        # An invocation does at least one update, or a tight budget would requeue it for ever.
        if not fresh and self._keeper.pace.allocation_is_ending(self._host.upload_seconds()):
            return ALLOCATION
        return "requested" if not fresh and self.step == self.job.pause_after else None

    def seal(self, write: Callable[[Path], None]) -> None:
        """Makes a checkpoint of what `write` puts into an empty folder that all workers share."""
        self._write(write)()

    def _write(self, write: Callable[[Path], None]) -> Callable[[], None]:
        """Returns what makes a checkpoint of the files."""
        with self.grace.storing():
            partial = self.job.folder / layout.CHECKPOINTS / self.lead(lambda: self._keeper.begin_checkpoint().name)
            self.hold.require()
            write(partial)
            peak = max(self.team.gather(_peak_memory()))

        def commit() -> None:
            self.lead(lambda: self._keeper.commit_checkpoint(partial, peak))
            self.grace.has_sealed = True

        return commit

    def rescue(self, write: Callable[[Path], None]) -> None:
        """As `seal`, before all workers fail. They wait for the seal, since a launcher ends all when one exits."""
        self.seal(write)
        self.lead(self._keeper.sealer.wait)

    @contextmanager
    def spare(self, write: Callable[[Path], None]) -> Iterator[None]:
        """Writes a checkpoint ahead, and seals it only if what follows changes the state and then lacks memory."""
        commit = self._write(write)
        try:
            yield
        except Exception as error:
            is_shared = self.team.size == 1 or isinstance(error, SealrunError)
            if is_shared and is_out_of_memory(error) and not isinstance(error, NotBegun):
                commit()
                self.lead(self._keeper.sealer.wait)
            raise
        finally:
            self._keeper.sealer.abandon(SealrunError("The spare checkpoint is not needed."))

    def pause(self, reason: str) -> Result:
        """Ends the invocation. It raises if the run's deadline has passed."""
        return self._end(lambda: self._pause(reason))

    def _pause(self, reason: str) -> Result:
        self._keeper.sealer.wait()
        require_time_left(self._keeper.record)
        result = self._keeper.write_result("paused", reason=reason)
        where = f"step {result.sealed_step:,} of {self.job.total:,}"
        self.notify("paused", f"Paused at {where} ({reason}). The same command goes on from there.", reason=reason)
        return result

    def stop_early(self) -> None:
        """Makes this update the last, for a loop with a stopping rule of its own."""
        self.job = self._keeper.job = replace(self.job, plan=self.job.plan | {"total_updates": self.step})

    def best_checkpoint(self) -> Path | None:
        """The verified checkpoint to take as the final model, if that is to be the best. The last must be sealed."""
        best = self.lead(self._last_checks)
        return self.job.folder / best if best else None

    def finish(self, write: Callable[[Path | None, Path | None], Json]) -> Result:
        """`write` is as `Stepper.finish`. The last update must be sealed."""
        with self.grace.storing(), ExitStack() as staging:
            best = self.best_checkpoint()
            partial = self.lead(lambda: self._stage_model(staging))
            self.hold.require()
            part = write(self.job.folder / partial if partial else None, best)
            peak = max(self.team.gather(_peak_memory()))
            files = written_files(self.job.folder / partial) if partial and self._leads else []
        return self._end(lambda: self._keeper.complete(part | self._ending, files, peak))

    def _last_checks(self) -> str | None:
        best, sealed = self._keeper.best_checkpoint(), self._keeper.newest
        if not sealed or sealed.step != self.job.total:
            raise SealrunError(
                f"Training ended with {sealed.step if sealed else 0:,} of {self.job.total:,} planned updates sealed, "
                "so the run is not complete. Run the same command again."
            )
        return best.relative_to(self.job.folder).as_posix() if best else None

    def _stage_model(self, staging: ExitStack) -> str | None:
        if not self.job.checkpoint.save_model:
            return None
        partial = staging.enter_context(self.hold.staged(self.job.folder / layout.MODEL))
        partial.mkdir()
        return partial.name

    def _end(self, conclude: Callable[[], Result]) -> Result:
        """The other workers wait for the last upload, since a launcher ends all of us when one exits."""

        def concluded() -> Result:
            self.result = conclude()
            self._host.publish()
            self._host.flush()
            return self._settled(self.result)

        with self.grace.storing():
            self.result = self.lead(concluded)
        return self.result

    def _settled(self, result: Result) -> Result:
        if result.status == "paused":
            self._keeper.prune()
        return result.model_copy(update=self._host.settle(result))

    def interrupt(self, error: BaseException, reason: str | None = None) -> Result:
        """Pauses at the last seal, without the other workers, which may be anywhere."""
        reason = reason or self.signals.received or "SIGINT"
        # A completed run whose upload was cut off has to be started once more.
        if not (self._leads and self._keeper.admitted) or (self.result and self.result.status == "completed"):
            return Result(status="paused", plan_id=self.job.plan_id, reason=reason)
        self._keeper.sealer.abandon(error)
        if not self.result:  # or else it is the last upload that was interrupted
            self.result = self._pause(reason)
            self._host.publish()
            with self.grace.last_upload():
                self._host.flush()
        self.result = self._settled(self.result)
        return self.result

    def fail(self, error: BaseException) -> SealrunError:
        """Records a failure, and returns the error to raise. It waits for no other worker."""
        problem, keeper = failures.explain(error, self.job.folder), self._keeper
        if not self.hold.is_held:  # whatever went wrong followed from that, and there is no run to record it in
            keeper.sealer.abandon(error)
            return self.hold.lost()
        lacks_memory = is_out_of_memory(error)
        if lacks_memory:
            problem = SealrunError(f"The run is out of memory ({failures.released(error)}).{self._advice()}")
        elif isinstance(error, WorkerLost) and memory_kills() > self._memory_kills:
            problem = SealrunError(f"{error} Linux has ended a process for want of memory.{self._advice()}")
        if not self._leads:
            if lacks_memory and isinstance(error, SealrunError):  # the leader has it too
                return problem
            if error is not self._told_everyone and not isinstance(error, WorkerLost):
                failures.leave_cause(self.job.folder, self.team.rank, problem)
            return problem
        if not keeper.admitted or (self.result and self.result.status == "completed"):
            return problem
        if not isinstance(error, SealrunError) or isinstance(error, WorkerLost):
            problem = failures.first_cause(self.job.folder) or problem
        keeper.sealer.abandon(error)
        with suppress(Exception):  # the first error is the cause
            keeper.sealer.wait()
        if not keeper.begun and (isinstance(problem, InputError) or (lacks_memory and self.choices is None)):
            keeper.refuse(problem)
            return problem
        trace = {} if problem is error else {"traceback": "".join(traceback.format_exception(error))}
        self._events.write("failed", str(problem), **trace)
        cause = {"error": str(problem).encode(errors="replace").decode(), "diverged": isinstance(error, Diverged)}
        self.result = keeper.result("failed", **cause)
        with suppress(OSError, SealrunError):
            keeper.write_result("failed", **cause)
            with self.grace.last_upload():
                self._host.flush()
        return problem

    def _advice(self) -> str:
        advise = self.job.memory_advice
        pass_tokens = self.choices.pass_tokens if self.choices else None
        return "\n" + advise(self.team.size, pass_tokens, self.step == self.job.total) if advise else ""

    def close(self) -> None:
        self._cleanup.close()


def _peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
