"""The page of several runs: one table, and their curves laid over each other."""

from itertools import zip_longest

from sealrun.reports.overlay import MOST_NAMED, Line, overlay
from sealrun.reports.overview import Entry, Overview
from sealrun.reports.overview_table import counts, damage, overview_table, remarks, unlike
from sealrun.reports.page import code, facts, folded, notice, page, paragraph, section, swatch, table
from sealrun.runs.layout import METRICS

_FIRST = 20


def runs_page(title: str, found: Overview) -> str:
    shown, order, spoilt = overview_table(found), _order(found), damage(found)
    rows = [
        [swatch(rank if rank < MOST_NAMED else None, shown.rows[place][0]), *shown.rows[place][1:]]
        for rank, place in enumerate(order)
    ]
    lines = [_line(found.runs[place], found.yardsticks.letters[place]) for place in order]
    return page(
        "Runs",
        title,
        notice(spoilt, "bad") if spoilt else notice("Every run in the table matches its seals.", "good"),
        notice(caution) if (caution := unlike(found.yardsticks.legend)) else None,
        section(
            counts(found),
            table(shown.header, rows[:_FIRST]),
            folded(f"The other {len(rows) - _FIRST:,} runs", table(shown.header, rows[_FIRST:])),
            *map(paragraph, shown.notes),
            *map(notice, remarks(found)),
        ),
        section("Curves", *overlay(lines)),
        section(
            "Provenance",
            folded("Each run's plan id", facts({run.name: code(run.status.plan_id) for run in found.runs})),
        ),
    )


def _line(run: Entry, letters: dict[str, str]) -> Line:
    """A changed log may hold any number, which would flatten the curves of the others."""
    if any(problem.startswith(f"{METRICS}:") for problem in run.problems):
        return Line(f"{run.name} (damaged, and not drawn)", {}, letters)
    return Line(run.name + (" (damaged)" if run.problems else ""), run.curves, letters)


def _order(found: Overview) -> list[int]:
    """As they were given, if each can have a colour. Otherwise the best of each yardstick come first."""
    places = range(len(found.runs))
    if len(places) <= MOST_NAMED:
        return list(places)
    rankings = [ranking for goal in found.goals for ranking in found.rankings(goal)]
    best = [place for tier in zip_longest(*rankings) for place in tier if place is not None]
    return list(dict.fromkeys([*best, *places]))
