"""The one policy for rows that are too long: `data.overlong`."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from sealrun.data.dataset import Dataset
from sealrun.data.mixture import Mixture
from sealrun.data.problems import SHOWN_PROBLEMS
from sealrun.errors import InputError, counted

ROW = "the row is {} tokens long"
_PROMPT = "the prompt is {} tokens long, its completion may take {:,} more"
SPEECH = "the prompt and its frames take {} positions"


class AtLeast(int):
    """The length of a row that was not read to its end."""


class Overlong(InputError):
    """A row is certain not to fit."""

    def __init__(self, length: int) -> None:
        super().__init__(ROW.format(f"at least {length:,}") + ". Shorten it.")
        self.length = AtLeast(length)


@dataclass(frozen=True)
class Limit:
    """Its methods take `lengths` by row number, where rows that fit may be left out, and the count of all `rows`.

    Where a caller can do with no row at all, it gives no count.
    """

    policy: str | None
    """`data.overlong`, or None where that key has no say."""
    max_length: int | None = None
    context: int | None = None
    """The model's. It is the limit where there is no `max_length`, and no remedy goes past it."""
    reserve: int = 0
    """If the rows are prompts, what each must leave free for its completion."""
    wording: str = ROW
    key: str = "data.overlong"
    """The one that set `policy`."""
    cuttable: Collection[int] = field(default=(), compare=False)
    """The overlong rows that a cut leaves something to train on. "truncate" drops the others."""

    @property
    def whole(self) -> float:
        return self.max_length or self.context or math.inf

    @property
    def room(self) -> float:
        return self.whole - self.reserve

    def by_source(self, rows: Dataset[Any]) -> Iterator[tuple["Limit", range]]:
        """Each source's limit, and the numbers of its rows."""
        if not isinstance(rows, Mixture):
            yield self, range(len(rows))
            return
        for number, (source, span) in enumerate(zip(rows.sources, rows.spans, strict=True)):
            own = replace(self, policy=source.overlong, key=f"{rows.key}.{number}.overlong")
            yield own if "overlong" in source.own else self, span

    def dropped_of(self, rows: Dataset[Any], lengths: Mapping[int, int]) -> set[int]:
        """As `dropped`, by each source's own policy."""
        checks = self._checks(rows, lengths)
        return {n for limit, own, count in checks for n in limit.dropped(own, lambda n: rows[n].place, count)}

    def remedy_for(self, rows: Dataset[Any], lengths: Mapping[int, int]) -> str | None:
        """As `remedy`, for the longest row that `dropped_of` would refuse."""
        checks = sorted(self._checks(rows, lengths), key=lambda check: -max(check[1].values(), default=0))
        return next(filter(None, (limit.remedy(own, count) for limit, own, count in checks)), None)

    def _checks(
        self, rows: Dataset[Any], lengths: Mapping[int, int]
    ) -> Iterator[tuple["Limit", Mapping[int, int], int | None]]:
        """Some row must be left: of the whole, and of each source that has a share to fill."""
        weights = [source.weight for source in rows.sources] if isinstance(rows, Mixture) else [1]
        for (limit, span), weight in zip(self.by_source(rows), weights, strict=True):
            yield limit, {n: length for n, length in lengths.items() if n in span}, len(span) if weight else None
        cut = any(
            limit.policy == "truncate" and n in span for limit, span in self.by_source(rows) for n in self.cuttable
        )
        if not cut and len(self._overlong(lengths)) == len(rows):
            yield replace(self, policy="drop"), lengths, len(rows)

    def dropped(self, lengths: Mapping[int, int], place: Callable[[int], str], rows: int | None = None) -> set[int]:
        """The rows to leave out. If they may not be, the error names them."""
        overlong = self._overlong(lengths)
        if not (remedy := self.remedy(lengths, rows)):
            return set(overlong).difference(self.cuttable if self.policy == "truncate" else ())
        first, *others = map(place, overlong[:SHOWN_PROBLEMS])
        tokens = lengths[overlong[0]]
        length = f"at least {tokens:,}" if isinstance(tokens, AtLeast) else f"{tokens:,}"
        problem = _PROMPT.format(length, self.reserve) if self.reserve else self.wording.format(length)
        bound = "training.max_length" if self.max_length else "the model's context"
        problem += f", and {bound} is {self.whole:,}"
        if others:
            shown = ", ".join(other.removeprefix(first.rstrip("0123456789")) for other in others)
            rest = ", …" if len(overlong) > SHOWN_PROBLEMS else ""
            problem += f" ({counted(len(overlong) - 1, 'more row')} too: {shown}{rest})"
        raise InputError(f"{first}: {problem}.\n{remedy}")

    def remedy(self, lengths: Mapping[int, int], rows: int | None = None) -> str | None:
        """What the user must do about these rows, or None if nothing."""
        overlong = self._overlong(lengths)
        some_fit = rows is None or len(overlong) < rows
        works = {"drop": some_fit, "truncate": any(number in self.cuttable for number in overlong)}
        if not overlong or works.get(self.policy or "") or (self.policy == "truncate" and some_fit):
            return None
        needed = max(lengths.values()) + self.reserve
        if self.context is not None and needed > self.context:
            remedy = f"Shorten what does not fit in the model's context of {self.context:,} tokens"
        elif any(isinstance(length, AtLeast) for length in lengths.values()):
            remedy = f"Shorten what does not fit in {self.whole:,} tokens"
        else:
            remedy = f"Raise training.max_length to {needed:,}"
        if self.policy and (policies := " or ".join(f'"{name}"' for name, helps in works.items() if helps)):
            remedy += f", or set {self.key} to {policies}"
        return f"{remedy}." if some_fit else f"{remedy}: as it is, no row fits."

    def _overlong(self, lengths: Mapping[int, int]) -> list[int]:
        room = self.room
        return sorted(number for number, length in lengths.items() if length > room)
