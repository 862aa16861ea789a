"""On a real two-node Slurm: `eval "$(.ci/slurm-local start DIR)"; export SEALRUN_TEST_SLURM=1`."""

import json
import os
import sys
from pathlib import Path

import pytest
from support.cluster import whole_cluster
from support.processes import on_ranks, sealrun
from support.recipes import sums, write_recipe, write_rows
from support.steppers import events, source_environment, toy_job, wait_for

from sealrun.errors import InputError, SealrunError
from sealrun.hosts.slurm import requeuing_script, slurm_status, status_with_job, submit, submit_script
from sealrun.hosts.slurm_jobs import accounting, call, is_queued
from sealrun.plans.cluster import SlurmSettings
from sealrun.runs.status import run_status

pytestmark = pytest.mark.skipif(not os.environ.get("SEALRUN_TEST_SLURM"), reason="no Slurm: see .ci/slurm-local")

SCORER = """
import os, time

def dawdle(completions, **_):
    if "SLURM_JOB_ID" in os.environ and "SLURM_RESTART_COUNT" not in os.environ:
        time.sleep(2)
    return [0.0] * len(completions)
"""


@pytest.fixture(autouse=True)
def jobs(monkeypatch):
    """Each test has the cluster to itself, and its jobs end with it."""
    monkeypatch.setenv("PYTHONPATH", source_environment()["PYTHONPATH"])
    with whole_cluster():
        ids = []
        yield ids
        for job_id in filter(is_queued, ids):
            call("scancel", job_id)


def wait_until_gone(job_id):
    """It spares a requeued job most of the time for which Slurm would hold it back."""

    def is_gone():
        if "Reason=BeginTime" in call("scontrol", "show", "job", job_id) and not hurried:
            hurried.append(call("scontrol", "update", f"JobId={job_id}", "StartTime=now+2"))
        return not is_queued(job_id)

    hurried = []
    wait_for(is_gone, 400, pause=0.5)


def submit_toy(jobs, run, keys="", settings=None, code=None):
    code = code or f"run_toy(Path(sys.argv[1]), 9000, every_steps=None, toy=Toy(seconds=0.1), {keys})"
    program = f"from support.steppers import *\nsys.exit(75 if {code}['status'] == 'paused' else 0)"
    jobs.append(
        submit(toy_job(run, 9000), settings or SlurmSettings(), [sys.executable, "-c", program, str(run)])["job_id"]
    )
    return jobs[-1]


def attempts(job_id):
    return len(call("sacct", "-X", "-D", "--noheader", f"--jobs={job_id}").splitlines())


def dawdling_recipe(folder, **keys):
    (folder / "scorer.py").write_text(SCORER)
    write_rows(folder / "dev.jsonl", sums(1, start=50))
    evaluation = {"dataset": "dev.jsonl", "scorer": "scorer.py:dawdle", "every_steps": 1, "max_new_tokens": 1}
    keys |= {"training": {"max_steps": 60}, "lora": {"r": 4, "dropout": 0.1}, "evaluation": evaluation}
    return write_recipe(folder, **keys)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    sealrun("train", dawdling_recipe(folder), "--workers", "2")
    return folder / "run"


@pytest.mark.slow
@pytest.mark.parametrize(("cause", "reason"), [("preemption", "SIGTERM"), ("time limit", "SIGUSR1")])
def test_a_two_node_run_requeues_itself_and_ends_with_the_bits_of_an_unbroken_one(
    tmp_path, jobs, unbroken, cause, reason
):
    recipe = dawdling_recipe(tmp_path, slurm={"nodes": 2, "time": "20:00"})
    run, job_id = tmp_path / "run", sealrun("train", recipe, "--on", "slurm", "--json").json["job_id"]
    jobs.append(job_id)
    assert sealrun("status", run, "--json").json["slurm"]["id"] == job_id
    wait_for(lambda: (run / "metrics.jsonl").exists() or not is_queued(job_id), 300, pause=0.3)
    if cause == "preemption":
        call("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=sleep 1")
    else:
        # The warning comes 4 minutes before the limit, so this makes it due now, however long the loading took.
        call("scontrol", "update", f"JobId={job_id}", "TimeLimit=4")
        wait_for(lambda: events(run, "paused"), pause=0.2)
        call("scontrol", "update", f"JobId={job_id}", "TimeLimit=20")
    wait_until_gone(job_id)

    status = run_status(run)
    assert status.status == "completed", (run / f"slurm/{job_id}.log").read_text()
    (paused,), (resumed,) = events(run, "paused"), events(run, "resumed")
    assert paused["reason"] == reason
    assert 0 < paused["step"] == resumed["step"] < 60
    assert (resumed["slurm_restart"], resumed["slurm_nodes"], resumed["execution"]["workers"]) == (1, "n[1-2]", 2)
    assert status.weights_sha256 == run_status(unbroken).weights_sha256
    assert (run / "metrics.jsonl").read_bytes() == (unbroken / "metrics.jsonl").read_bytes()
    sealrun("verify", run)


