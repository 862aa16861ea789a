"""The page of one run: its curves, stages, interruptions and provenance."""

import re
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any

from sealrun.addresses import shown
from sealrun.plans.difference import flatten
from sealrun.reports.charts import COLOURS, line_chart, thinned
from sealrun.reports.curves import HELD_OUT, Curves, chart_groups, held_out_measures, last, read_curves
from sealrun.reports.page import (
    Block,
    code,
    duration,
    facts,
    folded,
    notice,
    page,
    paragraph,
    section,
    side_by_side,
    table,
    tiles,
)
from sealrun.reports.samples import samples, samples_title
from sealrun.runs import layout
from sealrun.runs.originals import known_plan
from sealrun.runs.status import ENDED_EARLY, Status, events_to_show, leading, run_status
from sealrun.runs.verify import Verification
from sealrun.storage import Json

_ENDS = {"paused", "failed", "completed"}
_MOST_EVENTS = 500
_MOST_HELD_OUT = 3


def run_page(folder: Path, verified: Verification) -> str:
    status, plan = run_status(folder), known_plan(folder)
    events, curves = events_to_show(folder, plan), read_curves(folder)
    ends = list(accumulate(stage.updates for stage in status.stages))
    spans = [(stage.name, end - stage.updates, end) for stage, end in zip(status.stages, ends, strict=True)]
    restarts = [event.get("step", 0) for event in events if event.get("kind") in ("started", "resumed")][1:]
    return page(
        "Run",
        folder.resolve().name,
        _headline(status, curves, len(restarts)),
        *_notices(verified, status),
        section("Curves", *_charts(curves, restarts, spans if len(spans) > 1 else [])),
        section(samples_title(plan), *samples(folder, plan)),
        section("Stages", _stages(plan, status, curves, spans)) if len(spans) > 1 else None,
        section("Interruptions and events", *_events(events)),
        section("Provenance", *_provenance(plan, status)),
    )


def _headline(status: Status, curves: Curves, restarts: int) -> Block:
    """The held-out figures are those of the final model, and until there is one, the latest."""
    held_out = status.metrics or {name: last(curves, name) for name in curves}
    names = held_out_measures(held_out)[:_MOST_HELD_OUT]
    return tiles(
        {
            "Status": status.status,
            "Updates": f"{status.steps:,} of {status.total_updates:,}",
            **{f"Last {name}": value for name, value in status.lead.items()},
            **{_held_out(name): held_out[name] for name in names},
            "Tokens": status.tokens or None,
            "Training time": duration(status.seconds),
            "Restarts": restarts,
        }
    )


def _held_out(name: str) -> str:
    return f"Held-out {name.removeprefix(HELD_OUT)}"


def _notices(verified: Verification, status: Status) -> Iterator[Block]:
    if problems := list(map(str, verified.problems)):
        yield notice("\n".join(["The run does not match its seals, so this page may mislead:", *problems]), "bad")
    elif verified.seals and not verified.losses:
        yield notice(f"The run matches its seals, up to update {verified.steps:,}.", "good")
    if lost := [f"{loss.path}: {loss.detail}." for loss in verified.losses]:
        yield notice("\n".join(["The run has recorded damage that it could not repair:", *lost]))
    if status.ended_early:
        yield notice(f"The run is complete: {ENDED_EARLY}.", "good")
    if error := status.error:
        yield notice(error, "bad")
    if status.same_bits is False:
        cause = "The way of running changed between starts, or runtime.deterministic was false"
        yield notice(f"{cause}, so an unbroken run could end with other bits.")


def _charts(curves: Curves, restarts: list[int], spans: list[tuple[str, int, int]]) -> Iterator[Block]:
    charts, groups = [], chart_groups(curves)
    zero = [title for title, names in list(groups.items())[1:] if not any(any(curves[n].values()) for n in names)]
    for title, names in groups.items():
        if title in zero:
            continue
        for start in range(0, len(names), len(COLOURS)):  # no two lines of a chart have one colour
            lines = [
                thinned(re.sub(f"^{re.escape(title)}[/.]", "", name), list(curves[name]), list(curves[name].values()))
                for name in names[start : start + len(COLOURS)]
            ]
            charts.append(line_chart(title, "update", lines, marks=sorted(set(restarts)), spans=spans))
    if restarts and curves:
        yield paragraph("A dashed line marks an update from which the run was started again.")
    yield side_by_side(*charts) or paragraph("Nothing has been logged yet.")
    if zero:
        yield paragraph(f"Always 0, and so not drawn: {', '.join(zero)}.")


