"""Which recipes have the same bits on any number of workers."""

from sealrun.plans.recipe import Recipe


def exemption(recipe: Recipe) -> str | None:
    """What in the recipe sums over the workers in its own way, and so gives each worker one share."""
    runtime = recipe.runtime
    ways = {
        "FSDP": runtime.parallelism == "fsdp",
        "the TRL engine": runtime.engine != "sealrun",
        "decentralized workers": recipe.decentralized is not None,
    }
    return next((way for way, is_taken in ways.items() if is_taken), None)
