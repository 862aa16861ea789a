"""Which rows a candidate is trained on."""

from collections.abc import Collection, Iterable, Sequence

from sealrun.learner.outputs import Mined
from sealrun.learner.settings import Strategy
from sealrun.storage import derive_seed


def training_set(
    strategy: Strategy, available: Sequence[int], known: Collection[int], mined: Mined | None, *key: int | str
) -> list[int]:
    """Row ids, a weighted row several times. `known` are the rows behind the champion."""
    if strategy.kind == "replay":
        new = [row for row in available if row not in known]
        old = [row for row in available if row in known]
        return new + sample(old, round(strategy.replay_ratio * len(new)), "replay", *key)
    if strategy.uses_mining and mined:
        # Both lists are cut to one length, so that the control still matches when some rows have been withdrawn.
        allowed = set(available)
        hard, control = ([row for row in rows if row in allowed] for rows in (mined.hard, mined.control))
        weighted = (hard if strategy.kind == "hard" else control)[: min(len(hard), len(control))]
        return [*available, *weighted * (strategy.weight - 1)]
    return list(available)


def pick_hard(scores: dict[int, float | None], cap: int, *key: int | str) -> Mined:
    """The worst of the rows that scored below 1, and as many drawn from all the scored rows."""
    scored = {row: score for row, score in scores.items() if score is not None}
    wrong = sorted((row for row, score in scored.items() if score < 1), key=scored.__getitem__)
    hard = wrong[:cap]
    return Mined(scanned=len(scored), wrong=len(wrong), hard=hard, control=sample(scored, len(hard), "control", *key))


def sample(rows: Iterable[int], count: int, *key: int | str) -> list[int]:
    """Up to `count` rows in a random order that depends on `key` alone."""
    return sorted(rows, key=lambda row: derive_seed(*key, row))[:count]
