"""Cuts the groups of an update into passes that fit in memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from torch import Tensor

from sealrun.compute.layout import Trunk
from sealrun.compute.tree import Tree, common_length
from sealrun.tokens.sequences import Sequence

_SHORTEST_FORK = 16
"""A shorter prefix is cheaper to compute again in each pass than in a pass of its own."""


class Group(NamedTuple):
    """What one loss needs together. It is never split between passes."""

    sequences: list[Sequence]
    facts: Any = None
    """Whatever else that loss needs."""


Pass = list[int]
"""The indexes of the groups that one pass holds."""


@dataclass(frozen=True)
class Fork:
    """A prefix with no targets that several passes share. It is computed once, before them, as a trunk."""

    ids: list[int]
    branches: "list[Pass | Fork]"


class Passes(Iterator[tuple[list[Any], Tensor]]):
    """Gives the groups and the outputs of each pass. Among `steps`, None says that the next backward is the last."""

    def __init__(self, steps: Iterator[tuple[list[Any], Tensor] | None]) -> None:
        self._steps = steps
        self.before_last: Callable[[], None] | None = None

    def __next__(self) -> tuple[list[Any], Tensor]:
        while (step := next(self._steps)) is None:
            if self.before_last:
                self.before_last()
        return step


class Cutter:
    """Like groups go together, and one of more than `max_tokens` goes by itself. What `trunk` holds takes no room."""

    def __init__(
        self,
        groups: list[Group],
        max_tokens: int,
        max_examples: int | None = None,
        trunk: Trunk | None = None,
        *,
        shares: bool = True,
    ) -> None:
        self.max_tokens, self.max_examples = max_tokens, max_examples or len(groups)
        rows = [[ids for ids, _ in group.sequences] for group in groups]
        self.stems = [min(ids)[: common_length(min(ids), max(ids))] if shares else [] for ids in rows]
        self.sizes = [len(Tree(ids)) if shares and len(ids) > 1 else sum(map(len, ids)) for ids in rows]
        self.untrained = [
            min(len(stem), *(sequence.untrained for sequence in group.sequences))
            for stem, group in zip(self.stems, groups, strict=True)
        ]
        self.held = [len(trunk.slots(stem)) if trunk else 0 for stem in self.stems]
        self.order = sorted(range(len(groups)), key=self.stems.__getitem__)

    def passes(self) -> list[Pass]:
        """Passes that stand alone."""
        return self._pack([[index] for index in self.order], 0)

    def forks(self) -> list[Pass | Fork]:
        """A prefix is computed once, however many passes lie below it."""
        return self._branch(self.order, 0) if self.order else []

    def _branch(self, members: Pass, depth: int) -> list[Pass | Fork]:
        """`members` are in sorted order, and forks already hold their first `depth` tokens."""
        if len(members) == 1 or self._fits(members, depth):
            return [members]
        shared = min(self._shared(members[0], members[-1]), *(self.untrained[index] for index in members))
        if shared - depth >= _SHORTEST_FORK:
            return [Fork(self.stems[members[0]][:shared], self._branch(members, shared))]
        loose: list[Pass] = []
        forks: list[Pass | Fork] = []
        for _, grouped in groupby(members, lambda index: self._family(index, depth + _SHORTEST_FORK)):
            family = list(grouped)
            if len(family) == 1 or self._fits(family, depth):
                loose.append(family)
            else:
                forks += self._branch(family, depth)
        return [*self._pack(loose, depth), *forks]

    def _pack(self, families: list[Pass], depth: int) -> list[Pass]:
        passes: list[Pass] = []
        tokens = 0
        for family in families:
            added = self._added([passes[-1][-1], *family], depth) if passes else 0
            if passes and tokens + added <= self.max_tokens and len(passes[-1]) + len(family) <= self.max_examples:
                passes[-1] += family
                tokens += added
            else:
                passes.append(list(family))
                tokens = self._tokens(family, depth)
        return passes

    def _family(self, index: int, length: int) -> list[int] | int:
        """Equal for groups that could share a fork up to `length`."""
        return self.stems[index][:length] if self.untrained[index] >= length else index

    def _shared(self, first: int, second: int) -> int:
        return common_length(self.stems[first], self.stems[second])

    def _added(self, members: Pass, depth: int) -> int:
        """The tokens that the others add to the first."""
        return sum(self.sizes[b] - max(self._shared(a, b), self.held[b], depth) for a, b in pairwise(members))

    def _tokens(self, members: Pass, depth: int) -> int:
        return self.sizes[members[0]] - max(self.held[members[0]], depth) + self._added(members, depth)

    def _fits(self, members: Pass, depth: int) -> bool:
        return len(members) <= self.max_examples and self._tokens(members, depth) <= self.max_tokens
