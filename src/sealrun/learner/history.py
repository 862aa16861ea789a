"""What the rounds and the pointer say together."""

from dataclasses import dataclass
from typing import Self

from sealrun.learner import pointer, pool
from sealrun.learner.outputs import Conclusion, Holdout, Mined
from sealrun.learner.records import APPROVAL, Round, read_rounds
from sealrun.learner.store import Db


@dataclass(frozen=True)
class History:
    moves: list[pointer.Move]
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
        return self.round(self.moves[-1].model) if self.moves else None

    @property
    def champions(self) -> list[Round]:
        """The round of every model that has been the champion, oldest first."""
        return [self.round(sequence) for sequence in sorted({move.model for move in self.moves})]

    @property
    def trainings(self) -> list[Round]:
        return [round for round in self.rounds if round.kind == "training" and round.conclusion]

    @property
    def seen_batch(self) -> int:
        """The last batch that a judged candidate was offered. Rows up to it don't trigger again."""
        return self.trainings[-1].get("conclude", Conclusion).through_batch if self.trainings else 0

    @property
    def awaiting(self) -> Round | None:
        return next((round for round in self.trainings if self.outcome(round) == "awaiting_approval"), None)

    def unfinished_draw(self, db: Db, sequence: int, size: int) -> Round | None:
        """The round before `sequence`, if it failed after it drew a fresh holdout that could still serve."""
        last = self.round(sequence - 1) if sequence > 1 else None
        if last is None or last.conclusion or not last.has("draw") or last.get("draw", Holdout).rows != size:
            return None
        return last if sum(row.round == last.sequence for row in pool.usable(db, "fresh")) == size else None

    def outcome(self, round: Round) -> str:
        """How the round ended for its model, or else its status."""
        ending = round.find(APPROVAL, Conclusion) or round.conclusion
        outcome = ending.outcome if ending else round.status
        return "superseded" if outcome == "awaiting_approval" and round.pointer_version != self.version else outcome

    def mined(self, model: int | None) -> Mined | None:
        """The latest hard rows of a model, with their control."""
        found = [round.find(name, Mined) for round in self.rounds for name in ("mine-first", "mine")]
        return next((mined for mined in reversed(found) if mined and mined.model == model), None)
