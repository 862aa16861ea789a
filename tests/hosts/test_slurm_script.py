import json
import os
import subprocess

import pytest
from pydantic import ValidationError
from support.in_process import command
from support.recipes import write_recipe
from support.steppers import toy_job

from sealrun.errors import InputError
from sealrun.hosts.slurm import batch_script, slurm_status, submit, warning_seconds
from sealrun.hosts.slurm_jobs import Attempt, parse_accounting
from sealrun.operations.planning import plan
from sealrun.plans.cluster import CheckpointSettings, SlurmSettings
from sealrun.plans.shares import most_workers


def test_the_recipes_settings_reach_the_header(tmp_path):
    settings = SlurmSettings(
        nodes=32, gpus_per_node=4, time="12:00:00", partition="p", account="a", options=["--mem=0"]
    )
    header = set(batch_script(toy_job(tmp_path), settings, ["true"]).splitlines())
    wanted = "nodes=32 ntasks-per-node=4 gpus-per-node=4 time=12:00:00 partition=p account=a mem=0 signal=USR1@600"
    assert {f"#SBATCH --{option}" for option in [*wanted.split(), "requeue", "open-mode=append"]} <= header
    assert settings.workers == 128


@pytest.mark.parametrize("nodes", ["2-8", "2 - 8", [2, 8]])
def test_a_range_of_nodes_asks_for_cpus_and_no_count_of_tasks(tmp_path, nodes):
    settings = SlurmSettings(nodes=nodes, gpus_per_node=4, options=["--cpus-per-task=3"])
    header = batch_script(toy_job(tmp_path), settings, ["true"]).partition("\n\n")[0]
    assert {"#SBATCH --nodes=2-8", "#SBATCH --mincpus=12"} < set(header.splitlines()) and "ntasks" not in header


@pytest.mark.parametrize("nodes", ["8-2", "0-2", 0, "2-", "2,4", [1, 2, 3], True, 1.5, "1-999999999"])
def test_nodes_that_are_no_count_and_no_range_are_refused(nodes):
    with pytest.raises(ValidationError, match="such as 2-8"):
        SlurmSettings(nodes=nodes)


def test_a_range_plans_for_its_top_whatever_the_allocation_got(tmp_path, monkeypatch):
    def planned(nodes, **keys):
        training = {"global_batch_size": None, "per_device_train_batch_size": 2}
        return plan(write_recipe(tmp_path, training=training, slurm={"nodes": nodes, "gpus_per_node": 2}, **keys))

    top = planned(3)
    monkeypatch.setenv("WORLD_SIZE", "2")
    ranged = planned("1-3")
    assert (ranged.plan_id, ranged.global_batch_size, most_workers(ranged.recipe)) == (top.plan_id, 12, 6)
    assert most_workers(top.recipe) == 1
    monkeypatch.setenv("SEALRUN_MOST_WORKERS", "8")  # as for a sweep that was frozen before it got its range
    assert most_workers(top.recipe) == 8
    with pytest.raises(InputError, match=r"runtime\.shares is 4, and slurm\.nodes may bring 6"):
        planned("1-3", runtime={"shares": 4})
    with pytest.raises(ValidationError, match="one count of nodes"):
        SlurmSettings(nodes="1-3", options=["--ntasks-per-node=1"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--set=slurm.nodes=1-2", "--", "true"], "Give one count"),
        (["--", "torchrun", "train.py"], "once for each worker"),
        (["--", "python", "-m", "torch.distributed.run", "train.py"], "once for each worker"),
        (["--", "python", "-u", "-m", "torch.distributed.run", "train.py"], "once for each worker"),
        (["--", "env", "A=1", "accelerate", "launch", "train.py"], "once for each worker"),
        (["--", "absent.py", "--backend", "deepspeed"], "Check its path"),
        (["--", "absent.py"], "Check its path"),
        (["--set=slurm.node=2", "--", "true"], "nodes"),
    ],
)
def test_a_script_that_could_not_be_requeued_is_refused_before_it_waits(tmp_path, words, message):
    assert message in command("submit", tmp_path / "out", *words, status=2).stderr
    assert not (tmp_path / "out").exists()


def test_the_run_inside_an_output_dir_is_not_submitted_in_its_place(tmp_path):
    assert "inside a Trainer's" in command("submit", tmp_path / "_sealed", "--", "true", status=2).stderr


def test_the_command_reaches_the_shell_as_text(tmp_path):
    words = ["it's", "$(echo run)", "`echo run`", "a b\n#SBATCH --nodes=9", "*", '"', ""]
    script = batch_script(toy_job(tmp_path / "my $HOME; run"), SlurmSettings(), words)
    definitions = script.partition("\njob=")[0] + '\nprintf "%s\\0" "${command[@]}" "$seals"'
    printed = subprocess.run(["bash", "-c", definitions], capture_output=True, text=True, check=True).stdout
    assert printed.split("\0")[:-1] == [*words, f"{tmp_path}/my $HOME; run/seals"]


@pytest.mark.parametrize(
    "keys",
    [{"partition": "a\nb"}, {"account": "a\rb"}, {"options": ["--x=1\ny"]}, {"options": ["-p gpu"]}, {"time": "4h"}],
    ids=json.dumps,
)
def test_settings_that_would_not_be_one_option_are_refused(keys):
    with pytest.raises(ValidationError):
        SlurmSettings(**keys)


