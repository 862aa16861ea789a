"""Starts or resumes the run of a plan."""

import gc
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from sealrun.errors import InputError
from sealrun.hosts.rendezvous import Rendezvous
from sealrun.hosts.select import choose_host
from sealrun.operations.launcher import launched_with, on_workers
from sealrun.operations.trackers import tracked
from sealrun.plans.continuation import adjustable
from sealrun.plans.engines import require_engine
from sealrun.plans.environment import current_environment, require_versions
from sealrun.plans.memory import advice_after_failure
from sealrun.plans.methods.table import spec_of
from sealrun.plans.plan import Plan
from sealrun.runs.driver import drive
from sealrun.runs.grace import Grace
from sealrun.runs.host import Host
from sealrun.runs.interfaces import Alone, Choices, Notify, Progress, Stepper
from sealrun.runs.job import Job
from sealrun.runs.signals import catch_signals
from sealrun.storage import Json
from sealrun.watchdog import watched


def train(
    plan: Plan,
    *,
    workers: int | None = None,
    restart: bool = False,
    allow_environment_change: bool = False,
    go: str | None = None,
    progress: Progress | None = None,
    pause_after: int | None = None,
    resume_at_once: bool = False,
    invoked: float | None = None,
) -> Json:
    """Returns the content of result.json, completed or paused. One worker trains in this process.

    With `resume_at_once`, the same workers go on from the checkpoint of `pause_after`, with everything loaded anew.
    The budgets count from `invoked`, which a caller takes before it plans.
    """
    job = job_of(plan, restart=restart, allow_environment_change=allow_environment_change, go=go)
    require_versions(plan.recipe.runtime.libraries)
    require_engine(plan.recipe)
    work = partial(_work, plan, replace(job, pause_after=pause_after, invoked=invoked or time.time()), resume_at_once)
    rendezvous, progress = launched_with(workers), tracked(progress or Progress(), plan)
    if workers and workers > 1 and not rendezvous:
        return on_workers(workers, work, progress, job.max_silence_seconds)
    with catch_signals():
        return work(rendezvous, progress)


def job_of(plan: Plan, *, restart: bool = False, allow_environment_change: bool = False, go: str | None = None) -> Job:
    recipe, runtime = plan.recipe, plan.recipe.runtime
    if go is None and runtime.require_go:
        raise InputError("runtime.require_go is true. Review the plan with --dry-run, then give its id as --go.")
    if go is not None and go != plan.plan_id:
        raise InputError(
            f"--go is {go}, which is not this plan's id: the recipe or its inputs may have changed since.\n"
            "Review the plan with --dry-run, and give its whole id."
        )
    return Job(
        plan=plan.to_json(),
        folder=plan.folder,
        environment=current_environment(runtime.engine),
        checkpoint=recipe.checkpoint,
        max_invocation_seconds=runtime.max_invocation_seconds,
        max_wall_seconds=runtime.max_wall_seconds,
        max_stop_seconds=runtime.max_stop_seconds,
        max_silence_seconds=runtime.max_silence_seconds,
        best=spec_of(recipe).goal if recipe.evaluation else None,
        finish_with_best=recipe.evaluation is not None and recipe.evaluation.final_model == "best",
        patience=recipe.evaluation.patience if recipe.evaluation else None,
        settings=adjustable(recipe),
        deterministic=runtime.deterministic,
        restart=restart,
        allow_environment_change=allow_environment_change,
        evaluated_every=(recipe.evaluation.every_steps or plan.total_updates) if recipe.evaluation else None,
        memory_advice=partial(advice_after_failure, recipe),
    )


def _work(plan: Plan, job: Job, resume_at_once: bool, rendezvous: Rendezvous | None, progress: Progress) -> Json:
    from sealrun.training.machine import deterministic
    from sealrun.training.workers import joined

    repeats, use_cpu = plan.recipe.runtime.deterministic, plan.recipe.training.use_cpu
    with deterministic(enabled=repeats), catch_signals() as signals, ExitStack() as stack:
        with watched(Grace(job, signals, Alone(), Host()).overdue):  # the others may never come
            team = stack.enter_context(joined(rendezvous, use_cpu=use_cpu))

        def make_stepper(choices: Choices | None, notify: Notify) -> Stepper:
            from sealrun.training.stepper import Training

            return Training(plan, team, choices, notify)

        def start() -> Json:
            if plan.recipe.runtime.engine == "sealrun":
                return drive(job, make_stepper, host=choose_host(job), team=team, progress=progress)
            from sealrun.integrations.engine import drive_trl

            return drive_trl(job, plan, host=choose_host(job), workers=team, progress=progress)

        result = start()
        if resume_at_once and result.get("reason") == "requested":
            gc.collect()  # or the first model would count towards the peak memory
            result = start()
        return result
