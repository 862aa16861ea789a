from collections import Counter

import pytest

from sealrun.data.order import Interleaving, shuffled, split, subset
from sealrun.errors import InputError


def order(size, *key):
    return [shuffled(position, size, *key) for position in range(size)]


def prompts(rows):
    return [row.prompt[0]["content"] for row in rows]


def numbered(count, distinct=None):
    return [{"prompt": f"{number % (distinct or count):03}", "completion": "a"} for number in range(count)]


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 64, 65, 1000])
def test_an_order_shows_every_row_once(size):
    assert sorted(order(size, 42, 0)) == list(range(size))


def test_each_seed_and_key_has_an_order_of_its_own():
    assert len({tuple(order(30, *key)) for key in [(1,), (2,), (1, 0), (1, 1), (1, 0, 1), (1, 1, 0)]}) == 6


def test_orders_never_change_since_runs_resume_by_them():
    assert order(10, 42, 0, 0) == [2, 7, 3, 6, 4, 8, 9, 5, 0, 1]
    assert shuffled(10**12 - 1, 10**12, 42) == 955294274939


def test_all_orders_of_a_few_rows_are_about_equally_likely():
    counts = Counter(tuple(order(3, seed)) for seed in range(480))
    assert len(counts) == 6 and min(counts.values()) > 50


def test_a_position_outside_the_order_is_an_error():
    with pytest.raises(IndexError):
        shuffled(3, 3, 42)


def test_a_split_parts_the_rows_by_seed_whatever_their_order(load):
    rows = load(numbered(100))
    train, held_out = split(rows, 0.1, 0)
    assert len(held_out) == 10 and sorted(prompts(train) + prompts(held_out)) == prompts(rows)
    assert sorted(prompts(split(load(numbered(100)[::-1]), 0.1, 0)[1])) == prompts(held_out)
    assert len({rows.sha256, train.sha256, held_out.sha256, split(rows, 0.1, 1)[1].sha256}) == 4


def test_a_split_keeps_repeats_on_one_side(load):
    train, held_out = split(load(numbered(100, distinct=25), duplicates="keep"), 0.1, 0)
    assert len(held_out) == 12 and not set(prompts(train)) & set(prompts(held_out))


def test_a_split_leaves_neither_side_empty(load):
    assert [[len(part) for part in split(load(numbered(3)), share, 0)] for share in (0.01, 0.99)] == [[2, 1], [1, 2]]
    with pytest.raises(InputError, match=r"evaluation\.split"):
        split(load(numbered(1)), 0.5, 0)


def test_a_larger_subset_holds_a_smaller_one(load):
    rows = load(numbered(100))
    few, more = prompts(subset(rows, 5, 1)), prompts(subset(rows, 20, 1))
    assert len(few) == 5 and set(few) < set(more) and few != prompts(subset(rows, 5, 2))
    assert set(prompts(subset(subset(rows, 20, 1), 3, 7))) < set(more)
    assert subset(rows, 100, 1) is rows


@pytest.mark.parametrize("weights", [[7, 3], [1, 1, 1], [90, 1, 0, 4, 5], [1] * 9 + [40], [0, 0, 2, 3]])
def test_every_stretch_holds_each_sources_share_however_late_it_lies(weights):
    turns, total = Interleaving(weights), sum(weights)
    halvings = (len(weights) - 1).bit_length()
    for start in (0, 10**18 + 3):
        counts, gaps = turns.counts(start), []
        for place in range(start, start + 3 * total):
            source, turn = turns[place]
            assert turn == counts[source]
            counts[source] += 1
            gaps.append([count * total - weight * (place + 1) for count, weight in zip(counts, weights, strict=True)])
        assert counts == turns.counts(start + 3 * total)
        assert all(max(own) - min(own) < halvings * total for own in zip(*gaps, strict=True))
    assert turns.counts(total) == weights
