"""Supervised fine-tuning: the mean loss over all the target tokens of an update."""

import math

from sealrun.data.dataset import Dataset
from sealrun.data.rows import Row
from sealrun.storage import Json
from sealrun.tokens.cache import TokenizedRows, prompted, tokenized
from sealrun.training.objectives.base import Outcome
from sealrun.training.objectives.chat import ChatObjective


class Sft(ChatObjective):
    def tokenize(self, rows: Dataset[Row]) -> TokenizedRows:
        return tokenized(
            rows, self.renderer, max_length=self.length_limit, overlong=self.recipe.data.overlong, context=self.context
        )

    def tokenize_held_out(self, rows: Dataset[Row]) -> TokenizedRows:
        self.has_loss = self.scorer is None or all(row.trained for row in rows)
        if self.has_loss:
            return self.tokenize(rows)
        overlong = self.recipe.data.overlong
        return prompted(
            rows, self.renderer, max_length=self.length_limit, reserve=1, overlong=overlong, context=self.context
        )

    def backward(self, step: int, stage: int, rows: list[int]) -> Outcome:
        sequences = [sequence for row in self.workers.share(rows) for sequence in self.stages[stage][row]]
        loss, tokens, targets = self.descend_on(sequences)
        return Outcome(loss, tokens, {"trained_tokens": targets})

    def evaluate(self) -> dict[str, float]:
        assert self.recipe.evaluation is not None
        metrics: dict[str, float] = {}
        if self.has_loss:
            parts = self.over_held_out(self._losses)
            targets = sum(part["targets"] for part in parts)
            metrics = {"eval_loss": math.fsum(part["loss"] for part in parts) / targets, "eval_tokens": targets}
        if self.scorer:
            metrics |= self.held_out_score(self.scorer, self.recipe.evaluation.max_new_tokens)
        return metrics | self.held_out_counts()

    def _losses(self, rows: list[int]) -> list[Json]:
        assert self.held_out is not None
        sequences = [sequence for row in rows for sequence in self.held_out[row]]
        targets = sum(len(trained) for _, trained in sequences)
        return [{"loss": math.fsum(self.network.losses(sequences)), "targets": targets}]
