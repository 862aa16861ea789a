import signal

import pytest
from support.processes import Command, sealrun
from support.recipes import write_recipe
from support.soak import soak


@pytest.mark.parametrize("kind", ["sft", "grpo"])
def test_a_run_killed_at_random_moments_ends_with_the_same_weights_and_logs(tmp_path, kind):
    assert soak(tmp_path, kind, kills=6, steps=12)["kills"] == 6


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ladder", "decentralized", "s3", "kto"])
def test_every_other_kind_of_run_survives_kills_too(tmp_path, kind):
    assert soak(tmp_path, kind, kills=4, steps=12)["kills"] == 4


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sft on workers", "grpo on workers", "dpo on workers", "agent on workers"])
def test_a_run_that_comes_back_from_each_kill_on_a_random_count_of_workers_ends_the_same(tmp_path, kind):
    counts = soak(tmp_path, kind, kills=4, steps=12)
    assert counts["kills"] == 4 and counts["changes of the worker count"]


def test_each_signal_pauses_real_training_and_a_finished_run_is_left_alone(tmp_path):
    keys = {"training": {"max_steps": 60}, "lora": {"r": 4, "dropout": 0.2}}
    unbroken = sealrun("train", write_recipe(tmp_path, "unbroken", **keys), "--json").json
    recipe = write_recipe(tmp_path, **keys)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
        command = Command("train", recipe, "--json")
        command.wait_until(lambda command=command: "tokens/s" in command.stderr).send(number)
        assert (command.wait().status, command.json["reason"]) == (75, number.name)
    assert sealrun("train", recipe, "--json").json["weights_sha256"] == unbroken["weights_sha256"]
    before = {path: path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()}
    assert "already finished" in sealrun("train", recipe).stderr
    assert before == {path: path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()}
