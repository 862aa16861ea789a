"""All that `learner status` and the report show."""

from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from sealrun.errors import SealrunError
from sealrun.learner import pool
from sealrun.learner.history import History
from sealrun.learner.home import find_home
from sealrun.learner.outputs import Mean
from sealrun.learner.promotion import accumulated_risk
from sealrun.learner.records import Round, Tick, last_ticks
from sealrun.learner.steps.candidates import rows_behind
from sealrun.learner.store import open_store
from sealrun.storage import Json

_TICKS_SHOWN = 20


@dataclass(frozen=True)
class Status:
    home: Path
    history: History
    batches: list[pool.Batch]
    aside: list[int]
    refusals: list[Json]
    ticks: list[Tick]
    behind: Counter[int]
    """The rows behind the champion, by batch."""
    problem: str | None
    """Why those are not known."""

    @property
    def rows(self) -> dict[str, int]:
        rows = dict.fromkeys(("train", "reserve", *pool.HOLDOUTS, "refused", "withdrawn"), 0)
        for batch in self.batches:
            for part, count in batch.parts.items():
                is_withdrawn = batch.withdrawn and part not in (*pool.HOLDOUTS, "refused")
                key = "withdrawn" if is_withdrawn else part
                rows[key] = rows.get(key, 0) + count
        return rows


def read_status(path: Path) -> Status:
    home = find_home(path)
    with open_store(home) as store, store.reading() as db:
        history, behind, problem = History.read(db), Counter[int](), None
        try:
            if history.champion and (ids := rows_behind(home.folder, history.champion)):
                behind.update(row.batch for row in pool.index(db) if row.id in ids)
        except SealrunError as error:  # the rest of the status is still of use
            problem = str(error)
        ticks, aside = last_ticks(db, _TICKS_SHOWN), history.probation(db).aside
        return Status(home.folder, history, pool.batches(db), aside, pool.refusals(db), ticks, behind, problem)


def learner_status(path: Path) -> Json:
    status = read_status(path)
    history = status.history
    return {
        "home": str(status.home),
        "champion": history.champion and _champion(history.champion, status),
        "awaiting_approval": history.awaiting and history.awaiting.number,
        "risk": {"decisions": len(history.decisions), "false_promotion": accumulated_risk(history.decisions)},
        "rounds": [_round(round, history) for round in history.rounds],
        "pointer": [move.to_json() for move in history.moves],
        "rollbacks": [
            {"from_round": before.round, "round": move.round, "time": move.time}
            for before, move in pairwise(history.moves)
            if move.action == "rollback"
        ],
        "rows": status.rows,
        "batches": [batch.to_json() | {"set_aside": batch.batch in status.aside} for batch in status.batches],
        "refusals": status.refusals,
        "ticks": [tick.to_json() | {"privacy": tick.privacy.model_dump(exclude_unset=True)} for tick in status.ticks],
    }


def _champion(model: Round, status: Status) -> Json:
    keys = {"batch", "origin", "model_labelled", "withdrawn"}
    used = [each.model_dump(include=keys) | {"rows": status.behind[each.batch]} for each in status.batches]
    return {
        "round": model.number,
        "export": str(status.home / model.export.export),
        "scores": _scores(model),
        "rows": None if status.problem else status.behind.total(),
        "batches": [batch for batch in used if batch["rows"]],
        "problem": status.problem,
    }


def _scores(round: Round) -> Json:
    return {part: scored.model_dump(include=set(Mean.model_fields)) for part, scored in round.scores.items()}


def _round(round: Round, history: History) -> Json:
    def outputs(step: str) -> Json | None:
        return round.receipts[step].outputs if round.has(step) else None

    return {
        "id": round.id,
        "kind": round.kind,
        "round": round.number,
        "attempt": round.attempt,
        "retries": round.retries,
        "reason": round.reason,
        "status": round.status,
        "outcome": history.outcome(round),
        "rolled_back": round.sequence in history.rolled_back,
        "verdict": round.conclusion and round.conclusion.reason,
        "scores": _scores(round),
        "trial": round.trial,
        "without": round.without,
        "left_out": {"rows": len(round.screened.left_out), "reasons": round.screened.reasons},
        "selected": outputs("select"),
        "decision": outputs("decide"),
        "monitor": outputs("conclude") if round.kind == "monitor" else None,
        "receipts": [receipt.to_json() for receipt in round.in_order],
        "steps_left": [step.name for step in round.steps if step.name not in round.receipts],
    }
