"""What the rounds and the pointer say together."""

from dataclasses import dataclass
from typing import Self

from sealrun.learner import pointer, pool
from sealrun.learner.records import Round, read_rounds
from sealrun.learner.store import Db
from sealrun.storage import Json

APPROVAL = "approval"
"""The receipt that `learner approve` adds to a round."""


@dataclass(frozen=True)
class History:
    moves: list[Json]
    rounds: list[Round]

    @classmethod
    def read(cls, db: Db) -> Self:
        return cls(pointer.history(db), read_rounds(db))

    def round(self, sequence: int) -> Round:
        return self.rounds[sequence - 1]

    @property
    def version(self) -> int:
        return len(self.moves)

    @property
    def champion(self) -> Round | None:
        """The round that made the champion."""
        return self.round(self.moves[-1]["model"]) if self.moves else None

    @property
    def champions(self) -> list[Round]:
        """The round of every model that has been the champion, oldest first."""
        return [self.round(sequence) for sequence in sorted({move["model"] for move in self.moves})]

    @property
    def trainings(self) -> list[Round]:
        return [round for round in self.rounds if round.kind == "training" and round.concluded]

    @property
    def seen_batch(self) -> int:
        """The last batch that a judged candidate was offered. Rows up to it don't trigger again."""
        return int(self.trainings[-1].outputs("conclude")["through_batch"]) if self.trainings else 0

    @property
    def awaiting(self) -> Round | None:
        return next((round for round in self.trainings if self.outcome(round) == "awaiting_approval"), None)

    def unfinished_draw(self, db: Db, sequence: int, size: int) -> Round | None:
        """The round before `sequence`, if it failed after it drew a fresh holdout that could still serve."""
        last = self.round(sequence - 1) if sequence > 1 else None
        if last is None or last.concluded or last.outputs("draw").get("rows") != size:
            return None
        return last if sum(row.round == last.sequence for row in pool.usable(db, "fresh")) == size else None

    def outcome(self, round: Round) -> str:
        """How the round ended for its model, or else its status."""
        outcome: str = (round.outputs(APPROVAL) or round.outputs("conclude")).get("outcome", round.status)
        return "superseded" if outcome == "awaiting_approval" and round.pointer_version != self.version else outcome

    def mined(self, model: int | None) -> Json | None:
        """The latest hard rows of a model, with their control."""
        found = [round.outputs(name) for round in self.rounds for name in ("mine-first", "mine")]
        return next((outputs for outputs in reversed(found) if outputs and outputs["model"] == model), None)
