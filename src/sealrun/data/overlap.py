"""Finds the evaluation rows whose prompts are also trained on."""

from typing import Any

from sealrun.data.dataset import Dataset
from sealrun.data.records import quoted
from sealrun.data.rows import Row

_EXAMPLES = 5


def shared_prompts(train: Dataset[Row], evaluation: Dataset[Row]) -> tuple[int, list[str]]:
    """How many evaluation rows have a prompt that is also trained on, and a line for each of the first few."""
    pairs = shared_keys(train, evaluation)
    shown = [(evaluation[held_out], train[number]) for held_out, number in pairs[:_EXAMPLES]]
    return len(pairs), [f"{row.place} and {twin.place}: {quoted(row.prompt[-1]['content'])}" for row, twin in shown]


def shared_keys(train: Dataset[Any], evaluation: Dataset[Any]) -> list[tuple[int, int]]:
    """The number of each evaluation row that is also trained on, and of its first twin."""
    trained = train.first_with(set(evaluation.prompt_keys()))
    return [(number, trained[key]) for number, key in enumerate(evaluation.prompt_keys()) if key in trained]
