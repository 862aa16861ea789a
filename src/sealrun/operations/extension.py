"""Plans a longer run that goes on from the one in its folder."""

from contextlib import suppress

from sealrun.errors import InputError
from sealrun.hosts.places import open_store
from sealrun.hosts.select import copied_plan
from sealrun.hosts.snapshots import sealed_steps
from sealrun.plans.continuation import changed_keys, continued, growth, remedy, with_past
from sealrun.plans.difference import differences
from sealrun.plans.inputs import locate
from sealrun.plans.plan import Plan, Predecessor, Stretch
from sealrun.runs import resume
from sealrun.runs.chain import own_checkpoint
from sealrun.runs.extending import replaced_result
from sealrun.runs.layout import is_run
from sealrun.runs.originals import plan_of
from sealrun.runs.results import is_completed
from sealrun.runs.seals import CheckpointSeal, Damaged
from sealrun.runs.verify import require_finished
from sealrun.training.schedule import is_evaluated, rate_factor

_JUMP = 0.05
"""A change in the rate that is worth a word, as a share of its peak."""


def extended(plan: Plan) -> Plan:
    """`plan` as the continuation of the run in its folder, or as it is if that run is its own.

    It keeps its id only if it would have made the updates so far in the same way. Otherwise they are part of the id.
    """
    run = plan.folder
    if not is_run(run):
        if plan.extends:  # it comes from the run's copy
            return plan
        raise InputError(
            f"--extend goes on from a run, and {run} holds none. Leave it out to start one.\n"
            "If the run is only in its remote copy, train it at its earlier length first, which brings it back."
        )
    if (earlier := plan_of(run)).plan_id == plan.plan_id:
        return plan
    _require_extensible(earlier, plan)
    copy = copied_plan(run, plan.recipe.checkpoint.remote)
    if copy and (same := continued(plan, copy)).plan_id == copy.plan_id:  # it was extended on another machine
        return same
    head = _newest_checkpoint(earlier, plan)
    step = head.step if head else 0
    if copy:
        _require_caught_up(earlier, plan, copy, step)
    result = require_finished(run) if is_completed(run) else replaced_result(run, earlier.plan_id)
    if result and result.model_step not in (None, step):
        _require_best(earlier, result.model_step or 0)
    before = Predecessor(
        plan_id=earlier.plan_id,
        definition=earlier.definition,
        total_updates=earlier.total_updates,
        step=step,
        model_step=result.model_step if result else None,
        weights_sha256=result.weights_sha256 if result else None,
    )
    longer = with_past(plan, earlier).model_copy(update={"extends": [*earlier.extends, before]})
    if step and not _has_same_past(earlier, longer, step):
        longer = longer.after([*(earlier.details.stretches or ()), _stretch(earlier, plan, step)])
    return longer.model_copy(update={"notes": [*plan.notes, *_notes(earlier, longer, step)]})


def _require_extensible(earlier: Plan, plan: Plan) -> None:
    run, recipe = plan.folder, plan.recipe
    if growth(earlier.definition, plan.definition) != 1:
        keys = changed_keys(earlier.definition, plan.definition)
        changes = [line for line in differences(earlier.definition, plan.definition) if line.split(": ")[0] in keys]
        raise InputError(
            "\n  ".join(
                [f"--extend takes a recipe that differs from {run} only in a greater length. What differs:", *changes]
            )
            + "\n"
            + remedy(earlier.definition, plan.definition, str(run), finished=is_completed(run))
        )
    if recipe.runtime.engine != "sealrun" or (recipe.decentralized and recipe.decentralized.adaptive_consensus):
        what = "TRL's trainer" if recipe.runtime.engine != "sealrun" else "decentralized.adaptive_consensus"
        raise InputError(
            f"{run} cannot be extended, since {what} has its length built in.\n"
            f"Train from its weights with `model: {run}@last` and another output_dir."
        )


