"""A saved model under evaluation. Its rows are checked before its weights are loaded."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import torch
from transformers import TrainerState

from sealrun.compute.devices import first_path
from sealrun.compute.generation import generate
from sealrun.compute.network import Network
from sealrun.compute.probe import settle
from sealrun.compute.room import device_room
from sealrun.data.dataset import Dataset
from sealrun.data.problems import Problems
from sealrun.data.rows import Row
from sealrun.errors import InputError, SealrunError
from sealrun.evaluation.results import RowResult
from sealrun.evaluation.scoring import score_rows
from sealrun.models.loading import (
    choose_device,
    context_length,
    embedding_count,
    in_four_bits,
    load_config,
    load_model,
    outline,
)
from sealrun.models.quantization.choice import BYTES_PER_NUMBER, chosen_weights
from sealrun.plans.pins import ModelPin
from sealrun.scoring.scorers import Scorer
from sealrun.storage import Json
from sealrun.tokens.overlong import Limit, Overlong
from sealrun.tokens.rendering import Renderer
from sealrun.tokens.replies import ReplyReader

_ROWS_AT_ONCE = 128
_WEIGHTS_SHARE = 0.75
"""Of a device's memory. The rest is for the rows."""


def _fitting_dtype(pin: ModelPin, device: torch.device) -> torch.dtype:
    """It goes by the device's whole memory, so that what else is running cannot change a score."""
    model = outline(pin)
    quantized = (
        sum(model.get_parameter(name).numel() for name in chosen_weights(model, None)) if in_four_bits(pin) else 0
    )
    if (
        4 * (model.num_parameters() - quantized) + BYTES_PER_NUMBER * quantized
        <= _WEIGHTS_SHARE * device_room(device).most
    ):
        return torch.float32
    return torch.bfloat16 if device.type == "cpu" or torch.cuda.is_bf16_supported(False) else torch.float16


class SavedModel:
    def __init__(self, pin: ModelPin, *, use_cpu: bool = False) -> None:
        self._pin, self._device = pin, choose_device(use_cpu)
        self.context = context_length(load_config(pin))
        self.vocabulary = embedding_count(pin) or math.inf
        self._dtype = _fitting_dtype(pin, self._device)

    @property
    def notes(self) -> list[str]:
        if self._dtype == torch.float32:
            return []
        name = str(self._dtype).removeprefix("torch.")
        return [f"The model does not fit this device in float32, so it computes in {name}."]

    @cached_property
    def network(self) -> Network:
        # In 16 bits, merging would round much of an adapter away.
        model = load_model(self._pin, self._device, dtype=self._dtype, merged=self._dtype == torch.float32)
        network = Network(model.requires_grad_(False), dtype=self._dtype)
        settle(network, first_path(network.device), generates=True)
        return network


class Candidate(SavedModel):
    """One that is asked through its chat template."""

    def __init__(self, pin: ModelPin, renderer: Renderer, *, use_cpu: bool = False) -> None:
        super().__init__(pin, use_cpu=use_cpu)
        self.renderer, self.reader = renderer, ReplyReader(renderer)

    @property
    def notes(self) -> list[str]:
        return [*self.renderer.notes, *super().notes]

    def overlong_rows(self, rows: Dataset[Row] | list[Row], *, loss: bool, policy: str | None) -> set[int]:
        """Renders every row, and refuses those that cannot be measured, unless they may be dropped."""
        whole, prompt = Limit(policy, context=self.context), Limit(policy, context=self.context, reserve=1)
        lengths: dict[Limit, dict[int, int]] = {whole: {}, prompt: {}}
        problems = Problems()
        for number, row in enumerate(rows):
            limit = whole if loss and row.trained else prompt
            try:
                lengths[limit][number] = self._length(row, limit.whole, whole=limit is whole)
            except Overlong as overlong:
                lengths[limit][number] = overlong.length
            except InputError as error:
                problems.add(row.place, error)
        problems.refuse()
        return {n for limit, found in lengths.items() for n in limit.dropped(found, lambda n: rows[n].place)}

    def measure(
        self,
        rows: Dataset[Row],
        dropped: set[int],
        scorer: Scorer | None,
        max_new_tokens: int,
        *,
        loss: bool,
        progress: Callable[[int, int], None],
    ) -> list[RowResult]:
        """One result for each row, in order."""
        results: list[RowResult] = []
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            chunk = {number: rows[number] for number in range(start, min(start + _ROWS_AT_ONCE, len(rows)))}
            kept = [row for number, row in chunk.items() if number not in dropped]
            losses = self._losses(kept) if loss else [(None, 0)] * len(kept)
            found = [RowResult(row.place) for row in kept]
            if scorer:
                trained = TrainerState(global_step=1, max_steps=1, epoch=1, num_train_epochs=1)
                found = score_rows(self.network, self.reader, kept, scorer, max_new_tokens, trained)
            whole = (replace(one, loss=mean, target_tokens=n) for one, (mean, n) in zip(found, losses, strict=True))
            results += [RowResult(row.place, dropped=True) if n in dropped else next(whole) for n, row in chunk.items()]
            progress(len(results), len(rows))
        return results

    def complete(self, rows: list[Row], max_new_tokens: int, temperature: float, seeds: list[int]) -> list[Json]:
        self.overlong_rows(rows, loss=False, policy=None)
        prompts, stops = [self.renderer.prompt(row) for row in rows], self.renderer.stop_ids
        completions = generate(self.network, prompts, stops, max_new_tokens, temperature=temperature, seeds=seeds)
        replies = map(self.reader.read, rows, prompts, (done.ids for done in completions))
        return [
            {"completion": reply.unframed, "finished": done.finished, "tool_calls": reply.calls}
            for done, reply in zip(completions, replies, strict=True)
        ]

    def _length(self, row: Row, room: float, *, whole: bool) -> int:
        texts = [ids for ids, _ in self.renderer.sequences(row, room)] if whole else [self.renderer.prompt(row, room)]
        if (highest := max(map(max, texts))) >= self.vocabulary:
            raise InputError(
                f"{row.place}: the model has no embedding for the token {self.renderer.text([highest])}. "
                "Use the model's own tokenizer."
            )
        return max(map(len, texts))

    def _losses(self, rows: list[Row]) -> list[tuple[float | None, int]]:
        """Each row's loss per target token, and how many it has."""
        by_row = [self.renderer.sequences(row) for row in rows]
        flat = [sequence for sequences in by_row for sequence in sequences]
        sums = iter(self.network.losses(flat) if flat else ())
        results = []
        for row, sequences in zip(rows, by_row, strict=True):
            total, tokens = sum(next(sums) for _ in sequences), sum(len(trained) for _, trained in sequences)
            if not math.isfinite(total):
                raise SealrunError(f"{row.place}: the loss is {total}, so the model's weights are damaged or diverged.")
            results.append((total / tokens if tokens else None, tokens))
        return results
