"""Derives the plan of a smoke run or a canary from the production plan."""

import math
from typing import Literal

from sealrun.plans.plan import Plan, Rehearses
from sealrun.plans.planner import make_plan
from sealrun.plans.recipe import Recipe
from sealrun.storage import Json, hash_value

Kind = Literal["smoke", "canary"]

_UPDATES = {"smoke": 2, "canary": 1}
_SEQUENCES_PER_WORKER = {"smoke": 4, "canary": 16}
_SAMPLE_ROWS = 64
_HELD_OUT_ROWS = {"smoke": 8, "canary": 32}


def derive(production: Plan, kind: Kind, workers: int, setting: Json) -> Plan:
    """`setting` is whatever else the verdict depends on. Another setting gets another folder, and so a new trial."""
    recipe = _recipe(production, kind, workers)
    runtime = recipe.runtime.model_dump(mode="json")
    trial = hash_value([production.plan_id, runtime, workers, setting])[:8]
    recipe = recipe.model_copy(update={"output_dir": f"{production.folder}-{kind}-{trial}"})
    plan = make_plan(recipe, earlier=production)
    details = plan.details.model_copy(update={"rehearsal": Rehearses(kind=kind, of=production.plan_id)})
    # Its own notes would only say that it is short, and it must be refused wherever the production plan would be.
    return plan.identified(details=details, notes=production.notes, environment=production.environment)


def cluster_workers(production: Plan) -> int:
    """How many workers a rehearsal gets from Slurm."""
    slurm = production.recipe.slurm
    return _nodes(production.recipe) * slurm.workers_per_node if slurm else 1


def production_workers(production: Plan, workers: int) -> int:
    """With no `slurm` section to say otherwise, the full run is taken to have the rehearsal's workers."""
    return production.recipe.slurm.workers if production.recipe.slurm else workers


def _nodes(recipe: Recipe) -> int:
    """The fewest that put the network to the test. Decentralized models must still be shared equally."""
    nodes = recipe.slurm.node_counts[-1] if recipe.slurm else 1
    return next((count for count in range(2, nodes) if not recipe.decentralized or nodes % count == 0), nodes)


def _recipe(production: Plan, kind: Kind, workers: int) -> Recipe:
    recipe, batch = production.recipe.model_dump(mode="json"), _batch(production, kind, workers)
    recipe["dataset"], recipe["stages"] = None, [stage.model_dump(mode="json") for stage in production.recipe.ladder]
    for stage, planned in zip(recipe["stages"], production.stages, strict=True):
        stage.update(epochs=None, max_steps=_UPDATES[kind])
        # A sample of a mixed corpus might leave a small source less than one window.
        if kind == "smoke" and not (planned.sources and production.details.tokens_per_row):
            # However short the documents of pretraining are, they must fill one window, also after a split.
            sample = max(_SAMPLE_ROWS, _UPDATES[kind] * batch, 2 * (production.details.tokens_per_row or 0))
            stage["max_rows"] = min(stage["max_rows"] or sample, sample)
    recipe["training"].update(
        max_steps=None,
        num_train_epochs=None,
        max_tokens=None,
        global_batch_size=batch,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=1,
        lr_scheduler_type=production.recipe.scheduler,
        warmup_steps=0,  # or no update would have a rate worth trying
        logging_steps=1,
    )
    if evaluation := recipe["evaluation"]:
        most = _HELD_OUT_ROWS[kind]
        evaluation.update(every_steps=None, sample_rows=None, max_rows=min(evaluation["max_rows"] or most, most))
    recipe["checkpoint"].update(every_steps=None, remote=None)
    recipe["runtime"].update(require_go=False, max_wall_seconds=None, shares=None)
    if slurm := recipe["slurm"]:
        slurm["nodes"] = _nodes(production.recipe)
    return Recipe.model_validate(recipe)


def _batch(production: Plan, kind: Kind, workers: int) -> int:
    """No worker gets more than it will in production, and whole groups stay whole."""
    recipe, whole = production.recipe, production.global_batch_size
    share = min(math.ceil(whole / production_workers(production, workers)), _SEQUENCES_PER_WORKER[kind])
    group = recipe.decentralized.num_models if recipe.decentralized else whole // production.rows_per_update
    return min(math.ceil(share * workers / group) * group, whole)
