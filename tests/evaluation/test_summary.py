import random

import pytest

from sealrun.evaluation.results import Measured
from sealrun.evaluation.summary import compare, summarize


def result(score=None, loss=None, tokens=0, **others):
    return Measured("line 1", score=score, loss=loss, target_tokens=tokens, **{"finished": True} | others)


def test_the_loss_is_per_token_and_not_a_mean_of_row_means():
    assert summarize([result(loss=1.0, tokens=9), result(loss=11.0, tokens=1), result()])["loss"] == pytest.approx(2.0)


def test_unscored_rows_count_neither_way_and_failures_are_counted():
    summary = summarize([result(1.0), result(0.0, unparseable=True, finished=False), result(finished=None)])
    assert [summary[key] for key in ("score", "scored", "unparseable", "cut_off", "loss")] == [0.5, 2, 1, 1, None]


def test_the_interval_of_the_loss_covers_the_truth_19_times_in_20():
    draws, covered = random.Random(0), 0
    for _ in range(400):
        lengths = [draws.choice([2, 30]) for _ in range(80)]
        low, high = summarize([result(loss=draws.gauss(1 + (n == 2), 0.5), tokens=n) for n in lengths])["loss_interval"]
        covered += low <= (2 * 2 + 30 * 1) / 32 <= high
    assert 0.92 <= covered / 400 <= 0.98


def test_a_comparison_pairs_the_rows_that_both_models_scored():
    first = [result(1.0, 1.0, 2), result(1.0, 2.0, 6), result(None), result(0.0)]
    second = [result(0.0, 1.5, 2), result(1.0, 2.5, 6), result(1.0), result(None)]
    found = compare(first, second)
    assert [found["difference"][key] for key in ("mean", "rows", "wins", "losses")] == [0.5, 2, 1, 0]
    assert found["loss_difference"]["interval"] == pytest.approx([-0.5, -0.5])
