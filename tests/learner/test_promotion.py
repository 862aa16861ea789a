import random
import re
from math import comb
from pathlib import Path

import pytest

from sealrun.errors import SealrunError
from sealrun.learner.outputs import Mean
from sealrun.learner.promotion import accumulated_risk, compare_with_test, judge
from sealrun.learner.settings import Promotion
from sealrun.scoring.statistics import mean_interval

SIMULATIONS = 2000


def outcomes(wins, losses, ties=0):
    return [1.0] * wins + [0.0] * losses + [1.0] * ties, [0.0] * wins + [1.0] * losses + [1.0] * ties


def draw(generator, rows, gain, losses):
    """The champion gets 70% right. The candidate loses `losses` of all rows, and wins that many plus `gain`."""
    kinds = [(1.0, 0.0), (0.0, 1.0), (1.0, 1.0), (0.0, 0.0)]
    weights = [losses + gain, losses, 0.7 - losses, 0.3 - losses - gain]
    return zip(*generator.choices(kinds, weights, k=rows), strict=True)


def promotion_rate(rows, gain, losses, *, rule=None, test_rows=200):
    promoted, rule = 0, rule or Promotion()
    for seed in range(SIMULATIONS):
        generator = random.Random(seed)
        candidate, champion = draw(generator, rows, gain, losses)
        test = test_rows and tuple(sum(scores) / test_rows for scores in draw(generator, test_rows, gain, losses))
        promoted += judge(rule, candidate, champion, {"test": test} if test else {}).passed
    return promoted / SIMULATIONS


@pytest.mark.parametrize(("rows", "losses", "alpha"), [(200, 0.05, 0.05), (200, 0.25, 0.05), (30, 0.2, 0.2)])
def test_an_equal_candidate_is_promoted_no_more_often_than_alpha_even_without_the_frozen_sets(rows, losses, alpha):
    assert alpha / 5 < promotion_rate(rows, 0, losses, rule=Promotion(alpha=alpha), test_rows=0) <= alpha


@pytest.mark.slow
def test_the_docs_give_the_simulated_power():
    text = (Path(__file__).parents[2] / "docs" / "learner.md").read_text()
    lines = re.findall(r"^\| (\d+) ((?:\| [\d.]+% ){6})\|$", text, re.MULTILINE)
    simulated = {
        rows: [f"{promotion_rate(int(rows), gain, lost):.1%}" for lost in (0.05, 0.1) for gain in (0, 0.05, 0.1)]
        for rows, _ in lines
    }
    assert len(lines) == 5
    assert {rows: re.findall(r"[\d.]+%", cells) for rows, cells in lines} == simulated


def test_right_or_wrong_scores_get_mcnemars_exact_one_sided_test():
    found = judge(Promotion(), *outcomes(12, 4, ties=84), {})
    assert found.p_value == pytest.approx(sum(comb(16, k) for k in range(12, 17)) / 2**16)
    assert (found.passed, found.wins, found.losses, found.gain) == (True, 12, 4, pytest.approx(0.08))
    assert found.low < 0.08 < found.high
    assert not judge(Promotion(), *outcomes(11, 5, ties=84), {}).passed
    assert not judge(Promotion(), *outcomes(0, 30), {}).passed


def test_a_sure_gain_below_the_minimum_is_not_enough():
    assert "below the minimum" in judge(Promotion(min_gain=0.11), *outcomes(10, 0, ties=90), {}).reason
    assert judge(Promotion(min_gain=0.1), *outcomes(10, 0, ties=90), {}).passed


@pytest.mark.parametrize("name", ["test", "sanity"])
def test_a_regression_past_the_limit_blocks_any_gain(name):
    assert judge(Promotion(), *outcomes(50, 0), {name: (0.88, 0.90)}).passed
    found = judge(Promotion(), *outcomes(50, 0), {name: (0.875, 0.90)})
    assert not found.passed and f"the {name} score" in found.reason


def test_a_row_that_is_unscored_for_either_model_counts_for_neither():
    assert judge(Promotion(), [1.0, None, 1.0], [0.0, 0.0, None], {}).rows == 1
    with pytest.raises(SealrunError, match="No fresh row"):
        judge(Promotion(), [None], [1.0], {})


def test_risk_grows_with_each_decision():
    assert accumulated_risk([]) == 0
    assert accumulated_risk([0.05, 0.05, 0.1]) == pytest.approx(1 - 0.95 * 0.95 * 0.9)


def test_the_monitor_flags_a_drop_only_beyond_chance():
    def scored(right, rows):
        found = mean_interval([1.0] * right + [0.0] * (rows - right))
        return Mean(score=found.mean, low=found.low, high=found.high, rows=rows)

    # The first example of Newcombe's method 10: 56/70 against 48/80 gives 0.0524 to 0.3339.
    found = compare_with_test(scored(48, 80), scored(56, 70))
    assert (found.low, found.high) == pytest.approx((-0.3339, -0.0524), abs=1e-4)
    assert found.dropped
    assert not compare_with_test(scored(60, 80), scored(56, 70)).dropped
    assert not compare_with_test(scored(80, 80), scored(30, 70)).dropped
