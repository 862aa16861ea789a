"""From per-row results to figures with intervals."""

import math
from collections.abc import Sequence

from sealrun.evaluation.results import Measured
from sealrun.scoring.statistics import Paired, mean_interval, paired_difference, student_difference, student_interval
from sealrun.storage import Json


def summarize(results: Sequence[Measured]) -> Json:
    scores = [result.score for result in results if result.score is not None]
    losses = _loss_shares([result for result in results if result.target_tokens])
    score, loss = mean_interval(scores) if scores else None, student_interval(losses) if losses else None
    return {
        "score": score and score.mean,
        "interval": score and bounds(score.low, score.high),
        "loss": loss and loss.mean,
        "loss_interval": loss and bounds(loss.low and max(loss.low, 0.0), loss.high),  # no loss is negative
        "scored": len(scores),
        "unparseable": sum(result.unparseable for result in results),
        "cut_off": sum(result.finished is False for result in results),
    }


def compare(first: Sequence[Measured], second: Sequence[Measured]) -> Json:
    """First minus second, over the rows that were measured for both."""
    pairs = list(zip(first, second, strict=True))
    scored = [(a.score, b.score) for a, b in pairs if a.score is not None and b.score is not None]
    score = loss = None
    if scored:
        score = described(paired_difference([a for a, _ in scored], [b for _, b in scored]))
        score |= {"wins": sum(a > b for a, b in scored), "losses": sum(a < b for a, b in scored)}
    if targets := [(a, b) for a, b in pairs if a.target_tokens and b.target_tokens]:
        shares = zip(_loss_shares([a for a, _ in targets]), _loss_shares([b for _, b in targets]), strict=True)
        loss = described(student_difference([a - b for a, b in shares]))
    return {"difference": score, "loss_difference": loss}


def ratio_shares(rates: list[float], weights: list[int]) -> list[float]:
    """A value for each row, whose mean is the weighted rate, and whose spread is that ratio's (the delta method)."""
    if not (total := sum(weights)):
        return []
    pairs = list(zip(rates, weights, strict=True))
    whole = math.fsum(rate * weight for rate, weight in pairs) / total
    return [whole + (rate - whole) * weight * len(pairs) / total for rate, weight in pairs]


def _loss_shares(results: Sequence[Measured]) -> list[float]:
    return ratio_shares([result.loss or 0.0 for result in results], [result.target_tokens for result in results])


def described(paired: Paired) -> Json:
    interval = bounds(paired.low, paired.high)
    return {"mean": paired.difference, "interval": interval, "p_value": paired.p_value, "rows": paired.count}


def bounds(low: float | None, high: float | None) -> list[float] | None:
    return None if low is None or high is None else [low, high]
