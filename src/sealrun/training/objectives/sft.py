"""Supervised fine-tuning: the mean loss over all the target tokens of an update."""

from dataclasses import replace
from itertools import chain
from pathlib import Path

from sealrun.storage import Json
from sealrun.training.executor import Outcome, Work, measure
from sealrun.training.language import LanguageModel
from sealrun.training.objective import Objective, Setting
from sealrun.training.objectives.conversations import Conversations


class Sft(Objective):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self.rows = rows = Conversations(setting)
        self.model = LanguageModel(setting, rows.source, rows.demand, generates=bool(rows.scorer))
        self.module, self.orders = self.model.network, rows.orders

    def prepare(self, step: int, stage: int, rows: list[int]) -> Work:
        self._step = step  # an evaluation follows the update that was last prepared
        by_row = [self.rows.stages[stage][row] for row in rows]
        targets = sum(len(trained) for _, trained in chain.from_iterable(by_row))
        work = self.model.token_loss(by_row, chain.from_iterable, targets)
        work = replace(
            work, outcome=lambda sums: Outcome(sums["loss"], int(sums["tokens"]), {"trained_tokens": targets})
        )
        return self.model.balanced(work, sum(map(len, by_row)))

    def evaluate(self) -> dict[str, float]:
        rows, evaluation = self.rows, self.plan.recipe.evaluation
        assert evaluation is not None
        metrics: dict[str, float] = {}
        if rows.has_targets:
            work = self.model.token_loss(rows.kept, lambda share: (each for n in share for each in rows.held_out[n]))
            sums = measure(self.workers, work)
            metrics = {"eval_loss": sums["loss"] / sums["targets"], "eval_tokens": int(sums["targets"])}
        if rows.scorer:
            metrics |= rows.score(self.model.network, rows.scorer, evaluation.max_new_tokens, self._step)
        return metrics | rows.held_out_counts()

    def export(self, folder: Path, weights_sha256: str) -> None:
        self.model.export(folder, weights_sha256)

    def summary(self) -> Json:
        return self.rows.summary(self.model.network)
