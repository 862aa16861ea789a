"""Trains again from one checkpoint to the next, and compares what comes out with the seal."""

import tempfile
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

from sealrun.errors import InputError
from sealrun.plans.difference import differences
from sealrun.runs import layout
from sealrun.runs.chain import own_checkpoint, read_record, sealed_chain
from sealrun.runs.interfaces import Alone, MakeStepper, Team, say_nothing
from sealrun.runs.logs import RunningDigest, encode, read_lines
from sealrun.runs.originals import owner
from sealrun.runs.seals import CheckpointSeal, Problem, digest_files, written_files
from sealrun.storage import Json, scratch


def last_stretch(folder: Path) -> tuple[CheckpointSeal | None, CheckpointSeal]:
    """The newest checkpoint that has a seal after it, or else the beginning, and that next seal."""
    layout.require_run(folder)
    chain = sealed_chain(folder, owner(folder) or "")
    if not chain:
        raise InputError(f"{folder} has no seal yet, so there is nothing to replay. Train it further first.")
    start = max((s for s in layout.steps_in(folder / layout.CHECKPOINTS) if s in chain and s < max(chain)), default=0)
    return chain.get(start), chain[min(step for step in chain if step > start)]


def replay(folder: Path, make_stepper: MakeStepper, team: Team | None = None) -> Json:
    """Leaves the run as it is. `deterministic` and `execution_changes` say what may explain a mismatch."""
    team = team or Alone()
    start, end = last_stretch(folder)
    stepper = make_stepper(end.run.choices, say_nothing)
    logs: dict[str, RunningDigest] = {}
    if start:
        own_checkpoint(folder, start.plan_id, start.step)
        stepper.load(layout.checkpoint_path(folder, start.step))
        # What a start repaired at this very checkpoint is what the next seal went on from.
        repaired = {loss.path: loss.now for loss in end.run.losses if loss.now and loss.step == start.step}
        logs = {
            name: RunningDigest().read(folder / name, repaired.get(name, log).size) for name, log in start.logs.items()
        }
    first = start.step if start else 0
    steps = range(first + 1, end.step + 1)
    fields = {name: _fields(folder / name, steps) for name in end.logs}
    for step in steps:
        for name, lines in stepper.advance(step).logs.items():
            if known := fields.get(name):
                lines = [{key: value for key, value in line.items() if key in known} for line in lines]
            if lines:
                logs.setdefault(name, RunningDigest()).add(encode(lines))

    # The run's folder is the one place that workers on several machines are sure to share.
    parent = folder if team.size > 1 else Path(tempfile.gettempdir())
    with ExitStack() as cleanup:
        if made := team.rank == 0 and cleanup.enter_context(scratch(parent / "sealrun-replay")):
            made.mkdir(mode=0o700)
        again = parent / team.gather(made.name if made else "")[0]
        stepper.save(again)
        team.gather(None)
        problems = _compare(again, logs, end) if team.rank == 0 else []
    record = read_record(folder)
    lost_since = {loss.path for loss in record.losses if loss.step >= end.step} if record and start else set()
    problems = [problem for problem in problems if problem["path"] not in lost_since]
    problems = team.gather(problems)[0]
    deterministic = end.execution.get("deterministic", True)
    execution = stepper.execution | {"workers": team.size} | ({} if deterministic else {"deterministic": False})
    return {
        "ok": not problems,
        "from_step": first,
        "to_step": end.step,
        "files": len(end.files),
        "problems": problems,
        "deterministic": deterministic,
        "execution_changes": differences(end.execution, execution),
    }


def _fields(log: Path, steps: range) -> set[str]:
    """Those that the run logged. A later release may log more, and that is no difference in the training."""
    return {key for line in read_lines(log) if line.get("step") in steps for key in line}


def _compare(folder: Path, logs: dict[str, RunningDigest], seal: CheckpointSeal) -> list[Json]:
    prefix = f"{layout.CHECKPOINTS}/{layout.step_name(seal.step)}/"
    sealed = {prefix + name: digest for name, digest in seal.files.items()} | seal.logs
    again = {prefix + name: digest for name, digest in digest_files(folder, written_files(folder)).items()}
    again |= {name: running.digest for name, running in logs.items()}
    differing = [name for name in sorted(sealed.keys() | again.keys()) if sealed.get(name) != again.get(name)]
    return [asdict(Problem(name, "changed", "training again gave other bytes")) for name in differing]
