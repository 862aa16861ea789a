"""Freezes the dev, test and sanity sets, and draws fresh holdouts."""

from collections.abc import Collection
from dataclasses import asdict
from itertools import chain, islice
from typing import Any

from sealrun.errors import SealrunError
from sealrun.learner import pool
from sealrun.learner.curation import Arrival, Curator
from sealrun.learner.intake import require_some, store_batch
from sealrun.learner.outputs import Holdout, Lines, Screened, Trained
from sealrun.learner.pointer import require_whole
from sealrun.learner.records import Result, Round
from sealrun.learner.steps.screening import Screen
from sealrun.learner.steps.task import Task
from sealrun.learner.store import Db
from sealrun.storage import Json, derive_seed


def prepare_freeze(task: Task) -> Result:
    if _is_frozen(task):
        return Result()
    sizes, screen = task.settings.holdouts, Screen(task)
    with task.store.reading() as db:
        order, records = _free_rows(db), pool.in_use(db, "train")
        made = {row: record for part in pool.WAITING.values() for row, record in pool.in_use(db, part).items()}
    screen.usable(made, None, "test")
    screen.usable({row: records[row] for row in order if row in records}, None, "test", most=sizes.dev + sizes.test)
    if sizes.sanity is None:
        return Result(outputs=screen.outputs)
    arrivals = Curator(task.snapshot, "sanity").read(sizes.sanity)
    require_some(arrivals, sizes.sanity)
    sanity = task.write_lines("sanity.jsonl", map(asdict, arrivals))
    return Result(outputs=screen.outputs | {"sanity": sanity.to_json()})


def freeze(db: Db, task: Task, result: Result) -> Json:
    """Nothing has been trained yet, so this is the one time at which a row may leave the training side."""
    if not _is_frozen(task):
        if sanity := result.outputs.get("sanity"):
            _freeze_sanity(db, task, [Arrival(**line) for line in Lines(**sanity).read(task.home)])
        sizes, screened = task.settings.holdouts, Screened(**result.outputs)
        left_out, chosen = set(screened.left_out), {}
        free = iter(_free_rows(db, left_out))
        for name, part in pool.WAITING.items():  # rows that were made for a set come first
            made = (row.id for row in pool.usable(db, part) if row.id not in left_out)
            chosen[name] = list(islice(chain(made, free), getattr(sizes, name)))
        if (found := sum(map(len, chosen.values()))) < sizes.dev + sizes.test:
            problem = (
                f"The dev and test sets need {sizes.dev + sizes.test:,} rows, and {found:,} can be held out. "
                "Add rows, or lower holdouts.dev and holdouts.test."
            )
            raise SealrunError("\n".join([problem, *screened.reasons[:3]]))
        for name, rows in chosen.items():
            pool.move(db, rows, name)
        pool.move(db, [row.id for part in pool.WAITING.values() for row in pool.usable(db, part)], "reserve")
    sets = {part: pool.describe_holdout(db, part) for part in pool.FROZEN}
    return {part: found.to_json() for part, found in sets.items() if found.rows}


def prepare_draw(task: Task) -> Result:
    with task.store.reading() as db:
        order, records = _reserve(db, task.round), pool.in_use(db, "reserve")
    screen, size = Screen(task), task.history.fresh_rows(task.round.kind, task.settings)
    require_whole(task.home, task.champion)
    rows = {row.id: records[row.id] for row in order if row.id in records}
    screen.usable(rows, task.champion.export.export, "fresh", most=size)
    return Result(outputs=screen.outputs)


def draw(db: Db, task: Task, result: Result) -> Holdout:
    """Uses reserved rows up. If the round has found some of them unfit, it makes do with fewer."""
    round, size = task.round, task.history.fresh_rows(task.round.kind, task.settings)
    failed = task.history.unfinished_draw(db, round.sequence, task.settings)
    if failed and _may_take_over(round, failed):
        pool.move(db, pool.holdout(db, "fresh", failed.sequence), "fresh", sequence=round.sequence)
        return pool.describe_holdout(db, "fresh", round.sequence).but(taken_from=failed.id)
    rows, screened = _reserve(db, round), Screened(**result.outputs)
    if len(rows) < size:
        raise SealrunError(f"The reserve holds {len(rows):,} rows, and a fresh holdout takes {size:,}. Add rows.")
    left_out, without = set(screened.left_out), round.without
    if not (rows := [row for row in rows if row.id not in left_out]):
        raise SealrunError("\n".join(["No row of the reserve can be scored. Add rows.", *screened.reasons[:3]]))
    rows = [row for row in rows if row.batch not in without] or rows
    pool.move(db, (row.id for row in rows[:size]), "fresh", sequence=round.sequence)
    return pool.describe_holdout(db, "fresh", round.sequence)


def _free_rows(db: Db, left_out: Collection[int] = ()) -> list[int]:
    """The training rows that could be held out, in the order in which they are."""
    rows = pool.usable(db, "train")
    inner = {prompt for row in rows for prompt in row.earlier_prompts.split()}
    free = (row for row in rows if row.prompt not in inner and row.id not in left_out)
    return [row.id for row in sorted(free, key=lambda row: derive_seed("set", row.prompt))]


def _reserve(db: Db, round: Round) -> list[Any]:
    """A monitor draws from the newest batches, and a decision from all that its candidate has learnt from."""
    without = round.without

    def order(row: Any) -> tuple[int, int]:
        return -row.batch if round.kind == "monitor" else row.batch in without, derive_seed("fresh", row.prompt)

    return sorted(pool.usable(db, "reserve"), key=order)


def _may_take_over(round: Round, failed: Round) -> bool:
    """Rows are as good as fresh for the very models that they were drawn for: no choice can have followed them."""

    def models(round: Round) -> tuple[str, int | None, str | None]:
        trained = round.find(f"train-{round.candidate}", Trained)
        return round.kind, round.champion, trained.weights_sha256 if trained else None

    return models(round) == models(failed)


def _is_frozen(task: Task) -> bool:
    return any(round.has("freeze") for round in task.history.rounds)


def _freeze_sanity(db: Db, task: Task, arrivals: list[Arrival]) -> None:
    placed: list[tuple[Arrival, str, str | None]] = []
    prompts: set[str | None] = set()
    for row in arrivals:
        refusal = row.refusal or ("its prompt repeats one of the sanity set" if row.prompt in prompts else None)
        placed.append((row, "refused" if refusal else "sanity", refusal))
        prompts.add(row.prompt)
    others = [row for part in ("train", "reserve", *pool.WAITING.values()) for row in pool.usable(db, part)]
    clashing = (row.id for row in others if not prompts.isdisjoint([row.prompt, *row.earlier_prompts.split()]))
    pool.move(db, clashing, "refused", refusal="its prompt is in the sanity set")
    store_batch(db, placed, "sanity", str(task.settings.holdouts.sanity))
