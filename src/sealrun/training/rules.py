"""How gradients become new weights."""

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import product
from pathlib import Path

import torch
from torch import Tensor

from sealrun.plans.recipe import Recipe
from sealrun.runs.interfaces import Diverged, Team
from sealrun.storage import Json
from sealrun.training.groups import parameter_groups
from sealrun.training.moments import ByteMoments, Moments
from sealrun.training.shards import Saved, first_not_finite, is_sharded, local, save_shard
from sealrun.training.workers import Workers

_TOO_NARROW = "float16 ends at 65,504, which some models' activations pass. Those need training.bf16, or neither key."


class SynchronousAdamW:
    """All workers take the same AdamW step, along the gradient that the executor has summed."""

    stacked = False
    """Whether each weight has a leading axis of decentralized workers."""

    def __init__(
        self, parameters: Mapping[str, Tensor], recipe: Recipe, workers: Workers, in_bytes: Collection[str] = ()
    ) -> None:
        """`in_bytes` names the weights whose moments have 8 bits."""
        self.training, self.workers = recipe.training, workers
        self.files = workers.size
        """How many a checkpoint's tensors are dealt out to."""
        self.parameters = {name: value for name, value in parameters.items() if value.requires_grad}
        self.groups = parameter_groups(self.parameters, recipe.training)
        wide = {name: value for name, value in self.parameters.items() if name not in in_bytes}
        narrow = {name: value for name, value in self.parameters.items() if name in in_bytes}
        self.moments = Moments(wide, recipe.training)
        self.byte_moments = ByteMoments(narrow, recipe.training, stacked=self.stacked)
        self.sharded = any(map(is_sharded, self.parameters.values()))
        sizes = [0 if self.sharded else value.numel() for value in self.parameters.values()]
        self.flat = torch.zeros(sum(sizes) + -sum(sizes) % workers.size, device=workers.device)
        """The gradients in a row, padded so that it can be cut into one slice for each worker."""
        for value, part in zip(self.parameters.values(), self.flat[: sum(sizes)].split(sizes), strict=True):
            # A weight that no row reaches still has a gradient, of zero, so all workers treat it alike.
            value.grad = torch.zeros_like(value) if self.sharded else part.view_as(value)

    def apply(self, step: int, factor: float) -> Json:
        """Updates the weights at `factor` of the peak rates, clears the gradients, and returns what to log."""
        norm = self._whole_norm()
        if not math.isfinite(norm):
            raise diverged(step, "gradient")
        self.clip(self.gradients(), norm)
        self.descend(step, factor)
        return {"grad_norm": norm}

    def clip(self, gradients: list[Tensor], norm: float) -> None:
        if (limit := self.training.max_grad_norm) and norm + 1e-6 > limit:
            torch._foreach_mul_(gradients, limit / (norm + 1e-6))

    def descend(self, step: int, factor: float) -> None:
        kinds: list[Moments | ByteMoments] = [self.moments, self.byte_moments]
        for group, decays, moments in product(self.groups, (True, False), kinds):
            if names := [name for name in group.members if name in moments.weights and self.decays(name) == decays]:
                moments.descend(names, step, group.peak_rate * factor, self.training.weight_decay if decays else 0.0)
        torch._foreach_zero_(self.gradients())

    def decays(self, name: str) -> bool:
        return self.parameters[name].dim() >= 2

    def gradients(self) -> list[Tensor]:
        return [local(value.grad) for value in self.parameters.values() if value.grad is not None]

    @contextmanager
    def final_weights(self) -> Iterator[Mapping[str, Tensor]]:
        """The trained weights of the model that is evaluated and exported."""
        yield self.parameters

    def require_finite(self, step: int) -> None:
        require_finite(self._state(), step, self.workers)

    def save(self, folder: Path) -> None:
        private = self.byte_moments.state() if self.sharded else ()
        save_shard(folder, self._state(), self.workers, private=private, files=self.files)

    def load(self, folder: Path) -> None:
        with Saved(folder, self.workers) as saved:
            saved.fill(self._weights() | self.moments.state())
            self.byte_moments.load(saved)

    def _weights(self) -> dict[str, Tensor]:
        return {f"weight/{name}": value for name, value in self.parameters.items()}

    def _state(self) -> dict[str, Tensor]:
        return self._weights() | self.moments.state() | self.byte_moments.state()

    def _whole_norm(self) -> float:
        if self.sharded:
            torch._foreach_mul_(self.gradients(), self.workers.size)  # FSDP has taken their mean
        squares = squared_norm(self.gradients())
        return math.sqrt(sum(self.workers.gather(squares)) if self.sharded else squares)


def squared_norm(tensors: list[Tensor]) -> float:
    return torch.stack(torch._foreach_norm(tensors)).double().square().sum().item()


def require_finite(state: Mapping[str, Tensor], step: int, team: Team) -> None:
    """Comes before a save, since sealing prunes the older checkpoints. Every worker raises, or none."""
    if name := next(filter(None, team.gather(first_not_finite(state))), None):
        raise Diverged(
            f"After update {step:,}, {name} is not finite, so it was not sealed. The earlier checkpoints stay.\n"
            "Lower the learning rate, or add warm-up steps, and train into a new output_dir."
        )


def diverged(step: int, what: str, *, fp16: bool = False) -> Diverged:
    return Diverged(
        f"The {what} of update {step:,} is not finite, so the run stopped before that update.\n"
        "Lower training.learning_rate, or add training.warmup_steps, and train into a new output_dir."
        + (f"\n{_TOO_NARROW}" if fp16 else "")
    )
