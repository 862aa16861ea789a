"""A network for windows of text. They have one length and share no prefix, so a pass is a plain batch."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from sealrun.compute.head import target_logprobs
from sealrun.compute.network import Network

T = TypeVar("T")


class WindowNetwork(Network):
    def __init__(self, model: Any, **options: Any) -> None:
        super().__init__(model, **options)
        self.reason = None  # the plain path is batched too, so the user has nothing to be told

    def cut(self, windows: Sequence[T], length: int) -> Iterator[Sequence[T]]:
        """The windows of each pass. With sharded weights, some passes may have none."""
        size = self.rows_per_pass(length)
        passes = -(-len(windows) // size)
        for number in range(self.lockstep(passes) if self.lockstep else passes):
            yield windows[number * size : (number + 1) * size]

    def summed_loss(self, windows: Any) -> Tensor:
        """One pass over an array of windows, [..., length + 1]."""
        ids = torch.as_tensor(windows, device=self.device)
        logprobs: Tensor = self(ids) if len(ids) else self(ids.new_zeros(1, 2)) * 0
        return -logprobs.sum()

    def forward(self, sequences: Any, *arguments: Any, **options: Any) -> Tensor:
        """[windows, length + 1] gives [tokens]. With packed weights, both have the worker as a leading axis."""
        if not isinstance(sequences, Tensor):
            return super().forward(sequences, *arguments, **options)
        inputs, targets = sequences[..., :-1].flatten(0, -2), sequences[..., 1:].flatten(-2)
        given = {"input_ids": inputs, "use_cache": False}
        if sequences.dim() == 3:  # learned positions are a worker's own, so they cannot be broadcast
            given["position_ids"] = torch.arange(inputs.shape[1], device=inputs.device).expand_as(inputs)
        with self.autocast():
            if self.path == "plain":
                return target_logprobs(self.model(**given).logits.float(), targets)
            hidden = self.causal_lm.base_model(**given).last_hidden_state
            return self.head.logprobs(hidden.reshape(*targets.shape, -1), targets)
