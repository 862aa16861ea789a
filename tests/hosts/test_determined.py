"""The real client, in an environment of its own (see .ci/clusters.sh), against a stand-in master."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.determined_master import PYTHON, Master
from support.processes import sealrun
from support.recipes import write_recipe
from support.steppers import flip_bit, state_after
from support.tiny import shared_tiny_model

from sealrun.operations.planning import plan
from sealrun.plans.documents import read_document

EXAMPLE = Path(__file__).parents[2] / "examples/determined"
TRIAL = """
import json, signal
from support.steppers import *
from sealrun.errors import SealrunError, exit_status

def until_preempted():
    wait_for(host.pause_reason)

keys, hooks = dict({keys}), {hooks}
job = toy_job(Path("run").absolute(), best=("eval_loss", "min"), keep=1, **keys)
host, toy = choose_host(job), Toy(scores={{3: 0.5, 8: 0.7}}, hooks=hooks)
try:
    result = drive(job, lambda *_: toy, host=host)
except SealrunError as error:
    print(error)
    sys.exit(error.exit_status)
print(json.dumps(result | dict(advanced=toy.advanced, kept=steps_kept(job.folder))))
sys.exit(exit_status(result))
"""
PLANNED = """
import json
from support.steppers import *

plan = json.loads(Path(sys.argv[1]).read_text())
job = Job(plan, Path("run").absolute(), plan["environment"], pause_after=int(sys.argv[2]))
drive(job, lambda *_: Toy(), host=choose_host(job))
"""


def needs_client(test):
    return pytest.mark.slow(pytest.mark.skipif(not PYTHON, reason="no Determined client: see .ci/clusters.sh")(test))


@pytest.fixture
def master(tmp_path):
    with Master(tmp_path) as server:
        yield server
        server.shutdown()


def sealrun_with_client():
    """Our own Python, which has torch, finds the client after its own packages."""
    (client,) = Path(PYTHON).parents[1].glob("lib/*/site-packages")
    return f"import sys; sys.path.append({str(client)!r}); from sealrun.cli.app import main; main()"


def trial(master, status, keys="", hooks="{}", **options):
    done = master.allocate("-c", TRIAL.format(keys=keys, hooks=hooks), **options)
    assert done.returncode == status, done.stdout + done.stderr
    return json.loads(done.stdout) if status in (0, 75) else done.stdout


@needs_client
def test_a_preemption_is_acknowledged_after_its_step_is_published_and_another_machine_goes_on(master):
    first = trial(master, 0, hooks="{5: until_preempted}", preempt_after=4, slots=2)
    assert (first["status"], first["sealed_step"], master.published_steps[-1]) == ("paused", 5, 5)
    assert [route for route, _ in master.posts if route in {"checkpoints", "ack_preemption"}][-1] == "ack_preemption"

    master.searcher |= {"name": "adaptive_asha", "time_metric": "batches", "max_time": 10}
    second = trial(master, 0)
    assert (second["weights_sha256"], second["advanced"][0], second["kept"]) == (state_after(10), 6, [3, 10])
    assert master.published_steps == sorted(set(master.published_steps))
    assert (master.storage / list(master.checkpoints)[-1] / "model/weights.txt").read_text() == state_after(10)
    reported = [
        (body["group"], body["metrics"]["stepsCompleted"], body["metrics"]["metrics"]["avgMetrics"])
        for body in master.posted("metrics")
    ]
    assert [report for report in reported if report[0] == "training"] == [
        ("training", n, {"loss": 1 / n}) for n in range(1, 11)
    ]
    assert ("validation", 3, {"eval_loss": 0.5}) in reported
    assert ("validation", 8, {"eval_loss": 0.7, "batches": 8}) in reported
    assert master.posted("progress")[-1]["progress"] == 1

    published = master.published_steps
    assert trial(master, 0)["advanced"] == []
    assert (master.published_steps, len(master.posted("ack_preemption"))) == (published, 1)


@needs_client
def test_a_preemption_ends_an_update_that_hangs_and_is_acknowledged(master):
    result = trial(master, 0, "max_stop_seconds=1", "{5: lambda: time.sleep(3600)}", preempt_after=4)
    assert result["status"] == "paused" and result["sealed_step"] == master.published_steps[-1] == 4
    assert len(master.posted("ack_preemption")) == 1


@needs_client
def test_a_preemption_is_not_acknowledged_when_publishing_fails(master):
    master.refuses_checkpoints = True
    assert trial(master, 75, hooks="{5: until_preempted}", preempt_after=4)["status"] == "paused"
    assert master.posted("ack_preemption") == []


@needs_client
def test_a_snapshot_of_another_trial_or_plan_is_refused(master):
    assert trial(master, 75, hooks="{3: lambda: signal.raise_signal(signal.SIGUSR1)}")["reason"] == "SIGUSR1"
    assert "has trial_id 7, and this run has 8" in trial(master, 2, trial_id=8)
    assert "has plan_id" in trial(master, 2, "steps=12")
    assert master.posted("ack_preemption") == []


@needs_client
def test_a_damaged_snapshot_falls_back_to_the_one_before_and_steps_still_only_advance(master):
    trial(master, 75, "pause_after=1")
    trial(master, 75, "pause_after=2")
    flip_bit(master.storage / list(master.checkpoints)[-1] / "checkpoints/step-00000002/weights-0.bin")
    result = trial(master, 0)
    assert (result["advanced"][0], result["weights_sha256"]) == (2, state_after(10))
    assert master.published_steps == sorted(set(master.published_steps))


@needs_client
def test_the_deadline_survives_a_crash_before_the_first_checkpoint(master):
    trial(master, 1, "max_wall_seconds=100.0, invoked=time.time() - 60", hooks="{1: raising(OSError())}")
    later = "max_wall_seconds=100.0, invoked=(setattr(time, 'time', lambda now=time.time: now() + 50) or time.time())"
    assert "max_wall_seconds is 100" in trial(master, 1, later)


@needs_client
def test_the_example_drill_passes_over_two_allocations(master):
    arguments = [*shlex.split(read_document(EXAMPLE / "drill.yaml")["entrypoint"])[1:], "--seconds", "1", "--json"]
    assert master.allocate(*arguments).returncode == 75
    result = json.loads(master.allocate(*arguments).stdout)
    assert result["status"] == "passed"
    assert [allocation["name"] for allocation in result["allocations"]] == ["allocation-1", "allocation-2"]


@needs_client
def test_sealrun_train_is_preempted_and_goes_on_elsewhere_to_the_same_bits(master, tmp_path):
    keys = {"training": {"max_steps": 100}, "lora": {"r": 4, "dropout": 0.1}}
    unbroken = sealrun("train", write_recipe(tmp_path, "unbroken", **keys), "--json").json
    results = []
    for preempt_after in (3, None):
        arguments = ["-c", sealrun_with_client(), "train", write_recipe(tmp_path, **keys), "--json"]
        done = master.allocate(*arguments, preempt_after=preempt_after, python=sys.executable)
        assert done.returncode == 0, done.stderr
        results.append(json.loads(done.stdout))
        shutil.rmtree(tmp_path / "run")
    assert [result["status"] for result in results] == ["paused", "completed"]
    assert results[1]["weights_sha256"] == unbroken["weights_sha256"]
    assert [body["metrics"]["stepsCompleted"] for body in master.posted("metrics")] == list(range(1, 101))


SCRIPT = """
import transformers
from support.steppers import wait_for
from support.trainers import After, Evidence, make_trainer, sealrun, weights
from sealrun.integrations.sealing import Sealing

