"""Chooses the parts of a run to train again."""

import random
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from sealrun.errors import InputError
from sealrun.runs import layout
from sealrun.runs.chain import sealed_chain
from sealrun.runs.originals import owner
from sealrun.runs.seals import CheckpointSeal
from sealrun.runs.verify import is_pruned

_MOST_LISTED = 12


class Stretch(NamedTuple):
    start: CheckpointSeal | None
    """That of a checkpoint which the run keeps. None is the beginning."""
    seals: list[CheckpointSeal]
    """All that follow it, up to the stretch's end. Their checkpoints may be gone."""


def choose_stretches(
    folder: Path, first: int | None = None, last: int | None = None, sample: int | None = None
) -> list[Stretch]:
    """By default, from the newest checkpoint that has a seal after it, or else from the beginning, to that seal.

    With `sample`, at most so many of those from one kept checkpoint to the next, between `first` and `last`.
    """
    layout.require_run(folder)
    chain = sealed_chain(folder, owner(folder) or "")
    if not chain:
        raise InputError(f"{folder} has no seal yet, so there is nothing to replay. Train it further first.")
    if last is not None and last not in chain:
        raise InputError(f"--to is {last}, and {folder} has no seal of that step. {_choices(sorted(chain), last)}")
    end = last or max(chain)
    present = (step for step in layout.steps_in(folder / layout.CHECKPOINTS) if not is_pruned(folder, step))
    kept = [step for step in present if step in chain and step <= end]
    starts = [0, *(step for step in kept if step < end)]
    if first is not None and first not in starts:
        raise InputError(
            f"--from is {first}, and a replay to step {end} begins at 0 or at an earlier checkpoint that {folder} "
            f"still keeps. {_choices(starts, first)}"
        )
    start = starts[-1] if first is None else first
    spans = [(start, min(step for step in chain if step > start) if first is last is None else end)]
    if sample:
        # From the beginning to the oldest checkpoint that is left may be nearly the whole run.
        points = [0, *kept] if first == 0 or min(chain) in kept else kept
        pairs = list(pairwise(step for step in points if step >= (first or 0)))
        spans = sorted(random.SystemRandom().sample(pairs, min(sample, len(pairs)))) or spans
    return [Stretch(chain.get(a), [chain[step] for step in sorted(chain) if a < step <= b]) for a, b in spans]


def _choices(steps: list[int], near: int) -> str:
    nearest = sorted(sorted(steps, key=lambda step: abs(step - near))[:_MOST_LISTED])
    return f"{'Choose from' if nearest == steps else 'The nearest are'}: {', '.join(map(str, nearest))}."
