"""Decentralized AdamW: each worker descends along its own gradient, and mixes its weights with its neighbours'."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import torch
from torch import Tensor

from sealrun.compute.network import Network
from sealrun.plans.decentralized import DecentralizedSettings
from sealrun.plans.plan import Plan
from sealrun.storage import Json
from sealrun.training.executor import Executor, Work
from sealrun.training.moments import in_eight_bits
from sealrun.training.objective import Objective
from sealrun.training.packing import Pack
from sealrun.training.rules import SynchronousAdamW, diverged, squared_norm
from sealrun.training.schedule import is_evaluated, is_last, is_logged, rate_factor
from sealrun.training.shards import Saved, save_shard
from sealrun.training.workers import Workers


class Decentralized(Executor):
    """The rows of an update are dealt out to the workers in turn, and each has the mean loss over its own."""

    def __init__(self, objective: Objective) -> None:
        super().__init__(objective.module, objective.plan, objective.workers)
        settings = self.plan.recipe.decentralized
        assert settings is not None and isinstance(self.module, Network)
        self.models, self.pack = settings.num_models, Pack(self.module, settings.models_per_rank(self.workers.size))
        if self.pack.size > 1 and not self.pack.batches:
            message = "The packed workers take turns, since this model's layers cannot be batched."
            objective.setting.notify("packing", message)

    def update_rule(self) -> SynchronousAdamW:
        return Gossip(self.pack, self.plan, self.workers)

    def trained(self) -> Iterable[Tensor]:
        return self.pack.weights.values()

    def own_terms(self, work: Work) -> Mapping[str, Tensor]:
        shares = [work.items[worker :: self.models] for worker in range(self.models)]
        return self.pack.backward(work, self.workers.own_part(shares), self.models * self.scale)


class Gossip(SynchronousAdamW):
    """A rank holds a run of neighbouring workers: all of them, one, or any equal share. Moments are never mixed."""

    stacked = True

    def __init__(self, pack: Pack, plan: Plan, ranks: Workers) -> None:
        super().__init__(pack.weights, plan.recipe, ranks, in_eight_bits(pack.network, plan.recipe.training))
        assert plan.recipe.decentralized is not None
        self.plan, self.settings, self.pack = plan, plan.recipe.decentralized, pack
        self.stacks = [weight.detach() for weight in self.parameters.values()]
        self._gradients = [[stack[place] for stack in self.gradients()] for place in range(pack.size)]
        self._mean_is_current = True
        self._gamma = AdaptiveWeight(plan)

    def apply(self, step: int, factor: float) -> Json:
        own = [math.sqrt(squared_norm(gradients)) for gradients in self._gradients]
        norms = [norm for part in self.workers.gather(own) for norm in part]
        if not all(map(math.isfinite, norms)):
            raise diverged(step, "gradient")
        for gradients, norm in zip(self._gradients, own, strict=True):
            self.clip(gradients, norm)
        gamma = self._gamma.at(step)
        if self.settings.scheme == "awc":
            mix(self.stacks, self.settings, step - 1, gamma, self.workers)
        self.descend(step, factor)
        if self.settings.scheme == "atc":
            mix(self.stacks, self.settings, step - 1, gamma, self.workers)
        self._mean_is_current = False

        logged: Json = {"grad_norm": math.fsum(norms) / len(norms)}
        if self.settings.adaptive_consensus:
            logged["consensus_gamma"] = gamma
        # Across ranks the mean costs what gossip is there to save, so it is taken only when it is needed anyway.
        mean_is_needed = is_evaluated(self.plan, step) or is_last(self.plan, step)
        if is_logged(self.plan, step) and (self.workers.size == 1 or mean_is_needed):
            logged["consensus_distance"] = self._consensus_distance(step)
        return logged

    def decays(self, name: str) -> bool:
        return self.pack.own[name].dim() >= 2

    @contextmanager
    def final_weights(self) -> Iterator[Mapping[str, Tensor]]:
        yield self._mean()

    def save(self, folder: Path) -> None:
        state = self._state()
        save_shard(folder, state, self.workers, private=state)

    def load(self, folder: Path) -> None:
        with Saved(folder, self.workers) as saved:
            saved.fill(self._state())
        self._mean_is_current = False

    def _state(self) -> dict[str, Tensor]:
        """Named by worker and not by rank, so that a run can resume on another count of ranks."""
        first = self.workers.rank * self.pack.size
        return {
            f"worker-{first + place}/{name}": stack.detach()[place]
            for name, stack in super()._state().items()
            for place in range(self.pack.size)
        }

    def _mean(self) -> Mapping[str, Tensor]:
        if not self._mean_is_current:
            means = [weight.detach() for weight in self.pack.own.values()]
            torch._foreach_copy_(means, _means(self.stacks, self.workers))
            self._mean_is_current = True
        return self.pack.own

    def _consensus_distance(self, step: int) -> float:
        """The root mean square of the workers' distances from their mean."""
        pairs = zip(self.stacks, self._mean().values(), strict=True)
        squares = squared_norm([torch.dist(stack, mean.detach()) for stack, mean in pairs])
        distance = math.sqrt(sum(self.workers.gather(squares)) / self.settings.num_models)
        if not math.isfinite(distance):
            raise diverged(step, "consensus distance")
        return distance


