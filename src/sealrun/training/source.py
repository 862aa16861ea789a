"""The causal LM of a plan: as training begins with it, and as it is exported."""

from dataclasses import dataclass
from typing import Any

import torch

from sealrun.errors import InputError
from sealrun.models.loading import context_length, load_config, load_model
from sealrun.models.lora import add_adapter
from sealrun.plans.plan import Plan
from sealrun.training.shards import is_sharded, whole
from sealrun.training.workers import Workers

HOST = torch.device("cpu")


def length_limits(plan: Plan) -> tuple[int | None, int | None]:
    """The most tokens of a row, and the model's context."""
    context, wanted = context_length(load_config(plan.model)), plan.recipe.training.max_length
    if context and wanted and wanted > context:
        raise InputError(f"training.max_length is {wanted:,}, and the model's context is {context:,}. Lower it.")
    return wanted or context, context


@dataclass(frozen=True)
class ModelSource:
    plan: Plan
    tokenizer: Any
    stop_ids: list[int]

    def load(self, device: torch.device, *, bf16: bool, frozen: bool = False) -> Any:
        """As it is before the first update. Weights that will be trained are fp32 in any case."""
        recipe = self.plan.recipe
        dtype = torch.bfloat16 if bf16 and (frozen or recipe.lora) else torch.float32
        model = load_model(self.plan.model, device, recipe.seed, dtype).requires_grad_(not frozen)
        # Not all the added tokens: a text model can lack the image token of the tokenizer that its family shares.
        needed = max([self.tokenizer.vocab_size, *(token + 1 for token in self.stop_ids)])
        if needed > (entries := len(model.get_input_embeddings().weight)):
            raise InputError(
                f"The tokenizer has {needed:,} tokens, and the model embeds {entries:,}. "
                "Use the model's own tokenizer, or raise its vocab_size."
            )
        return add_adapter(model, recipe.lora, recipe.seed) if recipe.lora and not frozen else model

    def restored(self, model: Any, workers: Workers, *, altered: bool = False) -> Any:
        """For rank 0: `model` itself, or a fresh one with its trained weights if it is rounded or in slices."""
        if not (altered or any(is_sharded(weight) or weight.dtype != torch.float32 for weight in model.parameters())):
            return model
        fresh = self.load(HOST, bf16=False) if workers.rank == 0 else None
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                gathered = whole(weight)
                if fresh is not None:
                    fresh.get_parameter(name).detach().copy_(gathered)
        return fresh
