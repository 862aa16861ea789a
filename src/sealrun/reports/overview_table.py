"""The table of several runs and the notes below it, the same in the terminal and on a page."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sealrun.errors import counted
from sealrun.reports.curves import last
from sealrun.reports.overview import Entry, Overview
from sealrun.reports.settings import is_numbered, short_names
from sealrun.runs.job import Goal
from sealrun.storage import hash_value
from sealrun.sweeps.records import spell

_MOST_COLUMNS = 5
_MOST_NOTES = 10
_WIDEST = 40
_NONE = "–"


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    """One for each run, in their order."""
    notes: list[str]


def overview_table(found: Overview) -> Table:
    runs = found.runs
    columns = [
        ("run", [run.name for run in runs]),
        ("status", [_state(run) + (", DAMAGED" if run.problems else "") for run in runs]),
        ("updates", [f"{run.status.steps:,} of {run.status.total_updates:,}" for run in runs]),
    ]
    settings, notes = _settings(found)
    for name in dict.fromkeys(name for run in runs for name in run.status.lead):
        columns.append((f"last {name}", [_number(run.status.lead.get(name)) for run in runs]))
    for goal in found.goals:
        columns += _held_out(found, goal)
    if found.goals:
        notes.insert(0, "A best value is given with its update. * marks the best of the runs that were measured alike.")
    header, cells = zip(*columns, *settings, strict=True)  # the settings come last, as they may not fit
    return Table(list(header), list(map(list, zip(*cells, strict=True))), notes)


def counts(found: Overview) -> str:
    states = Counter(map(_state, found.runs))
    return f"{counted(len(found.runs), 'run')}: " + ", ".join(f"{count:,} {state}" for state, count in states.items())


def damage(found: Overview) -> str | None:
    lines = [f"{run.name}: {_and_more(run.problems)}" for run in found.runs if run.problems]
    return listed("These runs fail verification, so their figures may be wrong. `sealrun verify RUN` says more:", lines)


def remarks(found: Overview) -> Iterator[str]:
    causes: dict[str, list[str]] = defaultdict(list)
    for run in found.runs:
        if run.status.error:
            causes[run.status.error.partition("\n")[0]].append(run.name)
    failed = [f"{_and_more(names)}: {cause}" for cause, names in causes.items()]
    lost = [f"{run.name}: {_and_more(run.losses)}" for run in found.runs if run.losses]
    paragraphs = [
        listed("Why runs failed:", failed),
        listed("These runs have recorded damage that they could not repair:", lost),
        listed("Left out:", [f"{path} {reason}" for path, reason in found.left_out.items()]),
    ]
    return filter(None, paragraphs)


def unlike(legend: dict[str, str]) -> str | None:
    heading = "The runs were not all measured alike. Compare only held-out values that have the same letter:"
    return listed(heading, [f"[{letter}] {meaning}" for letter, meaning in legend.items()])


def listed(heading: str, lines: list[str]) -> str | None:
    more = [f"and {len(lines) - _MOST_NOTES:,} more"] if lines[_MOST_NOTES:] else []
    return "\n  ".join([heading, *lines[:_MOST_NOTES], *more]) if lines else None


def _and_more(items: list[str]) -> str:
    return items[0] + (f" and {len(items) - 1:,} more" if items[1:] else "")


def _state(run: Entry) -> str:
    return "diverged" if run.status.diverged else "completed early" if run.status.ended_early else run.status.status


_Columns = list[tuple[str, list[str]]]


def _settings(found: Overview) -> tuple[_Columns, list[str]]:
    """The settings that vary most get a column each. The others share one, which names only their unusual values."""
    places = range(len(found.runs))
    cells = {
        name: [_setting(column[place]) if place in column else _NONE for place in places]
        for name, column in zip(short_names(found.settings), found.settings.values(), strict=True)
    }
    if len(cells) <= _MOST_COLUMNS + 1:
        return list(cells.items()), []
    usual = {name: Counter(cell for cell in column if cell != _NONE).most_common(1) for name, column in cells.items()}
    common = {name: commonest[0][0] if commonest else _NONE for name, commonest in usual.items()}
    own = sorted(cells, key=lambda name: -sum(cell not in (common[name], _NONE) for cell in cells[name]))[
        :_MOST_COLUMNS
    ]
    others = [name for name in cells if name not in own]
    unusual = [
        ", ".join(f"{name}={cells[name][place]}" for name in others if cells[name][place] not in (common[name], _NONE))
        for place in places
    ]
    note = "Unless its line says otherwise, a run has " + ", ".join(f"{name}={common[name]}" for name in others) + "."
    return [*((name, column) for name, column in cells.items() if name in own), ("other settings", unusual)], [note]


def _setting(value: Any) -> str:
    """A long value is cut, and gets a hash so that two of them still look different."""
    if value and is_numbered(value):
        leads = [key for key in ("path", "hub", "weight") if key in value[0]]  # of a mixture, so that a cut spares them
        heads = ([item[key] for key in leads if item.get(key)] for item in value)
        tails = ([each for key, each in item.items() if each and key not in leads] for item in value)
        value = "; ".join(" ".join(map(spell, part)) for part in (*heads, *tails) if part)
    spelt = " ".join(spell(value).split())
    return (
        spelt
        if len(spelt) <= _WIDEST and spelt == spell(value)
        else f"{spelt[: _WIDEST - 10]}… ({hash_value(value)[:6]})"
    )


def _held_out(found: Overview, goal: Goal) -> _Columns:
    name, lasts, bests = goal[0], [], []
    winners = set()
    for ranking in found.rankings(goal):
        values = {place: best[1] for place in ranking if (best := found.runs[place].best(goal))}
        winners |= {place for place in ranking if ranking[1:] and values[place] == values[ranking[0]]}
    for place, (run, letters) in enumerate(zip(found.runs, found.yardsticks.letters, strict=True)):
        letter, best = f"[{letters[name]}] " if name in letters else "", run.best(goal)
        lasts.append(letter + _number(last(run.curves, name)))
        bests.append(f"{letter}{_number(best[1])} at {best[0]:,}{' *' * (place in winners)}" if best else _NONE)
    return [(f"last {name}", lasts), (f"best {name}", bests)]


def _number(value: float | None) -> str:
    return _NONE if value is None else f"{value:.5g}"
