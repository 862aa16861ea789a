"""How much memory a worker needs, from the model's layers on the meta device and the lengths of the rows."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from peft.tuners.lora.layer import LoraLayer, ParamWrapper
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from sealrun.compute.devices import tuning
from sealrun.compute.head import chunk_size
from sealrun.compute.layers import decoder_layers
from sealrun.compute.memory import BYTES_PER_LOGIT, LEAST_TOKENS
from sealrun.compute.mixers import mixer_of
from sealrun.compute.room import Room, device_room, gigabytes
from sealrun.compute.tree import Tree
from sealrun.errors import InputError
from sealrun.models.loading import choose_device, in_four_bits, outline
from sealrun.models.quantization.choice import BYTES_PER_NUMBER, chosen_weights
from sealrun.plans.memory import describe, remedies
from sealrun.plans.methods.table import spec_of
from sealrun.plans.plan import Plan
from sealrun.plans.recipe import Recipe
from sealrun.plans.shares import exemption
from sealrun.storage import Json
from sealrun.tokens.cache import TokenizedRows
from sealrun.training.exchange import exchange_bytes
from sealrun.training.moments import in_eight_bits
from sealrun.training.objective import Setting

_PROCESS = {"cpu": 650e6, "cuda": 700e6}
"""Python and the libraries, or CUDA's context and workspaces."""
_KEPT_BYTES = {4: 4, 2: 3}
"""What the backward pass keeps for each input and output of a matrix, by the bytes of the numbers that it computes in.
Norms and attention keep fp32 in either case."""
_MIXING = 6
"""A recurrence that is written in PyTorch keeps about so many times what its matrices do."""
_SLACK = 1.2
"""For the allocator's gaps."""
_PAIRS_READ = 128
_WORTH_SAYING = 0.98
"""A remedy must bring the total below this share."""


