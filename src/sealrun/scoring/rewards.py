"""From scorers to one reward."""

import math
import statistics
from collections.abc import Iterable
from typing import Any

from sealrun.data.rows import Row
from sealrun.scoring.replies import Reply
from sealrun.scoring.scores import Score, Scorer, logged_means
from sealrun.storage import Json
from sealrun.usercode import bare_name


class _Environment(Scorer):
    """What its `get_reward` gave at the end of the episode."""

    def __init__(self, name: str) -> None:
        self.name = bare_name(name)

    def __call__(self, rows: list[Row], replies: list[Reply], trainer_state: Any) -> list[Score]:
        return [Score(reply.reward) for reply in replies]


class Rewards(Scorer):
    """The weighted sum of some scorers. One that returns None is left out, and if all do, so is the completion."""

    name = "rewards"

    def __init__(self, weighted: list[tuple[Scorer, float]], environment: str | None = None) -> None:
        weighted = [*weighted, (_Environment(environment), 1.0)] if environment else weighted
        self.scorers, self.weights = [scorer for scorer, _ in weighted], [weight for _, weight in weighted]

    def require_scorable(self, rows: Iterable[Row]) -> None:
        for scorer in self.scorers:
            scorer.require_scorable(rows)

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
