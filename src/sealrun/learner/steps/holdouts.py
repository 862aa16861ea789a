"""Freezes the dev, test and sanity sets, and draws fresh holdouts."""

from dataclasses import asdict

from sealrun.errors import SealrunError
from sealrun.learner import pool
from sealrun.learner.curation import Arrival, Curator
from sealrun.learner.intake import require_some, store_batch
from sealrun.learner.outputs import Holdout, Lines, Trained
from sealrun.learner.records import Result, Round
from sealrun.learner.steps.task import Task
from sealrun.learner.store import Db
from sealrun.storage import Json, derive_seed


def read_sanity(task: Task) -> Result:
    if (file := task.settings.holdouts.sanity) is None or _is_frozen(task):
        return Result()
    arrivals = Curator(task.snapshot, "sanity").read(file)
    require_some(arrivals, file)
    return Result(outputs={"sanity": task.write_lines("sanity.jsonl", map(asdict, arrivals)).to_json()})


def freeze(db: Db, task: Task, result: Result) -> Json:
    """Nothing has been trained yet, so this is the one time at which a row may leave the training side."""
    if not _is_frozen(task):
        if sanity := result.outputs.get("sanity"):
            _freeze_sanity(db, task, [Arrival(**line) for line in Lines(**sanity).read(task.home)])
        sizes, rows = task.settings.holdouts, pool.usable(db, "train")
        inner = {prompt for row in rows for prompt in row.earlier_prompts.split()}
        free = sorted((row for row in rows if row.prompt not in inner), key=lambda row: derive_seed("set", row.prompt))
        if len(free) < sizes.dev + sizes.test:
            raise SealrunError(
                f"The dev and test sets need {sizes.dev + sizes.test:,} rows, and {len(free):,} can be held out. "
                "Add rows, or lower holdouts.dev and holdouts.test."
            )
        pool.move(db, (row.id for row in free[: sizes.dev]), "dev")
        pool.move(db, (row.id for row in free[sizes.dev : sizes.dev + sizes.test]), "test")
    sets = {part: pool.describe_holdout(db, part) for part in pool.FROZEN}
    return {part: found.to_json() for part, found in sets.items() if found.rows}


def draw(db: Db, task: Task, result: Result) -> Holdout:
    """A decision draws from the whole reserve, and a monitor from its newest batches. Either uses the rows up."""
    size, rows, newest_first = task.settings.holdouts.fresh, pool.usable(db, "reserve"), task.round.kind == "monitor"
    failed = task.history.unfinished_draw(db, task.round.sequence, size)
    if failed and _may_take_over(task.round, failed):
        pool.move(db, pool.holdout(db, "fresh", failed.sequence), "fresh", sequence=task.round.sequence)
        return pool.describe_holdout(db, "fresh", task.round.sequence).but(taken_from=failed.id)
    if len(rows) < size:
        raise SealrunError(f"The reserve holds {len(rows):,} rows, and a fresh holdout takes {size:,}. Add rows.")
    order = sorted(rows, key=lambda row: (-row.batch if newest_first else 0, derive_seed("fresh", row.prompt)))
    pool.move(db, (row.id for row in order[:size]), "fresh", sequence=task.round.sequence)
    return pool.describe_holdout(db, "fresh", task.round.sequence)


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
    others = [*pool.usable(db, "train"), *pool.usable(db, "reserve")]
    clashing = (row.id for row in others if not prompts.isdisjoint([row.prompt, *row.earlier_prompts.split()]))
    pool.move(db, clashing, "refused", refusal="its prompt is in the sanity set")
    store_batch(db, placed, "sanity", str(task.settings.holdouts.sanity))
