"""The curves of several runs or settings, laid over each other: a chart for each metric."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from sealrun.reports.charts import COLOURS, Series, line_chart, thinned
from sealrun.reports.curves import Curves, measures
from sealrun.reports.page import Block, key, paragraph, side_by_side

MOST_NAMED = len(COLOURS)
_MOST_CHARTS = 24
_SPREAD = 30
"""Curves whose peaks are further apart than this factor get a logarithmic axis, so that one cannot flatten the rest."""


@dataclass(frozen=True)
class Line:
    label: str
    curves: Curves
    letters: Mapping[str, str]
    """The yardstick of each metric that was not measured alike. Each yardstick has a chart of its own."""


def overlay(lines: Sequence[Line]) -> Iterator[Block]:
    """The first lines have a colour and a name, and the rest are grey. A metric that is always 0 is left out."""
    names = dict.fromkeys(
        name
        for part in (lines[:MOST_NAMED], lines[MOST_NAMED:])
        for name in measures(name for line in part for name, curve in line.curves.items() if any(curve.values()))
    )
    wanted = [
        (name, letter)
        for name in names
        for letter in dict.fromkeys(line.letters.get(name) for line in lines if name in line.curves)
    ]
    if not wanted:
        return
    grey = sum(bool(line.curves) for line in lines[MOST_NAMED:])
    yield key([line.label for line in lines[:MOST_NAMED]], f"{grey:,} more" if grey else None)
    yield side_by_side(*(_chart(lines, name, letter) for name, letter in wanted[:_MOST_CHARTS]))
    if wanted[_MOST_CHARTS:]:
        yield paragraph(
            f"These are the first {_MOST_CHARTS} of {len(wanted):,} charts. A run's own page has all its curves."
        )


def _chart(lines: Sequence[Line], name: str, letter: str | None) -> Block:
    series = [
        _series(line.curves[name], place if place < MOST_NAMED else None)
        for place, line in enumerate(lines)
        if name in line.curves and line.letters.get(name) == letter
    ]
    peaks = [max(each.y) for each in series]
    wide = min(min(each.y) for each in series) > 0 and max(peaks) > _SPREAD * min(peaks)
    title = name + (f" [{letter}]" if letter else "") + (", on a logarithmic axis" if wide else "")
    return line_chart(title, "update", _merged(series), logarithmic=wide, legend=False)


def _series(curve: dict[int, float], colour: int | None) -> Series:
    whole = thinned("", list(curve), list(curve.values()), 60 if colour is None else 200)
    return replace(whole, low=None, high=None, colour=colour, faint=colour is None)


def _merged(series: list[Series]) -> list[Series]:
    """The grey lines are drawn as one that has gaps, below the others. The first line lies on top."""
    faint = [each for each in series if each.faint]
    x, y = ([value for each in faint for value in (*getattr(each, axis), math.nan)] for axis in "xy")
    dots = [each for each in faint if len(each.x) == 1]
    return [
        Series("", x, y, faint=True),
        Series("", [each.x[0] for each in dots], [each.y[0] for each in dots], joined=False, faint=True),
        *(each for each in reversed(series) if not each.faint),
    ]
