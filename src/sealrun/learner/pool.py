"""The learner's rows. Each is in one part: refused, train, reserve, a holdout, or waiting for the dev or test set."""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from sealrun.learner.outputs import Holdout, Record
from sealrun.learner.store import BATCHES, ROWS, Db, next_number
from sealrun.storage import Json, hash_value

FROZEN = ("dev", "test", "sanity")
HOLDOUTS = (*FROZEN, "fresh")
WAITING = {"dev": "for dev", "test": "for test"}
"""The parts of the rows that a generator made for those sets, until the baseline freezes them."""
MODEL_LABELLED = "teacher"
"""The origin whose labels are a model's."""
_JOINED = ROWS.join(BATCHES, ROWS.c.batch == BATCHES.c.batch)
_IN_USE = BATCHES.c.withdrawn.is_(None)


@dataclass(frozen=True)
class Counts:
    train: int
    new: int
    """Training rows that count towards the trigger."""
    reserve: int
    trusted_reserve: int
    """Without the batches that are set aside, whose labels cannot be what a candidate is judged by."""
    frozen: bool
    waiting: int = 0


class Batch(Record):
    batch: int
    origin: str
    source: str
    added: str
    withdrawn: str | None
    model_labelled: bool
    parts: dict[str, int]


def counts(
    db: Db, seen_batch: int, origins: Collection[str] | None, aside: Collection[int], unusable: Collection[int]
) -> Counts:
    def count(*conditions: sa.ColumnElement[bool]) -> int:
        return db.execute(sa.select(sa.func.count()).select_from(_JOINED).where(*conditions)).scalar_one()

    train = (ROWS.c.part == "train", _IN_USE)
    query = sa.select(ROWS.c.id, ROWS.c.batch).select_from(_JOINED).where(ROWS.c.part == "reserve", _IN_USE)
    reserve = [batch for row, batch in db.execute(query) if row not in unusable]
    return Counts(
        train=count(*train),
        new=count(*train, ROWS.c.batch > seen_batch, _from(origins)),
        reserve=len(reserve),
        trusted_reserve=sum(batch not in aside for batch in reserve),
        frozen=is_frozen(db),
        waiting=count(ROWS.c.part.in_(WAITING.values()), _IN_USE),
    )


def is_frozen(db: Db) -> bool:
    return db.scalar(sa.select(ROWS.c.id).where(ROWS.c.part == "test").limit(1)) is not None


def last_batch(db: Db) -> int:
    return next_number(db, BATCHES.c.batch) - 1


def index(db: Db, *conditions: sa.ColumnElement[bool]) -> Sequence[Any]:
    """All that is known of the rows but their content, oldest first."""
    columns = [column for column in ROWS.c if column.name != "body"]
    query = sa.select(*columns, BATCHES.c.origin, BATCHES.c.withdrawn).select_from(_JOINED)
    return db.execute(query.where(*conditions).order_by(ROWS.c.id)).all()


def usable(db: Db, part: str) -> Sequence[Any]:
    return index(db, ROWS.c.part == part, _IN_USE)


def in_use(db: Db, part: str) -> dict[int, Json]:
    return _records(db, ROWS.c.part == part, _IN_USE)


def training_rows(
    db: Db, through_batch: int, origins: Collection[str] | None = None, without: Collection[int] = ()
) -> dict[int, Json]:
    chosen = (ROWS.c.batch <= through_batch, ROWS.c.batch.not_in(without), _from(origins))
    return _records(db, ROWS.c.part == "train", _IN_USE, *chosen)


def trainable_among(db: Db, batches: Collection[int]) -> list[int]:
    """Those that have training rows, and are not withdrawn."""
    query = sa.select(ROWS.c.batch).select_from(_JOINED).where(ROWS.c.part == "train", _IN_USE).distinct()
    return [batch for batch in db.scalars(query) if batch in batches]


def places(db: Db, ids: Collection[int]) -> dict[int, str]:
    rows = db.execute(ROWS.select().where(ROWS.c.id.in_(ids)).order_by(ROWS.c.id))
    return {row.id: f"batch {row.batch}, {json.loads(row.body)['place']}" for row in rows}


def holdout(db: Db, part: str, sequence: int | None = None) -> dict[int, Json]:
    """A frozen set, or the fresh holdout of a round."""
    return _records(db, ROWS.c.part == part, ROWS.c.round == sequence if part == "fresh" else sa.true())


def describe_holdout(db: Db, part: str, sequence: int | None = None) -> Holdout:
    records = holdout(db, part, sequence)
    origins = Counter(row.origin for row in index(db, ROWS.c.part == part) if row.id in records)
    return Holdout(rows=len(records), sha256=hash_value(list(records.values())), origins=origins)


def move(db: Db, ids: Iterable[int], part: str, *, sequence: int | None = None, refusal: str | None = None) -> None:
    if moved := [{"row": row} for row in ids]:
        change = ROWS.update().where(ROWS.c.id == sa.bindparam("row"))
        db.execute(change.values(part=part, round=sequence, refusal=refusal), moved)


def batches(db: Db) -> list[Batch]:
    found = {
        batch.batch: Batch(**batch._asdict(), model_labelled=batch.origin == MODEL_LABELLED, parts={})
        for batch in db.execute(BATCHES.select().order_by(BATCHES.c.batch))
    }
    query = sa.select(ROWS.c.batch, ROWS.c.part, sa.func.count()).where(ROWS.c.batch <= max(found, default=0))
    for batch, part, count in db.execute(query.group_by(ROWS.c.batch, ROWS.c.part)):
        found[batch].parts[part] = count
    return list(found.values())


def refusals(db: Db, batch: int | None = None) -> list[Json]:
    query = ROWS.select().where(ROWS.c.part == "refused", ROWS.c.batch == batch if batch else sa.true())
    return [
        {"batch": row.batch, "place": json.loads(row.body)["place"], "reason": row.refusal}
        for row in db.execute(query.order_by(ROWS.c.id))
    ]


def _records(db: Db, *conditions: sa.ColumnElement[bool]) -> dict[int, Json]:
    query = sa.select(ROWS.c.id, ROWS.c.body).select_from(_JOINED).where(*conditions).order_by(ROWS.c.id)
    return {row.id: json.loads(row.body)["record"] for row in db.execute(query)}


def _from(origins: Collection[str] | None) -> sa.ColumnElement[bool]:
    return BATCHES.c.origin.in_(origins) if origins else sa.true()
