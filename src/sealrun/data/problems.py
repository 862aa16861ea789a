"""Refuses bad rows together: the first by their place, and a count of the rest."""

from collections.abc import Callable, Iterable
from typing import Any

from sealrun.errors import InputError

SHOWN_PROBLEMS = 20


class Problems:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.count = 0

    def add(self, place: str, problem: object) -> None:
        """`problem` may name the place already."""
        self.count += 1
        if self.count <= SHOWN_PROBLEMS:
            self.lines.append(f"{place}: {str(problem).removeprefix(f'{place}: ')}")

    def refuse(self) -> None:
        if rest := self.count - len(self.lines):
            self.lines.append(f"{rest:,} more {'row has' if rest == 1 else 'rows have'} problems too.")
        if self.lines:
            raise InputError("\n".join(self.lines))


def check_rows(rows: Iterable[Any], problem: Callable[[Any], str | None]) -> None:
    problems = Problems()
    for row in rows:
        if found := problem(row):
            problems.add(row.place, found)
    problems.refuse()
