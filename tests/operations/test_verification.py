"""Real runs whose records or numbers go wrong, through the commands."""

import json
import shutil

import pytest
import torch
from support.in_process import command
from support.processes import on_ranks
from support.recipes import write_recipe
from support.steppers import contents, steps_kept

import sealrun
from sealrun.operations import planning, training
from sealrun.training.shards import first_not_finite
from sealrun.training.stepper import Training


def test_a_lost_or_edited_plan_stands_in_the_way_of_no_command(tmp_path):
    evaluation = {"dataset": "train.jsonl", "final_model": "best"}
    recipe, run = write_recipe(tmp_path, evaluation=evaluation, checkpoint={"keep": 0}), tmp_path / "run"
    training.train(planning.plan(recipe), pause_after=2)
    sealed = (run / "plan.json").read_text()
    (run / "plan.json").write_text(json.dumps(json.loads(sealed) | {"total_updates": None}))
    assert "model of step      4, the best" in command("train", recipe).stdout
    for name in ("plan.json", "run.json", "result.json", "metrics.jsonl"):
        (run / name).unlink()
    for name in ("config.json", "model/.DS_Store", "model/notes.txt"):
        (run / name).write_text("mine")
    (tmp_path / "out").mkdir(), (tmp_path / "out/.DS_Store").touch(), (tmp_path / ".out.0123abcd.partial").mkdir()
    sealrun.export(run, tmp_path / "out")
    assert (tmp_path / "out/.DS_Store").exists() and not list(tmp_path.glob(".*"))
    assert not (tmp_path / "out/notes.txt").exists()
    command("train", run)
    assert (run / "plan.json").read_text() == sealed
    assert [loss["path"] for loss in command("verify", run, "--json").json["losses"]] == ["metrics.jsonl"]


@pytest.mark.parametrize("engine", ["sealrun", "trl"])
def test_weights_that_are_not_finite_are_not_sealed_and_prune_nothing(tmp_path, engine):
    keys = {"checkpoint": {"every_steps": 1, "keep": 1}, "runtime": {"engine": engine}}
    recipe = write_recipe(tmp_path, training={"learning_rate": 1e40, "warmup_steps": 2}, **keys)
    assert "After update 2" in command("train", recipe, status=1).stderr
    assert steps_kept(tmp_path / "run") == [1] and command("status", tmp_path / "run", "--json").json["diverged"]
    assert sealrun.verify(tmp_path / "run")["ok"] and not list(tmp_path.rglob("*.partial*"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_one_number_that_is_not_finite_is_found_and_large_ones_are_not(dtype, value):
    large = torch.full((1000,), torch.finfo(dtype).max, dtype=dtype)
    tensors = {"empty": large[:0], "count": torch.tensor(3), "large": large}
    assert first_not_finite(tensors) is None
    assert first_not_finite(tensors | {"bad": large.index_fill(0, torch.tensor(777), value)}) == "bad"


def test_a_moment_that_is_not_finite_is_not_sealed(tmp_path, monkeypatch):
    def overflow(self, step, advance=Training.advance):
        update = advance(self, step)
        next(iter(self.rule.moments.second.values())).view(-1)[0] = torch.inf if step == 2 else 0
        return update

    monkeypatch.setattr(Training, "advance", overflow)
    recipe = write_recipe(tmp_path, checkpoint={"every_steps": 1, "keep": 1})
    assert "second_moment" in command("train", recipe, status=1).stderr and steps_kept(tmp_path / "run") == [1]


def test_trl_saves_nothing_into_a_run_that_took_its_folders_place(tmp_path, monkeypatch):
    from transformers import Trainer

    run, before = tmp_path / "run", {}
    sealrun.train(write_recipe(tmp_path, "other", training={"max_steps": 1}))

    def suspended(*arguments, save=Trainer._save_optimizer_and_scheduler):
        shutil.rmtree(run)
        before.update(contents((tmp_path / "other").rename(run)))
        save(*arguments)

    monkeypatch.setattr(Trainer, "_save_optimizer_and_scheduler", suspended)
    recipe = write_recipe(tmp_path, training={"max_steps": 1}, runtime={"engine": "trl"})
    assert "moved or replaced" in command("train", recipe, status=1).stderr
    assert contents(run) == before and not list(run.glob(".*.partial*"))


def test_stretches_replay_as_each_ran_on_fewer_workers_and_on_more(tmp_path):
    keys = {"lora": {"r": 4, "dropout": 0.2}, "checkpoint": {"every_steps": 1, "keep": 4}}
    training.train(planning.plan(write_recipe(tmp_path, runtime={"shares": 3}, **keys)), pause_after=2)
    assert not sealrun.train(write_recipe(tmp_path, runtime={"shares": 2}, **keys))["same_bits"]
    replay = "verify", tmp_path / "run", "--replay"
    found = on_ranks(2, *replay, "--from", 1, "--to", 3, "--json").json["replay"]
    assert (found["ok"], found["from_step"], found["to_step"], found["workers"]) == (True, 1, 3, 2)
    assert command(*replay, "--sample", 3).stdout.count("gave the same bytes") == 3
    assert "in 2 shares, which 3 workers cannot repeat" in command(*replay, "--workers", 3, status=2).stderr
    assert "Add --replay" in command("verify", tmp_path / "run", "--from", 0, status=2).stderr


def test_a_sample_fails_if_any_of_its_stretches_does(tmp_path, monkeypatch):
    def nudged(self, step, advance=Training.advance):
        next(iter(self.rule.parameters.values())).detach().view(-1)[0] += 1e-6 * (step == 2)
        return advance(self, step)

    with monkeypatch.context() as patch:
        patch.setattr(Training, "advance", nudged)
        sealrun.train(write_recipe(tmp_path, training={"max_steps": 3}, checkpoint={"every_steps": 1}))
    found = command("verify", tmp_path / "run", "--replay", "--sample", 5, "--json", status=1).json["replay"]
    assert [each["ok"] for each in found["stretches"]] == [True, False, True] and found["to_step"] == 2


def test_a_run_that_is_exempt_from_shares_replays_only_on_its_own_count_of_workers(tmp_path):
    sealrun.train(write_recipe(tmp_path, training={"max_steps": 1}, runtime={"parallelism": "fsdp"}))
    error = command("verify", tmp_path / "run", "--replay", "--workers", 2, status=2).stderr
    assert "with FSDP" in error and "Give --workers 1." in error