def until_preempted():
    (sealing,) = (each for each in trainer.callback_handler.callbacks if isinstance(each, Sealing))
    wait_for(sealing.session.grace.reason_to_stop)

class Enough(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **others):
        control.should_training_stop = state.global_step == 7

evidence = Evidence("evidence.csv")
callbacks = [evidence, Enough(), *[After(3, until_preempted)] * (sys.argv[1] == "wait")]
trainer = make_trainer("out", *callbacks, eval_strategy="steps", eval_steps=2)
sealrun.SealCallback(trainer, appends=evidence.file, state=evidence.state)
trainer.train()
print("ended with", weights(trainer), open("evidence.csv", "rb").read().hex())
"""


@needs_client
def test_a_script_publishes_then_acknowledges_and_goes_on_elsewhere_to_the_same_weights_and_files(master, tmp_path):
    program = sealrun_with_client().partition("; from")[0] + SCRIPT
    unbroken = subprocess.run([sys.executable, "-c", program, "go"], cwd=tmp_path, capture_output=True, text=True)
    first = master.allocate("-c", program, "wait", preempt_after=2, python=sys.executable)
    assert first.returncode == 0 and "ended with" not in first.stdout, first.stderr
    assert f"Paused at step {master.published_steps[-1]} of 9 (preempted" in first.stderr
    assert [route for route, _ in master.posts if route in {"checkpoints", "ack_preemption"}][-1] == "ack_preemption"

    second = master.allocate("-c", program, "go", python=sys.executable)
    assert second.returncode == 0, second.stderr
    assert second.stdout.split("ended with")[1] == unbroken.stdout.split("ended with")[1]
    assert (master.storage / list(master.checkpoints)[-1] / "model/model.safetensors").is_file()
    reported = [(body["group"], body["metrics"]["stepsCompleted"]) for body in master.posted("metrics")]
    assert sorted(reported) == [*(("training", n) for n in range(1, 8)), *(("validation", n) for n in (2, 4, 6))]


@needs_client
def test_an_empty_machine_plans_with_the_global_batch_of_the_newest_snapshot_that_has_a_plan(master, tmp_path):
    recipe = write_recipe(tmp_path, training={"global_batch_size": None, "per_device_train_batch_size": 2})
    first = plan(recipe, workers=3)
    first.save(tmp_path / "saved.json")
    for step in (1, 2):
        done = master.allocate("-c", PLANNED, tmp_path / "saved.json", str(step))
        assert done.returncode == 0, done.stderr
    (master.storage / list(master.checkpoints)[-1] / "plan.json").write_text("{")
    done = master.allocate("-c", sealrun_with_client(), "train", recipe, "--dry-run", "--json", python=sys.executable)
    assert json.loads(done.stdout)["plan_id"] == first.plan_id != plan(recipe).plan_id, done.stderr


def test_the_example_experiment_names_a_recipe_that_plans(tmp_path):
    experiment = read_document(EXAMPLE / "experiment.yaml")
    recipe = EXAMPLE / shlex.split(experiment["entrypoint"])[-1]
    planned = plan(recipe, {"model": str(shared_tiny_model()), "output_dir": str(tmp_path)})
    assert planned.global_batch_size % experiment["resources"]["slots_per_trial"] == 0
    assert planned.evaluation.rows > 0
