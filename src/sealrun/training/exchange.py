"""Sums the gradients of an update's shares in one order, ((s0 + s1) + s2) + …, whichever workers compute them.

In each round every worker computes one share, and sends each of the others a slice of its gradient. A worker adds up
the slices that it gets in share order, and after the last round all gather the sums. Addition goes number by number,
so neither the slices nor the buckets in which they travel can change a bit.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from sealrun.errors import is_out_of_memory
from sealrun.runs.failures import released
from sealrun.training.workers import Workers

T = TypeVar("T")
_SLICE, _MOST_IN_BUCKET = 2**20, 2**26
"""In numbers. Larger slices save messages, and smaller buckets save memory and set out sooner."""
_IN_FLIGHT = 3
"""One bucket is being sent out while the one before it is added up, and the one before that is gathered."""


def bucket_size(numbers: int, workers: int) -> int:
    return workers * max(1, min(_SLICE, _MOST_IN_BUCKET // workers, -(-numbers // workers)))


def exchange_bytes(numbers: int, shares: int, workers: int) -> int:
    """What a worker holds beside the gradient: the buckets in flight, and its slice of the earlier rounds' sum."""
    buckets = min(_IN_FLIGHT * bucket_size(numbers, workers), numbers)
    return 0 if shares == 1 else 4 * (buckets + (numbers // workers if shares > workers else 0))


class Exchange:
    """`flat` holds the gradients of `weights` in their order, and its length is a multiple of the count of workers."""

    def __init__(self, flat: Tensor, weights: Sequence[Tensor], workers: Workers, sent_as: torch.dtype) -> None:
        self.weights, self.workers = weights, workers
        size = bucket_size(len(flat), workers.size)
        self._buckets = flat.split(size)
        ends = accumulate((weight.numel() for weight in weights), initial=0)
        self._spans = [(start // size, (stop - 1) // size) for start, stop in pairwise(ends)]
        """The first and the last bucket that each weight lies in."""
        # All is allocated here, so that a worker whose pass runs out of memory can still do its part.
        self._received = flat.new_empty(min(_IN_FLIGHT, len(self._buckets)), size, dtype=sent_as)
        self._rounded = torch.empty_like(self._received) if sent_as != flat.dtype else None
        self._totals: Sequence[Tensor] = ()
        """This worker's slice of each bucket's sum, where that has to outlast a round."""
        if workers.shares > workers.size:
            self._totals = flat.new_empty(len(flat) // workers.size).split(size // workers.size)
        self._round, self._unsent, self._hooks = range(0), 0, ExitStack()
        self._moving: deque[Iterator[bool]] = deque()
        self._awaited: list[int] | None = None
        """In the last backward pass: for each bucket, how many of its weights are yet to get their gradient."""
        self.seconds = 0.0
        """What the latest sum took outside the passes."""

    def summed(self, compute: Callable[[int], T]) -> list[T]:
        """Calls `compute` with each of this worker's shares, on a gradient of zeros. It leaves the sum of all."""
        workers, found, failure, self.seconds = self.workers, [], None, 0.0
        for first in range(0, workers.shares, workers.size):
            self._round, self._unsent = range(workers.shares)[first : first + workers.size], len(self._buckets)
            try:
                with self._hooks:
                    if workers.rank < len(self._round) and not failure:
                        found.append(compute(self._round[workers.rank]))
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                failure = released(error)  # the others are waiting for its slices, and hear of this afterwards
            began = time.monotonic()
            while self._unsent or self._moving:
                self._advance()
            self.seconds += time.monotonic() - began
        if failure:
            raise failure
        return found

    def overlap(self) -> None:
        """Says that the next backward pass is the share's last. A bucket then sets out as soon as it is whole."""
        if self.workers.size == 1 or len(self._buckets) == 1:
            return
        self._awaited, nodes = None, [get_gradient_edge(weight).node for weight in self.weights]
        for weight, (first, last) in zip(self.weights, self._spans, strict=True):
            hook = weight.register_post_accumulate_grad_hook(partial(self._arrived, nodes, first, last))
            self._hooks.callback(hook.remove)

    def _arrived(self, nodes: list[Any], first: int, last: int, _: Tensor) -> None:
        if last >= self._unsent:
            raise RuntimeError("A weight got more gradient after the backward pass that was said to be the last.")
        if self._awaited is None:  # a trunk's pass, for one, does not reach every weight
            self._awaited = [0] * len(self._buckets)
            for node, (its_first, its_last) in zip(nodes, self._spans, strict=True):
                for bucket in range(its_first, its_last + 1):
                    self._awaited[bucket] += torch._C._will_engine_execute_node(node)
        for bucket in range(first, last + 1):
            self._awaited[bucket] -= 1
        while self._unsent and not self._awaited[self._unsent - 1]:
            self._advance()

    def _advance(self) -> None:
        """Sends the next bucket, the last first. However it is paced, every worker makes its calls in one order."""
        if self._unsent:
            self._unsent -= 1
            self._moving.appendleft(self._travel(self._unsent))
        self._moving = deque(stages for stages in self._moving if next(stages, False))

    def _travel(self, number: int) -> Iterator[bool]:
        """A bucket's part in a round. It pauses wherever it would have to wait."""
        workers, bucket, lane = self.workers, self._buckets[number], number % _IN_FLIGHT
        received = self._received[lane, : len(bucket)]
        message = bucket if self._rounded is None else self._rounded[lane, : len(bucket)].copy_(bucket)
        wait = workers.swap_slices(message, received)
        yield True
        wait()
        slices = received.view(workers.size, -1)
        in_place = slices[0] if message is bucket else bucket[: slices.shape[1]]  # in fp32 either way
        total = self._totals[number] if self._totals else in_place
        for share, its_slice in zip(self._round, slices, strict=False):
            (total.add_ if share else total.copy_)(its_slice)
        if self._round.stop < workers.shares:
            bucket.zero_()
            return
        wait = workers.gather_slices(slices[0].copy_(total), message)
        yield True
        wait()
        if message is not bucket:
            bucket.copy_(message)
