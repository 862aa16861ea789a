"""Whether a saved model ranks a row's answers as the row does."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

from sealrun.compute.answers import answer_logprobs, length
from sealrun.data.dataset import Dataset
from sealrun.data.rows import Row
from sealrun.errors import SealrunError
from sealrun.evaluation.candidate import Candidate
from sealrun.tokens.sequences import Answer, Sequence, by_answer

Rule = Literal["reward", "likelihood"]
_ROWS_AT_ONCE = 128


class Likelihood(NamedTuple):
    """Of one answer."""

    logprob: float
    tokens: int


def told_apart(sequences: list[Sequence]) -> list[Answer]:
    """A row's answers. A pair that a cut or the template has left with no difference says nothing, and has none."""
    answers = by_answer(sequences)
    return [] if answers[:1] == answers[1:] else answers


def likelihoods(
    candidate: Candidate, rows: Dataset[Row], dropped: set[int], progress: Callable[[int], None]
) -> list[list[Likelihood]]:
    """Of each row's answers. A dropped row has none, and nor has a pair whose answers have the same tokens."""
    found: list[list[Likelihood]] = []
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        numbers = range(len(rows))[start : start + _ROWS_AT_ONCE]
        chunk = [[] if n in dropped else told_apart(candidate.renderer.sequences(rows[n])) for n in numbers]
        for number, answers, sums in zip(numbers, chunk, answer_logprobs(candidate.network, chunk), strict=True):
            if not all(map(math.isfinite, sums)):
                raise SealrunError(f"{rows[number].place}: the loss is not finite, so the model's weights are damaged.")
            found.append(list(map(Likelihood, sums, map(length, answers))))
        progress(len(found))
    return found


def margins(row: Row, own: list[Likelihood], reference: list[Likelihood] | None) -> dict[Rule, float]:
    """By each rule that applies, the first of which is the one to go by. Above 0, the row is ranked rightly.

    By reward, an answer is as good as training has made it likelier than it is under the reference. That is what DPO
    and KTO optimise, and it can judge a single answer too. By likelihood, it is as good as its mean log-probability
    for each token: the sum would favour the shorter answer.
    """
    if not own:
        return {}
    signs, values = [1 if answer.good else -1 for answer in row.answers], dict[Rule, list[float]]()
    if reference:
        values["reward"] = [ours.logprob - theirs.logprob for ours, theirs in zip(own, reference, strict=True)]
    if row.rejected:
        values["likelihood"] = [answer.logprob / answer.tokens for answer in own]
    return {rule: sum(sign * value for sign, value in zip(signs, each, strict=True)) for rule, each in values.items()}
