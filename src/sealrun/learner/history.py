"""What the rounds and the pointer say together."""

from dataclasses import dataclass
from itertools import groupby
from typing import Self

from sealrun.learner import pointer, pool
from sealrun.learner.outputs import Conclusion, Holdout, Judgement, Mined, Screened
from sealrun.learner.probation import Probation
from sealrun.learner.promotion import fresh_rows
from sealrun.learner.records import APPROVAL, Round, read_rounds
from sealrun.learner.settings import Settings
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

    @property
    def decisions(self) -> list[Judgement]:
        """An attempt that takes over a holdout repeats a decision, and adds none."""
        decided = (round for round in self.rounds if round.has("decide"))
        return [*{each.get("draw", Holdout).sha256: each.get("decide", Judgement) for each in decided}.values()]

    def fresh_rows(self, kind: str, settings: Settings) -> int:
        """How many reserved rows the next round of this kind takes."""
        return fresh_rows(settings, self.decisions) if kind == "training" else settings.holdouts.fresh

    @property
    def lineage(self) -> set[int]:
        """The sequences of the champion, of the one that it beat, and so on."""
        lineage, model = set(), self.champion
        while model:
            lineage.add(model.sequence)
            model = self.round(model.champion) if model.champion else None
        return lineage

    @property
    def rolled_back(self) -> set[int]:
        """The sequences of the models whose promotion no longer stands."""
        return {move.model for move in self.moves} - self.lineage

    def probation(self, db: Db) -> Probation:
        """A promotion that has been rolled back counts as none.

        Of the tries on the same rows only one counts, since a bad recipe says nothing against a batch: the last that
        was promoted, or else the last.
        """
        lineage, probation, seen = self.lineage, Probation(), 0
        for _, tries in groupby(self.trainings, lambda round: round.first_try):
            round = max(tries, key=lambda round: (round.sequence in lineage, round.sequence))
            through = round.get("conclude", Conclusion).through_batch
            probation.record(
                round.number,
                round.get("decide", Judgement),
                promoted=round.sequence in lineage,
                new=range(seen + 1, through + 1),
                trial=round.trial,
                without=round.without,
            )
            seen = through
        live = pool.trainable_among(db, probation.batches)
        return Probation({batch: probation.batches[batch] for batch in live}, probation.stuck)

    def unfinished_draw(self, db: Db, sequence: int, settings: Settings) -> Round | None:
        """The round before `sequence`, if it failed after it drew a fresh holdout that could still serve."""
        last = self.round(sequence - 1) if sequence > 1 else None
        if last is None or last.conclusion or not last.has("draw"):
            return None
        drawn, left = (
            last.get("draw", Holdout).rows,
            sum(row.round == last.sequence for row in pool.usable(db, "fresh")),
        )
        return last if drawn == left == self.fresh_rows(last.kind, settings) else None

    def unusable_reserve(self, snapshot: dict[str, str]) -> set[int]:
        """The reserved rows that draws have passed over, with the same recipe and tools."""
        alike = (
            each for each in self.rounds if all(each.snapshot[key] == snapshot[key] for key in ("recipe", "tools"))
        )
        return {row for round in alike if "draw" in round.receipts for row in round.get("draw", Screened).left_out}

    def outcome(self, round: Round) -> str:
        """How the round ended for its model, or else its status."""
        ending = round.find(APPROVAL, Conclusion) or round.conclusion
        outcome = ending.outcome if ending else round.status
        return "superseded" if outcome == "awaiting_approval" and round.pointer_version != self.version else outcome

    def mined(self, model: int | None) -> Mined | None:
        """The latest hard rows of a model, with their control."""
        found = [round.find(name, Mined) for round in self.rounds for name in ("mine-first", "mine")]
        return next((mined for mined in reversed(found) if mined and mined.model == model), None)
