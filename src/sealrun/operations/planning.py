"""Gets a plan from a recipe file or from a saved plan."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from sealrun.errors import InputError
from sealrun.hosts.select import copied_plan
from sealrun.hosts.trials import hyperparameters
from sealrun.operations.starts import start_folder, with_model, with_own_start
from sealrun.operations.steps import refuse_checkpoint
from sealrun.plans.continuation import continued
from sealrun.plans.documents import Overrides, override, read_document, validate
from sealrun.plans.pins import replaced_model, stands_for_its_model
from sealrun.plans.plan import Plan, read_plan
from sealrun.plans.planner import make_plan
from sealrun.plans.recipe import Recipe
from sealrun.runs.layout import MODEL, is_run
from sealrun.runs.originals import owner, plan_of
from sealrun.runs.verify import require_model
from sealrun.storage import Json

_FIRST_LENGTH = 10
"""The updates that the first release gave a recipe with no length."""


def read_recipe(path: Path | Json, overrides: Overrides | None = None) -> Recipe:
    """The paths in a recipe that has no file are relative to the current folder."""
    document = override(path, overrides or ()) if isinstance(path, dict) else read_document(path, overrides)
    return validate(
        Recipe, override(document, hyperparameters()), Path("the recipe") if isinstance(path, dict) else path
    )


def plan(
    path: Path | Json, overrides: Overrides | None = None, *, workers: int | None = None, ask_stores: bool = False
) -> Plan:
    """`path` is a recipe, a saved plan or a run's folder.

    `ask_stores` is for a plan that is about to be trained. A run that is not on this machine then keeps the Hub commits
    and the global batch of its copy, and one that starts from RUN@… gets its own copy of that model.
    """
    if isinstance(path, dict) or not is_saved_plan(path):
        recipe = read_recipe(path, overrides)
        folder = Path(recipe.output_dir)
        earlier = copied_plan(folder, recipe.checkpoint.remote) if ask_stores and not is_saved_plan(folder) else None
        file = None if isinstance(path, dict) else path
        return plan_recipe(recipe, path=file, workers=workers, earlier=earlier, keep_start=ask_stores)
    if overrides:
        raise InputError(f"{path} is a saved plan, which --set cannot change. Give the recipe instead.")
    if ask_stores and hyperparameters():
        raise InputError(f"{path} is a saved plan, which hyperparameters cannot change. Give the recipe instead.")
    saved = plan_of(path) if path.is_dir() else read_plan(path)
    if not ask_stores:
        return saved
    # Its run may have been extended to it, and only the run's own plan says from where.
    earlier = _own_plan(saved.folder) or copied_plan(saved.folder, saved.recipe.checkpoint.remote)
    return with_own_start(continued(saved, earlier) if earlier else saved)


def plan_recipe(
    recipe: Recipe,
    *,
    path: Path | None = None,
    workers: int | None = None,
    earlier: Plan | None = None,
    beside: Iterable[Plan] = (),
    keep_start: bool = True,
) -> Plan:
    """RUN@best and RUN@last mean the step that they meant in the recipe's own run, or in a plan `beside` it."""
    folder = Path(recipe.output_dir)
    earlier = earlier or _own_plan(folder)
    if start := start_folder(recipe, [*filter(None, [earlier]), *beside], keep=keep_start):
        planned = plan_recipe(with_model(recipe, start), path=path, workers=workers, earlier=earlier)
        return planned.model_copy(update={"recipe": planned.recipe.model_copy(update={"model": recipe.model})})
    if recipe.model.name and not replaced_model(recipe.model.name, earlier.model if earlier else None):
        require_whole(recipe.model.name)
    if earlier is None and is_run(folder):  # the start writes its plan again, if the recipe still gives that id
        today = make_plan(recipe, path=path, workers=workers)
        if today.plan_id == owner(folder):
            return today
        earlier = _with_first_defaults(today)
    return make_plan(recipe, path=path, workers=workers, earlier=earlier)


def _own_plan(folder: Path) -> Plan | None:
    with suppress(InputError):
        return plan_of(folder) if is_run(folder) else None
    return None


def _with_first_defaults(plan: Plan) -> Plan:
    """Stands in for the lost plan of a run whose seals hold no copy, which the first release made."""
    stored = {key: value for key, value in plan.to_json().items() if Plan.model_fields[key].is_required()}
    stored["details"] |= {"new_order": None, "document_start": None}
    for pin in filter(None, [*stored["stages"], stored["evaluation"]]):
        pin["files"] = pin["files"] if pin["revision"] else {}
    stored["stages"][0]["presentations"] = _FIRST_LENGTH * plan.rows_per_update
    return Plan.model_validate(stored)


def require_whole(model: str) -> None:
    """If a model is a run, or lies in one, that run must be finished and match its last seal."""
    folder = Path(model)
    run = folder.parent if folder.name == MODEL else folder
    if folder.is_absolute():
        refuse_checkpoint(folder)
    if folder.is_absolute() and stands_for_its_model(run):
        require_model(run)


def is_saved_plan(path: Path) -> bool:
    if path.is_dir():
        return is_run(path)
    try:
        return path.is_file() and {"plan_id", "definition"} <= json.loads(path.read_bytes()).keys()
    except (ValueError, AttributeError, RecursionError):
        return False
