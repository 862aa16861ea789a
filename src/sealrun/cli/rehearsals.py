"""How the verdict of `train --smoke` or `train --canary` is printed."""

from collections.abc import Iterator
from datetime import timedelta

from sealrun.cli.output import table
from sealrun.errors import counted
from sealrun.storage import Json


def describe_verdict(result: Json) -> Iterator[str]:
    verdict = result["rehearsal"]
    stages, resumes = verdict["stages"], ", ".join(map(str, verdict["resumed_after"]))
    yield f"{verdict['kind']} passed, for plan {verdict['production_plan_id']}"
    memory = f"{result['peak_memory_bytes'] / 2**30:,.2f} GiB a worker"
    if on_device := result.get("peak_device_memory_bytes"):
        memory += f", and {on_device / 2**30:,.2f} GiB on its GPU"
    ran = f"{counted(result['steps'], 'update')} in {counted(len(stages), 'stage')}"
    facts = {
        "ran": f"{ran}, with a batch of {verdict['global_batch_size']:,} on {counted(verdict['workers'], 'worker')}",
        "checkpoints": "all verify" + (f"; resumed after update {resumes}" if resumes else ""),
        "peak memory": memory,
        "full run": f"{_time(verdict['estimated_seconds'])} on {counted(verdict['production_workers'], 'worker')} "
        "like these, plus loading and checkpoints",
        "folder": verdict["folder"],
    }
    yield from (f"  {name:<13}{value}" for name, value in facts.items())
    if len(stages) > 1:
        rows = [[stage["name"], f"{stage['loss']:.4f}", _time(stage["estimated_seconds"])] for stage in stages]
        yield from ["", *table(["stage", "loss", "full run"], rows)]
    yield from (f"note: {note}" for note in verdict["notes"])


def _time(seconds: float | None) -> str:
    return "an unknown time" if seconds is None else f"about {timedelta(seconds=max(round(seconds), 1))}"
