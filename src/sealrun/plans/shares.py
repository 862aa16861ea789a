"""Which recipes have the same bits on any number of workers."""

import os

from sealrun.plans.cluster import MOST_WORKERS
from sealrun.plans.recipe import Recipe


def most_workers(recipe: Recipe) -> int:
    """How many a later start may get, as far as a range of Slurm nodes tells."""
    of_job = os.environ.get(MOST_WORKERS, "")
    return max(recipe.slurm.workers if recipe.slurm and recipe.slurm.is_range else 1, int(of_job or 1))


def exemption(recipe: Recipe) -> str | None:
    """What in the recipe sums over the workers in its own way, and so gives each worker one share."""
    runtime = recipe.runtime
    ways = {
        "FSDP": runtime.parallelism == "fsdp",
        "the TRL engine": runtime.engine != "sealrun",
        "decentralized workers": recipe.decentralized is not None,
    }
    return next((way for way, is_taken in ways.items() if is_taken), None)
