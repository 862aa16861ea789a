"""The one table of methods. A new method is a spec, an objective and a line here."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # recipes and plans consult this table, and the specs import them
    from sealrun.plans.methods.base import Method
    from sealrun.plans.plan import Plan
    from sealrun.plans.recipe import Recipe

METHODS: dict[str, str] = {
    "sft": "sealrun.plans.methods.chat:Sft",
    "grpo": "sealrun.plans.methods.grpo:Grpo",
    "dpo": "sealrun.plans.methods.preferences:Dpo",
    "kto": "sealrun.plans.methods.preferences:Kto",
    "pretrain": "sealrun.plans.methods.pretrain:Pretrain",
    "speech": "sealrun.plans.methods.speech:Speech",
}


def spec_named(method: str) -> "type[Method]":
    spec: type[Method] = resolve_name(METHODS[method])
    return spec


def spec_of(recipe: "Recipe", earlier: "Plan | None" = None) -> "Method":
    """`earlier` is the plan of an existing run, whose pins stay."""
    return spec_named(recipe.method)(recipe, earlier)


def methods_where(holds: "Callable[[type[Method]], object]") -> str:
    """Their names for a message, as in "sft, dpo or kto"."""
    names = [name for name in METHODS if holds(spec_named(name))]
    return " or ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
