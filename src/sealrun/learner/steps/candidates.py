"""Builds training sets, trains candidates as ordinary runs, and selects one."""

from pathlib import Path

from sealrun.errors import SealrunError
from sealrun.learner import pool
from sealrun.learner.curation import Curator
from sealrun.learner.outputs import checked, read_lines
from sealrun.learner.pointer import require_whole
from sealrun.learner.records import Round
from sealrun.learner.settings import Strategy
from sealrun.learner.steps.files import data_settings, write_lines
from sealrun.learner.steps.takeover import restore_newest_seal
from sealrun.learner.steps.task import Paused, Task
from sealrun.learner.store import Db
from sealrun.learner.strategies import training_set
from sealrun.plans.documents import override
from sealrun.plans.recipe import Recipe
from sealrun.runs.interfaces import Diverged, Printed
from sealrun.storage import Json


def rows_behind(home: Path, model: Round) -> set[int]:
    """The ids of the rows that a round's model was trained on, in that round or through the models before it."""
    if model.kind == "baseline":
        return set()
    return set(read_lines(home, model.outputs(f"build-{model.outputs('select')['strategy']}")["behind"]))


def build(task: Task) -> Json:
    strategy, known = _strategy(task), rows_behind(task.store.home.folder, task.champion)
    with task.store.reading() as db:
        stored = pool.training_rows(db, task.through_batch, strategy.origins)
    records = Curator(task.snapshot).still_fitting(stored)
    mined = task.history.mined(task.round.champion)
    chosen = training_set(strategy, list(records), known, mined, task.snapshot.recipe.seed, task.round.number)
    if not chosen:
        raise SealrunError(f'The strategy "{strategy.label}" has no rows to train on. Check its origins, or add rows.')
    outputs = {
        "rows": len(chosen),
        "distinct_rows": len(set(chosen)),
        "no_longer_fitting": len(stored) - len(records),
        "dataset": write_lines(task, "train.jsonl", (records[row] for row in chosen)),
        "behind": write_lines(task, "ids.jsonl", sorted({*chosen, *(known if strategy.from_champion else ())})),
    }
    return {"outputs": outputs}


def train(task: Task) -> Json:
    from sealrun.operations import training
    from sealrun.operations.planning import plan_recipe

    plan = plan_recipe(_recipe(task), workers=1)
    restored = restore_newest_seal(task, plan)
    outputs = {"run": task.relative(plan.folder), "restored": restored, "notes": plan.notes}
    try:
        result = training.train(plan, progress=Printed())
    except Diverged as error:  # a result of the search, which must not hold the other candidates up
        return {"outputs": outputs | {"diverged": str(error)}, "model": plan.model.identity}
    if result["status"] == "paused":
        raise Paused
    outputs |= {key: result[key] for key in ("plan_id", "steps", "weights_sha256", "dropped_rows")}
    return {"outputs": outputs, "model": plan.model.identity, "tokens": result["tokens"]}


def select(db: Db, task: Task, result: Json) -> Json:
    """The best on dev. The first in the learner file wins a tie."""
    candidates = [
        task.round.step(name).arguments | {"dev": task.round.outputs(name).get("dev", {}).get("score")}
        for name in task.step.needs
    ]
    if not (scored := [candidate for candidate in candidates if candidate["dev"] is not None]):
        raise SealrunError("Every candidate diverged. Lower training.learning_rate in the recipe, or in the search.")
    best = max(scored, key=lambda candidate: candidate["dev"])
    run = task.round.outputs(f"train-{best['candidate']}")["run"]
    return {"outputs": best | {"run": run, "candidates": candidates}}


def _strategy(task: Task) -> Strategy:
    return next(each for each in task.settings.strategies if each.label == task.step.arguments["strategy"])


def _recipe(task: Task) -> Recipe:
    """The user's recipe, with the learner's rows and folder, and without what only a person at a cluster can use."""
    home, recipe, strategy = task.store.home.folder, task.snapshot.recipe, _strategy(task)
    changes = task.step.arguments["search"] | {
        "dataset": str(checked(home, task.round.outputs(f"build-{strategy.label}")["dataset"])),
        "output_dir": str(task.folder / "run"),
        "data": data_settings(task).model_dump(),
        "checkpoint.save_model": True,
        "checkpoint.remote": None,
        "runtime.max_invocation_seconds": None,
        "runtime.require_go": False,
        "slurm": None,
    }
    if strategy.from_champion:
        require_whole(home, task.champion)
        changes["model"] = {"name": str(home / task.champion.outputs("export")["export"])}
    if recipe.evaluation:  # the recipe's own file could hold the prompts of a holdout
        with task.store.reading() as db:
            dev = Curator(task.snapshot).still_fitting(pool.holdout(db, "dev"))
        file = write_lines(task, "dev.jsonl", dev.values())["file"]
        changes |= {"evaluation.dataset": str(home / file), "evaluation.split": None}
    return Recipe.model_validate(override(recipe.model_dump(mode="json"), changes))
