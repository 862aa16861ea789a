"""Builds training sets, trains candidates as ordinary runs, and selects one."""

from pathlib import Path

from sealrun.errors import SealrunError
from sealrun.learner import pool
from sealrun.learner.outputs import Built, Candidate, Evaluation, Selection, Trained
from sealrun.learner.pointer import require_whole
from sealrun.learner.probation import stays_in
from sealrun.learner.records import Result, Round
from sealrun.learner.settings import Strategy
from sealrun.learner.steps.screening import Screen
from sealrun.learner.steps.takeover import restore_newest_seal
from sealrun.learner.steps.task import Paused, Task
from sealrun.learner.store import Db
from sealrun.learner.strategies import training_set
from sealrun.plans.documents import override
from sealrun.plans.methods.table import spec_of
from sealrun.plans.recipe import Recipe
from sealrun.runs import results
from sealrun.runs.interfaces import Diverged, Printed


def rows_behind(home: Path, model: Round) -> set[int]:
    """The ids of the rows that a round's model was trained on, in that round or through the models before it."""
    if model.kind == "baseline":
        return set()
    selected = model.get("select", Selection)
    return set(model.get(f"build-{selected.strategy}{selected.variant}", Built).behind.read(home))


def build(task: Task) -> Result:
    strategy, known = _strategy(task), rows_behind(task.home, task.champion)
    with task.store.reading() as db:
        stored = pool.training_rows(db, task.through_batch, strategy.origins, task.step.arguments.without)
    screen = Screen(task)
    records = screen.usable(stored, _start(task), "train", targets=not spec_of(task.snapshot.recipe).completion_room)
    mined = task.history.mined(task.round.champion)
    chosen = training_set(strategy, list(records), known, mined, task.snapshot.recipe.seed, task.round.first_try)
    built = Built(
        **screen.outputs,
        rows=len(chosen),
        distinct_rows=len(set(chosen)),
        no_longer_fitting=len(stored) - len(records),
        dataset=task.write_lines("train.jsonl", (records[row] for row in chosen)),
        behind=task.write_lines("ids.jsonl", sorted({*chosen, *(known if strategy.from_champion else ())})),
    )
    return Result(outputs=built)


def train(task: Task) -> Result:
    from sealrun.operations import training
    from sealrun.operations.planning import plan_recipe

    if not _built(task).rows:
        return Result(outcome="not_needed")
    plan = plan_recipe(_recipe(task), workers=1)
    begun = Trained(run=task.relative(plan.folder), restored=restore_newest_seal(task, plan), notes=plan.notes)
    try:
        result = results.Result.model_validate(training.train(plan, progress=Printed()))
    except Diverged as error:  # a result of the search, which must not hold the other candidates up
        return Result(outputs=begun.but(diverged=str(error)), model=plan.model.identity)
    if result.status == "paused":
        raise Paused
    trained = begun.but(**result.model_dump(include={"plan_id", "steps", "weights_sha256", "dropped_rows"}))
    return Result(outputs=trained, model=plan.model.identity, tokens=result.tokens)


def select(db: Db, task: Task, result: Result) -> Selection:
    """The best on dev, on the side that wins the trial if there is one. The first in the learner file wins a tie."""
    round = task.round
    scored = {name: dev for name in task.step.needs if (dev := round.get(name, Evaluation).dev)}
    if not scored:
        builds = [round.get(step.name, Built) for step in round.steps if step.action == "build"]
        if any(built.rows for built in builds):
            raise SealrunError("Every candidate diverged. Lower training.learning_rate in the recipe or the search.")
        problem = "No strategy has rows to train on. Check their origins, or add rows."
        raise SealrunError("\n".join([problem, *builds[0].reasons[:3]]))
    scores = {name: dev.score for name, dev in scored.items()}
    sides: dict[bool, str] = {}
    for name in sorted(scores, key=lambda name: -scores[name]):
        sides.setdefault(set(round.trial).isdisjoint(round.step(name).arguments.without), name)
    if len(sides) == 2:
        with_them, without = (list(task.scores(scored[sides[side]]).values()) for side in (True, False))
        del sides[not stays_in(with_them, without, used=round.trial[0] not in round.aside)]
    every = {name: Candidate(**round.step(name).arguments.to_json(), dev=scores.get(name)) for name in task.step.needs}
    best = every[sides.popitem()[1]]
    run = round.get(f"train-{best.candidate}", Trained).run
    return Selection(**best.to_json(), run=run, candidates=list(every.values()))


def _strategy(task: Task) -> Strategy:
    return next(each for each in task.settings.strategies if each.label == task.step.arguments.strategy)


def _start(task: Task) -> str | None:
    """The folder of the model that the candidate starts from, unless that is the recipe's."""
    return task.champion.export.export if _strategy(task).from_champion else None


def _built(task: Task) -> Built:
    return task.round.get(task.step.needs[0], Built)


def _recipe(task: Task) -> Recipe:
    """The user's recipe, with the learner's rows and folder, and without what only a person at a cluster can use."""
    home, recipe = task.home, task.snapshot.recipe
    changes = task.step.arguments.search | {
        "dataset": str(_built(task).dataset.checked(home)),
        "output_dir": str(task.folder / "run"),
        "data": task.data_settings().model_dump(),
        "checkpoint.save_model": True,
        "checkpoint.remote": None,
        "runtime.max_invocation_seconds": None,
        "runtime.require_go": False,
        "slurm": None,
    }
    if start := _start(task):
        require_whole(home, task.champion)
        changes["model"] = {"name": str(home / start)}
    if recipe.evaluation:  # the recipe's own file could hold the prompts of a holdout
        with task.store.reading() as db:
            stored = pool.holdout(db, "dev")
        dev = Screen(task).usable(stored, start, "train", targets=not spec_of(recipe).completion_room)
        file = task.write_lines("dev.jsonl", dev.values()).file
        changes |= {"evaluation.dataset": str(home / file), "evaluation.split": None}
    return Recipe.model_validate(override(recipe.model_dump(mode="json"), changes))
