"""`train --extend`, and the other changes to a recipe that its run can go on with."""

import json
import shutil
from unittest.mock import Mock

import pytest
from support.in_process import command
from support.pretraining import pretrain_recipe
from support.recipes import grpo_recipe, read_lines, training_lines, write_recipe, write_rows
from support.steppers import contents, events, steps_kept

import sealrun
from sealrun.operations import extension, planning, rehearsal, training
from sealrun.operations.steps import step_model
from sealrun.plans.inputs import locate
from sealrun.runs.chain import each_seal
from sealrun.runs.keeper import Keeper
from sealrun.runs.lock import Hold

CONSTANT = {"lr_scheduler_type": "constant"}


def train(recipe, *flags, status=0, **keys):
    sets = [f"--set={key.replace('__', '.')}={value}" for key, value in keys.items()]
    return command("train", recipe, *flags, *sets, "--json", status=status)


def best_comes_early(folder):
    write_rows(folder / "dev.jsonl", [{"prompt": "1+1", "completion": "quite another answer, and a long one"}])
    evaluation = {"dataset": "dev.jsonl", "every_steps": 1, "final_model": "best"}
    return write_recipe(folder, evaluation=evaluation, lora=None)


def verified(run):
    found = sealrun.verify(run)
    return (found["problems"], found["losses"], found["strays"]) == ([], [], [])


def test_a_constant_rate_run_extended_from_40_to_80_has_the_bits_of_one_planned_for_80(tmp_path):
    keys = {"training": CONSTANT | {"max_steps": 80}, "lora": {"r": 4, "dropout": 0.1}}
    whole, recipe = train(write_recipe(tmp_path, "whole", **keys)).json, write_recipe(tmp_path, **keys)
    short, run = train(recipe, training__max_steps=40).json, tmp_path / "run"
    assert "Give --extend" in train(recipe, status=2).stderr
    longer = train(recipe, "--extend")
    assert "from 40 to 80 updates" in longer.stderr and "jumps" not in longer.stderr
    assert all(longer.json[key] == whole[key] for key in ("weights_sha256", "plan_id", "tokens", "same_bits", "steps"))
    assert (run / "metrics.jsonl").read_bytes() == (tmp_path / "whole/metrics.jsonl").read_bytes()
    plans = [json.loads(seal.plan)["plan_id"] for seal in each_seal(run) if seal.plan]
    assert plans == [short["plan_id"], whole["plan_id"]] and verified(run) and sealrun.verify(run, replay=True)["ok"]
    before = contents(run)
    assert "already finished" in train(recipe, "--extend").stderr + train(recipe).stderr and contents(run) == before
    assert "cannot be made shorter" in train(recipe, training__max_steps=40, status=2).stderr


def test_a_falling_rate_jumps_to_the_longer_schedule_and_the_id_says_so(tmp_path):
    recipe, run = write_recipe(tmp_path, checkpoint={"every_steps": 1, "keep": 1}), tmp_path / "run"
    short = train(recipe).json
    longer = train(recipe, "--extend", training__max_steps=8)
    assert "jumps from 0.0025 to 0.005 after step 4" in longer.stderr
    rates = [0.01, 0.0075, 0.005, 0.0025, 0.005, 0.00375, 0.0025, 0.00125]
    assert [line["learning_rate"] for line in training_lines(run)] == pytest.approx(rates)
    plain = sealrun.plan(write_recipe(tmp_path, "plain", training={"max_steps": 8}))
    assert longer.json["plan_id"] not in (plain["plan_id"], short["plan_id"]) and steps_kept(run) == [4, 8]
    assert train(recipe, training__max_steps=8).json == longer.json

    last = train(recipe, "--extend", training__max_steps=10).json
    plan = json.loads((run / "plan.json").read_text())
    assert [each["weights_sha256"] for each in plan["extends"]] == [
        short["weights_sha256"],
        longer.json["weights_sha256"],
    ]
    plan["recipe"]["output_dir"] = str(tmp_path / "again")
    (tmp_path / "saved.json").write_text(json.dumps(plan))
    assert train(tmp_path / "saved.json").json["weights_sha256"] == last["weights_sha256"]
    assert verified(run) and verified(tmp_path / "again")


def test_after_a_short_last_batch_no_row_is_skipped(tmp_path):
    recipe = write_recipe(tmp_path, training=CONSTANT | {"max_steps": None, "num_train_epochs": 1})
    train(recipe)
    assert train(recipe, "--extend", training__num_train_epochs=2).json["steps"] == 6
    plan = planning.plan(tmp_path / "run")
    assert [place for step in range(1, 7) for place in locate(plan, step)[1]] == list(range(20))
    assert sealrun.verify(tmp_path / "run", replay=True)["ok"]


