"""`sealrun.SealCallback`: seals, pauses and resumes for somebody's own Trainer."""

import math
import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any, cast

import psutil
from pydantic import Field
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import SaveStrategy, TrainOutput

from sealrun.errors import InputError, SealrunError, Stopped, exit_status
from sealrun.hosts.scripts import require_submitted
from sealrun.hosts.select import choose_host
from sealrun.hosts.trials import in_trial
from sealrun.integrations.appended import Appended, File
from sealrun.integrations.script import Script, link_checkpoints, load_finished, unsealed
from sealrun.integrations.script_plan import script_plan
from sealrun.integrations.script_state import ScriptState
from sealrun.plans.cluster import CheckpointSettings, Remote
from sealrun.plans.documents import validate
from sealrun.runs import layout
from sealrun.runs.interfaces import Progress
from sealrun.runs.job import Goal, Job
from sealrun.runs.session import Session
from sealrun.settings import Positive, Section
from sealrun.training.workers import Workers
from sealrun.watchdog import watched

_REFUSED = {
    "save_only_model": "a checkpoint without the optimizer cannot be resumed",
    "save_on_each_node": "all ranks must share one output_dir",
    "auto_find_batch_size": "the batch and the number of updates must be fixed before the first one",
    "enable_jit_checkpoint": "it does the same job, and both would take SIGTERM",
}
_SPELLINGS = {
    "--restart": "SealCallback restart=True",
    "--allow-environment-change": "SealCallback allow_environment_change=True",
    "checkpoint.remote": "remote",
    "runtime.max_": "max_",
}
"""What a script calls the flags and the keys that a run's messages name."""


class _Settings(Section):
    remote: Remote | None = Field(repr=False)
    max_invocation_seconds: Positive | None
    max_wall_seconds: Positive | None
    max_stop_seconds: Positive | None


