"""What every scorer is."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from sealrun.data.problems import check_rows
from sealrun.data.rows import Row


@dataclass(frozen=True)
class Score:
    value: float | None
    """None means unscored: the completion counts neither for nor against the model."""
    unparseable: bool = False


class Scorer(ABC):
    """Scores completions, for evaluation and as a reward."""

    name: str
    sha256: str | None = None
    """Of the source that runs, for a user's function."""

    def check(self, row: Row) -> str | None:
        """Why this row cannot be scored, with the remedy."""
        return None

    def require_scorable(self, rows: Iterable[Row]) -> None:
        """Refuses a dataset on which the score would mean nothing. `rows` may be read more than once."""
        check_rows(rows, self.check)

    @abstractmethod
    def __call__(self, rows: list[Row], completions: list[str], completion_ids: list[list[int]]) -> list[Score]: ...


def reference(row: Row) -> Any:
    """The `solution` column, else the target's tool calls, else its content. None if the row has none of them."""
    if (solution := row.columns.get("solution")) is not None:
        return solution
    return row.target and (row.target.get("tool_calls") or row.target["content"])
