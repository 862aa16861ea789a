"""Finds a recipe's method."""

from pkgutil import resolve_name

from sealrun.plans.methods.base import Method
from sealrun.plans.plan import Plan
from sealrun.plans.recipe import Recipe

_METHODS = {"sft": "chat:Sft", "grpo": "chat:Grpo", "pretrain": "pretrain:Pretrain", "speech": "speech:Speech"}


def method_of(recipe: Recipe, earlier: Plan | None = None) -> Method:
    method: Method = resolve_name(f"sealrun.plans.methods.{_METHODS[recipe.method]}")(recipe, earlier)
    return method