@pytest.fixture
def drain():
    """Takes the second node out of service, or puts it back."""

    def set_drained(drained):
        if drained != ("drain" in call("sinfo", "--noheader", "--nodes=n2", "--format=%T")):
            call(
                "scontrol", "update", "NodeName=n2", *(["State=DRAIN", "Reason=test"] if drained else ["State=RESUME"])
            )
        wait_for(lambda: "*" not in call("sinfo", "--noheader", "--nodes=n2", "--format=%T"), 60, pause=0.2)  # silent

    yield set_drained
    set_drained(False)


@pytest.mark.slow
@pytest.mark.parametrize("nodes", [["n[1-2]", "n1"], ["n1", "n[1-2]"]], ids=["shrinks", "grows"])
def test_a_range_of_nodes_takes_what_there_is_and_ends_with_the_bits_of_an_unbroken_run(
    tmp_path, jobs, unbroken, drain, nodes
):
    drain(nodes[0] == "n1")
    recipe = dawdling_recipe(tmp_path, slurm={"nodes": "1-2", "time": "20:00"})
    run, job_id = tmp_path / "run", sealrun("train", recipe, "--on", "slurm", "--json").json["job_id"]
    jobs.append(job_id)
    wait_for(lambda: (run / "metrics.jsonl").exists() or not is_queued(job_id), 300, pause=0.3)
    drain(nodes[1] == "n1")
    call("scancel", "--signal=USR1", job_id)
    wait_until_gone(job_id)

    status, starts = run_status(run), events(run, "started") + events(run, "resumed")
    assert status.status == "completed", (run / f"slurm/{job_id}.log").read_text()
    assert [start["slurm_nodes"] for start in starts] == nodes and 0 < starts[1]["step"] < 60
    assert sorted(start["execution"]["workers"] for start in starts) == [1, 2]
    assert status.same_bits and status.weights_sha256 == run_status(unbroken).weights_sha256
    assert (run / "metrics.jsonl").read_bytes() == (unbroken / "metrics.jsonl").read_bytes()
    sealrun("verify", run)


@pytest.mark.slow
@pytest.mark.parametrize("option", ["--cpus-per-task=2", "--exclusive"])
def test_a_task_of_an_array_with_a_range_shrinks_too(tmp_path, jobs, drain, option):
    once = '[[ $SLURM_RESTART_COUNT ]] || { until [[ -e "$0/go" ]]; do sleep 0.1; done; exit 75; }'
    command = ["bash", "-c", f'echo "$WORLD_SIZE of $SEALRUN_MOST_WORKERS" >>"$0/sizes"; {once}', str(tmp_path)]
    settings = SlurmSettings(nodes="1-2", options=[option])
    jobs.append(submit_script(requeuing_script(settings, command, name="sizes", logs=tmp_path, array="0-0")))
    wait_for((tmp_path / "sizes").exists, 60, pause=0.2)
    drain(True)
    (tmp_path / "go").touch()
    wait_until_gone(jobs[-1])
    assert (tmp_path / "sizes").read_text().splitlines() == ["2 of 2", "2 of 2", "1 of 2"]


@pytest.mark.slow
def test_a_submitted_script_is_requeued_on_two_nodes_and_ends_as_an_unbroken_one(tmp_path, jobs):
    def arguments(name, **more):
        keys = {"gradient_accumulation_steps": 1, "evidence": f"{tmp_path}/{name}/rank{{rank}}.csv", "max_steps": 30}
        return [tmp_path / name, json.dumps(keys | more)]

    on_ranks(2, *arguments("unbroken"), program="support.trainers:main")
    (tmp_path / "train.py").write_text("import sys\nfrom support.trainers import main\nmain(sys.argv[1:])\n")
    submit = ["submit", tmp_path / "out", "--set=slurm.nodes=2", "--json", "--", "train.py"]
    submit += arguments("out", dawdle_after=2)
    submitted, run = sealrun(*submit, cwd=tmp_path).json, tmp_path / "out/_sealed"
    jobs.append(job_id := submitted["job_id"])
    assert sealrun("status", run, "--json").json["slurm"]["id"] == job_id
    assert "already queued" in sealrun(*submit, cwd=tmp_path, status=2).stderr
    wait_for(lambda: (run / "metrics.jsonl").exists() or not is_queued(job_id), 300, pause=0.3)
    call("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=sleep 1")
    wait_until_gone(job_id)

    status = run_status(run)
    assert status.status == "completed", Path(submitted["log"]).read_text()
    (resumed,) = events(run, "resumed")
    assert 0 < resumed["step"] < 30 and (resumed["slurm_restart"], resumed["execution"]["workers"]) == (1, 2)
    assert status.weights_sha256 == run_status(tmp_path / "unbroken/_sealed").weights_sha256
    for name in ("rank0.csv", "rank1.csv"):
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "unbroken" / name).read_bytes()
    sealrun("verify", run)