class SealCallback(TrainerCallback):  # type: ignore[misc]
    """Makes `trainer.train()` seal each checkpoint, pause on signals, and resume from the newest whole checkpoint.

        sealrun.SealCallback(trainer)
        trainer.train()

    It takes the trainer and attaches itself, because a Trainer has loaded its checkpoint before it calls any callback.
    The run is kept in `folder`, below `output_dir`. A pause raises SystemExit(75).
    `restart` and `allow_environment_change` are as the flags of `sealrun train`. `remote` is as a recipe's
    `checkpoint.remote`, and the three limits are as its `runtime` keys.
    `appends` names files that the script appends to: a resume cuts them back to its checkpoint.
    `state` is a dict, or an object with `state_dict` and `load_state_dict`: a resume puts it back in place.
    With `determined=False`, a trial's metrics, checkpoints and preemption stay the script's business.
    """

    _has_paused = False
    """Whether this process has outlived a pause. Until then, an invocation began when the process did."""

    def __init__(
        self,
        trainer: Any = None,
        *,
        restart: bool = False,
        allow_environment_change: bool = False,
        remote: str | os.PathLike[str] | None = None,
        max_invocation_seconds: float | None = None,
        max_wall_seconds: float | None = None,
        max_stop_seconds: float | None = None,
        appends: File | Iterable[File] = (),
        state: Any = None,
        determined: bool = True,
    ) -> None:
        if not isinstance(trainer, Trainer):
            raise InputError(
                "SealCallback needs the trainer, to verify a checkpoint before that loads it.\n"
                "Leave it out of `callbacks`, and call `sealrun.SealCallback(trainer)` before `trainer.train()`."
            )
        self.folder = Path(trainer.args.output_dir).absolute() / layout.BELOW_TRAINER
        self._trainer, self._restart, self._allow_change = trainer, restart, allow_environment_change
        given = {
            "remote": os.fspath(remote) if isinstance(remote, os.PathLike) else remote,
            "max_invocation_seconds": max_invocation_seconds,
            "max_wall_seconds": max_wall_seconds,
            "max_stop_seconds": max_stop_seconds,
        }
        self._settings = validate(_Settings, given, Path("SealCallback"))
        is_one = hasattr(appends, "write") or isinstance(appends, str) or not isinstance(appends, Iterable)
        self._appends: list[Any] = [appends] if is_one else list(cast(Iterable[File], appends))
        self._state = ScriptState(state, trainer.args.process_index, trainer.args.world_size)
        self._determined = determined
        trainer.train = self._train

    def _train(self, resume_from_checkpoint: Any = None, trial: Any = None, *more: Any, **options: Any) -> Any:
        trainer, args = self._trainer, self._trainer.args
        self._check(resume_from_checkpoint, trial)
        team = Workers(args.device, args.process_index, args.world_size)
        appended = Appended(self._appends, self.folder, team)
        job, names = self._job(appended), {type(each).__name__ for each in trainer.callback_handler.callbacks}
        serves_trial = self._determined and in_trial() and "DetCallback" not in names
        with _spelled():
            session = Session(job, host=choose_host(job, determined=serves_trial), team=team, progress=_Messages())
        with closing(session), _spelled(), _recorded(session), _stopping(session, serves_trial):
            session.open()
            if session.result:
                appended.bring_back(session)
                load_finished(trainer, self.folder / layout.MODEL)
                self._state.load(self.folder / layout.MODEL)
                link_checkpoints(session)
            else:
                with _own_saving(args):
                    script = Script(trainer, session, appended, self._state)
                    script.run(lambda checkpoint: type(trainer).train(trainer, checkpoint, None, *more, **options))
        if not (result := session.result) or result.status != "completed":
            SealCallback._has_paused = True
            raise SystemExit(exit_status(result.to_json() if result else {"status": "paused"}))
        if best := result.best:
            trainer.state.best_global_step = best.step
            trainer.state.best_model_checkpoint = str(layout.checkpoint_path(self.folder, best.step))
        metrics = result.to_json()["trainer_metrics"]
        return TrainOutput(result.steps, metrics.get("train_loss", math.nan), dict(metrics))

    def _check(self, resume: Any, trial: Any) -> None:
        output = self.folder.parent
        require_submitted(output)
        for name, reason in _REFUSED.items():
            if getattr(self._trainer.args, name, False):
                raise InputError(f"SealCallback cannot work with {name}: {reason}. Turn it off.")
        if trial is not None:
            raise InputError("SealCallback cannot follow hyperparameter_search. Give each trial a Trainer of its own.")
        if isinstance(resume, str | Path) and not Path(resume).resolve().is_relative_to(output.resolve()):
            raise InputError(
                f"resume_from_checkpoint is {resume}, which no seal of {output} covers.\n"
                "Leave it out: SealCallback finds the checkpoint. To start from those weights, load them as the model."
            )
        if not layout.is_run(self.folder) and (found := unsealed(output)):
            raise InputError(
                f"{output} holds {found[-1].name}, which was written without SealCallback and cannot be verified.\n"
                "Choose a new output_dir. To start from those weights, load them as the model."
            )

    def _job(self, appended: Appended) -> Job:
        args, plan = self._trainer.args, script_plan(self._trainer)
        best: Goal | None = None
        if metric := args.metric_for_best_model:
            best = "eval_" + metric.removeprefix("eval_"), "max" if args.greater_is_better else "min"
        keep = max(args.save_total_limit or 0, 0) or sys.maxsize
        settings = self._settings
        # The deadline counts from `invoked`, which is now: this process may be a notebook's, and days old.
        if (budget := settings.max_invocation_seconds) and not SealCallback._has_paused:
            budget = max(budget - (time.time() - psutil.Process().create_time()), 0.0)
        return Job(
            plan=plan,
            folder=self.folder,
            environment=plan["environment"],
            checkpoint=CheckpointSettings(every_seconds=None, keep=keep, remote=settings.remote),
            max_invocation_seconds=budget,
            max_wall_seconds=settings.max_wall_seconds,
            max_stop_seconds=settings.max_stop_seconds,
            appended=appended.paths,
            best=best,
            finish_with_best=args.load_best_model_at_end,
            restart=self._restart,
            allow_environment_change=self._allow_change,
        )


class _Messages(Progress):
    def say(self, message: str) -> None:
        print(f"sealrun: {_in_scripts_words(message)}", file=sys.stderr, flush=True)


def _in_scripts_words(message: str) -> str:
    for ours, theirs in _SPELLINGS.items():
        message = message.replace(ours, theirs)
    return message


@contextmanager
def _own_saving(args: Any) -> Iterator[None]:
    """The Trainer would prune before the newer checkpoint is sealed, and its "best" strategy would veto our saves."""
    limit, strategy = args.save_total_limit, args.save_strategy
    args.save_total_limit, args.save_strategy = None, SaveStrategy.NO if strategy == SaveStrategy.BEST else strategy
    try:
        yield
    finally:
        args.save_total_limit, args.save_strategy = limit, strategy


@contextmanager
def _recorded(session: Session) -> Iterator[None]:
    """Records how training broke off. The script's own exceptions reach it as they are."""
    try:
        try:
            yield
        except (KeyboardInterrupt, Stopped) as stop:
            session.result = session.interrupt(stop, stop.reason if isinstance(stop, Stopped) else None)
    except Exception as error:
        problem = session.fail(error)
        if not (session.hold.is_held or isinstance(error, SealrunError)):
            raise problem from error
        raise


def _stopping(session: Session, serves_trial: bool) -> AbstractContextManager[None]:
    """Breaks off an update that outlasts a stop, but only for a script whose time is limited."""
    job = session.job
    limits = job.max_invocation_seconds, job.max_wall_seconds, job.max_stop_seconds
    return watched(session.grace.overdue) if serves_trial or limits != (None, None, None) else nullcontext()


@contextmanager
def _spelled() -> Iterator[None]:
    try:
        yield
    except SealrunError as error:
        error.args = (_in_scripts_words(str(error)),)
        raise
