"""Rehearses a plan, and says whether the full run can be expected to work and how long it will take."""

import math
import os
from dataclasses import asdict, dataclass
from itertools import accumulate
from pathlib import Path
from statistics import fmean
from typing import Any

from sealrun.errors import InputError, SealrunError
from sealrun.hosts.rendezvous import find_rendezvous
from sealrun.operations import planning, training
from sealrun.operations.starts import with_own_start
from sealrun.plans.difference import differences
from sealrun.plans.documents import Overrides
from sealrun.plans.environment import current_environment
from sealrun.plans.inputs import locate, planned_inputs
from sealrun.plans.plan import Plan
from sealrun.plans.rehearsal import Kind, cluster_workers, derive, production_workers
from sealrun.runs import layout
from sealrun.runs.interfaces import Progress, Timing, Update
from sealrun.runs.logs import read_lines
from sealrun.runs.results import read_result
from sealrun.runs.verify import verify_run
from sealrun.storage import Json, read_json, write_json

FORMAT = 1


@dataclass(frozen=True)
class Rehearsal:
    kind: Kind
    plan: Plan
    production: Plan
    workers: int


def prepare(
    path: Path,
    overrides: Overrides | None,
    kind: Kind,
    *,
    workers: int | None = None,
    on_slurm: bool = False,
    go: str | None = None,
) -> Rehearsal:
    """Plans it. It needs no `go`, but one that is given must be the production plan's."""
    saved = planning.is_saved_plan(path)
    # The rehearsal's few workers must not shrink a batch that is meant for a cluster.
    for_cluster = not saved and planning.read_recipe(path, overrides).slurm
    production = planning.plan(path, overrides, workers=None if for_cluster else workers, ask_stores=go is not None)
    production = with_own_start(production)
    if production.details.rehearsal:
        raise InputError(f"{path} is itself a rehearsal. Give the production recipe, or its saved plan.")
    if go is not None:
        training.job_of(production, go=go)
    rendezvous = find_rendezvous()
    count = cluster_workers(production) if on_slurm else rendezvous.size if rendezvous else workers or 1
    setting = {
        "environment": current_environment(production.recipe.runtime.engine),
        "slurm": on_slurm or "SLURM_JOB_ID" in os.environ,
    }
    if saved:
        planned_inputs(production)
    plan = derive(production, kind, count, setting)
    if changes := differences(_pinned(production), _pinned(plan)):
        raise InputError("\n  ".join([f"What {path} pinned has changed:", *changes]) + "\nPut it back, or plan again.")
    return Rehearsal(kind, plan, production, count)


def rehearse(rehearsal: Rehearsal, progress: Progress | None = None, **options: Any) -> Json:
    """As `training.train`, which gets `options`. A completed one has its verdict under `rehearsal`, for the leader."""
    plan, clock = rehearsal.plan, _Clock(progress or Progress())
    try:
        pause = _resume_point(rehearsal)
        result = training.train(plan, progress=clock, pause_after=pause, resume_at_once=True, **options)
    except SealrunError as error:
        kind = InputError if isinstance(error, InputError) else SealrunError
        raise kind(f"The {rehearsal.kind} run failed {_where_it_failed(plan)}.\n{error}") from error
    if (rendezvous := find_rendezvous()) and rendezvous.rank:
        return result
    timings = _all_timings(plan.folder, clock.timings)
    if result["status"] != "completed":
        return result
    if problems := _problems(rehearsal):
        raise SealrunError("\n  ".join([f"The {rehearsal.kind} run in {plan.folder} failed:", *problems]))
    return result | {"rehearsal": _verdict(rehearsal, result, timings)}


