"""Where a run stands, read from its folder without changing it."""

from collections.abc import Iterable
from pathlib import Path

from sealrun.runs import layout
from sealrun.runs.lock import is_live
from sealrun.runs.logs import last_lines, read_lines
from sealrun.runs.verify import stored_result
from sealrun.storage import Json, read_json


def run_status(folder: Path, *, planned: Json | None = None) -> Json:
    """result.json, brought up to date. A run that says "running" and has no process is "interrupted".

    `planned` stands in for plan.json while a submitted run has not started.
    """
    started = not planned or (folder / layout.PLAN).exists()
    if started:
        layout.require_run(folder)
    plan = read_json(folder / layout.PLAN) if started else planned or {}
    live, result = is_live(folder), stored_result(folder)
    status = result.get("status", "running" if started else "submitted")
    if status != "completed" and live:
        status, result = "running", {key: value for key, value in result.items() if key not in ("error", "reason")}
    elif status == "running":
        status = "interrupted"
    lines = [line for line in last_lines(folder / layout.METRICS) if isinstance(line.get("step"), int)]
    steps = max([result.get("steps", 0), *(line["step"] for line in lines)])
    total, timed = plan.get("total_updates", 0), result.get("steps")
    events = list(read_lines(folder / layout.EVENTS))
    return result | {
        "status": status,
        "run": str(folder),
        "plan_id": plan.get("plan_id"),
        "steps": steps,
        "total_updates": total,
        "loss": next((line["loss"] for line in reversed(lines) if "loss" in line), None),
        "seconds_left": round(result.get("seconds", 0) / timed * (total - steps), 1) if timed else None,
        "stages": _stages(plan, steps),
        "checkpoints": layout.steps_in(folder / layout.CHECKPOINTS),
        "starts": sum(event.get("kind") in {"started", "resumed"} for event in events),
        "copy_problem": copy_problem(events),
        "events": [{key: event.get(key) for key in ("time", "kind", "step", "message")} for event in events[-5:]],
    }


def copy_problem(events: Iterable[Json]) -> str | None:
    """Why the run's copy is behind, if the last word on it was bad."""
    copies = [event for event in events if event.get("kind") in {"copy_failed", "copy_recovered"}]
    return copies[-1].get("message") if copies and copies[-1]["kind"] == "copy_failed" else None


def _stages(plan: Json, steps: int) -> list[Json]:
    stages = []
    for stage in plan.get("stages", []):
        done = min(steps, stage["updates"])
        stages.append({"name": stage["name"], "tier": stage.get("tier"), "updates": stage["updates"], "done": done})
        steps -= done
    return stages
