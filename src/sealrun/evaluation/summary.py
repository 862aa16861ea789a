"""From per-row results to figures with intervals."""

import math

from sealrun.scoring.statistics import Paired, mean_interval, paired_difference, student_difference, student_interval
from sealrun.storage import Json


def summarize(results: list[Json]) -> Json:
    scores = [result["score"] for result in results if result["score"] is not None]
    losses = _loss_shares([result for result in results if result["target_tokens"]])
    score, loss = mean_interval(scores) if scores else None, student_interval(losses) if losses else None
    return {
        "score": score and score.mean,
        "interval": score and _bounds(score.low, score.high),
        "loss": loss and loss.mean,
        "loss_interval": loss and _bounds(loss.low, loss.high),
        "scored": len(scores),
        "unparseable": sum(result["unparseable"] for result in results),
        "cut_off": sum(result["finished"] is False for result in results),
    }


def compare(first: list[Json], second: list[Json]) -> Json:
    """First minus second, over the rows that were measured for both."""
    pairs = list(zip(first, second, strict=True))
    scored = [(a["score"], b["score"]) for a, b in pairs if a["score"] is not None and b["score"] is not None]
    score = loss = None
    if scored:
        score = _described(paired_difference([a for a, _ in scored], [b for _, b in scored]))
        score |= {"wins": sum(a > b for a, b in scored), "losses": sum(a < b for a, b in scored)}
    if targets := [(a, b) for a, b in pairs if a["target_tokens"] and b["target_tokens"]]:
        shares = zip(_loss_shares([a for a, _ in targets]), _loss_shares([b for _, b in targets]), strict=True)
        loss = _described(student_difference([a - b for a, b in shares]))
    return {"difference": score, "loss_difference": loss}


def _loss_shares(results: list[Json]) -> list[float]:
    """A value for each row, whose mean is the loss per token, and whose spread is that ratio's (the delta method)."""
    tokens = sum(result["target_tokens"] for result in results)
    if not tokens:
        return []
    loss = math.fsum(result["loss"] * result["target_tokens"] for result in results) / tokens
    return [loss + (result["loss"] - loss) * result["target_tokens"] * len(results) / tokens for result in results]


def _described(paired: Paired) -> Json:
    interval = _bounds(paired.low, paired.high)
    return {"mean": paired.difference, "interval": interval, "p_value": paired.p_value, "rows": paired.count}


def _bounds(low: float | None, high: float | None) -> list[float] | None:
    return None if low is None or high is None else [low, high]
