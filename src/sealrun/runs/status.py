"""Where a run stands, read from its folder without changing it."""

import json
from collections.abc import Container, Iterable
from pathlib import Path

from pydantic import Field

from sealrun.addresses import scrubbed
from sealrun.runs import layout
from sealrun.runs.chain import final_seal
from sealrun.runs.lock import is_live
from sealrun.runs.logs import is_measure, is_step, last_lines, read_events
from sealrun.runs.originals import known_plan, owner
from sealrun.runs.results import Result, read_result
from sealrun.settings import Section
from sealrun.storage import Json

ENDED_EARLY = "evaluation.patience ended it early, since its evaluations had stopped improving"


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
    extends: list[Json] = []
    """The plan_id of each shorter plan that the run had before, and its last step."""
    starts: int
    copy_problem: str | None
    events: list[Json]
    slurm: Json | None = None
    lead: dict[str, float] = Field(default={}, exclude=True)
    """The last value of the metric that tells how the training goes, under its name."""

    @property
    def ended_early(self) -> bool:
        return self.status == "completed" and self.reason == "patience"


def leading(names: Container[str]) -> str:
    """The metric that tells how the training goes. Beside a reward, the loss stays near zero and tells nothing."""
    return "reward" if "reward" in names else "loss"


def run_status(folder: Path, *, planned: Json | None = None) -> Status:
    """`planned` stands in for plan.json while a submitted run has not started."""
    started = not planned or layout.is_run(folder)
    if started:
        layout.require_run(folder)
    plan = known_plan(folder) if started else planned or {}
    live, plan_id = is_live(folder), plan.get("plan_id") or owner(folder) or ""
    result = (
        read_result(folder)
        or _sealed_result(folder)
        or Result(status="running" if started else "submitted", plan_id=plan_id)
    )
    status, outdated = result.status, set()
    if status != "completed" and live:
        status, outdated = "running", {"error", "reason"}
    elif status == "running":
        status = "interrupted"
    lines = [line for line in last_lines(folder / layout.METRICS) if is_step(line.get("step"))]
    steps = max([result.steps, *(line["step"] for line in lines)])
    total = plan.get("total_updates", result.total_updates)
    events = events_to_show(folder, plan)
    latest = {name: value for line in lines for name, value in line.items() if is_measure(value)}
    lead = leading({name for line in lines for name in line})
    left = 0 if status == "completed" else max(total - steps, 0)
    now = {
        "status": status,
        "run": str(folder),
        "plan_id": plan_id,
        "steps": steps,
        "total_updates": total,
        "loss": latest.get("loss"),
        "lead": {lead: latest[lead]} if lead in latest else {},
        "seconds_left": round(result.seconds / result.steps * left, 1) if result.steps else None,
        "stages": _stages(plan, steps),
        "checkpoints": layout.steps_in(folder / layout.CHECKPOINTS),
        "starts": sum(event.get("kind") in {"started", "resumed"} for event in events),
        "copy_problem": copy_problem(events),
        "events": [{key: event.get(key) for key in ("time", "kind", "step", "message")} for event in events[-5:]],
    }
    if extends := plan.get("extends"):
        now["extends"] = [{key: earlier[key] for key in ("plan_id", "step")} for earlier in extends]
    now |= {"error": scrubbed(result.error, _remote(plan))} if result.error and "error" not in outdated else {}
    return Status.model_validate(result.model_dump(exclude_unset=True, exclude=outdated | {"slurm"}) | now)


def events_to_show(folder: Path, plan: Json) -> list[Json]:
    """Those of an earlier release may quote the whole of checkpoint.remote, which its plan then holds."""
    events = read_events(folder)
    messages = scrubbed([event["message"] for event in events], _remote(plan))
    return [event | {"message": message} for event, message in zip(events, messages, strict=True)]


def _remote(plan: Json) -> str | None:
    remote: str | None = plan.get("recipe", {}).get("checkpoint", {}).get("remote")
    return remote


def _sealed_result(folder: Path) -> Result | None:
    final = final_seal(folder)
    return Result.model_validate(json.loads(final.result)) if final and final.result else None


def copy_problem(events: Iterable[Json]) -> str | None:
    """Why the run's copy is behind, if the last word on it was bad."""
    copies = [event for event in events if event.get("kind") in ("copy_failed", "copy_recovered")]
    return copies[-1].get("message") if copies and copies[-1]["kind"] == "copy_failed" else None


def _stages(plan: Json, steps: int) -> list[StageStatus]:
    stages = []
    for stage in plan.get("stages", []):
        done = min(steps, stage["updates"])
        stages.append(StageStatus(name=stage["name"], tier=stage.get("tier"), updates=stage["updates"], done=done))
        steps -= done
    return stages
