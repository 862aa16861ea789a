"""From scorers to rewards, and from a group's rewards to advantages."""

import math
import statistics
from typing import Any

from sealrun.data.rows import Row
from sealrun.plans.inputs import planned_scorer
from sealrun.plans.methods.table import spec_of
from sealrun.plans.plan import Plan
from sealrun.scoring.replies import Reply
from sealrun.scoring.scores import Score, Scorer, logged_means
from sealrun.storage import Json


class Rewards(Scorer):
    """The weighted sum of a plan's rewards. One that returns None is left out, and if all do, so is the completion."""

    name = "rewards"

    def __init__(self, plan: Plan) -> None:
        self.scorers = [planned_scorer(plan, reward.name) for reward in spec_of(plan.recipe).rewards]
        self.weights = [reward.weight for reward in spec_of(plan.recipe).rewards]

    def means(self, values: list[list[float | None]]) -> Json:
        """Of each reward before its weight, over the completions that it scored. Namesakes are numbered."""
        names, means = [scorer.name for scorer in self.scorers], {}
        for place, (name, own) in enumerate(zip(names, zip(*values, strict=True), strict=False)):
            scored, earlier = [value for value in own if value is not None], names[:place].count(name)
            means[f"rewards/{name}" + (f"_{earlier + 1}" if earlier else "")] = (
                statistics.fmean(scored) if scored else None
            )
        return means

    def expected_calls(self, row: Row) -> list[Json] | None:
        return next((calls for scorer in self.scorers if (calls := scorer.expected_calls(row)) is not None), None)

    def __call__(self, rows: list[Row], replies: list[Reply], trainer_state: Any) -> list[Score]:
        return [self.total(scores) for scores in self.each(rows, replies, trainer_state)]

    def each(self, rows: list[Row], replies: list[Reply], trainer_state: Any) -> list[list[Score]]:
        """For each completion, the score of each reward."""
        by_scorer = [scorer(rows, replies, trainer_state) for scorer in self.scorers]
        return [list(scores) for scores in zip(*by_scorer, strict=True)]

    def total(self, scores: list[Score]) -> Score:
        pairs = zip(self.weights, scores, strict=True)
        terms = [weight * score.value for weight, score in pairs if score.value is not None]
        return Score(
            math.fsum(terms) if terms else None,
            any(score.unparseable for score in scores),
            logged_means(score.logged for score in scores),
            {name: value for score in scores for name, value in score.extra.items()},
        )


def advantages(rewards: list[float | None]) -> list[float]:
    """Within one group. An unscored completion has none, and is no part of the baseline."""
    scored = [reward for reward in rewards if reward is not None]
    if len(set(scored)) < 2:
        return [0.0] * len(rewards)
    mean, spread = statistics.fmean(scored), statistics.stdev(scored) + 1e-4
    return [0.0 if reward is None else (reward - mean) / spread for reward in rewards]