def _stages(plan: Json, status: Status, curves: Curves, spans: list[tuple[str, int, int]]) -> Block:
    lead = leading(curves)
    held_out = held_out_measures(curves)[:_MOST_HELD_OUT]

    def within(name: str, start: int, end: int) -> float | None:
        return next((value for step, value in reversed(curves.get(name, {}).items()) if start < step <= end), None)

    rows = [
        {
            "Stage": name,
            "Tier": stage.tier,
            "Updates": f"{start + 1:,} to {end:,}",
            "Done": f"{stage.done:,} of {stage.updates:,}",
            "Rows": planned.get("rows"),
            "Presentations": planned.get("presentations"),
            "Audio hours": planned.get("audio_hours"),
            f"Last {lead}": within(lead, start, end),
            **{_held_out(metric): within(metric, start, end) for metric in held_out},
            "Checkpoint": end in status.checkpoints,
        }
        for stage, planned, (name, start, end) in zip(status.stages, plan["stages"], spans, strict=True)
    ]
    header = [name for name in rows[0] if any(row[name] is not None for row in rows)]
    return table(header, ([row[name] for name in header] for row in rows))


def _events(events: list[Json]) -> Iterator[Block]:
    rows: list[list[Any]] = []
    under_way = False
    for event in events:
        kind, starts = event.get("kind"), event.get("kind") in ("started", "resumed")
        if starts and under_way:  # a process that is killed cannot say so
            rows.append([None, None, "killed", "The start before this one ended without a word."])
        under_way = starts or (under_way and kind not in _ENDS)
        job = f", Slurm job {event['slurm_job']}" if "slurm_job" in event else ""
        where = f" On {event['machine']}{job}." if "machine" in event else ""
        rows.append([_moment(event.get("time")), event.get("step"), kind, f"{event.get('message')}{where}"])
    if len(rows) > _MOST_EVENTS:
        yield paragraph(f"These are the last {_MOST_EVENTS} of {len(rows):,}. {layout.EVENTS} has them all.")
    yield table(["Time (UTC)", "Update", "Event", "What happened"], rows[-_MOST_EVENTS:])


def _provenance(plan: Json, status: Status) -> Iterator[Block]:
    definition, environment = plan.get("definition", {}), status.environment or plan.get("environment", {})
    yield facts(
        {
            "Plan id": code(status.plan_id),
            **{f"Plan id up to update {old['step']:,}": code(old["plan_id"]) for old in plan.get("extends", [])},
            "Initial weights": code(status.initial_weights_sha256),
            "Final weights": code(status.weights_sha256),
            "Sealrun's source": code(environment.get("sealrun_source")),
            "Method": definition.get("method"),
            "Seed": str(definition["seed"]) if "seed" in definition else None,
            "Trained parameters": status.trained_parameters,
            "Peak memory": _gibibytes(status.peak_memory_bytes),
            "Peak device memory": _gibibytes(status.peak_device_memory_bytes),
            "Final model from update": status.model_step,
            "Started (UTC)": _moment(status.started),
            "Finished (UTC)": _moment(status.finished),
            "Libraries": _listed({name: version for name, version in environment.items() if name != "sealrun_source"}),
            "Execution": _listed(status.execution),
        }
    )
    inputs = [[role, name, code(digest)] for role, name, digest in _inputs(plan)]
    yield table(["Input", "Name", "SHA-256 or commit"], inputs)
    recipe = {key: value for key, value in flatten(plan.get("recipe", {})).items() if value not in (None, {}, [])}
    recipe |= {key: shown(recipe[key]) for key in recipe.keys() & {"checkpoint.remote"}}  # as plans now store it
    yield folded("The whole recipe, with its defaults", facts(recipe) if recipe else None)
    yield folded("Notes from planning", *map(paragraph, plan.get("notes", [])))


def _inputs(plan: Json) -> Iterator[tuple[str, str, str]]:
    for role in ("weights", "adapter", "tokenizer"):
        if pin := (plan.get("model") or {}).get(role):
            yield from [(role, pin["name"], pin["commit"])] if pin["commit"] else []
            files = [name for name in pin["files"] if role == "tokenizer" or name.endswith(".safetensors")]
            yield from ((role, f"{pin['name']}/{name}", pin["files"][name]) for name in files)
    for earlier in plan.get("lineage", []):
        yield "earlier run", f"plan {earlier['plan_id'][:12]}", earlier["weights_sha256"]
    for pin in [*plan.get("stages", []), plan.get("evaluation") or {}]:
        yield from ((f"data: {pin.get('name', 'held out')}", name, sha) for name, sha in pin.get("files", {}).items())
    yield from (("code", name, digest) for name, digest in plan.get("code", {}).items())


def _listed(values: Json) -> str | None:
    return ", ".join(f"{name} {value}" for name, value in values.items() if value is not None) or None


def _gibibytes(size: int | None) -> str | None:
    return f"{size / 2**30:.2f} GiB" if size else None


def _moment(timestamp: object) -> str | None:
    return timestamp[:19].replace("T", "\N{NO-BREAK SPACE}") if isinstance(timestamp, str) else None