@pytest.mark.parametrize("write", [write_recipe, grpo_recipe])
def test_a_paused_run_is_extended_and_resumes_without_the_flag(tmp_path, write):
    whole = train(write(tmp_path, "whole", training=CONSTANT | {"max_steps": 6})).json
    recipe, longer = write(tmp_path, training=CONSTANT), {"training.max_steps": 6}
    training.train(planning.plan(recipe), pause_after=2)
    training.train(extension.extended(planning.plan(recipe, longer)), pause_after=3)
    assert verified(tmp_path / "run")
    assert sealrun.train(recipe, overrides=longer)["weights_sha256"] == whole["weights_sha256"]


class Killed(BaseException):
    pass


@pytest.mark.parametrize("name", ["result.json", "plan.json", "run.json"])
def test_a_kill_during_the_handover_loses_nothing(tmp_path, monkeypatch, name):
    whole = train(write_recipe(tmp_path, "whole", training=CONSTANT | {"max_steps": 6})).json
    recipe, write = write_recipe(tmp_path, training=CONSTANT), Hold.write
    short = train(recipe).json

    def and_die(hold, target, content):
        write(hold, target, content)
        if target.name == name:
            raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Hold, "write", and_die)
        train(recipe, "--extend", training__max_steps=6)
    assert train(recipe, "--extend", training__max_steps=6).json["weights_sha256"] == whole["weights_sha256"]
    assert verified(tmp_path / "run") and not events(tmp_path / "run", "fallback")
    before = planning.plan(tmp_path / "run").extends[0]
    assert (before.model_step, before.weights_sha256) == (4, short["weights_sha256"])


def test_the_remote_copy_follows_an_extension_and_restores_it(tmp_path):
    whole = train(write_recipe(tmp_path, "whole", training=CONSTANT | {"max_steps": 8})).json
    recipe = write_recipe(tmp_path, training=CONSTANT, checkpoint={"remote": "./copy"})
    run, longer = tmp_path / "run", {"training.max_steps": 8}
    train(recipe)
    training.train(extension.extended(planning.plan(recipe, longer)), pause_after=6)
    shutil.rmtree(run)
    assert train(recipe, "--extend", training__max_steps=8).json["weights_sha256"] == whole["weights_sha256"]
    assert [event["step"] for event in events(run, "resumed")] == [4, 6]
    assert (
        not events(run, "copy_damaged") + events(run, "copy_failed") and verified(run) and verified(tmp_path / "copy")
    )


def test_an_extension_that_is_refused_leaves_the_run_finished(tmp_path, monkeypatch):
    recipe, run = write_recipe(tmp_path), tmp_path / "run"
    assert "holds none" in train(recipe, "--extend", status=2).stderr
    train(recipe)
    before = contents(run)
    error = train(recipe, "--extend", training__max_steps=8, training__learning_rate=0.5, status=2).stderr
    assert "training.learning_rate: 0.01 -> 0.5" in error and f"`model: {run}`" in error
    assert "extends" in command("train", recipe, "--extend", "--dry-run", "--set=training.max_steps=8").stdout
    monkeypatch.setattr(training, "current_environment", lambda _: {"torch": "0"})
    assert "--allow-environment-change" in train(recipe, "--extend", training__max_steps=8, status=2).stderr
    assert contents(run) == before
    command("prune", run)
    assert f"`model: {run}`" in train(recipe, "--extend", training__max_steps=8, status=2).stderr


@pytest.mark.parametrize("lora", [None, {"r": 4}])
def test_what_was_trained_from_a_run_outlasts_its_extension_and_its_pruning(tmp_path, lora):
    recipe, parent, child = write_recipe(tmp_path, "parent", lora=lora), tmp_path / "parent", tmp_path / "run"
    train(recipe)
    whole, own = (write_recipe(tmp_path, name, model=str(parent)) for name in ("whole", "run"))
    wanted, rows = train(whole).json["weights_sha256"], ["--data", tmp_path / "train.jsonl", "--json"]
    loss = command("eval", tmp_path / "whole", *rows).json["loss"]
    training.train(planning.plan(own), pause_after=1)
    training.train(extension.extended(planning.plan(recipe, {"training.max_steps": 6})), pause_after=5)
    training.train(planning.plan(own), pause_after=2)
    train(recipe, training__max_steps=6)
    command("prune", parent)
    assert train(child).json["weights_sha256"] == wanted and sealrun.verify(child, replay=True)["ok"]
    assert command("eval", tmp_path / "whole", *rows).json["loss"] == loss
    longer = train(own, "--extend", training__max_steps=5).json
    assert train(own, training__max_steps=5).json == longer
    command("prune", parent, "--all")
    assert not list(parent.glob("quarantine/**/*.safetensors"))


