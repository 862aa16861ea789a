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
