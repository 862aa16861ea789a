"""Sample completions from a run's rollouts.jsonl: the best and the worst of its first and its last update."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice
from pathlib import Path

from sealrun.errors import SealrunError, counted
from sealrun.plans.inputs import Inputs, planned_inputs
from sealrun.plans.plan import read_plan
from sealrun.reports.page import Block, card, heading, paragraph, side_by_side, text
from sealrun.runs.layout import ROLLOUTS
from sealrun.runs.logs import is_measure, is_step
from sealrun.storage import Json

_LONGEST_LINE = 16 << 20
_TAILS = [1 << power for power in range(18, 29, 2)]
"""How many bytes from the log's end are tried, until they hold the whole of its last update."""
_SHOWN = 1500
_PARTS = 16


@dataclass
class _Update:
    best: Json
    worst: Json
    count: int = 1


def samples_title(plan: Json) -> str:
    return "Sample episodes" if {"tools", "environment"} & plan.get("definition", {}).keys() else "Sample completions"


def samples(folder: Path, plan: Json) -> Iterator[Block]:
    """Only the two ends of the log are read, a line at a time."""
    if not (path := folder / ROLLOUTS).is_file():
        return
    updates = {update.best["step"]: update for update in [*islice(_updates(path, 0), 1), *_last(path)]}
    inputs = _inputs(folder, plan) if updates else None
    if updates and not inputs:
        yield paragraph("The prompts are not shown, since the data is gone or is no longer as it was planned.")
    for step, update in updates.items():
        best, worst = update.best, update.worst
        count = counted(update.count, "episode" if _ending(best) else "completion")
        picked = {"Best": best, "Worst": worst} if best is not worst else {"The first": best}
        alike = ", all with the same reward" if best is worst and update.count > 1 else ""
        yield heading(f"Update {step:,}: {count}{alike}")
        yield side_by_side(*(_card(title, line, plan, inputs) for title, line in picked.items()))


def _lines(path: Path, start: int) -> Iterator[Json]:
    """The scored rollouts from a byte on. A line that is torn or damaged is passed over."""
    with path.open("rb") as file:
        file.seek(start)
        for raw in iter(partial(file.readline, _LONGEST_LINE), b""):
            with suppress(ValueError, RecursionError, AttributeError):
                line = json.loads(raw)
                if is_step(line.get("step")) and is_measure(line.get("reward")) and "completion" in line:
                    yield line


def _updates(path: Path, start: int) -> Iterator[_Update]:
    for _, lines in groupby(_lines(path, start), lambda line: line["step"]):
        update = _Update(first := next(lines), first)
        for line in lines:  # noqa: B031
            update.count += 1
            update.best = max(update.best, line, key=lambda each: each["reward"])
            update.worst = min(update.worst, line, key=lambda each: each["reward"])
        yield update


def _last(path: Path) -> list[_Update]:
    size, found = path.stat().st_size, []
    for tail in _TAILS:
        found = list(_updates(path, max(size - tail, 0)))
        if len(found) > 1 or tail >= size:
            break
    return found[-1:]


def _inputs(folder: Path, stored: Json) -> Inputs | None:
    with suppress(SealrunError, OSError):
        plan = read_plan(folder, stored)
        if all(Path(file).is_file() for file in plan.data_files):  # a page downloads nothing
            return planned_inputs(plan)
    return None


def _card(title: str, line: Json, plan: Json, inputs: Inputs | None) -> Block:
    definition = plan.get("definition", {})
    sources = [*definition.get("rewards", []), *filter(None, [definition.get("environment")])]
    names = [source.get("function") for source in sources]
    values = line["rewards"] if isinstance(line.get("rewards"), list) and len(names) > 1 else []
    details = [f"{name} {text(value)}" for name, value in zip(names, values, strict=False)]
    details += ["cut off at training.max_completion_length"] if line.get("finished") is False else []
    details += ["stopped at training.max_tool_calling_iterations"] if _ending(line) == "turn_limit" else []
    details += [Path(place).name] if isinstance(place := line.get("place"), str) and place else []
    written = _episode(line) or {"Completion": _cut(text(line["completion"])) or "(empty)"}
    parts = {"Prompt": _prompt(line, plan, inputs), **written}
    return card(f"{title}: reward {text(float(line['reward']))}", " · ".join(details), parts)


def _ending(line: Json) -> object:
    return line["episode"].get("ended") if isinstance(line.get("episode"), dict) else None


def _episode(line: Json) -> dict[str, str]:
    """Its turns and results, by their headings. Of a long one, the first and the last."""
    parts: dict[str, str] = {}
    with suppress(KeyError, TypeError):
        if observation := line["episode"]["observation"]:
            parts["Added by the environment"] = observation
        for number, turn in enumerate(line["episode"]["turns"], 1):
            parts[f"Turn {number}"] = turn["text"]
            answered = [call for call in turn["calls"] if call["result"] is not None]
            for place, call in enumerate(answered, 1):
                label = f"{number}.{place}" if len(answered) > 1 else number
                failure = f" ({text(call['failure']).replace('_', ' ')})" if call["failure"] else ""
                parts[f"Result {label}, from {text(call['name'])[:60]}{failure}"] = call["result"]
    shown = list(parts.items())
    if len(shown) > _PARTS + 1:
        shown[_PARTS // 2 : -_PARTS // 2] = [("…", f"{len(shown) - _PARTS:,} more turns and results")]
    return {name: _cut(text(content)) or "(empty)" for name, content in shown}


def _prompt(line: Json, plan: Json, inputs: Inputs | None) -> str | None:
    if inputs is None or not is_step(line.get("row")):
        return None
    with suppress(ValueError, IndexError):
        stage = [stage["name"] for stage in plan["stages"]].index(line.get("stage"))
        return _spoken(inputs.stages[stage][line["row"]].prompt)
    return None


def _spoken(messages: Iterable[Json]) -> str:
    turns = [(turn["role"], turn["content"] or text(turn.get("tool_calls", ""))) for turn in messages]
    return _cut(turns[0][1] if len(turns) == 1 else "\n".join(f"{role}: {content}" for role, content in turns))


def _cut(whole: str) -> str:
    """The middle goes, since both a question and an answer tend to come last."""
    if len(whole) <= _SHOWN + 100:
        return whole
    return f"{whole[: _SHOWN // 2]}\n[… {len(whole) - _SHOWN:,} characters …]\n{whole[-_SHOWN // 2 :]}"
