"""Token ids, and which of them are targets."""

from typing import NamedTuple


class Sequence(NamedTuple):
    ids: list[int]
    trained: list[int]
    """The indexes of the target tokens, rising. None is 0, since nothing predicts a first token."""

    @property
    def untrained(self) -> int:
        """How many leading tokens predict no target."""
        return (self.trained[0] if self.trained else len(self.ids)) - 1

    def cut(self, room: float) -> "Sequence":
        """It ends with the last target that fits, and has no tokens if none does. No stop token is added."""
        if len(self.ids) <= room:
            return self
        trained = [index for index in self.trained if index < room]
        return Sequence(self.ids[: trained[-1] + 1] if trained else [], trained)

    @property
    def last_prompt(self) -> int:
        """How many tokens precede its last run of targets."""
        targets = set(self.trained)
        return max(index for index in targets if index - 1 not in targets)


Answer = list[Sequence]
"""It has several sequences if it has several turns, and the template rewrites an earlier one."""


def by_answer(sequences: list[Sequence]) -> list[Answer]:
    """Of one row. Each of its answers begins behind the same prompt, and no later turn does."""
    answers: list[Answer] = []
    for sequence in sequences:
        if not answers or _first_prompt(sequence) == _first_prompt(sequences[0]):
            answers.append([])
        answers[-1].append(sequence)
    return answers


def _first_prompt(sequence: Sequence) -> list[int]:
    return sequence.ids[: sequence.untrained + 1]
