"""The one learning-rate schedule over all stages, and which updates are logged and evaluated."""

import math

from sealrun.plans.plan import Plan


def rate_factor(plan: Plan, step: int) -> float:
    """The share of its peak rate that each group has at update `step`, counted from 1.

    As in transformers, an update has the rate of the count of updates before it: the first one of a warmup has 0.
    """
    training, done = plan.recipe.training, step - 1
    total = next((each.total_updates for each in plan.details.stretches or () if step <= each.step), plan.total_updates)
    warmup = math.ceil(training.warmup_steps * (total if training.warmup_steps < 1 else 1))
    if done < warmup:
        return done / warmup
    if plan.recipe.scheduler.startswith("constant"):
        return 1.0
    progress = (done - warmup) / (total - warmup)
    left = 1 - progress if plan.recipe.scheduler == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return training.min_lr_rate + (1 - training.min_lr_rate) * left


def is_logged(plan: Plan, step: int) -> bool:
    return step % plan.recipe.training.logging_steps == 0 or is_last(plan, step)


def is_evaluated(plan: Plan, step: int) -> bool:
    if (settings := plan.recipe.evaluation) is None:
        return False
    return is_last(plan, step) or bool(settings.every_steps and step % settings.every_steps == 0)


def is_last(plan: Plan, step: int) -> bool:
    """Of this plan, or of a shorter one that its run had finished."""
    earlier = [*plan.extends, *(plan.details.stretches or ())]
    return step == plan.total_updates or any(step == each.step == each.total_updates for each in earlier)