@pytest.mark.slow
def test_scancel_seals_and_ends_it_for_good_and_users_text_stays_text(tmp_path, jobs):
    run, comment = tmp_path / """it's 100%j "$(echo mine)" #1""", """a "b" \\ 'c' #d $(e)"""
    job_id = submit_toy(jobs, run, settings=SlurmSettings(options=[f"--comment={comment}"]))
    assert call("squeue", "--noheader", f"--jobs={job_id}", "--format=%k").strip() == comment
    with pytest.raises(InputError, match=r"already queued|in use"):
        submit_toy(jobs, run)
    wait_for((run / "metrics.jsonl").exists, pause=0.2)
    assert slurm_status(run) == {"id": job_id, "state": "RUNNING", "queued": True}
    call("scancel", job_id)
    wait_until_gone(job_id)
    wait_for(lambda: slurm_status(run)["state"] == "CANCELLED", 30, pause=0.3)
    assert (run_status(run).status, attempts(job_id)) == ("paused", 1)
    assert (run / f"slurm/{job_id}.log").exists()


@pytest.mark.slow
def test_past_its_deadline_a_run_is_neither_requeued_nor_submitted(tmp_path, jobs):
    job_id = submit_toy(jobs, tmp_path, "max_wall_seconds=1.0")
    wait_until_gone(job_id)
    wait_for(lambda: slurm_status(tmp_path)["state"] == "FAILED", 30, pause=0.3)
    assert (accounting(job_id)[None].exit_code, attempts(job_id)) == ("1:0", 1)
    with pytest.raises(SealrunError, match="max_wall_seconds"):
        submit_toy(jobs, tmp_path)


@pytest.mark.slow
def test_an_allocation_too_short_to_seal_anything_does_not_requeue_for_ever(tmp_path, jobs):
    job_id = submit_toy(jobs, tmp_path, code="{'status': 'paused'}")
    wait_until_gone(job_id)
    assert "Raise slurm.time" in (tmp_path / f"slurm/{job_id}.log").read_text()


def test_status_shows_a_job_that_still_waits(tmp_path, jobs):
    job_id = submit_toy(jobs, tmp_path, settings=SlurmSettings(options=["--hold"]))
    status = status_with_job(tmp_path)
    assert (status.status, status.total_updates) == ("submitted", 9000)
    assert status.slurm == {"id": job_id, "state": "PENDING", "queued": True}


@pytest.mark.slow
def test_the_recipe_beats_a_profiles_variables_and_a_job_inherits_nothing_of_an_enclosing_one(
    tmp_path, jobs, monkeypatch
):
    profile = {"SBATCH_PARTITION": "urgent", "SBATCH_TIMELIMIT": "5", "SBATCH_ARRAY_INX": "0-1", "SBATCH_WAIT": "1"}
    enclosing = {"SLURM_JOB_ID": "7", "SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "3", "SLURM_MEM_PER_CPU": "10"}
    for name, value in (profile | enclosing).items():
        monkeypatch.setenv(name, value)
    settings = SlurmSettings(partition="main", time="20", options=["--mem=100", "--export=NONE"])
    show = 'echo "$SLURM_JOB_PARTITION ${SLURM_ARRAY_JOB_ID:-alone} $MASTER_ADDR"'
    submitted = submit(toy_job(tmp_path), settings, ["bash", "-c", show])
    jobs.append(submitted["job_id"])
    assert "TimeLimit=00:20:00" in call("scontrol", "show", "job", submitted["job_id"])
    wait_until_gone(submitted["job_id"])
    assert "main alone 127." in Path(submitted["log"]).read_text()


def test_a_job_that_slurm_refuses_is_bad_input(tmp_path, jobs):
    with pytest.raises(InputError, match=r"(?i)invalid partition"):
        submit_toy(jobs, tmp_path, settings=SlurmSettings(partition="absent"))


@pytest.mark.slow
def test_the_drill_lists_its_allocations(tmp_path):
    result = sealrun("drill", tmp_path, "--on", "slurm", "--seconds", "2", "--set", "slurm.nodes=2", "--json").json
    assert result["status"] == "passed"
    assert [(item["name"][-9:], item["from_step"]) for item in result["allocations"]] == [
        ("restart 0", 0),
        ("restart 1", 20),
    ]


@pytest.mark.slow
def test_a_smoke_run_for_32_nodes_passes_on_two_with_no_go(tmp_path, jobs):
    recipe = write_recipe(tmp_path, slurm={"nodes": 32, "time": "20:00"}, runtime={"require_go": True})
    submitted = sealrun("train", recipe, "--smoke", "--on", "slurm", "--json").json
    jobs.append(submitted["job_id"])
    wait_until_gone(submitted["job_id"])
    log = Path(submitted["log"])
    assert "smoke passed" in log.read_text() and "on 2 workers" in log.read_text(), log.read_text()
    assert list(tmp_path.glob("run*/")) == [log.parents[1]] and len(events(log.parents[1], "resumed")) == 1
