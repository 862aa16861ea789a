"""Log-probabilities of target tokens, without ever holding all the logits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from sealrun.compute.compiling import compiled, vary
from sealrun.compute.cutoff import Cutoff
from sealrun.compute.devices import tuning
from sealrun.compute.linear import is_plain_linear, linear

CHUNKS_PER_PASS = 4
"""A chunk of logits is for at most this part of a pass's tokens, so that the pass size bounds its memory too."""
_FLOAT16_LIFT = 2.0**10
"""No loss scale reaches a gradient that is found in the forward pass, and small probabilities would round to zero."""


class Head:
    """A model's output layer, with the scaling and capping that its configuration names."""

    def __init__(self, model: Any) -> None:
        config = model.config.get_text_config()
        self.layer = model.get_output_embeddings()
        self.scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        self.scale *= getattr(config, "lm_head_multiplier", 1.0)
        self.cap = getattr(config, "final_logit_softcapping", None)
        self.cutoff = Cutoff()
        """The tokens that it leaves out are not sampled, and have no part in a log-probability."""

    @property
    def shape(self) -> torch.Size:
        """Of the weight, which a layer with trained token rows would copy if it were asked for it."""
        return torch.Size(getattr(self.layer, "original_module", self.layer).weight.shape)

    def logits(self, hidden: Tensor, temperature: float = 1.0) -> Tensor:
        logits: Tensor = self.layer(hidden).float()
        if self.cap:
            return logits.mul(self.scale / self.cap).tanh().mul(self.cap / temperature)
        return logits if self.scale == temperature else logits * (self.scale / temperature)

    def logprobs(
        self, hidden: Tensor, targets: Tensor, pass_tokens: int, temperature: float = 1.0, compiles: bool = False
    ) -> Tensor:
        """[tokens, width] and [tokens] give [tokens]. Where the layer's weight has a leading axis, so have they."""
        size = chunk_size(hidden.device, self.shape[:-1].numel(), pass_tokens)
        chunks = list(zip(hidden.split(size, -2), targets.split(size, -1), strict=True))
        if (
            is_plain_linear(self.layer)
            and not (self.cap or self.cutoff)
            and hidden.requires_grad
            and not self.layer.weight.requires_grad
        ):
            return torch.cat([_frozen_head(*chunk, self.layer, self.scale / temperature, compiles) for chunk in chunks])
        *early, last = chunks
        # The backward pass starts with the last chunk, so keeping that one's logits adds nothing to the peak.
        parts = [checkpoint(self._logprobs, *chunk, temperature, use_reentrant=False) for chunk in early]
        return torch.cat([*parts, self._logprobs(*last, temperature)], -1)

    def _logprobs(self, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
        return self.picked(self.logits(hidden, temperature), targets)

    def picked(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The targets' log-probabilities. A target is never cut off: rounding or dropout may have moved the line."""
        if self.cutoff:
            excluded = self.cutoff.excluded(logits).scatter_(-1, targets[..., None], False)
            logits = logits.masked_fill(excluded, -torch.inf)
        return target_logprobs(logits, targets)


def chunk_size(device: torch.device, vocabulary: int, pass_tokens: int) -> int:
    return max(min(tuning(device).logits_per_chunk // vocabulary, pass_tokens // CHUNKS_PER_PASS), 128)


def target_logprobs(logits: Tensor, targets: Tensor) -> Tensor:
    return -nn.functional.cross_entropy(logits.flatten(0, -2), targets.flatten(), reduction="none").view_as(targets)


def _softmax(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The targets' log-probabilities, and the gradient of their negatives by the logits."""
    logprobs = logits.log_softmax(1, dtype=torch.float32)
    chosen = logprobs.gather(1, targets)
    # The difference is taken before the product: in bf16, that would round a confident token's gradient away.
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets
    slopes = torch.where(is_target, chosen.expm1(), logprobs.exp_())
    return chosen, (slopes.mul_(_FLOAT16_LIFT) if logits.dtype == torch.float16 else slopes).to(logits.dtype)


class _FrozenHead(torch.autograd.Function):
    """With frozen weights, a token's gradient is one hidden-sized vector, found while its logits are at hand."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, targets: Tensor, layer: Any, scale: float, compiles: bool) -> Tensor:
        bias = None if layer.bias is None else layer.bias * scale
        logits, targets, softmax = (
            linear(hidden * scale, layer.weight, bias).detach(),
            targets[:, None].clone(),
            _softmax,
        )
        if compiles and len(targets) > 1:
            vary([(logits, 0), (targets, 0)])
            softmax = compiled(_softmax)
        chosen, slopes = softmax(logits, targets)
        lift = _FLOAT16_LIFT if slopes.dtype == torch.float16 else 1.0
        context.save_for_backward(linear(slopes, layer.weight.T).float() * (-scale / lift))
        return chosen.squeeze(1)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return gradients[0][:, None] * context.saved_tensors[0], None, None, None, None


_frozen_head: Callable[..., Tensor] = _FrozenHead.apply
