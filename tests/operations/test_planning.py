"""What `train` settles while it plans. A hash chain stands for the model."""

import json
import shutil
import time

import pytest
from huggingface_hub import constants
from support.recipes import write_recipe
from support.steppers import Toy, events

from sealrun.cli.app import main
from sealrun.errors import InputError
from sealrun.hosts.select import choose_host
from sealrun.operations import api, planning, training
from sealrun.runs.driver import drive


@pytest.fixture(autouse=True)
def publish(tmp_path, monkeypatch):
    """Moves the main branch of acme/tiny, in a Hub cache of this test's own."""

    def publish(commit):
        repo = tmp_path / "hub/models--acme--tiny"
        for name, text in ((f"snapshots/{commit}/config.json", "{}"), ("refs/main", commit)):
            (repo / name).parent.mkdir(parents=True, exist_ok=True)
            (repo / name).write_text(text)

    def work(plan, job, *_):
        return drive(job, lambda *_: Toy(), host=choose_host(job))

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(training, "_work", work)
    publish("a" * 40)
    return publish


@pytest.fixture(params=["command", "function"])
def train(request, capsys):
    def command(recipe):
        with pytest.raises(SystemExit):
            main(["train", str(recipe), "--json"])
        return json.loads(capsys.readouterr().out)

    return command if request.param == "command" else api.train


def copied_recipe(folder, **keys):
    batch = {"global_batch_size": None, "per_device_train_batch_size": 2}
    return write_recipe(folder, model="acme/tiny", training=batch, checkpoint={"remote": "store"}, **keys)


def test_an_empty_machine_trains_with_the_commit_and_the_global_batch_of_the_copy(tmp_path, publish, train):
    recipe = copied_recipe(tmp_path)
    first = planning.plan(recipe, workers=3)
    training.train(first, pause_after=2)
    shutil.rmtree(first.folder)
    publish("b" * 40)
    fresh = planning.plan(recipe)
    assert (fresh.global_batch_size, fresh.model.weights.commit) == (2, "b" * 40)
    result = train(recipe)
    assert (result["status"], result.get("plan_id")) == ("completed", first.plan_id)
    assert events(first.folder, "resumed")[0]["step"] == 2


def test_a_changed_recipe_is_still_refused_by_the_copy(tmp_path):
    training.train(planning.plan(copied_recipe(tmp_path)), pause_after=2)
    shutil.rmtree(tmp_path / "run")
    with pytest.raises(InputError, match="seed: 42 -> 1"):
        api.train(copied_recipe(tmp_path, seed=1))


def test_the_planning_counts_towards_the_invocations_budget(tmp_path, monkeypatch, train):
    def slow_plan(*arguments, plan=planning.plan, now=time.time, **keys):
        monkeypatch.setattr(time, "time", lambda: now() + 1000)
        return plan(*arguments, **keys)

    monkeypatch.setattr(planning, "plan", slow_plan)
    result = train(write_recipe(tmp_path, model="acme/tiny", runtime={"max_invocation_seconds": 1000}))
    assert (result.get("reason"), result["steps"]) == ("runtime.max_invocation_seconds", 1)
