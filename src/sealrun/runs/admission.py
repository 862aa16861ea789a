"""Decides whether a job may use a folder, and settles the run's record."""

from sealrun.errors import InputError
from sealrun.plans.continuation import remedy
from sealrun.plans.difference import differences
from sealrun.runs import layout
from sealrun.runs.chain import read_record
from sealrun.runs.interfaces import Notify, say_nothing
from sealrun.runs.job import Job
from sealrun.runs.originals import known_plan, owner, require_known_format
from sealrun.runs.pace import require_time_left
from sealrun.runs.results import is_completed
from sealrun.runs.seals import Handover, RunRecord, entries
from sealrun.storage import Json


def require_own_folder(job: Job) -> None:
    """The folder must be empty, or hold the run of this plan or of one that it extends."""
    folder = job.folder
    if folder.exists() and not folder.is_dir():
        raise InputError(f"output_dir {folder} is a file. Name a folder for the run.")
    require_known_format(folder)
    if (plan_id := owner(folder)) is None:
        # A worker of a deleted run may have made its checkpoints/ again.
        names = [path.name for path in folder.glob("*") if path.name != layout.CHECKPOINTS]
        names += [f"{layout.CHECKPOINTS}/{name}" for name in entries(folder / layout.CHECKPOINTS)]
        if others := sorted(filter(layout.is_content, names)):
            more = f" and {len(others) - 3:,} more" if len(others) > 3 else ""
            raise InputError(
                f"{folder} holds files that are not this run's ({', '.join(others[:3])}{more}), and is left as it is.\n"
                "Choose an empty or new output_dir."
            )
    elif plan_id not in (job.plan_id, *job.extends):
        if (stored := known_plan(folder)).get("plan_id") == plan_id:
            advice = "Put that back to resume the run, or choose another output_dir."
            if "recipe" in stored and "recipe" in job.plan:
                advice = remedy(
                    stored["definition"], job.plan["definition"], str(folder), finished=is_completed(folder)
                )
            require_own_plan(job, folder, stored, advice)
        raise InputError(
            f"{folder} holds a run of the plan {plan_id[:12]}, and this one is {job.plan_id[:12]}. "
            f"Its {layout.PLAN} is missing or damaged, so what differs cannot be shown.\n"
            "Give the recipe and the inputs that it began with, restore that file, or choose another output_dir."
        )


def require_own_plan(job: Job, place: object, stored: Json, advice: str) -> None:
    if stored.get("plan_id") not in (job.plan_id, *job.extends):
        changes = differences(stored.get("definition") or {}, job.plan["definition"])
        changes = [line for line in changes if not line.startswith("details.stretches")] or changes
        raise InputError("\n  ".join([f"{place} holds a run of another plan. What differs:", *changes]) + f"\n{advice}")


def stored_record(job: Job) -> RunRecord | None:
    record = read_record(job.folder)
    return record if record and record.plan_id == job.plan_id else None


def first_record(job: Job) -> RunRecord:
    return RunRecord(
        plan_id=job.plan_id,
        started=job.invoked,
        max_wall_seconds=job.max_wall_seconds,
        environment=job.plan["environment"],
        settings=job.settings,
        extends=[Handover(plan_id=plan_id, step=step) for plan_id, step in job.extends.items()],
    )


def accept_environment(job: Job, record: RunRecord, notify: Notify) -> RunRecord:
    changes = differences(record.environment, job.environment)
    if not changes:
        return record
    if not job.allow_environment_change:
        since = "this plan was made" if record.choices is None else f"{job.folder} last ran"
        raise InputError(
            "\n  ".join([f"The code or the libraries have changed since {since}:", *changes])
            + "\nGo back to those versions, or give --allow-environment-change, which the run records."
        )
    notify("environment_changed", f"Going on with other code or libraries: {'; '.join(changes)}.", changes=changes)
    return record.model_copy(update={"environment": job.environment})


def accept_deadline(job: Job, record: RunRecord, notify: Notify) -> RunRecord:
    """A deadline can be added later, but editing the recipe does not move or lift one."""
    fixed, asked = record.max_wall_seconds, job.max_wall_seconds
    if fixed == asked:
        return record
    if fixed is not None and not job.allow_environment_change:
        notify(
            "deadline_kept",
            f"runtime.max_wall_seconds stays {fixed:g}, as fixed at the run's first start. "
            "To change it, give --allow-environment-change.",
        )
        return record
    shown = "lifted" if asked is None else f"now {asked:g}, counted from the run's first start"
    notify("deadline_changed", f"runtime.max_wall_seconds is {shown}.", before=fixed, after=asked)
    return record.model_copy(update={"max_wall_seconds": asked})


def accept_settings(job: Job, record: RunRecord, notify: Notify) -> RunRecord:
    before = record.settings or job.settings | job.plan.get("first_values", {})
    if changes := differences(before, job.settings):
        notify("settings_changed", f"Going on with other settings: {'; '.join(changes)}.", changes=changes)
    return record.model_copy(update={"settings": job.settings}) if changes or job.extends else record


def require_startable(job: Job) -> None:
    """Raises what a start would raise for its environment or its deadline, and changes nothing."""
    stored = read_record(job.folder)
    record = stored if stored and stored.plan_id in (job.plan_id, *job.extends) else first_record(job)
    record = accept_environment(job, record, say_nothing)
    require_time_left(accept_deadline(job, record, say_nothing))
