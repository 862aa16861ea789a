"""Weights in oneDNN's own layout, for decoding on a CPU. Each product would otherwise rearrange them anew."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sealrun.models.lora import merged_weight

_MOST_ROWS = 64
"""With more rows, the ordinary product is as quick."""
_LEAST_ELEMENTS, _MOST_BYTES = 2**16, 2 * 2**30


@contextmanager
def prepacked(model: nn.Module) -> Iterator[None]:
    """Inside, the linear layers compute with copies of their weights, up to `_MOST_BYTES` of them, and no gradient."""
    before: dict[nn.Module, Any] = {}
    room = _MOST_BYTES if torch.backends.mkldnn.is_available() and not torch.is_autocast_enabled("cpu") else 0
    try:
        for layer in _linear_layers(model):
            weight = layer.weight
            if not (weight.is_cpu and weight.dtype == torch.float32 and _LEAST_ELEMENTS <= weight.numel() <= room // 4):
                continue
            if (weight := merged_weight(layer)) is not None:
                room -= weight.nbytes
                before[layer] = vars(layer).get("forward")
                packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 16)
                layer.forward = partial(_forward, layer.forward, packed, layer.bias)
        yield
    finally:
        for layer, forward in before.items():
            del layer.forward
            if forward:
                layer.forward = forward


def _linear_layers(module: nn.Module) -> Iterator[Any]:
    """A layer with an adapter counts as one."""
    if isinstance(getattr(module, "base_layer", module), nn.Linear):
        yield module
    else:
        for child in module.children():
            yield from _linear_layers(child)


def _forward(ordinary: Callable[[Tensor], Tensor], packed: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    if inputs.shape[:-1].numel() > _MOST_ROWS:
        return ordinary(inputs)
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, packed, bias, "none", [], "")
    return outputs
