"""What is written once and never changed: settings, ticks, rounds and receipts, each with its hash."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeVar

import sqlalchemy as sa
from pydantic import BeforeValidator

from sealrun.errors import SealrunError
from sealrun.learner.outputs import (
    Arguments,
    Conclusion,
    Evaluation,
    Export,
    Record,
    Scored,
    Screened,
    Selection,
    as_stored,
)
from sealrun.learner.settings import Snapshot
from sealrun.learner.store import FORMAT, RECEIPTS, RECORDS, ROUNDS, TICKS, Db, next_number
from sealrun.plans.environment import current_environment
from sealrun.storage import Json, hash_value, timestamp

APPROVAL = "approval"
"""The receipt that `learner approve` adds to a round."""
R = TypeVar("R", bound=Record)


class Stored(Record):
    """`append` gives it these."""

    format: int = FORMAT
    hash: str = ""


def append(db: Db, table: sa.Table, body: Json, **key: int | str) -> Json:
    """Returns the body as `bodies` will find it."""
    body = {"format": FORMAT} | body
    digest = hash_value(body)
    db.execute(table.insert().values(hash=digest, body=json.dumps(body), **key))
    return body | {"hash": digest}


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


def put_snapshot(db: Db, snapshot: Snapshot) -> dict[str, str]:
    """Stores each part under its hash, unless it is there already."""
    hashes = {}
    for name, value in snapshot.to_json().items():
        hashes[name] = hash_value({"format": FORMAT, "value": value})
        if db.scalar(sa.select(RECORDS.c.hash).where(RECORDS.c.hash == hashes[name])) is None:
            append(db, RECORDS, {"value": value})
    return hashes


def get_snapshot(db: Db, hashes: dict[str, str]) -> Snapshot:
    query = RECORDS.select().where(RECORDS.c.hash.in_(hashes.values()))
    values = {body["hash"]: body["value"] for body in bodies(db, query)}
    if missing := [digest for digest in hashes.values() if digest not in values]:
        raise SealrunError(f"The learner's record {missing[0]} is missing. Restore the database from a copy.")
    return Snapshot.from_json({name: values[digest] for name, digest in hashes.items()})


class Privacy(Record):
    checked: list[str]
    private: bool
    closed: list[str]
    warnings: list[str]
    method: str = "Permissions were only inspected. No read as another user was tried."


class Tick(Stored):
    tick: int
    time: str
    kind: str
    round: int
    reason: str
    sequence: int | None
    snapshot: dict[str, str]
    pointer_version: int
    privacy: Privacy
    slot: float | None


def last_ticks(db: Db, count: int) -> list[Tick]:
    return [Tick(**body) for body in bodies(db, TICKS.select().order_by(TICKS.c.number.desc()).limit(count))][::-1]


@dataclass(frozen=True)
class Step:
    name: str
    action: str
    needs: list[str]
    arguments: Arguments = field(default_factory=Arguments)


class Result(Record):
    """What a step came to. DBOS keeps it between the step's work and its commit."""

    outputs: Annotated[Json, BeforeValidator(as_stored)] = {}
    """One of the records in outputs.py, as it is stored."""
    model: Json | None = None
    tokens: int = 0
    seconds: float = 0.0
    worker: str | None = None
    folder: str | None = None
    outcome: Literal["done", "not_needed", "failed", "skipped"] = "done"
    problem: str | None = None
    next: str | None = None


class Receipt(Result, Stored):
    sequence: int
    step: str
    inputs: Json
    environment: Json
    finished: str


