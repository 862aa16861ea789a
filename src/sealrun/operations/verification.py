"""Checks a run against its seals, and on request by training a stretch of it again."""

from functools import partial
from pathlib import Path

from sealrun.errors import InputError
from sealrun.hosts.rendezvous import Rendezvous, find_rendezvous
from sealrun.operations.launcher import on_workers
from sealrun.plans.difference import differences
from sealrun.plans.environment import current_environment
from sealrun.plans.plan import Plan
from sealrun.runs import replay as replaying
from sealrun.runs.interfaces import Progress
from sealrun.runs.originals import known_plan, plan_of
from sealrun.runs.verify import remedies, verify_run
from sealrun.storage import Json


def verify(run: str | Path, *, replay: bool = False) -> Json:
    """Checks a run against its seals. The result's `ok` is false if any file is changed, missing or extra."""
    folder = Path(run)
    found = verify_run(folder)
    result = found.to_json() | {"remedies": list(remedies(folder, found.problems))}
    if not (replay and result["ok"]):
        return result
    if "recipe" not in known_plan(folder):
        raise InputError(f"{folder} was not trained from a recipe, so Sealrun cannot repeat it. Leave out --replay.")
    plan = plan_of(folder)
    if plan.recipe.runtime.engine != "sealrun":
        raise InputError(f"{folder} was trained by TRL, whose pickles do not repeat to the byte. Leave out --replay.")
    end = replaying.last_stretch(folder)[1]
    plan, execution = plan.model_copy(update={"recipe": plan.recipe.with_values(end.run.settings)}), end.execution
    work, rendezvous = partial(_replay, plan, folder.resolve(), execution), find_rendezvous()
    if execution["workers"] > 1 and not rendezvous:
        replayed = on_workers(execution["workers"], work, Progress(), plan.recipe.runtime.max_silence_seconds)
    else:
        replayed = work(rendezvous, Progress())
    replayed["execution_changes"] += differences(plan.environment, current_environment())
    return result | {"ok": replayed["ok"], "replay": replayed}


def _replay(plan: Plan, folder: Path, execution: Json, rendezvous: Rendezvous | None, _: Progress) -> Json:
    """As that stretch was run, as far as this machine allows."""
    from sealrun.training.machine import deterministic
    from sealrun.training.stepper import Training
    from sealrun.training.workers import joined

    runtime, execution = plan.recipe.runtime, {"deterministic": True} | execution
    runtime = runtime.model_copy(update={key: execution[key] for key in execution.keys() & dict(runtime).keys()})
    plan = plan.model_copy(update={"recipe": plan.recipe.model_copy(update={"runtime": runtime})})
    as_then = deterministic(execution.get("threads"), enabled=runtime.deterministic)
    with as_then, joined(rendezvous, use_cpu=plan.recipe.training.use_cpu) as team:
        return replaying.replay(folder, partial(Training, plan, team), team)
