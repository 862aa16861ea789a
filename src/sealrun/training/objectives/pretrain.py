"""Pretraining: the mean loss over all the tokens of an update's windows."""

import math

import numpy as np
import torch

from sealrun.compute.windows import WindowNetwork
from sealrun.models.loading import refuse_unknown_keys
from sealrun.storage import Json
from sealrun.tokens.corpus import Corpus
from sealrun.tokens.stream import TokenStream
from sealrun.training.gossip import Gossip
from sealrun.training.objectives.base import Outcome, Setting
from sealrun.training.objectives.language import LanguageObjective
from sealrun.training.packing import Pack
from sealrun.training.rules import SynchronousAdamW


class Pretrain(LanguageObjective):
    network_kind = WindowNetwork
    network: WindowNetwork

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        decentralized = self.recipe.decentralized
        held = decentralized.models_per_rank(self.workers.size) if decentralized else 0
        refuse_unknown_keys(self.plan.model)
        self.max_length()  # refuses windows that are longer than the model's context
        self.corpus = Corpus(self.plan, self.inputs)
        self.tokenizer, self.stop_ids = self.corpus.tokenizer, [self.corpus.tokenizer.eos_token_id]
        for note in self.corpus.notes if self.first_start else []:
            self.notify("corpus", note)
        self.load_network()
        self.pack = Pack(self.network, held) if held else None
        if self.pack and held > 1 and not self.pack.batches:
            self.notify("packing", "The packed workers take turns, since this model's layers cannot be batched.")

    def epoch_length(self, stage: int) -> int:
        return len(self.corpus.stages[stage])

    def update_rule(self) -> SynchronousAdamW:
        return Gossip(self.pack, self.plan, self.workers) if self.pack else super().update_rule()

    def backward(self, step: int, stage: int, rows: list[int]) -> Outcome:
        stream = self.corpus.stages[stage]
        if self.pack:
            models = self.pack.size * self.workers.size
            shares = self.workers.share([rows[worker::models] for worker in range(models)])
            loss = self.pack.backward(stream, shares) / models
        else:
            loss = self._descend(stream, rows)
        return Outcome(sum(self.workers.gather(loss)), len(rows) * stream.length)

    def evaluate(self) -> dict[str, float]:
        stream, network = self.corpus.held_out, self.network
        assert stream is not None and self.inputs.evaluation is not None
        passes = network.cut(self.workers.share(range(len(stream))), stream.length)
        own = [self._measure(stream.windows(numbers)) for numbers in passes]
        tail = self._measure(stream.tail())  # on every rank, as sharded weights need them all
        losses, counts = zip(tail, *(part for parts in self.workers.gather(own) for part in parts), strict=True)
        tokens = sum(counts)
        return {
            "eval_loss": math.fsum(losses) / tokens,
            "eval_tokens": tokens,
            "eval_rows": len(self.inputs.evaluation),
        }

    def summary(self) -> Json:
        return {"corpus": self.corpus.describe()}

    def _measure(self, windows: np.ndarray) -> tuple[float, int]:
        return self.network.summed_loss(windows).item(), windows[:, 1:].size

    def _descend(self, stream: TokenStream, rows: list[int]) -> float:
        total = torch.zeros((), dtype=torch.float64, device=self.workers.device)
        for numbers in self.network.cut(self.workers.share(rows), stream.length):
            loss = self.network.summed_loss(stream.windows(numbers)) / (len(rows) * stream.length)
            loss.backward()
            total += loss.detach()
        return total.item()
