"""The log-probability of whole answers, each summed over its targets."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from sealrun.compute.network import Network
from sealrun.compute.passes import Group
from sealrun.tokens.sequences import Answer


def length(answer: Answer) -> int:
    return sum(len(trained) for _, trained in answer)


def as_group(answers: Iterable[Answer], facts: Any) -> Group:
    """The answers to one prompt go through one pass, where they share it."""
    return Group([sequence for answer in answers for sequence in answer], facts)


def summed(logprobs: Tensor, lengths: list[int]) -> Tensor:
    """In float64, since what counts is a small difference between large sums."""
    return torch.stack([part.sum() for part in logprobs.double().split(lengths)])


@torch.no_grad()
def answer_logprobs(network: Network, rows: Sequence[list[Answer]]) -> list[list[float]]:
    """For each row, that of each of its answers. The passes are those that training would make."""
    found: dict[int, Tensor] = {}
    for held, logprobs in network.passes([as_group(answers, place) for place, answers in enumerate(rows) if answers]):
        if places := [group.facts for group in held]:
            sums = summed(logprobs, [length(answer) for place in places for answer in rows[place]])
            found.update(zip(places, sums.split([len(rows[place]) for place in places]), strict=True))
    numbers = iter(torch.cat([found[place] for place in sorted(found)]).tolist() if found else ())
    return [[next(numbers) for _ in answers] for answers in rows]
