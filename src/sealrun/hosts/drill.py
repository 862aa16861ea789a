"""A rehearsal of pause and resume: a hash chain goes through the real seal, deadline and scheduler code."""

import json
import os
import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from pydantic import Field

from sealrun.errors import PAUSED_EXIT_STATUS, InputError
from sealrun.hosts import slurm
from sealrun.hosts.chain import Chain, chain_environment, chain_plan
from sealrun.hosts.determined import trial_hash
from sealrun.hosts.places import make_room
from sealrun.hosts.select import choose_host
from sealrun.hosts.slurm_jobs import is_queued
from sealrun.hosts.trials import in_trial
from sealrun.plans.cluster import CheckpointSettings, SlurmSettings
from sealrun.plans.documents import override, validate
from sealrun.runs import admission, layout
from sealrun.runs.driver import drive
from sealrun.runs.job import Job
from sealrun.runs.lock import is_live
from sealrun.runs.logs import encode, last_lines, read_lines
from sealrun.runs.results import is_completed, read_result
from sealrun.runs.signals import Signals, catch_signals
from sealrun.runs.verify import verify_run
from sealrun.settings import Section
from sealrun.storage import Json, read_json

_STEP_SECONDS = 0.05
_WEEK = 7 * 86400.0
LIMITS = "The drill uses no GPU and no torch, so it does not prove that training on GPUs recovers."


Allocation = Literal["plain", "budgeted", "halting"]
"""One start of the chain: it runs on, or pauses through its budget, or pauses halfway along the chain."""


class DrillSettings(Section):
    slurm: SlurmSettings = Field(default_factory=SlurmSettings)
    checkpoint: CheckpointSettings = Field(default_factory=CheckpointSettings)


def read_settings(overrides: list[str]) -> DrillSettings:
    settings = validate(DrillSettings, override({}, overrides), Path("--set"))
    if others := sorted(settings.checkpoint.model_fields_set - {"remote"}):
        raise InputError(f"--set: the drill chooses checkpoint.{others[0]} itself. Remove it.")
    return settings


