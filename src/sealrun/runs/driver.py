"""Drives a stepper from wherever its run stands, to a pause or to the end."""

from collections.abc import Callable
from contextlib import closing, nullcontext

from sealrun.runs.host import Host
from sealrun.runs.interfaces import MakeStepper, NotBegun, Progress, Team
from sealrun.runs.job import Job
from sealrun.runs.results import Result
from sealrun.runs.session import Session
from sealrun.storage import Json


def drive(
    job: Job,
    make_stepper: MakeStepper,
    *,
    host: Host | None = None,
    team: Team | None = None,
    progress: Progress | None = None,
) -> Json:
    """Returns the content of result.json, completed or paused. A failure is recorded there, and raised."""
    session = Session(job, host=host, team=team, progress=progress)
    return supervise(session, lambda: _run(session, make_stepper))


def supervise(session: Session, run: Callable[[], Result]) -> Json:
    """Opens the session, calls `run` unless it is finished, and ends it however that goes."""
    with closing(session):
        try:
            try:
                session.open()
                return (session.result or run()).to_json()
            except KeyboardInterrupt as interruption:
                return session.interrupt(interruption).to_json()
        except Exception as error:
            if (problem := session.fail(error)) is error:
                raise
            raise problem from error


def _run(session: Session, make_stepper: MakeStepper) -> Result:
    # Several workers load in step with each other, so one of them cannot just leave.
    with session.signals.at_once() if session.team.size == 1 else nullcontext():
        stepper = make_stepper(session.choices, session.notify)
        if session.checkpoint:
            stepper.load(session.checkpoint)
    reason = session.begin(stepper.choices, stepper.execution)
    sealed = session.step
    while not reason and session.step < session.job.total:
        step = session.step + 1
        try:
            session.log(step, stepper.advance(step))
        except NotBegun:
            if session.step > sealed:
                session.seal(stepper.save)
            raise
        decision = session.decide()
        if decision.seal:
            session.seal(stepper.save)
            sealed = step
        reason = decision.pause
    return session.pause(reason) if reason else session.finish(stepper.finish)
