"""Submits a command to Slurm in a short script that requeues itself whenever the command pauses."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from sealrun.addresses import scrubbed
from sealrun.errors import PAUSED_EXIT_STATUS, InputError
from sealrun.hosts.slurm_jobs import call, cluster_option, is_queued, job_state, number_of
from sealrun.plans.cluster import MOST_WORKERS, SlurmSettings
from sealrun.plans.documents import read_stored
from sealrun.runs import admission, extending, layout
from sealrun.runs.host import Host
from sealrun.runs.job import Job
from sealrun.runs.lock import take_lock
from sealrun.runs.logs import read_events
from sealrun.runs.results import Amount, is_completed
from sealrun.runs.status import Status, run_status
from sealrun.runs.verify import require_finished
from sealrun.settings import Section
from sealrun.storage import Json, timestamp, write_json, write_text

_SUBMISSION = "job.json"

# Nothing of the user's is pasted in here: it arrives in the quoted variables `command` and `seals`.
# A range of nodes has its workers counted only here, by the nodes that this allocation got.
_BODY = rf"""
job=${{SLURM_ARRAY_JOB_ID:+${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID}}
job=${{job:-$SLURM_JOB_ID}}
unset SLURM_CLUSTERS  # from here on, the commands are for the cluster that took the job
node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
address=$(scontrol show node "$node" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
export MASTER_ADDR=${{address:-$node}}
# Each attempt has a port of its own, so that it cannot meet what is left of the last one.
export MASTER_PORT=$((20000 + (SLURM_JOB_ID * 37 + ${{SLURM_RESTART_COUNT:-0}}) % 10000))
own_seals=${{seals[${{SLURM_ARRAY_TASK_ID:-0}}]}}
sealed() {{  # a draft that has grown is progress too
  find -H "$own_seals" -maxdepth 4 -path '*/seals/step-[0-9]*' 2>/dev/null | sort | cksum
  cksum "${{own_seals%/*}}/{layout.DRAFT}" 2>/dev/null
}}
before=$(sealed)

trap : TERM USR1 USR2  # the workers get these too, and this shell must outlast them
# NCCL cannot reach a GPU that Slurm hides from a worker. Each picks its own by its local rank.
srun --export=ALL --kill-on-bad-exit=0 --wait="$stragglers" ${{SLURM_GPUS_ON_NODE:+--gpu-bind=none}} \
  ${{per_node:+--ntasks-per-node=$per_node --ntasks=$((per_node * SLURM_JOB_NUM_NODES))}} \
  ${{SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"}} bash -c \
  'RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS LOCAL_RANK=$SLURM_LOCALID exec "$@"' sealrun "${{command[@]}}"
status=$?

case $status in
  {PAUSED_EXIT_STATUS} | 137 | 138 | 140 | 143) ;;  # paused, killed, or signalled before it could listen
  *) exit $status ;;
esac
# A busy controller times out. Each round asks for the state anew, since the user may cancel meanwhile.
for pause in 1 2 4 8 15 30 0; do
  read -r state preempted reason < <(squeue -h -j "$job" -O State:30,PreemptTime:30,Reason:30)
  if [[ $state ]]; then
    [[ $preempted == [0-9]* ]] || preempted=
    [[ $status != 137 || $preempted || $reason == TimeLimit ]] || exit $status  # killed for its memory
    # scancel sends TERM as well, but by then the job has left the state RUNNING.
    [[ $state == RUNNING || $reason == TimeLimit ]] || exit $status
    if [[ $own_seals && ! $preempted && $(sealed) == "$before" ]]; then
      echo "error: this allocation ended before it sealed anything, so it is not requeued. Raise slurm.time." >&2
      exit 1
    fi
    # Slurm itself does not requeue a job that exits in its grace time, or that runs out of time.
    scontrol requeue "$job" && exit $status
  fi
  echo "Job $job is not requeued yet: Slurm did not answer, or refused." >&2
  sleep $pause
done
echo "error: job $job could not be requeued, and ends here. Submit the same command again to go on." >&2
exit 1
"""


def requeuing_script(
    settings: SlurmSettings,
    command: Sequence[str],
    *,
    name: str,
    logs: Path,
    array: str | None = None,
    seals: Sequence[Path] = (),
    straggler_seconds: int = 60,
    exports: Mapping[str, str] | None = None,
) -> str:
    """Runs `command` once for each worker. `array` is as sbatch takes it, such as "0-9,14%4".

    `seals` has a folder for the job, or one for each task of the array. An allocation that added no seal in or
    below its folder is requeued only if it was preempted. Once a worker has ended, the others have
    `straggler_seconds`, where 0 is no limit.
    """
    if "\\" in str(logs) or not str(logs).isprintable():
        raise InputError(f"Slurm cannot write its log to {logs}, which holds a backslash or a line break. Rename it.")
    for word in command:
        if re.match(r"(--set=)?\s*checkpoint\b", word) and scrubbed(word) != word:
            raise InputError(
                "checkpoint.remote has parts that may be secret, which the job's script would hold.\n"
                "Write it in the recipe, and not in --set, or give those parts in the environment."
            )
    per_node = settings.workers_per_node
    options = {
        "job-name": re.sub(r"[^\w.-]", "_", name, flags=re.ASCII),
        "output": str(logs.absolute()).replace("%", "%%") + ("/%A_%a.log" if array else "/%j.log"),
        "open-mode": "append",
        "export": "ALL",
        "signal": f"USR1@{warning_seconds(settings.time)}",
        "nodes": settings.nodes,
        # Slurm turns tasks into one count of nodes, and keeps that count at each requeue. CPUs leave a range open.
        **({"mincpus": _cpus_per_node(settings)} if settings.is_range else {"ntasks-per-node": per_node}),
        "gpus-per-node": settings.gpus_per_node,
        "time": settings.time,
        "partition": settings.partition,
        "account": settings.account,
        "array": array,
    }
    header = ["--requeue", *(f"--{key}={value}" for key, value in options.items() if value), *settings.options]
    lines = ["#!/bin/bash", *map(_directive, header), "", f"command=({shlex.join(command)})"]
    lines += [f"seals=({shlex.join(str(folder.absolute()) for folder in seals)})"]
    lines += [f"per_node={per_node if settings.is_range else ''}", f"stragglers={straggler_seconds}"]
    variables = {MOST_WORKERS: str(settings.workers) if settings.is_range else "", **(exports or {})}
    return "\n".join([*lines, *(f"export {key}={shlex.quote(value)}" for key, value in variables.items()), _BODY])


def _cpus_per_node(settings: SlurmSettings) -> int:
    asked = re.findall(r"^--cpus-per-task=([0-9]{1,9})$", "\n".join(settings.options), re.MULTILINE)
    return settings.workers_per_node * int(asked[-1] if asked else 1)


def _directive(option: str) -> str:
    """sbatch splits these lines by rules of its own, in which only \\ and " are special inside quotes."""
    key, _, value = option.partition("=")
    if not re.fullmatch(r"[\w@%+=:,./-]*", value, re.ASCII):
        option = key + '="' + re.sub(r'[\\"]', r"\\\g<0>", value) + '"'
    return f"#SBATCH {option}"


def warning_seconds(limit: str | None) -> int:
    """How long before the time limit the workers are told to seal: a fifth of it, and at most ten minutes."""
    days, _, clock = (limit or "0").rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    seconds = int(days or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
    return min(max(seconds, 60) // 5, 600) if seconds else 120


def submit_script(script: str) -> str:
    """Returns the job's id, as `slurm_jobs` takes it. The folder for its log must exist."""
    # A user's SBATCH_ variables beat the script's lines, and only arguments beat those.
    options = [shlex.split(line)[1] for line in script.partition("\n\n")[0].split("\n")[1:]]
    return call("sbatch", "--parsable", *options, text=script).strip().splitlines()[-1]


def batch_script(job: Job, settings: SlurmSettings, command: Sequence[str]) -> str:
    name, folder = f"sealrun-{job.folder.name}", job.folder
    return requeuing_script(settings, command, name=name, logs=folder / layout.SLURM, seals=[folder / layout.SEALS])


def submit(job: Job, settings: SlurmSettings, command: Sequence[str]) -> Json:
    """Refuses now, and not after a wait in the queue, what the run would refuse. A finished run gives its result."""
    admission.require_own_folder(job)
    if is_completed(job.folder) and not extending.is_due(job):
        return require_finished(job.folder).to_json()
    script = batch_script(job, settings, command)
    admission.require_startable(job)
    planned = {key: job.plan[key] for key in ("plan_id", "total_updates", "stages")}
    return {"plan_id": job.plan_id} | submit_once(job.folder, script, planned)


def submit_once(run: Path, script: str, planned: Json) -> Json:
    """Refuses a run that is queued or going. `planned` is what `status` shows until it starts."""
    logs = run / layout.SLURM
    with take_lock(run):
        if (earlier := _submission(run).get("job_id")) and is_queued(earlier):
            cancel = shlex.join(["scancel", *cluster_option(earlier), number_of(earlier)])
            raise InputError(f"{run} is already queued as job {number_of(earlier)}. Wait for it, or: {cancel}")
        write_text(logs / "job.sh", script)
    job_id = submit_script(script)
    write_json(logs / _SUBMISSION, {"format": 1, "job_id": job_id, "submitted": timestamp(), **planned})
    number = number_of(job_id)
    return {"status": "submitted", "job_id": number, "log": str(logs / f"{number}.log")}


class _Stage(Section, extra="ignore"):
    name: str
    tier: str | None = None
    updates: Amount


class _Submission(Section, extra="ignore"):
    job_id: str
    submitted: str
    plan_id: str
    total_updates: Amount
    stages: list[_Stage]


def _submission(run: Path) -> Json:
    """Nothing if the record is missing or damaged: it only helps `status` along."""
    with suppress(InputError):
        return read_stored(_Submission, run / layout.SLURM / _SUBMISSION, 1).model_dump()
    return {}


def slurm_status(run: Path) -> Json | None:
    """The job that the run was last submitted as or, if that is more recent, the one that it last started in."""
    submission = _submission(run)
    jobs = [(submission["submitted"], submission["job_id"])] if submission else []
    jobs += [(each["time"], each["slurm_job"]) for each in read_events(run) if isinstance(each.get("slurm_job"), str)]
    return job_state(with_cluster(run, max(jobs)[1])) if jobs else None


def with_cluster(run: Path, job_id: str) -> str:
    """Only the record of a submission names the job's cluster."""
    submitted = str(_submission(run).get("job_id", ""))
    return submitted if number_of(submitted) == job_id else job_id


def recorded_status(run: Path) -> Status:
    """Without asking Slurm."""
    return run_status(run, planned=_submission(run))


def status_with_job(run: Path) -> Status:
    return recorded_status(run).model_copy(update={"slurm": slurm_status(run)})


class SlurmHost(Host):
    """Slurm speaks through signals, and the batch script does the requeuing, so this only names the allocation."""

    def describe(self) -> Json:
        array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
        return {
            "slurm_job": f"{array}_{task}" if array else os.environ["SLURM_JOB_ID"],
            "slurm_restart": int(os.environ.get("SLURM_RESTART_COUNT") or 0),
            "slurm_nodes": os.environ.get("SLURM_JOB_NODELIST"),
        }
