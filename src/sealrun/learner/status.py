"""All that `learner status` and the report show."""

from collections import Counter
from pathlib import Path

from sealrun.errors import SealrunError
from sealrun.learner import pool
from sealrun.learner.history import APPROVAL, History
from sealrun.learner.home import find_home
from sealrun.learner.promotion import accumulated_risk
from sealrun.learner.records import Round, last_ticks
from sealrun.learner.steps.candidates import rows_behind
from sealrun.learner.store import Db, open_store
from sealrun.storage import Json

_TICKS_SHOWN = 20


def learner_status(path: Path) -> Json:
    home = find_home(path)
    with open_store(home) as store, store.reading() as db:
        history, batches = History.read(db), pool.batches(db)
        decided = [round for round in history.rounds if round.outputs("decide")]
        # An attempt that takes over a holdout repeats a decision, and adds no risk.
        alphas = {round.outputs("draw")["sha256"]: round.outputs("decide")["alpha"] for round in decided}.values()
        parts: Counter[str] = Counter()
        for batch in batches:
            for part, count in batch["parts"].items():
                parts["withdrawn" if batch["withdrawn"] and part in ("train", "reserve") else part] += count
        return {
            "home": str(home.folder),
            "champion": _champion(db, home.folder, history, batches),
            "awaiting_approval": history.awaiting and history.awaiting.number,
            "risk": {"decisions": len(alphas), "false_promotion": accumulated_risk(alphas)},
            "rounds": [_round(round, history) for round in history.rounds],
            "pointer": history.moves,
            "rows": {part: parts[part] for part in ("train", "reserve", *pool.HOLDOUTS, "refused", "withdrawn")},
            "batches": batches,
            "refusals": pool.refusals(db),
            "ticks": last_ticks(db, _TICKS_SHOWN),
        }


def _champion(db: Db, home: Path, history: History, batches: list[Json]) -> Json | None:
    if (model := history.champion) is None:
        return None
    found = {"round": model.number, "export": str(home / model.outputs("export")["export"]), "scores": _scores(model)}
    try:
        behind = rows_behind(home, model)
    except SealrunError as error:  # the rest of the status is still of use
        return found | {"rows": None, "batches": [], "problem": str(error)}
    by_batch = Counter(row.batch for row in pool.index(db) if row.id in behind)
    keys = ("batch", "origin", "model_labelled", "withdrawn")
    used = [{key: each[key] for key in keys} | {"rows": by_batch[each["batch"]]} for each in batches]
    return found | {"rows": len(behind), "batches": [batch for batch in used if batch["rows"]], "problem": None}


def _scores(round: Round) -> Json:
    """Of the round's own model: the base, the selected candidate, or the monitored champion."""
    outputs = round.outputs("evaluate") or round.outputs("evaluate-candidate")
    outputs |= round.outputs(f"dev-{round.outputs('select').get('candidate')}")
    keys = ("score", "low", "high", "rows")
    return {part: {key: outputs[part][key] for key in keys} for part in pool.HOLDOUTS if part in outputs}


def _round(round: Round, history: History) -> Json:
    names = [step.name for step in round.steps] + [APPROVAL]
    return {
        "id": round.id,
        "kind": round.kind,
        "round": round.number,
        "attempt": round.attempt,
        "reason": round.reason,
        "status": round.status,
        "outcome": history.outcome(round),
        "verdict": round.outputs("conclude").get("reason"),
        "scores": _scores(round),
        "selected": round.outputs("select") or None,
        "decision": round.outputs("decide") or None,
        "monitor": (round.kind == "monitor" and round.outputs("conclude")) or None,
        "receipts": [round.receipts[name] for name in names if name in round.receipts],
        "steps_left": [step.name for step in round.steps if step.name not in round.receipts],
    }
