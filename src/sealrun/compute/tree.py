"""Token sequences, merged along their common prefixes."""

from collections.abc import Sequence

import numpy as np


def common_length(first: list[int], second: list[int]) -> int:
    length = min(len(first), len(second))
    if first[:length] == second[:length]:
        return length
    return next(place for place, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)


class Tree:
    """The nodes are in depth-first order, so the descendants of node n are the nodes from n to ends[n]."""

    def __init__(self, sequences: Sequence[list[int]]) -> None:
        self.tokens: list[int] = []
        self.depths: list[int] = []
        paths: dict[int, np.ndarray] = {}
        ends = np.empty(sum(map(len, sequences)), dtype=np.int64)
        previous: list[int] = []
        path = np.empty(0, dtype=np.int64)
        for index in sorted(range(len(sequences)), key=sequences.__getitem__):
            ids = sequences[index]
            shared, start = common_length(previous, ids), len(self.tokens)
            ends[path[shared:]] = start
            self.tokens += ids[shared:]
            self.depths += range(shared, len(ids))
            path = paths[index] = np.concatenate([path[:shared], np.arange(start, len(self.tokens))])
            previous = ids
        ends[path] = len(self.tokens)
        self.ends = ends[: len(self.tokens)]
        self.paths = [paths[index] for index in range(len(sequences))]
        """The node of each token of each sequence."""

    def __len__(self) -> int:
        return len(self.tokens)
