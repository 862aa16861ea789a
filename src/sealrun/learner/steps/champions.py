"""Exports a model, checks that it serves, and moves the pointer to it."""

from pathlib import Path

from sealrun.errors import SealrunError
from sealrun.learner import pointer, pool
from sealrun.learner.outputs import Conclusion, Export, Judgement, Selection, Served
from sealrun.learner.records import Result
from sealrun.learner.serving import check_served
from sealrun.learner.steps.task import Task
from sealrun.learner.store import Db
from sealrun.storage import Json


def export_base(task: Task) -> Result:
    from sealrun.operations.export import export_model

    recipe, folder = task.snapshot.recipe, task.folder / "model"
    with task.store.reading() as db:
        records = pool.holdout(db, "test").values()
    turns = (turn for record in records for key in ("messages", "completion") for turn in record.get(key, ()))
    export_model(
        recipe.model,
        folder,
        uses_tools=bool(task.snapshot.tools or any("tools" in row for row in records) or any(map(_calls, turns))),
        template_kwargs=recipe.chat_template_kwargs.model_dump(exclude_none=True),
        plain_text=recipe.data.plain_text,
    )
    return Result(outputs=_sealed(task, folder), model=recipe.model.model_dump(include={"name", "revision"}))


def export_candidate(task: Task) -> Result:
    from sealrun.operations.export import export

    run, folder = task.round.get("select", Selection).run, task.folder / "model"
    export(task.home / run, folder, merge=True, dtype="float32")  # the very weights that were judged
    return Result(outputs=_sealed(task, folder), model={"run": run})


def check_serving(task: Task) -> Result:
    found = check_served(task.store, task.round, task.snapshot, task.settings.serve, task.folder)
    return Result(outputs=found, model={"export": found.export}, tokens=found.tokens)


def establish(db: Db, task: Task, result: Result) -> Conclusion:
    if not pointer.swap(db, task.round.pointer_version, task.round, "baseline"):
        raise SealrunError("There is a champion already, so this baseline is not used. Tick again.")
    reason = f"the base model scores {task.round.scores['test'].score:.3f} on the test set"
    return Conclusion(outcome="established", reason=reason)


def promote(db: Db, task: Task, result: Result) -> Conclusion:
    round, serve = task.round, task.settings.serve
    decision, served = round.get("decide", Judgement), round.find("serve", Served)
    outcome, reason = "promoted", decision.reason
    if not decision.passed:
        outcome = "rejected"
    elif serve and serve.gate and served and not served.passed:
        outcome, reason = "rejected", f"only {served.agreed} of {served.rows} served answers are as evaluated"
    elif task.settings.promotion.approval and task.history.version == round.pointer_version:
        outcome = "awaiting_approval"
    elif not pointer.swap(db, round.pointer_version, round, "promotion"):
        # The candidate beat another model than today's champion. Its rows must be free to trigger again.
        raise SealrunError("The champion changed during the round, so the comparison no longer holds. Tick again.")
    return Conclusion(outcome=outcome, reason=reason, through_batch=task.through_batch)


def _calls(turn: Json) -> bool:
    return "tool_calls" in turn or turn["role"] == "tool"


def _sealed(task: Task, folder: Path) -> Export:
    """The folders stay writable, so that their owner can delete a home in the usual way."""
    files = pointer.hash_export(folder)
    for name in files:
        (folder / name).chmod(0o400)
    return Export(export=task.relative(folder), files=files)