class AdaptiveWeight:
    """γ, with which the mixing matrix W becomes γW + (1 − γ)I. From its start on, it falls with the learning rate."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.start, self.power = plan, plan.total_updates, 0.0
        if adaptive := plan.recipe.decentralized and plan.recipe.decentralized.adaptive_consensus:
            self.start, self.power = math.ceil(Fraction(str(adaptive.start_frac)) * plan.total_updates), adaptive.p
        self.peak = max((rate_factor(plan, done + 1) for done in range(self.start, plan.total_updates)), default=0)

    def at(self, step: int) -> float:
        if step <= self.start or not self.peak:
            return 1.0
        return math.pow(rate_factor(self.plan, step) / self.peak, self.power)


def mix(stacks: list[Tensor], settings: DecentralizedSettings, turn: int, gamma: float, ranks: Workers) -> None:
    """Mixes, in place, tensors whose first axis is this rank's workers. `turn` counts the updates before this one."""
    if settings.num_models == 1:
        return
    if settings.topology == "complete":
        for stack, mean in zip(stacks, _means(stacks, ranks), strict=True):
            stack.lerp_(mean, gamma)
        return
    if settings.topology == "one_peer_ring":
        shift = -1 if turn % 2 else 1
    else:
        shift = 2 ** (turn % (settings.num_models - 1).bit_length())
    for stack, peers in zip(stacks, _peers(stacks, shift, ranks), strict=True):
        stack.lerp_(peers, gamma / 2)


def _means(stacks: list[Tensor], ranks: Workers) -> list[Tensor]:
    total = torch.cat([stack.sum(0).flatten() for stack in stacks])
    ranks.sum_(total)
    total /= len(stacks[0]) * ranks.size
    parts = total.split([stack[0].numel() for stack in stacks])
    return [part.view(stack.shape[1:]) for part, stack in zip(parts, stacks, strict=True)]


def _peers(stacks: list[Tensor], shift: int, ranks: Workers) -> Iterator[Tensor]:
    """For each stack, a copy of the weights that worker i − shift has, in the place of worker i."""
    if ranks.size == 1:
        return (stack.roll(shift, 0) for stack in stacks)
    held = len(stacks[0])
    count = held * ranks.size
    own = torch.cat([stack.reshape(held, -1) for stack in stacks], 1)  # one message for each worker
    peers, sent, received = own.roll(shift, 0), [], []
    for sender in range(count):
        receiver = (sender + shift) % count
        origin, target = sender // held, receiver // held
        if origin == ranks.rank != target:
            sent.append((own[sender % held], target))
        if target == ranks.rank != origin:
            received.append((peers[receiver % held], origin))
    ranks.exchange(sent, received)
    parts = peers.split([stack[0].numel() for stack in stacks], 1)
    return (part.view_as(stack) for part, stack in zip(parts, stacks, strict=True))