def test_a_remote_is_relative_to_the_recipe_and_holds_no_password(tmp_path):
    assert (
        CheckpointSettings.model_validate({"remote": "copy"}, context={"base": tmp_path}).remote == f"{tmp_path}/copy"
    )
    with pytest.raises(ValidationError, match="password"):
        CheckpointSettings(remote="s3://key:secret@bucket/run")


@pytest.mark.parametrize(
    ("limit", "seconds"), [(10, 120), ("10:30", 126), ("0:20:00", 240), ("0-0:30", 360), ("2-0", 600), (None, 120)]
)
def test_the_warning_comes_a_fifth_of_the_time_limit_early(limit, seconds):
    assert warning_seconds(SlurmSettings(time=limit).time) == seconds


def test_accounting_unfolds_ranges_and_reads_every_kind_of_row():
    attempts = parse_accounting(
        "14_3|FAILED|1:0|2026-01-01T10:00:00|2026-01-01T10:01:00\n"
        "14_[2-4,6-7%2]|PENDING|0:0|Unknown|Unknown\n"
        "14_[10-14:2]|CANCELLED by 0|0:0|None|2026-01-01T10:02:00\n"
    )
    assert sorted(attempts) == [2, 3, 4, 6, 7, 10, 12, 14]
    assert attempts[3] == Attempt(
        state="FAILED", exit_code="1:0", start="2026-01-01T10:00:00", end="2026-01-01T10:01:00"
    )
    assert attempts[12] == Attempt(state="CANCELLED", exit_code="0:0", start=None, end="2026-01-01T10:02:00")
    assert parse_accounting("9|TIMEOUT|0:15|Unknown|Unknown\n")[None].exit_code == "0:15"


def run_script(tmp_path, states, requeues, status=75):
    """Each call of squeue or of scontrol requeue takes the next of its answers. An empty one is a time-out."""
    for name, answers in {"states": states, "requeues": requeues}.items():
        (tmp_path / name).write_text("".join(f"{answer}\n" for answer in answers))
    commands = f"""
        exec 7<states 8<requeues
        next() {{ read -r -u "$1" answer && [[ $answer ]] && echo "$answer"; }}
        srun() {{ mkdir -p run/seals/step-00000001.json; return {status}; }}
        squeue() {{ next 7; }}
        scontrol() {{ [[ $1 != requeue ]] || next 8; }}
        sleep() {{ :; }}
    """
    script = commands + batch_script(toy_job(tmp_path / "run"), SlurmSettings(), ["true"])
    variables = {"SLURM_JOB_ID": "9", "PATH": os.environ["PATH"]}
    return subprocess.run(["bash", "-c", script], cwd=tmp_path, env=variables, capture_output=True, text=True)


RUNNING, CANCELLED = "RUNNING N/A None", "COMPLETING N/A None"


@pytest.mark.parametrize(
    ("states", "requeues", "status", "outcome"),
    [
        (["", "", RUNNING], ["requeued"], 75, (75, "requeued\n")),
        ([RUNNING] * 3, ["", "", "requeued"], 75, (75, "requeued\n")),
        (["", "RUNNING 2026-01-01T10:00:00 None"], ["requeued"], 137, (137, "requeued\n")),
        (["", RUNNING], ["requeued"], 137, (137, "")),
        ([RUNNING, CANCELLED], ["", "requeued"], 75, (75, "")),
        ([], ["requeued"], 75, (1, "")),
        ([RUNNING] * 9, [], 75, (1, "")),
        ([], [], 0, (0, "")),
    ],
)
def test_a_busy_controller_is_asked_again_and_a_chain_that_ends_says_so(tmp_path, states, requeues, status, outcome):
    done = run_script(tmp_path, states, requeues, status)
    assert (done.returncode, done.stdout) == outcome
    assert ("Submit the same command again" in done.stderr) == (done.returncode == 1)


def test_a_job_on_another_cluster_is_looked_for_there(tmp_path, monkeypatch):
    answers = {
        "sbatch": "echo '12;far'",
        "squeue": '[[ $* == *"--jobs=12 --clusters=far"* ]] && echo "CLUSTER: far" && echo "N/A|PENDING"; :',
    }
    for name, answer in answers.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{answer}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    job, settings = toy_job(tmp_path / "run"), SlurmSettings(options=["--clusters=far"])
    submitted = submit(job, settings, ["true"])
    assert (submitted["job_id"], submitted["log"]) == ("12", f"{job.folder}/slurm/12.log")
    (job.folder / "events.jsonl").write_text('{"time": "9999", "kind": "started", "message": "", "slurm_job": "12"}')
    assert slurm_status(job.folder) == {"id": "12", "state": "PENDING", "queued": True}
    (job.folder / "events.jsonl").unlink()
    with pytest.raises(InputError, match="scancel --clusters=far 12"):
        submit(job, settings, ["true"])


def test_without_slurm_the_error_says_where_to_submit(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="login node"):
        submit(toy_job(tmp_path / "run"), SlurmSettings(), ["true"])
