"""What SFT and GRPO have in common: rows that are conversations, and held-out scores."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from sealrun.data.dataset import Dataset
from sealrun.data.rows import Row
from sealrun.errors import SealrunError
from sealrun.evaluation.scoring import score_rows
from sealrun.models.loading import context_length, load_config
from sealrun.plans.inputs import planned_scorer
from sealrun.scoring.scorers import Scorer
from sealrun.storage import Json
from sealrun.tokens.cache import TokenizedRows
from sealrun.tokens.rendering import plan_renderer
from sealrun.training.objectives.base import Setting
from sealrun.training.objectives.language import LanguageObjective

_ROWS_AT_ONCE = 256
T = TypeVar("T")


class ChatObjective(LanguageObjective):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self.renderer = plan_renderer(self.plan, self.inputs)
        self.tokenizer, self.stop_ids = self.renderer.tokenizer, self.renderer.stop_ids
        name = self.recipe.evaluation and self.recipe.evaluation.scorer
        self.scorer = planned_scorer(self.plan, name) if name else None
        self.length_limit, self.context = self.max_length(), context_length(load_config(self.plan.model))
        self.stages = [self.tokenize(rows) for rows in self.inputs.stages]
        self.held_out = None if self.inputs.evaluation is None else self.tokenize_held_out(self.inputs.evaluation)
        if self.first_start:
            for note in self.renderer.notes:
                self.notify("rendering", note)
            if dropped := sum(tokens.dropped for tokens in self.stages):
                self.notify("overlong", f"Rows dropped as longer than {self.length_limit:,} tokens: {dropped:,}.")
        self.load_network()

    @abstractmethod
    def tokenize(self, rows: Dataset[Row]) -> TokenizedRows: ...

    @abstractmethod
    def tokenize_held_out(self, rows: Dataset[Row]) -> TokenizedRows: ...

    def summary(self) -> Json:
        return {"dropped_rows": sum(tokens.dropped for tokens in self.stages), "path": self.network.path}

    def held_out_counts(self) -> dict[str, float]:
        assert self.held_out is not None
        return {"eval_rows": len(self.held_out) - self.held_out.dropped, "eval_rows_dropped": self.held_out.dropped}

    def over_held_out(self, measure: Callable[[list[int]], list[T]]) -> list[T]:
        """`measure` of all held-out rows that were not dropped, a chunk at a time, with the work shared."""
        assert self.held_out is not None
        dropped, results = set(self.held_out.overlong.tolist()), []
        for chunk in _chunks([row for row in range(len(self.held_out)) if row not in dropped], self.workers.size):
            shares = self.workers.together(lambda: measure(list(self.workers.share(chunk))))  # noqa: B023
            results += [result for share in shares for result in share]
        return results

    def held_out_score(self, scorer: Scorer, max_new_tokens: int) -> dict[str, float]:
        rows = self.inputs.evaluation
        assert rows is not None
        results = self.over_held_out(
            lambda chosen: score_rows(self.network, self.renderer, [rows[n] for n in chosen], scorer, max_new_tokens)
        )
        if not (scores := [result.score for result in results if result.score is not None]):
            raise SealrunError(f"The scorer {scorer.name} returned None for every held-out row. Correct it.")
        unparseable = sum(result.unparseable for result in results)
        return {"eval_score": math.fsum(scores) / len(scores), "eval_unparseable": unparseable}


def _chunks(rows: Sequence[int], workers: int) -> Iterator[Sequence[int]]:
    size = _ROWS_AT_ONCE * workers
    return (rows[start : start + size] for start in range(0, len(rows), size))
