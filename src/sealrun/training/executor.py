"""The only code that cuts an update into shares and passes, seeds them, runs backward and sums over the workers.

An objective gets the same bits on any number of workers if all that it computes from a share of some items goes
through `Work`, `each` or `measure`, and depends on that share alone: not on the worker, nor on what it did before.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from sealrun.compute.passes import Passes
from sealrun.plans.plan import Plan
from sealrun.storage import Json, derive_seed
from sealrun.training.exchange import Exchange
from sealrun.training.moments import in_eight_bits
from sealrun.training.rules import SynchronousAdamW, squared_norm
from sealrun.training.scaling import LossScale
from sealrun.training.shards import local
from sealrun.training.workers import Workers

Item = TypeVar("Item")
Found = TypeVar("Found")
Sums = dict[str, float]
"""The terms of a loss, each summed over all passes and shares. One that no pass gave is 0."""
_HELD_OUT_AT_ONCE = 256


@dataclass(frozen=True)
class Outcome:
    """Of the whole update, so the same on every worker."""

    loss: float
    tokens: int
    """As the rows hold them, before any sharing."""
    metrics: Json = field(default_factory=dict)
    logs: dict[str, list[Json]] = field(default_factory=dict)
    seals: bool = False
    """As `Update.seals`."""


@dataclass(frozen=True)
class Work:
    """An update, or a measurement of held-out rows, as an objective has prepared it. It may be run more than once."""

    items: Sequence[Any]
    """What is shared out, in the plan's order. Every worker has the same."""
    groups: Callable[[Any], list[Any]]
    """Takes a share of the items, which may be empty. A group is what one loss needs together."""
    passes: Callable[[list[Any]], Iterator[tuple[list[Any], Tensor]]]
    """The network's method that takes groups, and gives those of each pass with their outputs."""
    loss: Callable[[list[Any], Tensor], Mapping[str, Tensor | float]]
    """Takes what `passes` gives. "loss" is the pass's part of the update's loss; other terms are only summed."""
    outcome: Callable[[Sums], Outcome] = lambda sums: Outcome(sums["loss"], int(sums["tokens"]))


class Executor:
    """Every worker makes every call. `module` holds all that is trained."""

    def __init__(self, module: nn.Module, plan: Plan, workers: Workers) -> None:
        self.module, self.plan, self.workers = module, plan, workers
        self.loss_scale = LossScale() if plan.recipe.training.fp16 else None
        self.scale = 1.0
        """What the loss of the latest update is multiplied by."""
        self.exchange: Exchange | None = None
        """There is none for a single share, or where the workers have another way to combine what they find."""

    def update_rule(self) -> SynchronousAdamW:
        recipe, weights = self.plan.recipe, dict(self.module.named_parameters())
        rule = SynchronousAdamW(weights, recipe, self.workers, in_eight_bits(self.module, recipe.training))
        if self.workers.shares > 1 and not rule.sharded:
            sent_as = getattr(torch, recipe.runtime.gradient_dtype)
            self.exchange = Exchange(rule.flat, list(rule.parameters.values()), self.workers, sent_as)
        return rule

    def trained(self) -> Iterable[Tensor]:
        return self.module.parameters()

    def backward(self, step: int, work: Work) -> Sums:
        """Leaves the gradient for the update rule. If float16 overflows on any worker, all begin again lower."""
        if self.loss_scale is None:
            return self._attempt(step, work)
        self.scale = self.loss_scale.value
        while math.isfinite((sums := self._attempt(step, work))["loss"]):
            gradients = [local(weight.grad) for weight in self.trained() if weight.grad is not None]
            torch._foreach_mul_(gradients, 1 / self.scale)
            if all(self.workers.gather(math.isfinite(squared_norm(gradients)))):
                self.loss_scale.record(self.scale)
                break
            torch._foreach_zero_(gradients)
            self.scale = self.loss_scale.below(self.scale, step)
        return sums

    def own_terms(self, work: Work) -> Mapping[str, Tensor | float]:
        """Where there is no exchange, and so one share for each worker."""
        return run_passes(work, self.workers.own_part(work.items), defaultdict(float), self.scale)

    def _attempt(self, step: int, work: Work) -> Sums:
        workers, exchange = self.workers, self.exchange

        def terms(share: int) -> Mapping[str, Tensor | float]:
            torch.manual_seed(derive_seed(self.plan.recipe.seed, "dropout", step, share))
            if exchange is None:
                return self.own_terms(work)
            return run_passes(work, workers.share(work.items, share), defaultdict(float), self.scale, exchange.overlap)

        return _total(workers, lambda: exchange.summed(terms) if exchange else [terms(workers.rank)])


def run_passes(
    work: Work,
    items: Sequence[Any],
    terms: dict[str, Any],
    weight: float = 1.0,
    before_last: Callable[[], None] | None = None,
) -> dict[str, Any]:
    """Adds to the gradient, if there is one, and to `terms`. Those stay on the device, so that no pass waits for it.

    `before_last` is called ahead of the last backward pass, if the passes can tell which that is.
    """
    passes = work.passes(work.groups(items))
    if isinstance(passes, Passes):
        passes.before_last = before_last
    for groups, outputs in passes:
        found: Any = work.loss(groups, outputs) if groups else {"loss": outputs.sum() * 0}
        if torch.is_grad_enabled():
            (found["loss"] * weight).backward()
        for name, term in found.items():
            terms[name] += term.detach().double() if isinstance(term, Tensor) else term
    return terms


@torch.no_grad()
def measure(workers: Workers, work: Work) -> Sums:
    def terms(share: int) -> Mapping[str, Tensor | float]:
        found: dict[str, Any] = defaultdict(float)
        for chunk in _chunks(work.items, workers):
            run_passes(work, workers.share(chunk, share), found)
        return found

    return _total(workers, lambda: list(map(terms, workers.own_shares)))


def each(workers: Workers, items: Sequence[Item], make: Callable[[Sequence[Item]], list[Found]]) -> list[Found]:
    """What `make` gives for every share, in order. The passes over so many items have the same shares and workers."""
    shares = workers.by_share(lambda: [make(workers.share(items, share)) for share in workers.own_shares])
    return [found for share in shares for found in share]


def each_held_out(workers: Workers, rows: Sequence[int], make: Callable[[Sequence[int]], list[Found]]) -> list[Found]:
    return [found for chunk in _chunks(rows, workers) for found in each(workers, chunk, make)]


def _chunks(items: Sequence[Item], workers: Workers) -> Iterator[Sequence[Item]]:
    size = _HELD_OUT_AT_ONCE * workers.shares
    return (items[start : start + size] for start in range(0, len(items), size))


def _total(workers: Workers, terms: Callable[[], list[Mapping[str, Tensor | float]]]) -> Sums:
    """`terms` gives those of each of this worker's shares."""

    def numbers() -> list[Sums]:
        return [{name: float(term) for name, term in share.items()} for share in terms()]

    sums: Sums = defaultdict(float)
    for share in workers.by_share(numbers, shares_errors=False):
        for name, term in share.items():
            sums[name] += term
    return sums