@dataclass(frozen=True)
class Drill:
    folder: Path
    seconds: int
    """How long the chain takes, without its pauses."""
    remote: str | None = None
    token: str = field(default_factory=lambda: secrets.token_hex(6))
    """Tells this drill from every other, so that none can pass on the work of an earlier one."""

    @property
    def steps(self) -> int:
        return round(self.seconds / _STEP_SECONDS)

    def job(self, allocation: Allocation = "plain") -> Job:
        remote = self.remote and f"{self.remote}/drill-{self.token}"
        return Job(
            chain_plan(self.steps, self.token),
            self.folder,
            chain_environment(),
            CheckpointSettings(every_steps=self.steps // 10, remote=remote),
            max_invocation_seconds=self.seconds * 0.3 if allocation == "budgeted" else None,
            max_wall_seconds=_WEEK,
            pause_after=self.steps // 2 if allocation == "halting" else None,
        )

    def command(self, allocation: Allocation) -> list[str]:
        remote = ["--set", f"checkpoint.remote={json.dumps(self.remote)}"] if self.remote else []
        options = ["--seconds", str(self.seconds), "--allocation", allocation, "--token", self.token, *remote]
        return [sys.executable, "-m", "sealrun", "drill", str(self.folder), *options]


def run_allocation(drill: Drill, allocation: Allocation) -> Json:
    """The first worker runs the chain. Slurm's other nodes only show that they can write to the folder."""
    job, node = drill.job(allocation), int(os.environ.get("SLURM_NODEID") or 0)
    if allocation == "halting" and int(os.environ.get("SLURM_PROCID") or 0):
        if node:
            (drill.folder / layout.SLURM / f"seen-by-{node}").touch()
        with catch_signals() as signals:  # srun gives the others a minute once one worker has gone
            return _wait_for_the_leader(drill, signals)
    return drive(job, lambda choices, notify: Chain(_STEP_SECONDS), host=choose_host(job))


def _wait_for_the_leader(drill: Drill, signals: Signals) -> Json:
    def has_begun() -> bool:
        """It may have paused again already."""
        restarts = (event.get("slurm_restart") for event in read_lines(drill.folder / layout.EVENTS))
        return is_live(drill.folder) or int(os.environ.get("SLURM_RESTART_COUNT") or 0) in restarts

    patience = time.monotonic() + 30
    while not signals.received and not has_begun() and time.monotonic() < patience:
        time.sleep(0.2)
    while not signals.received and is_live(drill.folder):
        time.sleep(0.2)
    return {"status": "completed"}


def drill_locally(drill: Drill, say: Callable[[str], None]) -> Json:
    """Ends one process with TERM, the next with KILL and a third through its budget. The fourth finishes."""
    _require_unused(drill)
    choose_host(drill.job())  # a bad address is refused here, and not in a child
    say(f"Running the chain in {drill.folder}: it gets TERM, then KILL, and then runs out of its budget.")
    rounds: list[tuple[Allocation, signal.Signals | None, int]] = [
        ("plain", signal.SIGTERM, PAUSED_EXIT_STATUS),
        ("plain", signal.SIGKILL, -signal.SIGKILL),
        ("budgeted", None, PAUSED_EXIT_STATUS),
        ("plain", None, 0),
    ]
    for place, (allocation, number, expected) in enumerate(rounds, 1):
        stop_at = _reached(drill) + 0.15 * drill.steps
        with subprocess.Popen(drill.command(allocation), stdout=subprocess.DEVNULL) as process:
            while number and process.poll() is None and _reached(drill) < stop_at:
                time.sleep(_STEP_SECONDS / 2)
            if number:
                process.send_signal(number)
        if process.returncode != expected:
            return verdict(drill, [f"Process {place} exited with {process.returncode}, and not with {expected}."])
    return verdict(drill, [])


def _reached(drill: Drill) -> int:
    return max((line["step"] for line in last_lines(drill.folder / layout.METRICS)), default=0)


def slurm_script(drill: Drill, settings: SlurmSettings) -> str:
    return slurm.batch_script(drill.job(), settings, drill.command("halting"))


def drill_on_slurm(drill: Drill, settings: SlurmSettings, say: Callable[[str], None]) -> Json:
    """The chain pauses halfway, so it ends only if the job can requeue itself. Another call waits for the same job."""
    job = slurm.slurm_status(drill.folder) if drill.folder.is_dir() else None
    if job is None:
        _require_unused(drill)
        job = {"id": slurm.submit(drill.job(), settings, drill.command("halting"))["job_id"]}
    elif (drill.folder / layout.PLAN).exists():
        drill = replace(drill, token=read_json(drill.folder / layout.PLAN).get("definition", {}).get("token", ""))
    admission.require_own_folder(drill.job())
    log = drill.folder / layout.SLURM / f"{job['id']}.log"
    say(f"Waiting for job {job['id']}, whose log is {log}. Slurm holds a requeued job back, by default for 2 minutes.")
    while is_queued(slurm.with_cluster(drill.folder, job["id"])):
        time.sleep(2)
    seen = len(list((drill.folder / layout.SLURM).glob("seen-by-*")))
    unseen = [f"Not every node could see {drill.folder}."] if seen < settings.node_counts[0] - 1 else []
    if not is_completed(drill.folder):
        unseen.append(f"Job {job['id']} left the queue unfinished. Read {log}; the cluster must allow requeuing.")
    return verdict(drill, unseen)


def drill_in_trial(drill: Drill) -> Json:
    """Determined starts this command anew for each allocation. It returns a paused result, or the verdict."""
    if not in_trial():
        raise InputError("This is not a Determined trial. Make `sealrun drill` the entrypoint of an experiment.")
    drill = replace(drill, token=trial_hash()[:12])
    result = run_allocation(drill, "halting")
    return verdict(drill, []) if result["status"] == "completed" else result


def _require_unused(drill: Drill) -> None:
    if (drill.folder / layout.PLAN).exists():
        raise InputError(f"{drill.folder} holds an earlier drill or a run. Give a new folder.")
    admission.require_own_folder(drill.job())
    make_room(drill.remote or "")


def verdict(drill: Drill, problems: list[str]) -> Json:
    unbroken, log = Chain(), drill.folder / layout.METRICS
    lines = [line for step in range(1, drill.steps + 1) for line in unbroken.advance(step).logs[layout.METRICS]]
    state, allocations = getattr(read_result(drill.folder), "state", None), _allocations(drill.folder)
    if state is None:
        problems = problems or ["The chain did not finish."]
    else:
        checks = {
            "The end state differs from that of an unbroken chain.": state == unbroken.state,
            "The log differs from an unbroken one.": log.is_file() and log.read_bytes() == encode(lines),
            "The chain never resumed from a checkpoint.": any(allocation["from_step"] for allocation in allocations),
        }
        problems = problems + [problem for problem, holds in checks.items() if not holds]
        problems += [f"{problem.path} is {problem.kind}." for problem in verify_run(drill.folder).problems]
    events = read_lines(drill.folder / layout.EVENTS)
    problems = problems + list({event["message"]: None for event in events if event["kind"] == "copy_failed"})
    return {
        "status": "failed" if problems else "passed",
        "folder": str(drill.folder),
        "allocations": allocations,
        "state": state,
        "unbroken_state": unbroken.state,
        "problems": problems,
        "limits": LIMITS,
    }


def _allocations(run: Path) -> list[Json]:
    allocations: list[Json] = []
    for event in read_lines(run / layout.EVENTS):
        if event["kind"] in {"started", "resumed"}:
            name = event.get("determined_allocation") or f"process {event['pid']}"
            if "slurm_job" in event:
                name = f"job {event['slurm_job']}, restart {event['slurm_restart']}"
            machine = event.get("slurm_nodes") or event["machine"]
            allocations.append({"name": name, "machine": machine, "from_step": event["step"], "ended": "killed"})
        elif event["kind"] in {"paused", "completed", "failed"} and allocations:
            allocations[-1]["ended"] = f"paused ({event['reason']})" if event["kind"] == "paused" else event["kind"]
    return allocations
