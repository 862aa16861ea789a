"""`sealrun status`."""

import os
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sealrun.cli.output import JsonFlag, printable, say, show, table
from sealrun.errors import InputError

if TYPE_CHECKING:
    from sealrun.reports.overview import Overview
    from sealrun.runs.status import Status

commands = typer.Typer()
_OUT_OF_MEMORY = "too little: give the job more (--mem in slurm.options), or see `sealrun inspect` for what takes less"


@commands.command()
def status(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="A run, several runs, or a folder of them.")],
    as_json: JsonFlag = False,
) -> None:
    """Show where a run stands, or several runs in one table."""
    from sealrun.hosts.slurm import status_with_job
    from sealrun.reports.overview import is_one_run, read_overview

    if is_one_run(runs):
        found = status_with_job(runs[0])
        show(found.to_json(), as_json, lambda _: _describe_status(found))
    else:
        overview = read_overview(runs, thorough=False)
        show(overview.to_json(), as_json, lambda _: _describe_overview(overview))
        require_paths(runs)


def require_paths(paths: list[Path]) -> None:
    """A misspelt path does not hide the other runs, so it fails the command only after they have been shown."""
    if absent := [str(path) for path in paths if not os.path.lexists(path)]:
        say(f"error: there is nothing at {', '.join(absent)}. Check the path.")
        raise typer.Exit(InputError.exit_status)


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(min(seconds, 1e13))))


def _describe_status(status: "Status") -> Iterator[str]:
    from sealrun.runs.status import ENDED_EARLY

    state = status.status
    yield f"{status.run}: {state}, {status.steps:,} of {status.total_updates:,} updates"
    numbers = status.lead | status.metrics
    best, left, job = status.best, status.seconds_left, status.slurm
    deterministic = status.execution.get("deterministic", True)
    why_not_same = "see events.jsonl for what changed" if deterministic else "runtime.deterministic is false"
    facts = {
        "plan": status.plan_id,
        "extends": ", ".join(f"{each['plan_id'][:12]} after step {each['step']:,}" for each in status.extends),
        "slurm job": job and f"{job['id']} ({job['state']})",
        "memory": job and job["state"] == "OUT_OF_MEMORY" and _OUT_OF_MEMORY,
        "cause": ENDED_EARLY if status.ended_early else status.error or status.reason,
        "metrics": ", ".join(f"{name} {value:.4g}" for name, value in numbers.items() if isinstance(value, float)),
        "time": status.seconds and _duration(status.seconds) + (f", about {_duration(left)} left" if left else ""),
        "deadline": state != "completed" and status.deadline,
        "remote": status.copy_problem,
        "starts": status.starts,
        "checkpoints": ", ".join(f"step {step}" for step in status.checkpoints) or "none",
        "best": best and f"step {best.step:,}",
        "model": best and status.model_step and f"of step {status.model_step:,}",
        "weights": status.weights_sha256,
        "same bits": status.same_bits is False and f"not claimed: {why_not_same}",
    }
    yield from (f"  {name:<12}{value}" for name, value in facts.items() if value)
    if len(status.stages) > 1:
        rows = [(s.name, s.tier or "", f"{s.done:,} of {s.updates:,}") for s in status.stages]
        yield from ["", *table(["stage", "tier", "updates"], rows)]
    if state != "completed" and status.events:
        yield from ["", *(f"{event['time']}  {event['message']}".splitlines()[0] for event in status.events)]
    if state in {"paused", "interrupted"} and not (job and job["queued"]):
        yield f"\nThe command that started it goes on after step {max(status.checkpoints, default=0):,}."


def _describe_overview(found: "Overview") -> Iterator[str]:
    from sealrun.reports.overview_table import counts, damage, overview_table, remarks, unlike

    shown = overview_table(found)
    yield from table(shown.header, ([printable(" ".join(cell.split())) for cell in row] for row in shown.rows))
    yield from ["", f"{counts(found)}.", *shown.notes]
    yield from filter(None, [unlike(found.yardsticks.legend), *remarks(found), damage(found)])
