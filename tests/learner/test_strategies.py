from collections import Counter

from sealrun.learner.outputs import Mined
from sealrun.learner.settings import Strategy
from sealrun.learner.strategies import pick_hard, training_set

ROWS = list(range(100))


def test_replay_is_every_new_row_and_a_seeded_sample_of_the_champions():
    strategy, known = Strategy(kind="replay", replay_ratio=1.5), set(range(80))
    chosen = training_set(strategy, ROWS, known, None, 1)
    assert len(set(chosen)) == 50 and set(chosen) - known == set(range(80, 100))
    assert chosen == training_set(strategy, ROWS, known, None, 1) != training_set(strategy, ROWS, known, None, 2)


def test_hard_rows_and_their_control_get_the_same_extra_weight():
    mined = Mined(scanned=100, wrong=3, hard=[1, 2, 3], control=[7, 8, 500])
    hard, control = (Counter(training_set(Strategy(kind=kind), ROWS, (), mined)) for kind in ("hard", "random"))
    assert hard == Counter(ROWS + [1, 2] * 2) and control == Counter(ROWS + [7, 8] * 2)


def test_mining_takes_the_worst_rows_up_to_the_cap_and_as_many_at_random():
    scores = dict.fromkeys(ROWS, 1.0) | {3: 0.5, 4: 0.0, 5: 0.9, 6: None}
    mined = pick_hard(scores, 2, 0)
    assert (mined.hard, mined.wrong, mined.scanned, len(mined.control)) == ([4, 3], 3, 99, 2)
    assert len(pick_hard(scores, 50, 0).control) == 3
    assert len({tuple(pick_hard(scores, 2, seed).control) for seed in range(5)}) == 5