class Demand(NamedTuple):
    tokens: int
    """About how many an update computes."""
    longest: int
    """The tokens of the longest row. A pair has both of its answers, which go through one pass."""

    @classmethod
    def of_rows(cls, plan: Plan, stages: list[TokenizedRows], limit: int | None, reserve: int) -> "Demand":
        """`reserve` is for a completion."""
        rows, count, room = stages[0], plan.rows_per_update, (limit or math.inf) - reserve
        sample = [ids for place in range(count) for ids, _ in rows[place * len(rows) // count]]
        longest = max(int(each.lengths[each.lengths <= room].max(initial=0)) for each in stages)
        if (shape := spec_of(plan.recipe).conversations) and shape.has_verdicts:
            longest = max(longest, *(_largest_pair(each, room) for each in stages))
        return cls(len(Tree(sample)) + plan.global_batch_size * reserve, longest + reserve)

    @classmethod
    def of_windows(cls, plan: Plan, length: int) -> "Demand":
        return cls(plan.rows_per_update * length, length)


def _largest_pair(rows: TokenizedRows, room: float) -> int:
    """Among those with the longest answers, since only a row's longer side is known without reading it."""
    numbers = np.argsort(np.where(rows.lengths <= room, -rows.lengths, 0), kind="stable")[:_PAIRS_READ].tolist()
    return max((len(Tree([ids for ids, _ in rows[n]])) for n in numbers if rows.lengths[n] <= room), default=0)


class Footprint(NamedTuple):
    """In bytes."""

    weights: int
    trained_state: int
    one_pass: int
    process: int


@dataclass(frozen=True)
class _Layer:
    weights: int
    widths: int
    """Of the inputs and the outputs of the matrices that a token goes through."""
    inputs: int
    """Of those that have an adapter."""
    summed: int
    """The experts' weights that an adapter is added to, in a copy."""


class _Sizes:
    """Counts of numbers in a model as a recipe would train it."""

    def __init__(self, plan: Plan, recipe: Recipe) -> None:
        model = outline(plan.model, lora=recipe.lora)
        base = model.get_base_model() if recipe.lora else model
        weights = dict(model.named_parameters())
        trained = [weight for weight in weights.values() if weight.requires_grad]
        self.trained, self.largest_trained = _count(trained), max(weight.numel() for weight in trained)
        self.frozen = _count(weights.values()) - self.trained
        in_bytes = in_eight_bits(model, recipe.training.model_copy(update={"optim": "adamw_8bit"}))
        self.in_bytes = _count(weights[name] for name in in_bytes)
        chosen = (name for name in chosen_weights(base, None) if ".lora_" not in name)
        self.quantizable = _count(weight for weight in map(base.get_parameter, chosen) if not weight.requires_grad)
        self.vocabulary, self.width = base.get_output_embeddings().weight.shape
        layers, config = decoder_layers(base) or [base.get_decoder()], base.config.get_text_config()
        self.layers = [_measure(layer, config) for layer in layers]
        self.largest = max(weight.numel() for layer in layers for weight in layer.parameters())


def _measure(layer: nn.Module, config: Any) -> _Layer:
    mixer, widths, inputs, summed = mixer_of(layer), 0, 0, 0
    # A convolution alone has no weight outside its own layers.
    mixing = set(mixer.modules()) if mixer is not None and list(mixer.parameters(recurse=False)) else set()
    chosen = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or 1
    part: Any
    for name, part in layer.named_modules():
        if isinstance(part, ParamWrapper):
            summed += part.get_param().numel()
        elif isinstance(part, LoraLayer):
            inputs += part.in_features
        elif isinstance(part, nn.Linear | Conv1D) and ".lora_" not in name:
            widths += sum(part.weight.shape) * (_MIXING if part in mixing else 1)
        elif "experts" in name:
            widths += sum(sum(each.shape[1:]) * chosen for each in part.parameters(recurse=False) if each.dim() == 3)
    return _Layer(_count(layer.parameters()), widths, inputs, summed)


def _count(weights: Iterable[Tensor]) -> int:
    return sum(weight.numel() for weight in weights)


class Estimate:
    """Of one of so many workers on such a device."""

    def __init__(self, plan: Plan, demand: Demand, device: torch.device, workers: int, shares: int = 0) -> None:
        self.plan, self.demand, self.device, self.workers = plan, demand, device, workers
        self.shares = shares or max(plan.recipe.runtime.shares or 1, workers)
        self._sizes, self._in_four_bits = _Sizes(plan, plan.recipe), in_four_bits(plan.model)
        self.pass_tokens = self._pass_tokens(plan.recipe)
        self.footprint = self._footprint(plan.recipe, self._sizes, workers)
        self.total = sum(self.footprint)

    def advice(self) -> list[str]:
        """Each change that helps, with the total that it would give, the best first."""
        found = []
        for remedy in remedies(self.plan.recipe, self.workers, self.pass_tokens):
            same = remedy.recipe.lora == self.plan.recipe.lora
            sizes = self._sizes if same else _Sizes(self.plan, remedy.recipe)
            if (total := sum(self._footprint(remedy.recipe, sizes, remedy.workers))) < _WORTH_SAYING * self.total:
                found.append((total, f"{describe(remedy)}: {gigabytes(total)}"))
        return [line for _, line in sorted(found)]

    def report(self, room: Room | None) -> Json:
        """`room` is None where the run will be on other machines."""
        fits = room and self.total <= room.free
        return {
            **self.footprint._asdict(),
            "total": self.total,
            "device": self.device.type,
            "workers": self.workers,
            "pass_tokens": self.pass_tokens,
            "available": room and int(room.free),
            "fits": fits,
            "advice": [] if fits else self.advice(),
        }

    def _pass_tokens(self, recipe: Recipe) -> int:
        """A GPU's pass grows to fill the memory that is left, so the smallest one counts."""
        return recipe.runtime.max_tokens_per_pass or tuning(self.device).pass_tokens or LEAST_TOKENS

    def _footprint(self, recipe: Recipe, sizes: _Sizes, workers: int) -> Footprint:
        training, number = recipe.training, 2 if recipe.training.bf16 or recipe.training.fp16 else 4
        slices = workers if recipe.runtime.parallelism == "fsdp" else 1
        models = max(recipe.decentralized.num_models // workers, 1) if recipe.decentralized else 1
        quantized = sizes.quantizable if recipe.lora and (recipe.model.quantization or self._in_four_bits) else 0
        frozen = (sizes.frozen - quantized) * (number if recipe.lora else 4) / slices + quantized * BYTES_PER_NUMBER
        reference = number * (sizes.frozen + sizes.trained) if spec_of(recipe).holds_second_model else 0
        trained = 4 * sizes.trained / slices
        moments = 2 * trained - (6 * sizes.in_bytes / slices if training.optim == "adamw_8bit" else 0)
        initial = trained if self.device.type == "cpu" else 0  # the host keeps it, to report how far they moved
        state = models * (trained + moments) + (models * trained if recipe.decentralized else 0) + initial
        shares = workers if exemption(recipe) else self.shares
        state += 0 if exemption(recipe) else exchange_bytes(sizes.trained, shares, workers)

        one_pass = self._pass(recipe, sizes, shares, number, in_four_bits=bool(quantized))
        if slices > 1:  # the layer that runs, the next, and all outside the layers are whole, with their gradients
            in_layers = [layer.weights for layer in sizes.layers]
            whole = 2 * max(in_layers) + sizes.frozen + sizes.trained - sum(in_layers)
            one_pass += whole * (number if recipe.lora else 8)
        return Footprint(*map(int, (frozen + trained + reference, state, one_pass, _PROCESS[self.device.type])))

    def _pass(self, recipe: Recipe, sizes: _Sizes, shares: int, number: int, *, in_four_bits: bool) -> float:
        lora, size = recipe.lora, self._pass_tokens(recipe)
        tokens = max(min(size, math.ceil(self.demand.tokens / shares)), self.demand.longest)
        per_input = 2 * number if lora and (lora.dropout or lora.use_dora) else 0  # a mask, and a copy
        kept = [
            tokens * (_KEPT_BYTES[number] * layer.widths + per_input * layer.inputs)
            + (2 * layer.weights if number == 2 and not lora else 0)  # their rounded copies
            + (0 if in_four_bits else number * layer.summed)
            for layer in sizes.layers
        ]
        inputs = tokens * sizes.width * len(kept) * (number if lora else 4)
        layers = inputs + 2 * max(kept) if recipe.training.gradient_checkpointing else sum(kept) + max(kept)
        at_once = chunk_size(self.device, sizes.vocabulary, size) if recipe.runtime.engine == "sealrun" else tokens
        logits = min(at_once, tokens) * sizes.vocabulary * BYTES_PER_LOGIT
        # A weight's gradient is made whole before it is added, and a weight in 4 bits before it is used.
        whole = 4 * sizes.largest_trained + (2 * number * sizes.largest if in_four_bits else 0)
        return float(_SLACK * (layers + logits + whole))


def inspect_memory(plan: Plan, demand: Demand) -> Json:
    """For the fewest workers of a recipe's Slurm job, or else for one on this machine."""
    use_cpu = plan.recipe.training.use_cpu
    if slurm := plan.recipe.slurm:
        device = torch.device("cuda" if slurm.gpus_per_node and not use_cpu else "cpu")
        return Estimate(plan, demand, device, slurm.worker_counts[0]).report(None)
    device = choose_device(use_cpu)
    return Estimate(plan, demand, device, 1).report(device_room(device))


def require_room(setting: Setting, demand: Demand) -> None:
    """Refuses a run whose weights and their state alone cannot fit, and says if the rest may not."""
    workers = setting.workers
    estimate = Estimate(setting.plan, demand, workers.device, workers.size, workers.shares)
    rooms = workers.gather(device_room(workers.device))
    pools = [each.pool for each in rooms]
    room = min((each.shared(pools.count(each.pool)) for each in rooms), key=lambda each: each.free)
    if estimate.total <= room.free:
        return
    certain = estimate.footprint.weights + estimate.footprint.trained_state
    need = f"A worker needs about {gigabytes(estimate.total)}, {gigabytes(certain)} of it for weights and their state"
    advice = "".join(f"\n  {line}" for line in estimate.advice())
    advice = f" To take less:{advice}" if advice else " Use a smaller model."
    if certain > room.most:
        raise InputError(f"{need}, and {room.name} has {gigabytes(room.most)}.{advice}")
    setting.notify("little_memory", f"{need}, and {room.name} has {gigabytes(room.free)} free.{advice}")