def test_a_saved_plan_that_extended_a_run_also_resumes_it(tmp_path):
    recipe, saved = write_recipe(tmp_path), tmp_path / "longer.json"
    train(recipe)
    command("plan", recipe, "--set=training.max_steps=6", "--out", saved)
    planned = extension.extended(planning.plan(saved))
    training.train(planned, pause_after=5)
    assert train(saved, "--extend", f"--go={planned.plan_id}").json == train(saved).json


def test_a_copy_that_is_further_on_is_not_replaced_by_an_extension(tmp_path):
    recipe, run, stale = write_recipe(tmp_path, checkpoint={"remote": "./copy"}), tmp_path / "run", tmp_path / "stale"

    def go_back():
        shutil.rmtree(run)
        shutil.copytree(stale, run)

    training.train(planning.plan(recipe), pause_after=2)
    shutil.copytree(run, stale)
    train(recipe)
    go_back()
    assert "at its earlier length first" in train(recipe, "--extend", training__max_steps=6, status=2).stderr
    train(recipe)
    longer = train(recipe, "--extend", training__max_steps=6).json
    go_back()
    assert "the recipe that made the copy" in train(recipe, "--extend", training__max_steps=8, status=2).stderr
    assert train(recipe, "--extend", training__max_steps=6).json == longer and verified(run)


def test_the_best_model_is_never_given_up_for_an_extension(tmp_path):
    recipe, run = best_comes_early(tmp_path), tmp_path / "run"
    assert train(recipe).json["model_step"] < 4
    assert command("prune", run, "--keep=last", "--json").json["extensible"]
    assert not command("prune", run, "--json").json["extensible"]
    before = contents(run)
    assert f"`model: {run}`" in train(recipe, "--extend", training__max_steps=5, status=2).stderr
    assert contents(run) == before


def test_an_extension_records_a_change_in_how_the_run_computes(tmp_path):
    recipe = write_recipe(tmp_path, training=CONSTANT)
    train(recipe)
    changed = {"training__max_steps": 5, "training__gradient_checkpointing": "true"}
    longer = train(recipe, "--extend", **changed).json
    assert longer["execution"]["gradient_checkpointing"] and train(recipe, **changed).json == longer
    assert "training.max_steps: 4\n" in (step_model(f"{tmp_path}/run@4").folder / "README.md").read_text()


def test_status_and_the_card_tell_the_earlier_plans_and_the_updates_that_made_the_model(tmp_path):
    recipe, run = best_comes_early(tmp_path), tmp_path / "run"
    short, longer = train(recipe).json["plan_id"], train(recipe, "--extend", training__max_steps=5).json
    assert f"{short[:12]} after step 4" in command("status", run).stdout and longer["model_step"] < 5
    command("export", run, tmp_path / "out")
    for folder in (run / "model", tmp_path / "out"):
        facts = f'\nupdates: {longer["model_step"]}\nplan_id up to update 4: "{short}"'
        assert facts in (folder / "README.md").read_text()


def test_a_plan_that_is_lost_before_the_first_checkpoint_of_its_extension_is_found_again(tmp_path, monkeypatch):
    recipe = write_recipe(tmp_path)
    train(recipe)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Keeper, "begin", Mock(side_effect=Killed))
        train(recipe, "--extend", training__max_steps=6)
    (tmp_path / "run/plan.json").unlink()
    assert train(recipe, training__max_steps=6).json["steps"] == 6 and verified(tmp_path / "run")


def test_without_its_record_an_extended_run_falls_back_to_a_checkpoint_of_the_earlier_plan(tmp_path):
    recipe, run = write_recipe(tmp_path), tmp_path / "run"
    train(recipe)
    training.train(extension.extended(planning.plan(recipe, {"training.max_steps": 8})), pause_after=6)
    for name in ("run.json", "checkpoints/step-00000006/state.json"):
        (run / name).unlink()
    assert "Resuming after step 4 of 8" in train(recipe, training__max_steps=8).stderr and verified(run)


def test_a_replay_does_not_begin_at_a_pruned_checkpoint_in_which_a_file_was_left(tmp_path):
    run = tmp_path / "run"
    train(write_recipe(tmp_path, checkpoint={"every_steps": 2}))
    command("prune", run)
    (run / "checkpoints/step-00000002").mkdir()
    (run / "checkpoints/step-00000002/mine.pt").touch()
    assert sealrun.verify(run, replay=True)["replay"]["from_step"] == 0


@pytest.mark.slow
@pytest.mark.parametrize(("keys", "replayed_on"), [({}, 1), ({"decentralized": {"num_models": 2}}, 2)])
def test_a_run_on_two_workers_is_replayed_across_its_extension(tmp_path, keys, replayed_on):
    recipe, on = pretrain_recipe(tmp_path, evaluation=None, **keys), f"--workers={replayed_on}"
    train(recipe, "--workers=2")
    assert train(recipe, "--extend", on, training__max_steps=6).json["same_bits"]
    assert sealrun.verify(tmp_path / "run", replay=True, from_step=0, workers=replayed_on)["ok"]


