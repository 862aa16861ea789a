"""The numbers in a run's metrics.jsonl, and the rule for which of them share a chart."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from statistics import fmean

from sealrun.plans.difference import flatten
from sealrun.plans.plan import Plan
from sealrun.runs import layout
from sealrun.runs.logs import is_measure, is_step
from sealrun.runs.status import leading

Curves = dict[str, dict[int, float]]
"""Each metric's value by step."""

HELD_OUT = "eval_"
_COUNT = re.compile(r"step|(eval_|trained_)?tokens|eval_rows(_\w+)?")


def read_curves(folder: Path, every: int = 1) -> Curves:
    """Each evaluation, and of the other lines every so many and the last. The rest are not parsed."""
    curves: Curves = defaultdict(dict)
    for text in _sampled(folder / layout.METRICS, every):
        with suppress(ValueError, RecursionError):  # a line that a kill or a bad disk tore
            if isinstance(line := json.loads(text), dict) and is_step(line.get("step")):
                for name, value in (flatten(line) if text.count(b"{") > 1 else line).items():
                    if is_measure(value):
                        curves[name][line["step"]] = value
    return dict(curves)


def stride(plan: Plan | None, updates: int, lines: int) -> int:
    """The `every` that parses about so many `lines` of a run with so many `updates`."""
    return max(updates // (plan.recipe.training.logging_steps if plan else 1) // lines, 1)


def _sampled(path: Path, every: int) -> Iterator[bytes]:
    mark, count, passed = f'"{HELD_OUT}'.encode(), 0, b""
    with suppress(OSError), path.open("rb") as file:
        for line in file:
            if mark in line:
                yield line
                continue
            if count % every == 0:
                yield line
            count, passed = count + 1, line
        yield passed


def mean_curves(seeds: list[Curves]) -> Curves:
    """Only at the steps that every seed has: a mean would jump where one of them ended early."""
    means = {
        name: {
            step: fmean(curves[name][step] for curves in seeds)
            for step in curve
            if all(step in curves.get(name, ()) for curves in seeds)
        }
        for name, curve in seeds[0].items()
    }
    return {name: curve for name, curve in means.items() if curve}


def last(curves: Curves, name: str) -> float | None:
    return next(reversed(curves.get(name, {}).values()), None)


def measures(names: Iterable[str]) -> list[str]:
    """The names that are no mere counts, in the order in which a reader wants them."""
    kept = [name for name in dict.fromkeys(names) if not _COUNT.fullmatch(name)]
    lead = leading(kept)

    def place(name: str) -> tuple[bool, ...]:
        return name != lead, not name.startswith(lead), not name.startswith(HELD_OUT), name == "loss"

    return sorted(kept, key=place)


def held_out_measures(names: Iterable[str]) -> list[str]:
    return [name for name in measures(names) if name.startswith(HELD_OUT)]


def chart_groups(names: Iterable[str]) -> dict[str, list[str]]:
    """The lines of each chart, by its title. `x` goes with `eval_x`, and `x/a` with `x/b`, as `x.a` does with `x.b`."""
    groups: dict[str, list[str]] = defaultdict(list)
    for name in measures(names):
        groups[re.split("[/.]", name.removeprefix(HELD_OUT))[0]].append(name)
    if "learning_rates" in groups:
        groups.pop("learning_rate", None)  # it repeats the first of them
    return {
        title if lines[1:] else lines[0]: sorted(lines, key=lambda name: name.startswith(HELD_OUT))
        for title, lines in groups.items()
    }
