"""Which changes to a recipe its run can go on with, and what to do about the others."""

import math
import re
import shlex

from sealrun.plans.difference import flatten
from sealrun.plans.plan import Plan
from sealrun.plans.recipe import Recipe
from sealrun.storage import Json

_LENGTH = re.compile(
    r"training\.(max_steps|num_train_epochs|max_tokens)|stages\.\d+\.presentations|evaluation\.patience"
)
_ADJUSTABLE = ("training.logging_steps", "training.gradient_checkpointing", "training.use_cpu")
_EVALUATED_EVERY = "evaluation.every_steps"


def adjustable(recipe: Recipe) -> Json:
    """The values that are in a plan's id, and still say only how its weights are computed or watched."""
    steers = recipe.evaluation is None or recipe.evaluation.steers_training
    return recipe.values(_ADJUSTABLE if steers else (*_ADJUSTABLE, _EVALUATED_EVERY))


def continued(plan: Plan, earlier: Plan) -> Plan:
    """`plan` under the id of `earlier`, if the run of that one can simply go on with it. Otherwise as it is."""
    same = with_past(plan, earlier)
    return same if same.plan_id == earlier.plan_id else plan


def with_past(plan: Plan, earlier: Plan) -> Plan:
    """`plan`, with the extensions and the first settings that the run of `earlier` has had."""
    now = adjustable(plan.recipe)
    then = adjustable(earlier.recipe) | earlier.first_values
    first_values = {key: value for key, value in then.items() if now.get(key, value) != value}
    return plan.after(earlier.details.stretches, first_values=first_values, extends=earlier.extends)


def changed_keys(old: Json, new: Json) -> set[str]:
    """Between two definitions, but for what a run can go on with and for the record of its extensions."""
    before, after = flatten(old), flatten(new)
    steers = any(f"evaluation.{key}" in each for each in (before, after) for key in ("patience", "final_model"))
    passed_over = {*_ADJUSTABLE, *([] if steers else [_EVALUATED_EVERY])}
    keys = {key for key in before.keys() | after.keys() if before.get(key) != after.get(key)}
    return {key for key in keys - passed_over if not key.startswith("details.stretches")}


def growth(old: Json, new: Json) -> int | None:
    """1 if the second definition is the first at a greater length, -1 if it is shorter anywhere, 0 if it is neither.

    None if more than the length differs.
    """
    if not all(map(_LENGTH.fullmatch, changed_keys(old, new))):
        return None
    pairs = list(zip(_lengths(old), _lengths(new), strict=True))
    return -1 if any(after < before for before, after in pairs) else int(any(a > b for b, a in pairs))


def _lengths(definition: Json) -> list[float]:
    patience = definition.get("evaluation", {}).get("patience", math.inf)
    return [*(stage["presentations"] for stage in definition["stages"]), patience]


def remedy(old: Json, new: Json, run: str, *, finished: bool) -> str:
    """The way to get what the change from `old` to `new` was probably meant to give."""
    sections = {key.partition(".")[0] for key in changed_keys(old, new)}
    model = run if finished else f"{run}@last"
    back = "Put that back to resume the run."
    if (longer := growth(old, new)) == 1:
        return "Only the length has grown. Give --extend to go on in this folder, with the same optimizer."
    if longer == -1:
        return (
            f"{back} A run cannot be made shorter, but each checkpoint that it keeps is a model: {run}@STEP.\n"
            "To train at this length, choose another output_dir."
        )
    if sections == {"evaluation"} and "evaluation.split" not in changed_keys(old, new):
        return (
            f"{back} To measure it in another way, use `sealrun eval {shlex.quote(model)} --data FILE`.\n"
            "To train with this evaluation, choose another output_dir."
        )
    if longer == 0 or sections & {"model", "seed", "engine"}:
        return f"{back} To train this recipe from the beginning, choose another output_dir."
    return (
        f"{back} Otherwise choose another output_dir: that trains this recipe from the beginning, or with "
        f"`model: {model}` from this run's weights."
    )