def _newest_checkpoint(earlier: Plan, plan: Plan) -> CheckpointSeal | None:
    run = plan.folder
    found = resume.survey(run, earlier.plan_id)
    if found.damage:
        step = max(found.damage)
        raise InputError(
            f"{run} cannot be extended, since its last checkpoint, of step {step:,}, is not whole "
            f"({found.damage[step]}).\n"
            + (
                f"Train from its weights with `model: {run}` and another output_dir. That starts a new optimizer."
                if is_completed(run)
                else "Train it at its earlier length first: that goes back to a checkpoint that is whole."
            )
        )
    patience = plan.recipe.evaluation and plan.recipe.evaluation.patience
    if found.seal and patience and (stale := found.seal.standing.stale) >= patience:
        raise InputError(
            f"{run} has had {stale:,} evaluations with no new best, so evaluation.patience would end it at once.\n"
            f"Raise that above {stale:,}, or remove it."
        )
    stage = locate(earlier, found.step)[0] if found.step else 0
    for old, new in zip(earlier.stages[:stage], plan.stages, strict=False):
        if old.presentations != new.presentations:
            raise InputError(
                f"The stage {old.name} is over, and so cannot grow. Put its length back, and lengthen "
                f"{earlier.stages[stage].name} or a later one."
            )
    return found.seal


def _require_caught_up(earlier: Plan, plan: Plan, copy: Plan, step: int) -> None:
    """An extension from an older step would replace what the copy holds beyond it."""
    run, copied = plan.folder, 0
    with suppress(Exception):  # whatever is wrong with a store is left for the restore to report
        copied = max(sealed_steps(open_store(str(plan.recipe.checkpoint.remote), run).names()), default=0)
    if copied > step:
        raise InputError(
            f"{run} is at step {step:,}, and its remote copy at step {copied:,}, so it was not extended.\n"
            + (
                "Train it at its earlier length first, which brings that step back."
                if copy.plan_id == earlier.plan_id
                else f"Move {run} away and train the recipe that made the copy, which brings that step back."
            )
        )


def _require_best(earlier: Plan, step: int) -> None:
    """The longer run may find no better one, and must then write that model again."""
    run = earlier.folder
    try:
        own_checkpoint(run, earlier.plan_id, step)
    except Damaged as damage:
        raise InputError(
            f"{run} cannot be extended, since its model is that of step {step:,}, whose checkpoint is not whole "
            f"({damage}).\nTrain from its weights with `model: {run}` and another output_dir."
        ) from None


def _has_same_past(earlier: Plan, longer: Plan, step: int) -> bool:
    evaluation = longer.recipe.evaluation
    # The last update of a plan is evaluated out of turn, and may thereby have become the best.
    steers = evaluation and evaluation.steers_training and step == earlier.total_updates
    if steers and not is_evaluated(longer.model_copy(update={"extends": []}), step):
        return False
    rates_agree = all(rate_factor(earlier, done) == rate_factor(longer, done) for done in range(1, step + 1))
    return rates_agree and locate(earlier, step) == locate(longer, step)


def _stretch(earlier: Plan, plan: Plan, step: int) -> Stretch:
    stage, places = locate(earlier, step)
    goes_on = plan.stages[stage].presentations > places.stop
    unfilled = earlier.rows_per_update - len(places) if goes_on else 0
    return Stretch(step=step, total_updates=earlier.total_updates, stage=stage, unfilled=unfilled)


def _notes(earlier: Plan, longer: Plan, step: int) -> list[str]:
    if not 0 < step < longer.total_updates:
        return []
    last, peak = rate_factor(earlier, step), longer.recipe.training.learning_rate
    expected = rate_factor(earlier, step + 1) if step < earlier.total_updates else last
    if abs((following := rate_factor(longer, step + 1)) - expected) < _JUMP:
        return []
    return [
        f"The learning rate jumps from {last * peak:.3g} to {following * peak:.3g} after step {step:,}, where the "
        "longer plan's schedule takes over. With a constant rate, a run is extended without a jump."
    ]
