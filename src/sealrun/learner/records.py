"""What is written once and never changed: settings, ticks, rounds and receipts, each with its hash."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import sqlalchemy as sa

from sealrun.errors import SealrunError
from sealrun.learner.settings import Snapshot
from sealrun.learner.store import FORMAT, RECEIPTS, RECORDS, ROUNDS, TICKS, Db, next_number
from sealrun.plans.environment import current_environment
from sealrun.storage import Json, hash_value, timestamp

STOPPED = ("failed", "skipped")


def append(db: Db, table: sa.Table, body: Json, **key: int | str) -> str:
    body = {"format": FORMAT} | body
    digest = hash_value(body)
    db.execute(table.insert().values(hash=digest, body=json.dumps(body), **key))
    return digest


def bodies(db: Db, query: sa.Select[Any]) -> Iterator[Json]:
    """The bodies that a query finds, checked, each with its "hash" added."""
    for row in db.execute(query).all():
        try:
            body = json.loads(row.body)
            whole = hash_value(body) == row.hash
        except ValueError:
            whole = False
        if not whole:
            raise SealrunError(f"The learner's record {row.hash} was changed. Restore the database from a copy.")
        yield body | {"hash": row.hash}


def put(db: Db, value: Json) -> str:
    """Stores a value under its hash. The same value again changes nothing."""
    digest = hash_value({"format": FORMAT, "value": value})
    if db.scalar(sa.select(RECORDS.c.hash).where(RECORDS.c.hash == digest)) is None:
        append(db, RECORDS, {"value": value})
    return digest


def get(db: Db, digest: str) -> Json:
    for body in bodies(db, RECORDS.select().where(RECORDS.c.hash == digest)):
        return dict(body["value"])
    raise SealrunError(f"The learner's record {digest} is missing. Restore the database from a copy.")


def put_snapshot(db: Db, snapshot: Snapshot) -> dict[str, str]:
    return {name: put(db, part) for name, part in snapshot.to_json().items()}


def get_snapshot(db: Db, hashes: dict[str, str]) -> Snapshot:
    return Snapshot.from_json({name: get(db, digest) for name, digest in hashes.items()})


def add_tick(db: Db, body: Json) -> int:
    number = next_number(db, TICKS.c.number)
    append(db, TICKS, {"tick": number, "time": timestamp()} | body, number=number)
    return number


def last_ticks(db: Db, count: int) -> list[Json]:
    return list(bodies(db, TICKS.select().order_by(TICKS.c.number.desc()).limit(count)))[::-1]


@dataclass(frozen=True)
class Step:
    name: str
    action: str
    needs: list[str]
    arguments: Json = field(default_factory=dict)


@dataclass(frozen=True)
class Round:
    sequence: int
    """Its place among all rounds and attempts. A model is known by the sequence of the round that made it."""
    kind: str
    number: int
    """0 for the baseline. A monitor has the number of the training round before it."""
    attempt: int
    reason: str
    started: float
    snapshot: dict[str, str]
    pointer_version: int
    champion: int | None
    through_batch: int
    steps: list[Step]
    receipts: dict[str, Json] = field(default_factory=dict)

    @property
    def id(self) -> str:
        return f"{self.sequence:04d}-{self.kind}"

    @property
    def status(self) -> str:
        if any(step.name not in self.receipts for step in self.steps):
            return "open"
        return "failed" if self.failures else "completed"

    @property
    def failures(self) -> list[Json]:
        return [receipt for receipt in self.receipts.values() if receipt["outcome"] == "failed"]

    @property
    def ready(self) -> list[Step]:
        """A step's dependants are skipped along with its failure, so a need that has a receipt has been met."""
        done = self.receipts.keys()
        return [step for step in self.steps if step.name not in done and done >= set(step.needs)]

    @property
    def concluded(self) -> bool:
        """Whether it did what it was for, even if mining or intake failed after that."""
        return bool(self.outputs("conclude"))

    def step(self, name: str) -> Step:
        return next(step for step in self.steps if step.name == name)

    def outputs(self, step: str) -> Json:
        return dict(self.receipts[step]["outputs"]) if step in self.receipts else {}


def add_round(db: Db, round: Round) -> None:
    body = {key: value for key, value in asdict(round).items() if key != "receipts"}
    append(db, ROUNDS, body, sequence=round.sequence)


def read_rounds(db: Db, first: int = 1) -> list[Round]:
    rounds = {}
    for body in bodies(db, ROUNDS.select().where(ROUNDS.c.sequence >= first).order_by(ROUNDS.c.sequence)):
        fields = {key: value for key, value in body.items() if key not in ("format", "hash")}
        fields["steps"] = [Step(**step) for step in body["steps"]]
        rounds[body["sequence"]] = Round(**fields)
    for receipt in bodies(db, RECEIPTS.select().where(RECEIPTS.c.sequence.between(first, max(rounds, default=0)))):
        rounds[receipt["sequence"]].receipts[receipt["step"]] = receipt
    return list(rounds.values())


def read_round(db: Db, sequence: int) -> Round:
    return read_rounds(db, sequence)[0]


def last_round(db: Db) -> Round | None:
    sequence = next_number(db, ROUNDS.c.sequence) - 1
    return read_round(db, sequence) if sequence else None


def add_receipt(db: Db, round: Round, step: Step, result: Json) -> None:
    """Records a step, and if it failed, that all which depend on it are skipped. `round` gains the receipts."""
    needs = {name: round.receipts[name]["hash"] for name in step.needs if name in round.receipts}
    receipt = {
        "sequence": round.sequence,
        "step": step.name,
        "inputs": {"snapshot": round.snapshot, "steps": needs, "arguments": step.arguments},
        "outputs": {},
        "model": None,
        "tokens": 0,
        "seconds": 0.0,
        "environment": current_environment(),
        "worker": None,
        "folder": None,
        "outcome": "done",
        "problem": None,
        "next": None,
        "finished": timestamp(),
    } | result
    digest = append(db, RECEIPTS, receipt, sequence=round.sequence, step=step.name)
    round.receipts[step.name] = receipt | {"hash": digest}
    if receipt["outcome"] in STOPPED:
        skipped = {"outcome": "skipped", "problem": f"It needs {step.name}, which did not succeed."}
        for other in round.steps:
            if step.name in other.needs and other.name not in round.receipts:
                add_receipt(db, round, other, skipped | {"next": f"See the receipt of {step.name}."})
