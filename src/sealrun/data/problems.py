"""Refuses bad rows together: one line for each cause, with the first rows that have it."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from sealrun.errors import InputError

SHOWN_PROBLEMS = 20


@dataclass
class _Cause:
    place: str
    problem: str
    others: list[str] = field(default_factory=list)
    """The places of the next rows."""
    more: int = 0

    def __str__(self) -> str:
        if not self.more:
            return f"{self.place}: {self.problem}"
        file_and_unit = self.place.rstrip("0123456789")
        places = ", ".join(place.removeprefix(file_and_unit) for place in self.others)
        rest = ", …" if self.more > len(self.others) else ""
        rows = "1 more row" if self.more == 1 else f"{self.more:,} more rows"
        return f"{self.place}: {self.problem} ({rows} too: {places}{rest})"


class Problems:
    def __init__(self) -> None:
        self.causes: dict[str, _Cause] = {}
        self.unnamed = 0

    def add(self, place: str, problem: object) -> None:
        """`problem` may name the place already. Problems that differ only in their numbers have one cause."""
        text = str(problem).removeprefix(f"{place}: ")
        if cause := self.causes.get(key := re.sub(r"\d+", "", text)):
            cause.more += 1
            if cause.more < SHOWN_PROBLEMS:
                cause.others.append(place)
        elif len(self.causes) < SHOWN_PROBLEMS:
            self.causes[key] = _Cause(place, text)
        else:
            self.unnamed += 1

    def refuse(self) -> None:
        lines = list(map(str, self.causes.values()))
        if self.unnamed:
            lines.append(f"{self.unnamed:,} more {'row has' if self.unnamed == 1 else 'rows have'} problems too.")
        if lines:
            raise InputError("\n".join(lines))


def check_rows(rows: Iterable[Any], problem: Callable[[Any], str | None]) -> None:
    problems = Problems()
    for row in rows:
        if found := problem(row):
            problems.add(row.place, found)
    problems.refuse()
