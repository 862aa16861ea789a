"""Cuts the sequences of an update into passes that fit in memory."""

from dataclasses import dataclass
from itertools import groupby, pairwise

from sealrun.compute.tree import common_length
from sealrun.tokens.sequences import Sequence

_SHORTEST_TRUNK = 16
"""A shorter prefix is cheaper to compute again in each pass than in a pass of its own."""

Pass = list[int]
"""The indexes of the sequences that one pass holds."""


@dataclass(frozen=True)
class Trunk:
    """A prefix with no targets that several passes share. It is computed once, before them."""

    ids: list[int]
    branches: "list[Pass | Trunk]"


def cut_passes(sequences: list[Sequence], max_tokens: int, max_examples: int | None = None) -> list[Pass]:
    """Passes that stand alone. Like sequences go together, and one longer than `max_tokens` goes by itself."""
    cutter = _Cutter(sequences, max_tokens, max_examples)
    return cutter.pack([[index] for index in cutter.order], 0)


def cut_with_trunks(sequences: list[Sequence], max_tokens: int, max_examples: int | None = None) -> list[Pass | Trunk]:
    """As `cut_passes`, but a prefix is computed once however many passes lie below it."""
    cutter = _Cutter(sequences, max_tokens, max_examples)
    return cutter.branch(cutter.order, 0) if sequences else []


class _Cutter:
    def __init__(self, sequences: list[Sequence], max_tokens: int, max_examples: int | None) -> None:
        self.sequences, self.max_tokens, self.max_examples = sequences, max_tokens, max_examples or len(sequences)
        self.order = sorted(range(len(sequences)), key=lambda index: sequences[index].ids)

    def branch(self, members: Pass, depth: int) -> list[Pass | Trunk]:
        """`members` are in sorted order, and trunks already hold their first `depth` tokens."""
        if len(members) == 1 or self._fits(members, depth):
            return [members]
        shared = min(self._shared(members[0], members[-1]), *map(self._untrained, members))
        if shared - depth >= _SHORTEST_TRUNK:
            return [Trunk(self.sequences[members[0]].ids[depth:shared], self.branch(members, shared))]
        loose: list[Pass] = []
        trunks: list[Pass | Trunk] = []
        for _, grouped in groupby(members, lambda index: self._family(index, depth + _SHORTEST_TRUNK)):
            family = list(grouped)
            if len(family) == 1 or self._fits(family, depth):
                loose.append(family)
            else:
                trunks += self.branch(family, depth)
        return [*self.pack(loose, depth), *trunks]

    def pack(self, families: list[Pass], depth: int) -> list[Pass]:
        passes: list[Pass] = []
        tokens = 0
        for family in families:
            size = self._tokens(family, depth)
            added = size - (self._shared(passes[-1][-1], family[0]) - depth if passes else 0)
            if passes and tokens + added <= self.max_tokens and len(passes[-1]) + len(family) <= self.max_examples:
                passes[-1] += family
                tokens += added
            else:
                passes.append(list(family))
                tokens = size
        return passes

    def _family(self, index: int, length: int) -> list[int] | int:
        """Equal for sequences that could share a trunk up to `length`."""
        return self.sequences[index].ids[:length] if self._untrained(index) >= length else index

    def _untrained(self, index: int) -> int:
        """How many leading tokens predict no target."""
        ids, trained = self.sequences[index]
        return (trained[0] if trained else len(ids)) - 1

    def _shared(self, first: int, second: int) -> int:
        return common_length(self.sequences[first].ids, self.sequences[second].ids)

    def _tokens(self, members: Pass, depth: int) -> int:
        total = sum(len(self.sequences[index].ids) for index in members)
        return total - sum(self._shared(*pair) for pair in pairwise(members)) - depth

    def _fits(self, members: Pass, depth: int) -> bool:
        return len(members) <= self.max_examples and self._tokens(members, depth) <= self.max_tokens
