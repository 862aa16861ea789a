"""Finds a recipe's method."""

from pkgutil import resolve_name

from sealrun.plans.methods.base import Method
from sealrun.plans.recipe import Recipe

_METHODS = {"sft": "chat:Sft", "grpo": "chat:Grpo", "pretrain": "pretrain:Pretrain", "speech": "speech:Speech"}


def method_of(recipe: Recipe) -> Method:
    method: Method = resolve_name(f"sealrun.plans.methods.{_METHODS[recipe.method]}")(recipe)
    return method
