"""A causal LM under training: on its device, on the quickest path that is right, in passes that fit."""

from collections.abc import Callable, Iterable
from collections.abc import Sequence as Items
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sealrun.compute.devices import first_path, tuning
from sealrun.compute.layers import take_over
from sealrun.compute.memory import bytes_per_token, fitting_tokens
from sealrun.compute.network import PATHS, Network
from sealrun.compute.passes import Group
from sealrun.compute.probe import settle
from sealrun.compute.room import free_memory
from sealrun.compute.routers import Balance
from sealrun.models.export import save_model
from sealrun.models.loading import HOST, in_four_bits
from sealrun.plans.shares import exemption
from sealrun.runs.interfaces import Choices
from sealrun.tokens.sequences import Sequence
from sealrun.training.exchange import exchange_bytes
from sealrun.training.executor import Outcome, Sums, Work
from sealrun.training.footprint import Demand, require_room
from sealrun.training.machine import hardware
from sealrun.training.objective import Setting
from sealrun.training.scaling import compute_dtype
from sealrun.training.shards import local
from sealrun.training.source import ModelSource

if TYPE_CHECKING:
    from sealrun.training.sharding import Sharding


class LanguageModel:
    def __init__(
        self, setting: Setting, source: ModelSource, demand: Demand, *, generates: bool = False, reference: bool = False
    ) -> None:
        """With `reference`, the untrained model can be asked too."""
        self.setting, self.source = setting, source
        recipe, workers = setting.plan.recipe, setting.workers
        training, runtime, device = recipe.training, recipe.runtime, workers.device
        compiling = runtime.compile if runtime.engine == "sealrun" else False
        asked = {"compile": compiling, "device": hardware(device)["device"], "tokens": runtime.max_tokens_per_pass}
        kept = setting.earlier if setting.earlier and setting.earlier.asked == asked else Choices()
        dtype, sharding = compute_dtype(training, device), _sharding(setting)

        require_room(setting, demand)
        model = self._load(dtype, sharding)
        self.network = network = Network(model, dtype=dtype, max_examples=runtime.max_examples_per_pass)
        if training.router_aux_loss_coef:
            network.balance = Balance(network.causal_lm)
        operations = 6 * model.num_parameters() * demand.tokens * setting.plan.total_updates
        self._settle(kept.path or first_path(device, compiling, operations), generates)
        self.frozen = None
        if reference and not recipe.lora:
            self.frozen = Network(source.load(device, dtype, frozen=True), dtype=dtype)
            settle(self.frozen, max(network.path, "fused", key=PATHS.index))

        size = runtime.max_tokens_per_pass or kept.pass_tokens or tuning(device).pass_tokens
        per_token = None if size else bytes_per_token(network, device, recompute=training.gradient_checkpointing)
        take_over(network.causal_lm, recompute=training.gradient_checkpointing)
        if sharding:
            sharding.shard(network, getattr(torch, runtime.gradient_dtype))
        size = size or min(workers.gather(fitting_tokens(network, per_token, self._spare_memory())))
        for each in filter(None, (network, self.frozen)):
            each.max_tokens = size
        setting.choices = Choices(path=network.path, pass_tokens=size, asked=asked, **source.choices)

    def token_loss(self, items: Items[Any], sequences: Callable[[Any], Iterable[Sequence]], targets: int = 1) -> Work:
        """The cross-entropy of a share's `sequences`, over `targets`. It counts "tokens" and "targets" too."""

        def loss(groups: list[Group], logprobs: Tensor) -> dict[str, Tensor | float]:
            tokens = sum(len(group.sequences[0].ids) for group in groups)
            return {"loss": -logprobs.double().sum() / targets, "tokens": tokens, "targets": len(logprobs)}

        return Work(items, lambda share: [Group([row]) for row in sequences(share)], self.network.passes, loss)

    def balanced(self, work: Work, rows: int) -> Work:
        """With the mean load-balancing loss of the update's `rows` sequences, if the recipe asks for it."""
        if not (weight := self.setting.plan.recipe.training.router_aux_loss_coef):
            return work

        def loss(groups: list[Group], outputs: Tensor) -> dict[str, Tensor | float]:
            terms, share = work.loss(groups, outputs[:-1]), outputs[-1] / rows
            return {**terms, "loss": terms["loss"] + weight * share, "aux_loss": share}

        def outcome(sums: Sums) -> Outcome:
            own = work.outcome(sums)
            return replace(own, metrics=own.metrics | {"aux_loss": sums["aux_loss"]})

        passes: Any = work.passes
        return replace(work, passes=partial(passes, balances=True), loss=loss, outcome=outcome)

    def reference_logprobs(self, sequences: list[Sequence], temperature: float = 1.0) -> list[Tensor]:
        if self.frozen is not None:
            return self.frozen.score(sequences, temperature)
        with self.network.model.disable_adapter():
            logprobs = self.network.eval().score(sequences, temperature)
        self.network.train()
        return logprobs

    def export(self, folder: Path, weights_sha256: str) -> None:
        source, plan, workers = self.source, self.setting.plan_so_far, self.setting.workers
        # TRL's trainers edit the model's configuration.
        altered = plan.recipe.runtime.engine != "sealrun"
        only_adapter = bool(plan.recipe.lora) and not plan.model.adapter
        model = source.restored(self.network.model, workers, altered=altered, narrow=only_adapter)
        if workers.rank == 0:
            about: Any = {"plan": plan, "weights_sha256": weights_sha256, "tools": self.setting.choices.tools}
            save_model(model, source.tokenizer, source.stop_ids, folder, **about)

    def _load(self, dtype: torch.dtype, sharding: "Sharding | None") -> Any:
        pin, lora = self.setting.plan.model, self.setting.plan.recipe.lora
        if sharding is None or (lora and in_four_bits(pin)):
            return self.source.load(self.setting.workers.device, dtype)
        # Merging an adapter and DoRA's norms both take whole weights.
        with nullcontext() if pin.adapter or (lora and lora.use_dora) else sharding.reading_own_rows():
            return self.source.load(HOST, dtype)

    def _settle(self, highest: str, generates: bool) -> None:
        """All workers take one path."""
        setting, faults = self.setting, dict[str, str]()
        while True:
            own = settle(self.network, highest, generates=generates, device=setting.workers.device)
            paths, found = zip(*setting.workers.gather((self.network.path, own)), strict=True)
            faults |= {path: fault for each in found for path, fault in each.items()}
            highest = max(paths, key=PATHS.index)
            if len(set(paths)) == 1:
                break
        if faults and highest == "plain":
            setting.notify(
                "plain_path", f"This model's rows share no prefix, and go one at a time: {faults['blocks']}."
            )
        elif faults:
            why = "; ".join(f"{path}: {fault}" for path, fault in faults.items())
            setting.notify("simpler_path", f'The run takes the path "{highest}", since quicker ones failed ({why}).')

    def _spare_memory(self) -> int:
        """Less what the update rule will take: for each trained weight a gradient, two moments and a rounded copy."""
        trained = sum(local(weight).nbytes for weight in self.network.parameters() if weight.requires_grad)
        recipe, workers = self.setting.plan.recipe, self.setting.workers
        copies = 5 * recipe.decentralized.models_per_rank(workers.size) if recipe.decentralized else 4
        exchanged = 0 if exemption(recipe) else exchange_bytes(trained // 4, workers.shares, workers.size)
        return free_memory(workers.device) - copies * trained - exchanged


def _sharding(setting: Setting) -> "Sharding | None":
    if setting.plan.recipe.runtime.parallelism != "fsdp" or setting.workers.size == 1:
        return None
    from sealrun.training.sharding import Sharding  # it is slow to import

    return Sharding(setting.workers)
