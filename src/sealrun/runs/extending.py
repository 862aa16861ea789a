"""Hands a run's folder over from a plan to the longer one that extends it."""

from pathlib import Path

from sealrun.errors import InputError
from sealrun.runs import admission, layout, resume
from sealrun.runs.chain import read_record
from sealrun.runs.interfaces import Notify
from sealrun.runs.job import Job
from sealrun.runs.lock import Hold
from sealrun.runs.originals import owner
from sealrun.runs.results import Result, read_result
from sealrun.runs.seals import digest_of
from sealrun.storage import json_text


def is_due(job: Job) -> bool:
    return bool(job.extends) and owner(job.folder) in job.extends


def replaced_result(run: Path, plan_id: str) -> Result | None:
    """What that plan had ended on, if a handover from it was cut off."""
    result = read_result(run)
    if not (result and result.plan_id == plan_id and result.reason == "extended"):
        return None
    return result.model_copy(update=(result.model_extra or {}).get("replaced"))


def hand_over(hold: Hold, job: Job, notify: Notify) -> None:
    """Until run.json is written, which comes last, the folder holds a paused run of the earlier plan."""
    run, plan_id = job.folder, owner(job.folder) or ""
    found, step = resume.survey(run, plan_id), job.extends[plan_id]
    if found.step > step:
        raise InputError(
            f"{run} has gone on from step {step:,} to {found.step:,} since the extension was planned. "
            "Give the longer recipe with --extend again."
        )
    admission.require_startable(job)  # a start that is refused must leave a finished run finished
    stored = read_record(run)
    record = stored if stored and stored.plan_id == plan_id else found.seal.run if found.seal else None
    record = record or admission.first_record(job)
    before = job.plan["extends"][-1]
    if result := read_result(run):
        paused = result.model_dump(include={"format", "plan_id", "steps", "sealed_step", "started"})
        paused["replaced"] = {key: before[key] for key in ("model_step", "weights_sha256")}
        hold.write(run / layout.RESULT, json_text(paused | {"status": "paused", "reason": "extended"}))
    resume.roll_back(hold, found, notify)
    plan = json_text(job.plan).encode()
    # No recipe gives this text again, and no seal holds it until the next checkpoint.
    hold.write(hold.quarantine().place_for(f"{layout.PLAN}.spare"), plan)
    hold.write(run / layout.PLAN, plan)
    handovers = admission.first_record(job).extends
    changes = {"plan_id": job.plan_id, "extends": handovers, "plan_sha256": digest_of(plan).sha256}
    losses = [loss.model_copy(update={"now": None}) if loss.path == layout.PLAN else loss for loss in record.losses]
    hold.write(run / layout.RECORD, record.model_copy(update=changes | {"losses": losses}).text())
    model = f" Its earlier model stays as {run}@{before['model_step']}." if before["model_step"] else ""
    grown = f"from {before['total_updates']:,} to {job.total:,} updates"
    message = f"Extending the run {grown if job.total != before['total_updates'] else 'to a longer plan'}.{model}"
    notify("extended", message, step=step, earlier_plan_id=plan_id, plan_id=job.plan_id)
