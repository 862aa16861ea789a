"""Log-probabilities of target tokens, without ever holding all the logits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

_LOGITS_PER_CHUNK = 2**24


class Head:
    """A model's output layer, with the scaling and capping that its configuration names."""

    def __init__(self, model: Any) -> None:
        config = model.config.get_text_config()
        self.layer = model.get_output_embeddings()
        self.scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        self.cap = getattr(config, "final_logit_softcapping", None)

    def logits(self, hidden: Tensor, temperature: float = 1.0) -> Tensor:
        logits: Tensor = self.layer(hidden).float()
        if self.cap:
            return logits.mul(self.scale / self.cap).tanh().mul(self.cap / temperature)
        return logits if self.scale == temperature else logits * (self.scale / temperature)

    def logprobs(self, hidden: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        """[tokens, width] and [tokens] give [tokens]. Where the layer's weight has a leading axis, so have they."""
        size = max(_LOGITS_PER_CHUNK // self.layer.weight.shape[:-1].numel(), 128)
        chunks = list(zip(hidden.split(size, -2), targets.split(size, -1), strict=True))
        is_plain = type(self.layer) is nn.Linear and not self.cap
        if is_plain and hidden.requires_grad and not self.layer.weight.requires_grad:
            return torch.cat([_frozen_head(*chunk, self, temperature) for chunk in chunks])
        *early, last = chunks
        # The backward pass starts with the last chunk, so keeping that one's logits adds nothing to the peak.
        parts = [checkpoint(self._logprobs, *chunk, temperature, use_reentrant=False) for chunk in early]
        return torch.cat([*parts, self._logprobs(*last, temperature)], -1)

    def _logprobs(self, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
        return target_logprobs(self.logits(hidden, temperature), targets)


def target_logprobs(logits: Tensor, targets: Tensor) -> Tensor:
    return -nn.functional.cross_entropy(logits.flatten(0, -2), targets.flatten(), reduction="none").view_as(targets)


class _FrozenHead(torch.autograd.Function):
    """With frozen weights, a token's gradient is one hidden-sized vector, found while its logits are at hand."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, targets: Tensor, head: Head, temperature: float) -> Tensor:
        logits, weight = head.logits(hidden, temperature), head.layer.weight
        logits -= logits.amax(dim=1, keepdim=True)
        chosen = logits.gather(1, targets[:, None])
        total = logits.exp_().sum(dim=1, keepdim=True)
        # The difference is taken before the product: in bf16, that would round a confident token's gradient away.
        logits.scatter_(1, targets[:, None], chosen.exp() - total)
        slope = (logits @ weight) * (-head.scale / temperature / total)
        context.save_for_backward(slope)
        return (chosen - total.log()).squeeze(1)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return gradients[0][:, None] * context.saved_tensors[0], None, None, None


_frozen_head: Callable[..., Tensor] = _FrozenHead.apply
