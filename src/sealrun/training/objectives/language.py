"""What the objectives that train a causal LM on token sequences have in common."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sealrun.compute.network import Network
from sealrun.errors import InputError
from sealrun.models.export import save_model
from sealrun.models.loading import context_length, load_config, load_model, recompute_activations
from sealrun.models.lora import add_adapter
from sealrun.tokens.sequences import Sequence
from sealrun.training.objectives.base import Objective
from sealrun.training.shards import whole


class LanguageObjective(Objective):
    """A subclass tokenises its rows first, and then calls `load_network`."""

    tokenizer: Any
    stop_ids: list[int]
    network_kind = Network

    def max_length(self) -> int | None:
        context, wanted = context_length(load_config(self.plan.model)), self.recipe.training.max_length
        if context and wanted and wanted > context:
            raise InputError(f"training.max_length is {wanted:,}, and the model's context is {context:,}. Lower it.")
        return wanted or context

    def fresh_model(self) -> Any:
        """As it is before the first update, in fp32 on the CPU."""
        model = load_model(self.plan.model, torch.device("cpu"), self.recipe.seed)
        # Not all the added tokens: a text model can lack the image token of the tokenizer that its family shares.
        needed = max([self.tokenizer.vocab_size, *(token + 1 for token in self.stop_ids)])
        if needed > (entries := len(model.get_input_embeddings().weight)):
            raise InputError(
                f"The tokenizer has {needed:,} tokens, and the model embeds {entries:,}. "
                "Use the model's own tokenizer, or raise its vocab_size."
            )
        return add_adapter(model, self.recipe.lora, self.recipe.seed) if self.recipe.lora else model

    def load_network(self) -> None:
        training, runtime = self.recipe.training, self.recipe.runtime
        self.module = self.network = network = self.network_of(self.fresh_model())
        if network.reason:
            message = f"Rows go through this model one at a time, with no prefix sharing: {network.reason}."
            self.notify("plain_path", message)
        self.choices = self.choices.model_copy(update={"path": network.path})
        if training.gradient_checkpointing:
            recompute_activations(network.causal_lm)
        for parameter in network.parameters() if training.bf16 else []:
            if not parameter.requires_grad:
                parameter.data = parameter.data.bfloat16()
        if runtime.parallelism == "fsdp" and self.workers.size > 1:
            from sealrun.training.sharding import shard

            shard(network, self.workers, getattr(torch, runtime.gradient_dtype))
        else:
            network.to(self.workers.device)

    def network_of(self, model: Any) -> Network:
        runtime = self.recipe.runtime
        limits = {"max_tokens": runtime.max_tokens_per_pass, "max_examples": runtime.max_examples_per_pass}
        return self.network_kind(model, path=self.choices.path, bf16=self.recipe.training.bf16, **limits)

    def descend_on(self, sequences: list[Sequence]) -> tuple[float, int, int]:
        """Takes this worker's sequences. Returns the whole update's mean token loss, tokens and targets."""
        counts = sum(len(ids) for ids, _ in sequences), sum(len(trained) for _, trained in sequences)
        tokens, targets = map(sum, zip(*self.workers.gather(counts), strict=True))
        loss = self.network.backward(sequences, lambda _, logprobs: -logprobs.sum() / targets)
        return sum(self.workers.gather(loss)), tokens, targets

    def model_is_altered(self) -> bool:
        """Whether the model in use cannot be saved as it is: it is in slices, or is rounded."""
        return bool(self.network.lockstep or self.network.bf16)

    def export(self, folder: Path, weights: Mapping[str, Tensor], weights_sha256: str) -> None:
        leads, model = self.workers.rank == 0, self.network.model
        if self.model_is_altered():
            model = self.fresh_model() if leads else model
            for name, value in weights.items():
                gathered = whole(value)
                if leads:
                    model.get_parameter(name.removeprefix("model.")).detach().copy_(gathered)
        if leads:
            save_model(model, self.tokenizer, self.stop_ids, folder, plan=self.plan, weights_sha256=weights_sha256)
