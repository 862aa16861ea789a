"""Lets an attempt at training go on from where an earlier one got to."""

from contextlib import suppress

from sealrun.errors import SealrunError
from sealrun.hosts.restoring import copy_newest
from sealrun.learner.steps.task import Task
from sealrun.plans.plan import Plan
from sealrun.runs import layout
from sealrun.storage import Json, read_json


def restore_newest_seal(task: Task, plan: Plan) -> Json | None:
    """Copies it into the plan's folder. The earlier attempt's stays untouched, since its worker may yet wake.

    Attempts in failed rounds count too, so a round that is cut off again and again still gets ahead. But a
    seal carries its run's deadline, so with one a fresh attempt at the round is a fresh run.
    """
    rounds = [round for round in task.history.rounds if (round.kind, round.number) == ("training", task.round.number)]
    if plan.recipe.runtime.max_wall_seconds:
        rounds = [task.round]
    runs = [run for round in rounds for run in task.home.glob(f"rounds/{round.id}/{task.step.name}/*/run")]
    for run in sorted(runs, key=lambda run: max(layout.steps_in(run / layout.CHECKPOINTS), default=0), reverse=True):
        with suppress(SealrunError):  # an attempt that cannot be read is of no use, and no obstacle
            same_code = read_json(run / layout.PLAN).get("environment") == plan.environment
            if same_code and (step := copy_newest(run, plan.folder, plan.plan_id)):
                print(f"Restored step {step:,} from {run}.")
                return {"from": task.relative(run), "step": step}
    return None
