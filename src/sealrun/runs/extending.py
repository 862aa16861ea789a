"""Hands a run's folder over from a plan to the longer one that extends it."""

from sealrun.errors import InputError
from sealrun.runs import admission, layout, resume
from sealrun.runs.chain import read_record
from sealrun.runs.interfaces import Notify
from sealrun.runs.job import Job
from sealrun.runs.lock import Hold
from sealrun.runs.originals import owner
from sealrun.runs.results import read_result
from sealrun.runs.seals import digest_of
from sealrun.storage import json_text


def is_due(job: Job) -> bool:
    return bool(job.extends) and owner(job.folder) in job.extends


def hand_over(hold: Hold, job: Job, notify: Notify) -> None:
    """Until run.json is written, which comes last, the folder holds a paused run of the earlier plan."""
    run, plan_id = job.folder, owner(job.folder) or ""
    found, step = resume.survey(run, plan_id), job.extends[plan_id]
    if found.step > step:
        raise InputError(
            f"{run} has gone on from step {step:,} to {found.step:,} since the extension was planned. "
            "Run the same command again."
        )
    admission.require_startable(job)  # a start that is refused must leave a finished run finished
    stored = read_record(run)
    record = stored if stored and stored.plan_id == plan_id else found.seal.run if found.seal else None
    record = record or admission.first_record(job)
    if result := read_result(run):
        paused = result.model_dump(include={"format", "plan_id", "steps", "sealed_step", "started"})
        hold.write(run / layout.RESULT, json_text(paused | {"status": "paused", "reason": "extended"}))
    resume.roll_back(hold, found, notify)
    plan = json_text(job.plan).encode()
    hold.write(run / layout.PLAN, plan)
    handovers = admission.first_record(job).extends
    changes = {"plan_id": job.plan_id, "extends": handovers, "plan_sha256": digest_of(plan).sha256}
    losses = [loss.model_copy(update={"now": None}) if loss.path == layout.PLAN else loss for loss in record.losses]
    hold.write(run / layout.RECORD, record.model_copy(update=changes | {"losses": losses}).text())
    before = job.plan["extends"][-1]
    model = f" Its earlier model stays as {run}@{before['model_step']}." if before["model_step"] else ""
    message = f"Extending the run from {before['total_updates']:,} to {job.total:,} updates.{model}"
    notify("extended", message, step=step, earlier_plan_id=plan_id, plan_id=job.plan_id)
