"""The causal LM of a plan, fitted to its rows: as training begins with it, and as it is exported."""

from typing import Any

import torch

from sealrun.errors import InputError
from sealrun.models.adapters import require_reloadable
from sealrun.models.fit import Fit
from sealrun.models.loading import HOST, context_length, load_config, load_model
from sealrun.models.lora import add_adapter
from sealrun.models.quantization.tensor import Quantized, dequantize
from sealrun.models.towers import freeze_towers
from sealrun.models.vocabulary import resize, untrained_tokens
from sealrun.storage import Json
from sealrun.training.machine import return_freed_memory
from sealrun.training.objective import Setting
from sealrun.training.shards import is_sharded, whole
from sealrun.training.workers import Workers


def run_context(setting: Setting) -> int | None:
    """A run keeps the context that it began with, since that decides which rows it drops."""
    config, earlier = load_config(setting.plan.model), setting.earlier
    return earlier.context or context_length(config, scaled=False) if earlier else context_length(config)


class ModelSource:
    def __init__(self, setting: Setting, fit: Fit) -> None:
        self.setting, self.fit, self.tokenizer, self.stop_ids = setting, fit, fit.tokenizer, fit.stop_ids
        self._token_rows = setting.earlier.token_rows if setting.earlier else None
        self._decoder_targets = setting.earlier.decoder_targets if setting.earlier else True
        if self._token_rows is not None and (lacking := sorted(set(fit.new_tokens) - set(self._token_rows))):
            raise InputError(
                f"The model has no embedding for {fit.named(lacking)}, and this run began without adding one.\n"
                "Train into a new output_dir."
            )
        for note in fit.notes:
            setting.note("new_tokens", note)

    @property
    def choices(self) -> Json:
        """Its part of the run's, once the model has been loaded."""
        context = run_context(self.setting)
        found = {"context": context, "token_rows": self._token_rows, "decoder_targets": self._decoder_targets}
        return found | {"uses_tools": any(rows.uses_tools for rows in self.setting.inputs.all)}

    def load(
        self, device: torch.device, dtype: torch.dtype = torch.float32, *, frozen: bool = False, narrow: bool = False
    ) -> Any:
        """As it is before the first update. Weights that will be trained are fp32 in any case."""
        recipe = self.setting.plan.recipe
        dtype = dtype if frozen or recipe.lora else torch.float32
        pin, as_causal = self.setting.plan.model, not self._decoder_targets
        model = load_model(pin, device, recipe.seed, dtype, as_causal=as_causal, narrow=narrow)
        if not recipe.lora:
            dequantize(model)
        if self.fit.new_tokens:
            resize(model, self.fit.new_tokens[-1] + 1)
        freeze_towers(model.requires_grad_(not frozen))
        if self._token_rows is None:
            self._token_rows = self._untrained(model) + self.fit.new_tokens
        if frozen or not recipe.lora:
            return model
        model = add_adapter(model, recipe.lora, recipe.seed, self._token_rows, plain_names=as_causal)
        if self.setting.earlier is None:
            require_reloadable(model)
        return model

    def restored(self, model: Any, workers: Workers, *, altered: bool = False, narrow: bool = False) -> Any:
        """For rank 0: `model` itself, or a fresh one with its trained weights if it is rounded or in slices.

        `model` may lose its frozen weights, to make room. `narrow` is as for `load_model`.
        """
        if not (altered or any(is_sharded(weight) or weight.dtype != torch.float32 for weight in model.parameters())):
            return model
        _drop_frozen(model)
        fresh = self.load(HOST, narrow=narrow) if workers.rank == 0 else None
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                gathered = whole(weight)
                if fresh is not None:
                    fresh.get_parameter(name).detach().copy_(gathered)
        return fresh

    def _untrained(self, model: Any) -> list[int]:
        """Without LoRA, every row is trained anyway."""
        if not self.setting.plan.recipe.lora:
            return []
        found = sorted(untrained_tokens(model, *self.fit.usage).difference(self.fit.new_tokens))
        found = self.setting.workers.gather(found)[0]
        if found:
            self.setting.note(
                "untrained_tokens",
                f"The model cannot tell {self.fit.named(found)} from other tokens, and LoRA alone could not teach it. "
                "The adapter trains the rows of each in the embedding and the head too.",
            )
        return found


def _drop_frozen(model: Any) -> None:
    for weight in model.parameters():
        if weight.is_cpu and not (weight.requires_grad or is_sharded(weight)):
            for tensor in weight.parts.values() if isinstance(weight, Quantized) else [weight]:
                tensor.data = tensor.new_empty(0)
    return_freed_memory()
