"""A plan's rows as conversations: their tokens, and the score of the held-out ones."""

import math
from collections.abc import Sequence

from sealrun.compute.network import Network
from sealrun.compute.tree import Tree
from sealrun.data.dataset import Dataset
from sealrun.data.rows import Row
from sealrun.errors import SealrunError
from sealrun.evaluation.results import RowResult
from sealrun.evaluation.scoring import score_rows
from sealrun.plans.inputs import planned_scorer
from sealrun.scoring.scorers import Scorer
from sealrun.storage import Json
from sealrun.tokens.cache import TokenizedRows, tokenized
from sealrun.tokens.overlong import Limit
from sealrun.tokens.rendering import plan_renderer
from sealrun.training.executor import each_held_out
from sealrun.training.objective import Setting
from sealrun.training.source import ModelSource, length_limits


class Conversations:
    def __init__(self, setting: Setting, *, reserve: int = 0) -> None:
        """With `reserve`, a row is only its prompt, which must leave room for so many tokens."""
        self.setting, plan, inputs = setting, setting.plan, setting.inputs
        self.renderer = plan_renderer(plan, inputs)
        self.source = ModelSource(plan, self.renderer.tokenizer, self.renderer.stop_ids)
        name = plan.recipe.evaluation and plan.recipe.evaluation.scorer
        self.scorer = planned_scorer(plan, name) if name else None
        self.limit, self.context = length_limits(plan)
        self.stages = [self._tokenize(rows, reserve) for rows in inputs.stages]
        self.kept: list[int] = []
        """The held-out rows that were not dropped."""
        if (rows := inputs.evaluation) is not None:
            self.has_targets = not reserve and (self.scorer is None or all(row.trained for row in rows))
            self.held_out = self._tokenize(rows, 0 if self.has_targets else reserve or 1)
            self.kept = sorted(set(range(len(rows))) - set(map(int, self.held_out.overlong)))
        for note in self.renderer.notes:
            setting.note("rendering", note)
        self.dropped = sum(tokens.dropped for tokens in self.stages)
        if self.dropped:
            setting.note("overlong", f"Rows dropped as longer than {self.limit:,} tokens: {self.dropped:,}.")

    def tokens_per_update(self) -> int:
        """About how many are computed, with prefixes shared."""
        rows, count = self.stages[0], self.setting.plan.rows_per_update
        return len(Tree([ids for place in range(count) for ids, _ in rows[place * len(rows) // count]]))

    def score(self, network: Network, scorer: Scorer, max_new_tokens: int) -> dict[str, float]:
        rows = self.setting.inputs.evaluation
        assert rows is not None

        def scored(share: Sequence[int]) -> list[RowResult]:
            return score_rows(network, self.renderer, [rows[row] for row in share], scorer, max_new_tokens)

        results = each_held_out(self.setting.workers, self.kept, scored)
        if not (scores := [result.score for result in results if result.score is not None]):
            raise SealrunError(f"The scorer {scorer.name} returned None for every held-out row. Correct it.")
        unparseable = sum(result.unparseable for result in results)
        return {"eval_score": math.fsum(scores) / len(scores), "eval_unparseable": unparseable}

    def held_out_counts(self) -> dict[str, float]:
        return {"eval_rows": len(self.kept), "eval_rows_dropped": self.held_out.dropped}

    def summary(self, network: Network) -> Json:
        return {"dropped_rows": self.dropped, "path": "plain" if network.path == "plain" else "tree"}

    def _tokenize(self, rows: Dataset[Row], reserve: int) -> TokenizedRows:
        limit = Limit(self.setting.plan.recipe.data.overlong, self.limit, self.context, reserve)
        return tokenized(rows, self.renderer, limit)