def test_the_recipe_of_an_extended_run_can_be_rehearsed(tmp_path):
    recipe = write_recipe(tmp_path)
    train(recipe)
    longer = train(recipe, "--extend", training__max_steps=6).json
    assert rehearsal.prepare(recipe, {"training.max_steps": 6}, "smoke").plan.details.rehearsal.of == longer["plan_id"]


def test_a_stage_that_is_over_cannot_grow_and_the_last_one_can(tmp_path):
    stages = [{"name": name, "dataset": "train.jsonl", "max_steps": 2} for name in ("first", "second")]
    recipe = write_recipe(tmp_path, dataset=None, stages=stages, training={"max_steps": None})
    train(recipe)
    assert "first is over" in train(recipe, "--extend", stages__0__max_steps=3, status=2).stderr
    assert train(recipe, "--extend", stages__1__max_steps=3).json["steps"] == 5 and verified(tmp_path / "run")


@pytest.mark.parametrize(
    ("change", "advice", "no_advice"),
    [
        ({"training__max_steps": 9}, "--extend", "output_dir"),
        ({"training__learning_rate": 0.5}, "run@last`", "--extend"),
        ({"seed": 1}, "another output_dir", "model:"),
        ({"evaluation__max_rows": 2}, "sealrun eval", "--extend"),
    ],
)
def test_the_error_for_another_plan_gives_the_way_that_fits(tmp_path, change, advice, no_advice):
    recipe = write_recipe(tmp_path, evaluation={"dataset": "train.jsonl"})
    training.train(planning.plan(recipe), pause_after=1)
    error = train(recipe, status=2, **change).stderr
    assert "another plan" in error and advice in error and no_advice not in error


def test_a_change_that_cannot_alter_the_weights_needs_no_new_run(tmp_path):
    keys = {"evaluation": {"dataset": "train.jsonl"}, "training": {"max_steps": 6}}
    whole, recipe = train(write_recipe(tmp_path, "whole", **keys)).json, write_recipe(tmp_path, **keys)
    training.train(planning.plan(recipe), pause_after=2)
    changed = train(recipe, training__logging_steps=2, evaluation__every_steps=4)
    assert "training.logging_steps: 1 -> 2" in changed.stderr
    assert all(changed.json[key] == whole[key] for key in ("weights_sha256", "plan_id", "same_bits"))
    lines = [(line["step"], "eval_loss" in line) for line in read_lines(tmp_path / "run/metrics.jsonl")]
    assert lines == [(1, False), (2, False), (4, False), (4, True), (6, False), (6, True)]
    shutil.rmtree(tmp_path / "run/checkpoints/step-00000004")
    command("train", tmp_path / "run")
    assert sealrun.verify(tmp_path / "run", replay=True)["ok"]


def test_when_the_best_is_the_final_model_the_evaluations_cannot_move(tmp_path):
    recipe = write_recipe(tmp_path, evaluation={"dataset": "train.jsonl", "final_model": "best"})
    training.train(planning.plan(recipe), pause_after=1)
    assert "evaluation.every_steps" in train(recipe, evaluation__every_steps=1, status=2).stderr


@pytest.mark.parametrize("engine", ["sealrun", "trl"])
def test_patience_ends_a_run_as_completed(tmp_path, engine):
    evaluation = {"dataset": "train.jsonl", "every_steps": 2, "patience": 2}
    keys = {"training": CONSTANT | {"max_steps": 12, "learning_rate": 1e-30}, "runtime": {"engine": engine}}
    recipe = write_recipe(tmp_path, evaluation=evaluation, **keys)
    training.train(planning.plan(recipe), pause_after=5)
    assert "completed 6 updates of 12: evaluation.patience ran out" in command("train", recipe).stdout
    status = command("status", tmp_path / "run", "--json").json
    assert [status[key] for key in ("status", "reason", "steps", "total_updates")] == ["completed", "patience", 6, 12]
    assert verified(tmp_path / "run") and "already finished" in train(recipe).stderr
    if engine == "trl":
        assert "cannot be extended" in train(recipe, "--extend", training__max_steps=20, status=2).stderr
    else:
        assert "Raise that above 2" in train(recipe, "--extend", training__max_steps=20, status=2).stderr
        assert train(recipe, "--extend", evaluation__patience=3).json["steps"] == 8


def test_patience_needs_evaluations_along_the_way(tmp_path):
    assert "Add every_steps" in train(write_recipe(tmp_path, evaluation={"split": 0.2, "patience": 1}), status=2).stderr
