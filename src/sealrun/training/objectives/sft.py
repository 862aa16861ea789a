"""Supervised fine-tuning: the mean loss over all the target tokens of an update."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

from sealrun.storage import Json
from sealrun.tokens.sequences import Sequence
from sealrun.training.executor import Outcome, Work, each, measure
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
        tokens = self.rows.stages[stage]

        def sequences(share: Iterable[int]) -> Iterator[Sequence]:
            return chain.from_iterable(tokens[row] for row in share)

        # A worker reads only the rows of its shares, so the workers count the denominator together.
        counts = each(self.workers, rows, lambda share: [len(trained) for _, trained in sequences(share)])
        work = self.model.token_loss(rows, sequences, targets := sum(counts))
        work = replace(
            work, outcome=lambda sums: Outcome(sums["loss"], int(sums["tokens"]), {"trained_tokens": targets})
        )
        return self.model.balanced(work, len(counts))

    def evaluate(self) -> dict[str, float]:
        rows, evaluation = self.rows, self.plan.recipe.evaluation
        assert evaluation is not None
        metrics: dict[str, float] = {}
        if rows.has_targets:
            work = self.model.token_loss(rows.kept, lambda share: (one for n in share for one in rows.held_out[n]))
            sums = measure(self.workers, work)
            metrics = {"eval_loss": sums["loss"] / sums["targets"], "eval_tokens": int(sums["targets"])}
        if rows.scorer:
            metrics |= rows.score(self.model.network, rows.scorer, evaluation.max_new_tokens)
        return metrics | rows.held_out_counts()

    def export(self, folder: Path, weights_sha256: str) -> None:
        self.model.export(folder, weights_sha256)

    def summary(self) -> Json:
        return self.rows.summary(self.model.network)