class Round(Record):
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
    aside: list[int] = []
    """The batches that were set aside when it began."""
    trial: list[int] = []
    """The batches that it trains with and without."""
    retries: int | None = None
    """The number of the round that was the first to train on these rows, if this one tries them again."""
    steps: list[Step]
    receipts: dict[str, Receipt] = {}

    @property
    def id(self) -> str:
        return f"{self.sequence:04d}-{self.kind}"

    @property
    def first_try(self) -> int:
        """The number that decides its strategies and its samples."""
        return self.retries or self.number

    @property
    def status(self) -> str:
        if any(step.name not in self.receipts for step in self.steps):
            return "open"
        return "failed" if self.failures else "completed"

    @property
    def in_order(self) -> list[Receipt]:
        """The receipts, in the order of the steps."""
        names = [*(step.name for step in self.steps), APPROVAL]
        return [self.receipts[name] for name in names if name in self.receipts]

    @property
    def failures(self) -> list[Receipt]:
        return [receipt for receipt in self.in_order if receipt.outcome == "failed"]

    @property
    def ready(self) -> list[Step]:
        """A step's dependants are skipped along with its failure, so a need that has a receipt has been met."""
        done = self.receipts.keys()
        return [step for step in self.steps if step.name not in done and done >= set(step.needs)]

    @property
    def conclusion(self) -> Conclusion | None:
        """It has one if it did what it was for, even if mining or intake failed after that."""
        return self.find("conclude", Conclusion)

    @property
    def export(self) -> Export:
        return self.get("export", Export)

    @property
    def candidate(self) -> str | None:
        """The name of the one that was selected."""
        return self.get("select", Selection).candidate if self.has("select") else None

    @property
    def without(self) -> list[int]:
        """The batches that it does not learn from."""
        return self.get("select", Selection).without if self.has("select") else self.aside

    @property
    def screened(self) -> Screened:
        """The rows that its steps left out."""
        steps = [self.get(step, Screened) for step in self.receipts]
        reasons = dict.fromkeys(reason for step in steps for reason in step.reasons)
        return Screened(left_out=sorted({row for step in steps for row in step.left_out}), reasons=list(reasons))

    @property
    def scores(self) -> dict[str, Scored]:
        """Of the round's own model: the base, the selected candidate, or the monitored champion."""
        steps = filter(self.has, (f"dev-{self.candidate}", "evaluate", "evaluate-candidate"))
        return {part: scored for step in steps for part, scored in self.get(step, Evaluation).sets.items()}

    def step(self, name: str) -> Step:
        return next(step for step in self.steps if step.name == name)

    def has(self, step: str) -> bool:
        """Whether the step has outputs that hold. One whose commit failed has only those of its work."""
        return step in self.receipts and self.receipts[step].outcome == "done" and bool(self.receipts[step].outputs)

    def get(self, step: str, kind: type[R]) -> R:
        return kind.model_validate(self.receipts[step].outputs)

    def find(self, step: str, kind: type[R]) -> R | None:
        return self.get(step, kind) if self.has(step) else None


def read_rounds(db: Db, first: int = 1) -> list[Round]:
    query = ROUNDS.select().where(ROUNDS.c.sequence >= first).order_by(ROUNDS.c.sequence)
    rounds = {body["sequence"]: Round(**body) for body in bodies(db, query)}
    for body in bodies(db, RECEIPTS.select().where(RECEIPTS.c.sequence.between(first, max(rounds, default=0)))):
        rounds[body["sequence"]].receipts[body["step"]] = Receipt(**body)
    return list(rounds.values())


def read_round(db: Db, sequence: int) -> Round:
    return read_rounds(db, sequence)[0]


def last_round(db: Db) -> Round | None:
    sequence = next_number(db, ROUNDS.c.sequence) - 1
    return read_round(db, sequence) if sequence else None


def add_receipt(db: Db, round: Round, step: Step, result: Result) -> None:
    """Records a step, and if it failed, that all which depend on it are skipped. `round` gains the receipts."""
    needs = {name: round.receipts[name].hash for name in step.needs if name in round.receipts}
    receipt = Receipt(
        sequence=round.sequence,
        step=step.name,
        inputs={"snapshot": round.snapshot, "steps": needs, "arguments": step.arguments.to_json()},
        environment=current_environment(),
        finished=timestamp(),
        **dict(result),
    )
    stored = append(db, RECEIPTS, receipt.to_json(), sequence=round.sequence, step=step.name)
    round.receipts[step.name] = Receipt(**stored)
    if result.outcome in ("failed", "skipped"):
        problem, remedy = f"It needs {step.name}, which did not succeed.", f"See the receipt of {step.name}."
        for other in round.steps:
            if step.name in other.needs and other.name not in round.receipts:
                add_receipt(db, round, other, Result(outcome="skipped", problem=problem, next=remedy))