def estimate_seconds(rehearsal: Rehearsal, timings: dict[int, Timing]) -> list[float]:
    """For each stage of the full run. Only the passes and the evaluations grow with the rows that a worker has."""
    plan, full = rehearsal.plan, rehearsal.production
    workers = production_workers(full, rehearsal.workers)

    def growth(full_rows: int, rows: int) -> float:
        return math.ceil(full_rows / workers) / math.ceil(rows / rehearsal.workers)

    estimates = []
    for number, stage in enumerate(full.stages):
        steps = [step for step in sorted(timings) if locate(plan, step)[0] == number] or sorted(timings)
        own = [timings[step] for step in [step for step in steps if step > 1] or steps]  # the first one warms up
        whole, rest = divmod(stage.presentations, full.rows_per_update)
        size = whole * growth(full.rows_per_update, plan.rows_per_update) + growth(rest, plan.rows_per_update)
        estimates.append(size * fmean(t.passes for t in own) + stage.updates * fmean(t.rule for t in own))
    if full.evaluation and plan.evaluation and full.recipe.evaluation and plan.total_updates in timings:
        once = timings[plan.total_updates].evaluation * growth(full.evaluation.rows, plan.evaluation.rows)
        if (sample := full.recipe.evaluation.sample_rows) and sample < full.evaluation.rows:
            estimates[-1] += once
            once = timings[plan.total_updates].evaluation * growth(sample, plan.evaluation.rows)
        every = full.recipe.evaluation.every_steps or full.total_updates
        ends = [end // every for end in accumulate(stage.updates for stage in full.stages)]
        ends[-1] = math.ceil(full.total_updates / every)
        for number, (before, after) in enumerate(zip([0, *ends], ends, strict=False)):
            estimates[number] += (after - before) * once
    return estimates


class _Clock(Progress):
    """Passes everything on, and keeps how long each update took."""

    def __init__(self, shown: Progress) -> None:
        self.shown, self.timings = shown, dict[int, Timing]()

    def begin(self, step: int, total: int) -> None:
        self.shown.begin(step, total)

    def advance(self, step: int, update: Update, seconds: float) -> None:
        self.timings[step] = update.timing or Timing(seconds, 0.0, 0.0)
        self.shown.advance(step, update, seconds)

    def say(self, message: str) -> None:
        self.shown.say(message)

    def end(self) -> None:
        self.shown.end()


def _pinned(plan: Plan) -> Json:
    details = plan.details.model_dump(exclude={"rehearsal", "stretches"})
    return {"model": plan.model.identity, "code": plan.code} | details


def _resume_point(rehearsal: Rehearsal) -> int | None:
    """Inside the middle stage, where no boundary would have made a checkpoint anyway."""
    return len(rehearsal.plan.stages) // 2 * 2 + 1 if rehearsal.kind == "smoke" else None


def _all_timings(folder: Path, new: dict[int, Timing]) -> dict[int, Timing]:
    """They are kept beside the run, for a rehearsal that is paused or whose verdict is asked for again."""
    path = folder / layout.TIMINGS
    stored = read_json(path, newest_format=FORMAT)["updates"] if path.exists() else {}
    timings = {int(step): Timing(**timing) for step, timing in stored.items()} | new
    if new:
        write_json(path, {"format": FORMAT, "updates": {step: asdict(timing) for step, timing in timings.items()}})
    return timings


def _where_it_failed(plan: Plan) -> str:
    result = read_result(plan.folder)
    if not result or result.status != "failed" or not result.execution:
        return "before its first update"
    if result.steps == plan.total_updates:
        return "after its last update"
    return f"in stage {plan.stages[locate(plan, result.steps + 1)[0]].name}"


def _problems(rehearsal: Rehearsal) -> list[str]:
    plan, report = rehearsal.plan, verify_run(rehearsal.plan.folder)
    problems = [f"{problem.path}: {problem.kind}" for problem in report.problems]
    if len(plan.stages) > 1:
        ends = zip(plan.stages, accumulate(stage.updates for stage in plan.stages), strict=True)
        problems += [f"no checkpoint ends stage {s.name}" for s, end in ends if end not in report.checkpoints]
    if rehearsal.kind == "smoke" and not _resumes(plan):
        problems.append("it never resumed from a checkpoint")
    return problems


def _resumes(plan: Plan) -> list[int]:
    return [event["step"] for event in read_lines(plan.folder / layout.EVENTS) if event.get("kind") == "resumed"]


def _verdict(rehearsal: Rehearsal, result: Json, timings: dict[int, Timing]) -> Json:
    plan, full = rehearsal.plan, rehearsal.production
    lines = [line for line in read_lines(plan.folder / layout.METRICS) if "loss" in line]
    seconds = estimate_seconds(rehearsal, timings) if timings else None
    stages, notes = [], []
    for number, stage in enumerate(plan.stages):
        own = [line for line in lines if locate(plan, line["step"])[0] == number]
        facts = {"name": stage.name, "updates": len(own), "loss": own[-1]["loss"] if own else None}
        stages.append(facts | {"estimated_seconds": seconds[number] if seconds else None})
        if not any(line.get("grad_norm") for line in own):
            notes.append(f"Stage {stage.name} had no gradient. Its rows were dropped, or its rewards were all equal.")
    return {
        "kind": rehearsal.kind,
        "verdict": "passed",
        "production_plan_id": full.plan_id,
        "folder": str(plan.folder),
        "workers": rehearsal.workers,
        "global_batch_size": plan.global_batch_size,
        "stages": stages,
        "resumed_after": _resumes(plan),
        "production_workers": production_workers(full, rehearsal.workers),
        "estimated_seconds": sum(seconds) if seconds else None,
        "notes": notes,
    }
