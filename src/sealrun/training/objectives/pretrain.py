"""Pretraining: the mean loss over all the tokens of an update's windows."""

from dataclasses import replace
from pathlib import Path

from sealrun.models.fit import Fit, length_limits
from sealrun.storage import Json
from sealrun.tokens.corpus import Corpus
from sealrun.training.executor import Outcome, Work, measure
from sealrun.training.footprint import Demand
from sealrun.training.language import LanguageModel
from sealrun.training.objective import Objective, Setting
from sealrun.training.source import ModelSource


class Pretrain(Objective):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        if decentralized := self.plan.recipe.decentralized:
            decentralized.models_per_rank(self.workers.size)  # refuses a count of ranks that cannot share them
        length_limits(self.plan)  # refuses windows that are longer than the model's context
        self.corpus = corpus = Corpus(self.plan, self.inputs, screens=setting.earlier is None, team=self.workers)
        for note in corpus.notes:
            setting.note("corpus", note)
        source = ModelSource(setting, Fit(self.plan, corpus.tokenizer, corpus.stop_ids, corpus.usages))
        self.model = LanguageModel(setting, source, Demand.of_windows(self.plan, corpus.stages[0].length))
        self.module, self.orders = self.model.network, corpus.orders

    def prepare(self, step: int, stage: int, rows: list[int]) -> Work:
        stream = self.corpus.stages[stage]
        work = self.model.token_loss(rows, stream.windows, tokens := len(rows) * stream.length)
        return self.model.balanced(replace(work, outcome=lambda sums: Outcome(sums["loss"], tokens)), len(rows))

    def evaluate(self) -> dict[str, float]:
        sample = self.corpus.sample if self.setting.on_sample else None
        stream, rows = (
            (self.corpus.held_out, self.inputs.evaluation) if sample is None else (sample, self.inputs.sample)
        )
        assert stream is not None and rows is not None
        sums = measure(self.workers, self.model.token_loss(stream.with_tail, stream.windows))
        return {
            "eval_loss": sums["loss"] / sums["targets"],
            "eval_tokens": int(sums["targets"]),
            "eval_rows": len(rows),
        }

    def export(self, folder: Path, weights_sha256: str) -> None:
        self.model.export(folder, weights_sha256)

    def summary(self) -> Json:
        return {"corpus": self.corpus.describe()}
