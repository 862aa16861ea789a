"""Token ids, and which of them are targets."""

from typing import NamedTuple


class Sequence(NamedTuple):
    ids: list[int]
    trained: list[int]
    """The indexes of the target tokens, rising. None is 0, since nothing predicts a first token."""
