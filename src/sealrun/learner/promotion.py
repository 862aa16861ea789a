"""The promotion rule, the risk that it runs, and the monitor's rule."""

import math
from collections.abc import Iterable, Mapping, Sequence

from sealrun.errors import SealrunError
from sealrun.learner.outputs import Judgement, Mean, Monitored
from sealrun.learner.settings import Promotion
from sealrun.scoring.statistics import mean, p_greater, paired_difference

_ROUNDING = 1e-9  # 0.90 − 0.88 is a hair over 0.02


def judge(
    rule: Promotion,
    candidate: Sequence[float | None],
    champion: Sequence[float | None],
    frozen: Mapping[str, tuple[float, float]],
) -> Judgement:
    """Takes both models' scores on the fresh rows, and by frozen set the candidate's and the best champion's mean."""
    pairs = [(new, old) for new, old in zip(candidate, champion, strict=True) if new is not None and old is not None]
    if not pairs:
        raise SealrunError("No fresh row was scored for both models. Check that the scorer returns numbers.")
    new, old = zip(*pairs, strict=True)
    paired, p_value = paired_difference(new, old), p_greater(new, old)
    objections = []
    if p_value > rule.alpha:
        objections.append(f"the fresh rows show no gain at alpha {rule.alpha:g} (p = {p_value:.2g})")
    if paired.difference < rule.min_gain - _ROUNDING:
        objections.append(f"the gain of {paired.difference:+.3f} is below the minimum of {rule.min_gain:g}")
    for name, (score, best) in frozen.items():
        if best - score > rule.max_regression + _ROUNDING:
            objections.append(
                f"the {name} score of {score:.3f} is more than {rule.max_regression:g} below the best champion's "
                f"{best:.3f}"
            )
    return Judgement(
        passed=not objections,
        reason="; ".join(objections) or f"a gain of {paired.difference:+.3f} on the fresh rows (p = {p_value:.2g})",
        alpha=rule.alpha,
        p_value=p_value,
        gain=paired.difference,
        low=paired.low,
        high=paired.high,
        rows=len(pairs),
        wins=sum(first > second for first, second in pairs),
        losses=sum(first < second for first, second in pairs),
        candidate=mean(new),
        champion=mean(old),
        frozen={name: {"candidate": score, "best_champion": best} for name, (score, best) in frozen.items()},
    )


def accumulated_risk(alphas: Iterable[float]) -> float:
    """The chance of one or more false promotions, had no candidate been better. No two decisions share a row."""
    return 1 - math.prod(1 - alpha for alpha in alphas)


def compare_with_test(fresh: Mean, test: Mean) -> Monitored:
    """Whether a champion does worse on fresh rows than on the frozen test set, beyond chance.

    The two sets hold different rows, so their intervals are combined by Newcombe's square-and-add.
    """
    change = fresh.score - test.score
    low = high = None
    if fresh.low is not None and fresh.high is not None and test.low is not None and test.high is not None:
        low = change - math.hypot(fresh.score - fresh.low, test.high - test.score)
        high = change + math.hypot(fresh.high - fresh.score, test.score - test.low)
    dropped = high is not None and high < 0
    return Monitored(
        outcome="dropped" if dropped else "steady",
        reason=f"the champion scores {fresh.score:.3f} on fresh rows, and {test.score:.3f} on the test set",
        score=fresh.score,
        test_score=test.score,
        rows=fresh.rows,
        change=change,
        low=low,
        high=high,
        dropped=dropped,
    )
