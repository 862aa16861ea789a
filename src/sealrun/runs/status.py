"""Where a run stands, read from its folder without changing it."""

import math
from collections.abc import Iterable
from pathlib import Path

from sealrun.runs import layout
from sealrun.runs.lock import is_live
from sealrun.runs.logs import last_lines, read_lines
from sealrun.runs.results import Result, read_result
from sealrun.settings import Section
from sealrun.storage import Json, read_json


class StageStatus(Section):
    name: str
    tier: str | None
    updates: int
    done: int


class Status(Result):
    """The result, brought up to date. A run that says "running" and has no process is "interrupted"."""

    run: str
    loss: float | None
    seconds_left: float | None
    stages: list[StageStatus]
    checkpoints: list[int]
    starts: int
    copy_problem: str | None
    events: list[Json]
    slurm: Json | None = None


def run_status(folder: Path, *, planned: Json | None = None) -> Status:
    """`planned` stands in for plan.json while a submitted run has not started."""
    started = not planned or (folder / layout.PLAN).exists()
    if started:
        layout.require_run(folder)
    plan = read_json(folder / layout.PLAN) if started else planned or {}
    live, plan_id = is_live(folder), plan.get("plan_id", "")
    result = read_result(folder) or Result(status="running" if started else "submitted", plan_id=plan_id)
    status, outdated = result.status, set()
    if status != "completed" and live:
        status, outdated = "running", {"error", "reason"}
    elif status == "running":
        status = "interrupted"
    lines = [line for line in last_lines(folder / layout.METRICS) if isinstance(line.get("step"), int)]
    steps = max([result.steps, *(line["step"] for line in lines)])
    total = plan.get("total_updates", 0)
    events = list(read_lines(folder / layout.EVENTS))
    now = {
        "status": status,
        "run": str(folder),
        "plan_id": plan_id,
        "steps": steps,
        "total_updates": total,
        "loss": next((line["loss"] for line in reversed(lines) if _has_loss(line)), None),
        "seconds_left": round(result.seconds / result.steps * (total - steps), 1) if result.steps else None,
        "stages": _stages(plan, steps),
        "checkpoints": layout.steps_in(folder / layout.CHECKPOINTS),
        "starts": sum(event.get("kind") in {"started", "resumed"} for event in events),
        "copy_problem": copy_problem(events),
        "events": [{key: event.get(key) for key in ("time", "kind", "step", "message")} for event in events[-5:]],
    }
    return Status.model_validate(result.model_dump(exclude_unset=True, exclude=outdated) | now)


def copy_problem(events: Iterable[Json]) -> str | None:
    """Why the run's copy is behind, if the last word on it was bad."""
    copies = [event for event in events if event.get("kind") in {"copy_failed", "copy_recovered"}]
    return copies[-1].get("message") if copies and copies[-1]["kind"] == "copy_failed" else None


def _has_loss(line: Json) -> bool:
    """A damaged log may hold anything."""
    return type(line.get("loss")) in (int, float) and math.isfinite(line["loss"])


def _stages(plan: Json, steps: int) -> list[StageStatus]:
    stages = []
    for stage in plan.get("stages", []):
        done = min(steps, stage["updates"])
        stages.append(StageStatus(name=stage["name"], tier=stage.get("tier"), updates=stage["updates"], done=done))
        steps -= done
    return stages
