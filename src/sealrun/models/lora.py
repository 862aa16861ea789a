"""LoRA layers that pass over their activations fewer times than PEFT's, with the same parameters and maths."""

import re
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import Linear
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from sealrun.errors import InputError, near_miss
from sealrun.plans.recipe import LoraSettings
from sealrun.storage import derive_seed

_LAYERS = (nn.Linear, nn.Embedding, Conv1D)


def add_adapter(model: Any, settings: LoraSettings, seed: int) -> Any:
    """A PeftModel around `model`, with a fresh adapter that depends on `seed` alone."""
    targets = settings.target_modules
    layers = [name for name, module in model.named_modules() if isinstance(module, _LAYERS)]
    for target in targets if isinstance(targets, list) else []:
        if not any(name == target or name.endswith("." + target) for name in layers):
            hint = near_miss(target, {name.rpartition(".")[2] for name in layers})
            raise InputError(f'lora.target_modules: the model has no layer "{target}". {hint}')
    # Some mixtures of experts make their router a subclass of Linear that returns a tuple, which PEFT cannot adapt.
    routers = [name for name in layers if type(model.get_submodule(name)).__name__.endswith("Router")]
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.r,
        lora_alpha=int(settings.alpha) if settings.alpha % 1 == 0 else settings.alpha,
        lora_dropout=settings.dropout,
        target_modules=targets,
        exclude_modules=routers if routers and targets == "all-linear" else None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    torch.manual_seed(derive_seed(seed, "lora"))
    try:
        adapted = get_peft_model(model, config)
    except (ValueError, re.error) as error:
        raise InputError(f'lora.target_modules: {error}\nUse "all-linear", or a list of layer names.') from error
    if name := next(iter(_tied_targets(adapted)), None):
        raise InputError(
            f'lora.target_modules: "{name.rpartition(".")[2]}" shares its weights with another layer '
            "(tie_word_embeddings), so merging an adapter into it would change both.\n"
            "Leave it out, or remove lora to train all weights."
        )
    return adapted


def merge_adapter(adapted: Any) -> Any:
    """The plain model that computes what the PeftModel does. An adapted layer that was tied gets weights of its own."""
    for layer in _tied_targets(adapted).values():
        layer.weight = nn.Parameter(layer.weight.detach().clone())
        adapted.config.tie_word_embeddings = adapted.config.get_text_config().tie_word_embeddings = False
    return adapted.merge_and_unload()


def _tied_targets(adapted: Any) -> dict[str, Any]:
    """The layers under an adapter whose weights another layer uses too."""
    layers = {name: layer for name, layer in adapted.named_modules() if isinstance(layer, _LAYERS)}
    uses = Counter(id(layer.weight) for layer in layers.values())
    return {
        name.removesuffix(".base_layer"): layer
        for name, layer in layers.items()
        if name.endswith(".base_layer") and uses[id(layer.weight)] > 1
    }


def fuse_adapters(model: nn.Module) -> None:
    for layer in model.modules():
        if _is_ordinary(layer):
            layer.forward = partial(_forward, layer)


def merged_weight(layer: Any) -> Tensor | None:
    """The matrix that a linear layer multiplies by, with its adapter. None for a layer that may do more than that."""
    if type(layer) is not nn.Linear and not _is_ordinary(layer):
        return None
    weight: Tensor = layer.weight
    if type(layer) is nn.Linear or layer.disable_adapters or layer.merged:
        return weight
    name = layer.active_adapters[0]
    return weight.addmm(layer.lora_B[name].weight, layer.lora_A[name].weight, alpha=layer.scaling[name])


def _is_ordinary(layer: Any) -> bool:
    return type(layer) is Linear and type(layer.base_layer) is nn.Linear and not layer.lora_variant


def _forward(layer: Any, inputs: Tensor) -> Tensor:
    base, name = layer.base_layer, layer.active_adapters[0]
    drops = layer.training and not isinstance(layer.lora_dropout[name], nn.Identity)
    if drops or layer.disable_adapters or layer.merged or torch.is_autocast_enabled(inputs.device.type):
        outputs: Tensor = Linear.forward(layer, inputs)
        return outputs
    down, up = layer.lora_A[name].weight, layer.lora_B[name].weight
    outputs = _adapted(inputs.flatten(0, -2), base.weight, base.bias, down, up, layer.scaling[name])
    return torch.unflatten(outputs, 0, inputs.shape[:-1])


class _Adapted(torch.autograd.Function):
    """The low-rank products accumulate into the results of the frozen ones, in both directions."""

    @staticmethod
    def forward(
        context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float
    ) -> Tensor:
        narrow = inputs @ down.T  # [tokens, rank]
        context.save_for_backward(inputs, weight, down, up, narrow)
        context.scale = scale
        return nn.functional.linear(inputs, weight, bias).addmm_(narrow, up.T, alpha=scale)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (outputs,), (inputs, weight, down, up, narrow) = gradients, context.saved_tensors
        to_narrow = (outputs @ up).mul_(context.scale)
        to_inputs = (outputs @ weight).addmm_(to_narrow, down) if context.needs_input_grad[0] else None
        return to_inputs, None, None, to_narrow.T @ inputs, outputs.T @ (narrow * context.scale), None


_adapted: Callable[..., Tensor] = _Adapted.apply
