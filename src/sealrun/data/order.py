"""Seeded orders and parts of a dataset, the same on every platform and library version."""

import functools
import heapq
from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import islice
from typing import Any, Literal

from sealrun.data.dataset import Dataset
from sealrun.data.mixture import Mixture, shares_of, spans_of
from sealrun.data.reading import R
from sealrun.errors import InputError
from sealrun.storage import derive_seed

SplitBy = Literal["question", "prompt"]
"""What stays on one side: rows that ask the same, or only those whose system prompt and tools are the same too."""

_ROUNDS = 8
_MIN_HALF_BITS = 3  # a narrower network reaches only some orders of a handful of rows
_WORD = (1 << 64) - 1


def shuffled(position: int, size: int, seed: int, *key: int | str) -> int:
    """What stands at `position` in a permutation of range(size), found without making the permutation.

    A Feistel network permutes the next power of four, and is applied again until it lands inside.
    """
    if not 0 <= position < size:
        raise IndexError(f"position {position} is outside an order of {size}")
    half = max(((size - 1).bit_length() + 1) // 2, _MIN_HALF_BITS)
    mask, keys = (1 << half) - 1, _round_keys(seed, *key)
    while True:
        left, right = position >> half, position & mask
        for round_key in keys:
            left, right = right, left ^ (_mix(right ^ round_key) & mask)
        position = left << half | right
        if position < size:
            return position


class Interleaving:
    """Deals the places of an order out among sources, each as evenly as its share allows.

    The sources are halved again and again, and each halving takes turns as a straight line crosses a grid. So any
    stretch holds each source's share to within one place for each halving, and any place is found at once.
    No seed has a say, so all the seeds of a sweep see as much of each source.
    """

    def __init__(self, shares: Sequence[Fraction | int]) -> None:
        self._size, self._halves = len(shares), None
        if (middle := len(shares) // 2) > 0:
            self._halves = Interleaving(shares[:middle]), Interleaving(shares[middle:])
            self._slope = Fraction(sum(shares[:middle]), sum(shares) or 1)

    def __getitem__(self, place: int) -> tuple[int, int]:
        """The source, and how many places it has had before."""
        if self._halves is None:
            return 0, place
        first, second = self._halves
        if (before := self._in_first_half(place)) < self._in_first_half(place + 1):
            return first[before]
        source, turn = second[place - before]
        return first._size + source, turn

    def counts(self, places: int) -> list[int]:
        """How many of the first `places` each source has."""
        if self._halves is None:
            return [places]
        first = self._in_first_half(places)
        return self._halves[0].counts(first) + self._halves[1].counts(places - first)

    def _in_first_half(self, places: int) -> int:
        return (places * self._slope.numerator + self._slope.denominator // 2) // self._slope.denominator


class _Without:
    """The rows of a span but some, in memory that grows only with those."""

    def __init__(self, span: range, gone: list[int]) -> None:
        self._span, self._kept_before = span, [row - span.start - count for count, row in enumerate(gone)]

    def __len__(self) -> int:
        return len(self._span) - len(self._kept_before)

    def __getitem__(self, number: int) -> int:
        return self._span[number + bisect_right(self._kept_before, number)]


class Order:
    """Which row stands at each place of a stage. It does not know how long the stage is."""

    def __init__(
        self, rows: Dataset[Any], seed: int, stage: int, sizes: Sequence[int] = (), dropped: Iterable[int] = ()
    ) -> None:
        """`sizes` are the sources' epochs, where those do not count rows.

        A dropped row keeps its place, and leaves a gap. With weights it gets none, so that its source keeps its share.
        """
        spans = spans_of(sizes) if sizes else rows.spans
        self._seed, self._stage, self._turns = seed, stage, None
        self._pools: Sequence[range | _Without] = spans
        if isinstance(rows, Mixture):
            shares = shares_of(rows.sources)
            self._turns = Interleaving(shares or [len(span) for span in spans])
            if shares and (gone := sorted(set(dropped))):
                self._pools = [_Without(span, [row for row in gone if row in span]) or span for span in spans]

    def __getitem__(self, place: int) -> int:
        return self._row(*((0, place) if self._turns is None else self._turns[place]))

    def first_of(self, source: int, count: int, places: int) -> list[int]:
        """The first `count` rows that one source has in so many places."""
        turns = places if self._turns is None else self._turns.counts(places)[source]
        return [self._row(source, turn) for turn in range(min(count, turns))]

    def _row(self, source: int, turn: int) -> int:
        """Each epoch of each source is a permutation of its own."""
        pool, key = self._pools[source], () if self._turns is None else (source,)
        epoch, position = divmod(turn, len(pool))
        return pool[shuffled(position, len(pool), self._seed, self._stage, epoch, *key)]

    def update(self, places: Iterable[int]) -> list[int]:
        """The rows of one update. A mixture's are shuffled, or every second row might be of one source."""
        if self._turns is not None:
            salt = derive_seed(self._seed, "update", self._stage)
            places = sorted(places, key=lambda place: _mix(place ^ salt))
        return [self[place] for place in places]


def split(dataset: Dataset[R], fraction: float, seed: int, by: SplitBy = "question") -> tuple[Dataset[R], Dataset[R]]:
    """The rows to train on and the held-out ones, each in the files' order.

    Each source gives its share of the rows. What one source holds out, all do.
    """
    groups = array("Q", dataset.prompt_keys() if by == "question" else dataset.repeat_keys())
    least: dict[int, int] = {}
    for group, key in zip(groups, dataset.repeat_keys(), strict=True):
        least[group] = min(key, least.get(group, key))
    salt = derive_seed(seed, "split")
    draws = array("Q", (_mix(least[group] ^ salt) for group in groups))
    sources = [(draws[span.start : span.stop], max(round(len(span) * fraction), 1)) for span in dataset.spans]
    trained: set[int] = set()
    for own, wanted in sources:
        # A question that fills much of a source would take the held-out rows far past their share.
        common = {draw for draw, count in Counter(own).items() if by == "question" and count > 2 * wanted}
        trained |= common if common and not common.issuperset(own) else {max(own)}
    held = {draw for own, wanted in sources for draw in sorted(d for d in own if d not in trained)[:wanted]}
    if not held:
        raise InputError(
            "evaluation.split leaves nothing to train on, since the dataset has only one prompt, system prompts and "
            "tools aside.\nAdd rows, or put evaluation.dataset in the place of evaluation.split."
        )
    train = array("Q", (number for number, draw in enumerate(draws) if draw not in held))
    held_out = array("Q", (number for number, draw in enumerate(draws) if draw in held))
    return dataset.select(train), dataset.select(held_out)


def subset(dataset: Dataset[R], count: int, seed: int) -> Dataset[R]:
    return dataset if count >= len(dataset) else dataset.select(sample_of(dataset, count, seed))


def sample_of(dataset: Dataset[Any], count: int, seed: int) -> list[int]:
    """The numbers of `count` rows, rising. With one seed, a larger sample holds every smaller one.

    Sources give rows in proportion to their sizes, and each gives one at least.
    """

    def ranked(span: range) -> Iterator[tuple[float, int]]:
        return ((place / len(span), span[shuffled(place, len(span), seed, "subset")]) for place in range(len(span)))

    spans = list(filter(None, dataset.spans))
    chosen = islice(heapq.merge(*map(ranked, spans)), max(count, len(spans)))
    return sorted(number for _, number in chosen)


@functools.lru_cache(maxsize=64)
def _round_keys(seed: int, *key: int | str) -> tuple[int, ...]:
    return tuple(derive_seed(seed, "order", number, *key) for number in range(_ROUNDS))


def _mix(value: int) -> int:
    """SplitMix64's finaliser: a bijection of 64-bit words in which each bit moves all the others."""
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _WORD
    return value ^ value >> 31
