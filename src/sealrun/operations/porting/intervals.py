"""Turns "each epoch" and shares of the run into numbers of updates."""

import math
from contextlib import suppress
from fractions import Fraction

from sealrun.errors import InputError
from sealrun.operations.planning import plan_recipe
from sealrun.operations.porting.ledger import Ledger, plain
from sealrun.plans.foreign_keys import AXOLOTL
from sealrun.plans.inputs import open_inputs
from sealrun.plans.methods.table import spec_of
from sealrun.plans.recipe import Recipe

_KEYS = {
    "evaluation.every_steps": ("eval_strategy evaluation_strategy", "eval_steps", "evals_per_epoch"),
    "checkpoint.every_steps": ("save_strategy", "save_steps", "saves_per_epoch"),
    "training.logging_steps": ("", "logging_steps", ""),
}
"""Their strategy, their interval, and their count in an epoch."""
_WITHOUT = {
    "evaluation.every_steps": "held-out rows, if there are any, are measured at the end",
    "checkpoint.every_steps": "checkpoints are written by time, so that the run can resume",
    "training.logging_steps": "every update is logged",
}
_LONGEST_AXOLOTL_WARMUP = 100


def set_intervals(ledger: Ledger, recipe: Recipe) -> None:
    per_epoch, total = _updates(recipe)
    for ours, (strategies, steps_key, count_key) in _KEYS.items():
        keys = [ledger.find(strategies), steps_key, count_key]
        strategy = plain(ledger.given.get(keys[0]))
        steps, count = ledger.get(steps_key, float), ledger.get(count_key, float)
        is_evaluation = ours.startswith("evaluation")
        if strategy == "epoch" or (is_evaluation and ledger.tool == AXOLOTL and strategy is None and not steps):
            steps, count = None, count or 1
        elif is_evaluation and strategy == "steps":
            steps = steps or ledger.get("logging_steps", float)
        is_off = strategy is False or (is_evaluation and not recipe.evaluation)
        ledger.settings.pop(ours, None)
        if is_off or not 0 < (steps or count or 0) < math.inf:
            ledger.skip(keys, _WITHOUT[ours])
        elif steps and steps >= 1:
            ledger.set(ours, int(steps), keys)
        else:
            share = Fraction(str(steps)) if steps else 1 / Fraction(str(count))
            meaning = f"{steps or share} × " * (share != 1) + f"the updates of {'the run' if steps else 'an epoch'}"
            if whole := total if steps else per_epoch:
                ledger.set(ours, math.ceil(share * whole), keys, f"{meaning}, on one worker")
            else:
                ledger.leave(filter(ledger.given.__contains__, keys), "absent", f"{ours} needs the number of rows")
                ledger.steps.append(f"Set {ours} to {meaning}. `sealrun plan` counts them.")
    if "warmup_ratio" in ledger.defaults and (share := ledger.value("training.warmup_steps")):
        is_long = total and share * total > _LONGEST_AXOLOTL_WARMUP
        note = f"Axolotl warms up for 3% of the updates, and at most {_LONGEST_AXOLOTL_WARMUP}"
        ledger.set("training.warmup_steps", _LONGEST_AXOLOTL_WARMUP if is_long else share, ["warmup_ratio"], note)


def _updates(recipe: Recipe) -> tuple[Fraction | None, int | None]:
    """In an epoch and in all, on one worker, as far as this machine can tell. Conversations need no model for it."""
    stage, spec, training = recipe.ladder[0], spec_of(recipe), recipe.training
    epochs = Fraction(str(stage.epochs or 1))
    with suppress(InputError):
        if not spec.conversations:
            total = plan_recipe(recipe, workers=1).total_updates
            return None if stage.max_steps else total / epochs, total
        of_a_worker = training.per_device_train_batch_size * training.gradient_accumulation_steps
        batch = training.global_batch_size or of_a_worker
        per_epoch = Fraction(len(open_inputs(recipe, None).stages[0]) * spec.sequences_per_row, batch)
        return per_epoch, stage.max_steps or math.ceil(epochs * per_epoch)
    return None, stage.max_steps
