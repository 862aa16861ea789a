"""A recipe whose model is RUN@…: the step is settled once, and the new run gets a copy of its own beside it."""

from collections.abc import Iterable
from pathlib import Path

from sealrun.errors import InputError
from sealrun.operations.steps import StepModel, keep_copy, step_model
from sealrun.plans.origin import ORIGIN_FILE
from sealrun.plans.pins import pin_model
from sealrun.plans.plan import Plan
from sealrun.plans.recipe import Recipe
from sealrun.runs.chain import each_seal
from sealrun.runs.layout import MODEL
from sealrun.settings import split_step
from sealrun.storage import read_json


def with_model(recipe: Recipe, folder: Path) -> Recipe:
    return recipe.model_copy(update={"model": recipe.model.model_copy(update={"name": str(folder)})})


def start_folder(recipe: Recipe, plans: Iterable[Plan], *, keep: bool) -> Path | None:
    """Where the weights of RUN@… lie. If one of `plans` named the same, its step holds, wherever the best is now.

    Without `keep`, for a plan that is only looked at, no copy is made and the folder may be in the cache.
    """
    if not (named := split_step(name := recipe.model.name or "")):
        return None
    earlier = next((plan for plan in plans if _named_the_same(plan, name)), None)
    if earlier is None:
        model = step_model(name, apart=True)
        assert model is not None
        if model.folder == model.run / MODEL:  # a Trainer's
            return model.folder
        place = None
    else:
        origin, pinned = earlier.model.origin, earlier.model.folder
        assert origin is not None and origin.step is not None
        ending = _ending(origin.step, origin.weights_sha256)
        place = pinned if pinned.name.endswith(ending) and pinned.parent.is_dir() else _place(recipe, named[0], ending)
        if place.is_dir():
            return place
        if not keep and pinned.is_dir():
            return pinned
        model = _again(named[0], origin.step, origin.weights_sha256, place)
    if not keep and model.plan:
        return model.folder
    sha256 = read_json(model.folder / ORIGIN_FILE)["weights_sha256"] if model.plan else ""
    keep_copy(model, place := place or _place(recipe, named[0], _ending(model.step, sha256)))
    return place


def with_own_start(plan: Plan) -> Plan:
    """A saved plan, which now reads its start from the run's own copy."""
    if not (folder := start_folder(plan.recipe, [plan], keep=True)) or folder == plan.model.folder:
        return plan
    model = pin_model(with_model(plan.recipe, folder).model, plan.model)
    if model.identity != plan.model.identity:
        raise InputError(
            f"{folder} is not the model that the plan starts from, which was in {plan.model.folder}.\n"
            "Put that folder back, or plan again with a new output_dir."
        )
    return plan.model_copy(update={"model": model})


def _named_the_same(plan: Plan, name: str) -> bool:
    """Also if the run that it names lies elsewhere now, as on another machine."""
    then, origin = plan.recipe.model.name or "", plan.model.origin
    if origin is None or origin.step is None or then.rpartition("@")[2] != name.rpartition("@")[2]:
        return False
    run = Path(name.rpartition("@")[0])
    if then == name or (not run.exists() and Path(then).name == Path(name).name):
        return True
    return any(seal.plan_id == origin.plan_id for seal in each_seal(run))


def _ending(step: int, weights_sha256: str) -> str:
    return f"@{step}-{weights_sha256[:12]}"


def _place(recipe: Recipe, run: Path, ending: str) -> Path:
    return Path(recipe.output_dir).with_name(run.name + ending)


def _again(run: Path, step: int, weights_sha256: str, place: Path) -> StepModel:
    lost = f"This plan starts from step {step:,} of {run}, and its copy of that, {place}, is not there."
    remedy = "Put that folder back, or choose a new output_dir."
    try:
        model = step_model(f"{run}@{step}", apart=True)
    except InputError as error:
        raise InputError(f"{lost}\n{str(error).partition('. ')[0]}.\n{remedy}") from error
    if not (model and model.plan) or read_json(model.folder / ORIGIN_FILE)["weights_sha256"] != weights_sha256:
        raise InputError(f"{lost}\nThat step has other weights now.\n{remedy}")
    return model
