"""Checks a run against its seals, and on request by training stretches of it again."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

from sealrun.errors import InputError, counted
from sealrun.hosts.rendezvous import Rendezvous
from sealrun.operations.launcher import launched_with, on_workers
from sealrun.plans.difference import differences
from sealrun.plans.environment import current_environment
from sealrun.plans.plan import Plan
from sealrun.plans.shares import exemption
from sealrun.runs import replay as replaying
from sealrun.runs.interfaces import Progress, Stepper, say_nothing
from sealrun.runs.originals import known_plan, plan_of
from sealrun.runs.seals import CheckpointSeal
from sealrun.runs.stretches import Stretch, choose_stretches
from sealrun.runs.verify import remedies, verify_run
from sealrun.storage import Json


def verify(
    run: str | Path,
    *,
    replay: bool = False,
    workers: int | None = None,
    from_step: int | None = None,
    to_step: int | None = None,
    sample: int | None = None,
) -> Json:
    """Checks a run against its seals. The result's `ok` is false if any file is changed, missing or extra.

    With `replay` it also trains again: on so many `workers`, between two steps, or on a `sample` of stretches.
    """
    for flag, value in {"--workers": workers, "--from": from_step, "--to": to_step, "--sample": sample}.items():
        least = 0 if flag == "--from" else 1
        if value is not None and not replay:
            raise InputError(f"{flag} says how to train again, which only a replay does. Add --replay.")
        if value is not None and (type(value) is not int or value < least):
            raise InputError(f"{flag} is {value!r}. Give a whole number of at least {least}.")
    folder = Path(run)
    found = verify_run(folder)
    result = found.to_json() | {"remedies": list(remedies(folder, found.problems))}
    if not (replay and result["ok"]):
        return result
    replayed = _replay_all(folder, workers, from_step, to_step, sample)
    return result | {"ok": replayed["ok"], "replay": replayed}


def _replay_all(folder: Path, workers: int | None, first: int | None, last: int | None, sample: int | None) -> Json:
    """The first stretch that differs, or else the last one, with all of them as `stretches`."""
    if "recipe" not in known_plan(folder):
        raise InputError(f"{folder} was not trained from a recipe, so Sealrun cannot repeat it. Leave out --replay.")
    plan = plan_of(folder)
    if plan.recipe.runtime.engine != "sealrun":
        raise InputError(f"{folder} was trained by TRL, whose pickles do not repeat to the byte. Leave out --replay.")
    stretches, rendezvous = choose_stretches(folder, first, last, sample), launched_with(workers)
    counts = [_workers_for(plan, stretch, rendezvous.size if rendezvous else workers) for stretch in stretches]
    work = partial(_replay, plan, folder.resolve())
    if rendezvous:  # these workers can meet only once
        found = work(stretches, rendezvous, Progress())["stretches"]
    else:
        found, patience = [], plan.recipe.runtime.max_silence_seconds
        for stretch, count in zip(stretches, counts, strict=True):
            one = partial(work, [stretch])
            found += (on_workers(count, one, Progress(), patience) if count > 1 else one(None, Progress()))["stretches"]
    for each in found:
        each["execution_changes"] += differences(plan.environment, current_environment())
    return dict(next((each for each in found if not each["ok"]), found[-1]), stretches=found)


def _workers_for(plan: Plan, stretch: Stretch, asked: int | None) -> int:
    """By default the fewest that trained any part of it."""
    count = asked or min(int(seal.execution["workers"]) for seal in stretch.seals)
    for seal in stretch.seals:
        recipe, trained_on = _as_it_ran(plan, seal).recipe, seal.execution["workers"]
        if (exempt := exemption(recipe)) and count != trained_on:
            remedy = f"Give --workers {trained_on}" if asked else "Choose --from and --to within one count of workers"
            raise InputError(
                f"Step {seal.step:,} was trained on {counted(trained_on, 'worker')} with {exempt}, and only that "
                f"count gives the same bits, not {count:,}. {remedy}."
            )
        if count > (shares := recipe.runtime.shares or 1):
            raise InputError(
                f"Step {seal.step:,} was trained in {counted(shares, 'share')}, which {count:,} workers cannot "
                f"repeat. Replay it on at most {shares:,}."
            )
    return count


def _as_it_ran(plan: Plan, seal: CheckpointSeal) -> Plan:
    recipe = plan.recipe.with_values(plan.first_values | seal.run.settings)
    execution = {"deterministic": True, "shares": seal.execution["workers"]} | seal.execution
    runtime = recipe.runtime.model_copy(update={key: execution[key] for key in execution.keys() & dict(recipe.runtime)})
    return plan.model_copy(update={"recipe": recipe.model_copy(update={"runtime": runtime})})


def _replay(plan: Plan, folder: Path, stretches: list[Stretch], rendezvous: Rendezvous | None, _: Progress) -> Json:
    """As they were run, as far as this machine allows."""
    from sealrun.training.machine import deterministic
    from sealrun.training.stepper import Training
    from sealrun.training.workers import joined

    use_cpu = _as_it_ran(plan, stretches[0].seals[0]).recipe.training.use_cpu
    with deterministic(), joined(rendezvous, use_cpu=use_cpu) as team, ExitStack() as as_then:

        def stepper_for(seal: CheckpointSeal) -> Stepper:
            then = _as_it_ran(plan, seal)
            as_then.close()
            as_then.enter_context(deterministic(enabled=then.recipe.runtime.deterministic))
            stepper = Training(then, team, seal.run.choices, say_nothing)
            stepper.rule.files = seal.execution["workers"]  # so equal tensors give the hashes that the seal has
            stepper.objective.replay_from(folder)
            return stepper

        return {"stretches": [replaying.replay(folder, stepper_for, team, stretch) for stretch in stretches]}
