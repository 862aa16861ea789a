"""A script with SealCallback, in the places and under the limits that a recipe can have."""

import json
import shutil
import time

import pytest
import transformers
from support.in_process import command
from support.processes import Command
from support.trainers import After, make_trainer, weights

import sealrun
from sealrun.runs.status import run_status


def train(output, *callbacks, keys=None, **seal):
    trainer = make_trainer(output, *callbacks, **keys or {})
    sealrun.SealCallback(trainer, **seal)
    trainer.train()
    return weights(trainer)


def pause(output, *callbacks, **seal):
    with pytest.raises(SystemExit) as stop:
        train(output, *callbacks, **seal)
    assert stop.value.code == 75
    return run_status(output / "_sealed")


def test_an_empty_machine_goes_on_from_a_bucket_and_takes_the_best_model_from_there(tmp_path, s3):
    keys = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True, "learning_rate": 0.1}
    unbroken, seal = train(tmp_path / "unbroken", keys=keys), {"remote": "s3://bucket/run", "keys": keys}
    assert pause(tmp_path / "first", After(8), **seal).best.step < 8
    assert train(tmp_path / "second", After(8, pytest.fail), **seal) == unbroken
    assert sealrun.verify(tmp_path / "second/_sealed")["ok"]
    with pytest.raises(sealrun.InputError, match="holds a run of another plan"):
        train(tmp_path / "third", remote="s3://bucket/run")


def test_a_log_too_large_for_memory_reaches_the_copy_as_far_as_it_is_sealed(tmp_path, monkeypatch):
    monkeypatch.setattr("sealrun.hosts.snapshots._IN_MEMORY", 50)
    pause(tmp_path / "out", After(3), remote=tmp_path / "copy")
    assert (tmp_path / "copy/metrics.jsonl").read_bytes() == (tmp_path / "out/_sealed/metrics.jsonl").read_bytes()


def test_an_invocations_budget_counts_the_loading_and_each_start_still_does_an_update(tmp_path):
    keys = json.dumps({"max_steps": 2, "seal": {"max_invocation_seconds": 0.001}})
    starts = [Command(tmp_path, keys, program="support.trainers:main").wait() for _ in range(2)]
    assert [start.status for start in starts] == [75, 0] and "(max_invocation_seconds)" in starts[0].stderr


def test_the_deadline_holds_on_another_machine_until_it_is_moved_on_the_record(tmp_path, monkeypatch):
    output, seal, now = tmp_path / "out", {"remote": tmp_path / "copy", "max_wall_seconds": 1000}, time.time
    with pytest.raises(sealrun.SealrunError, match="raise max_wall_seconds and give SealCallback allow_env"):
        train(output, After(3, lambda: monkeypatch.setattr(time, "time", lambda: now() + 1000)), **seal)
    assert (run_status(output / "_sealed").status, run_status(output / "_sealed").sealed_step) == ("failed", 3)
    shutil.rmtree(output)
    with pytest.raises(sealrun.SealrunError, match="deadline passed"):
        train(output, **seal | {"max_wall_seconds": 5000})
    train(output, After(3, pytest.fail), allow_environment_change=True, **seal | {"max_wall_seconds": 5000})


def test_an_update_that_outlasts_a_stop_is_broken_off(tmp_path):
    status = pause(tmp_path, After(3), After(3, lambda: time.sleep(600)), max_stop_seconds=0.3)
    assert (status.status, status.sealed_step) == ("paused", 2)


def test_a_script_that_serves_its_trial_itself_is_left_to_it(tmp_path, monkeypatch):
    class DetCallback(transformers.TrainerCallback):
        pass

    for module in ("integrations.callback", "hosts.select"):
        monkeypatch.setattr(f"sealrun.{module}.in_trial", lambda: True)
    monkeypatch.setattr("sealrun.hosts.select.DeterminedHost", lambda job: 1 / 0)
    keys = {"max_steps": 1}
    assert train(tmp_path, DetCallback(), keys=keys) == train(tmp_path, keys=keys, determined=False)
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, keys=keys)


def test_wrong_limits_and_a_folder_that_the_job_does_not_watch_are_refused(tmp_path, monkeypatch):
    with pytest.raises(sealrun.InputError, match="SealCallback: max_wall_seconds"):
        train(tmp_path, max_wall_seconds=0)
    with pytest.raises(sealrun.InputError, match="password") as refusal:
        train(tmp_path, remote="s3://key:dummy-secret@bucket/run")
    assert "dummy-secret" not in str(refusal.value)
    script = command("submit", tmp_path / "out", "--print-script", "--", "true").stdout
    assert f"export SEALRUN_OUTPUT_DIR={tmp_path}/out\n" in script
    monkeypatch.setenv("SEALRUN_OUTPUT_DIR", str(tmp_path / "out"))
    with pytest.raises(sealrun.InputError, match="Submit it again"):
        train(tmp_path / "other")
    train(tmp_path / "out/first-stage", keys={"max_steps": 1})
