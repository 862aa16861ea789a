import json
import runpy
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
import trl
from datasets import Dataset
from support.in_process import command
from support.processes import Command, on_ranks, start_ranks
from support.recipes import read_lines
from support.steppers import contents
from support.tiny import shared_tiny_model
from support.trainers import After, make_trainer, rows, weights

import sealrun
from sealrun.integrations.script_plan import script_plan

SCRIPT = {"program": "support.trainers:main"}


def sealed(output, *callbacks, seal=None, **changes):
    trainer = make_trainer(output, *callbacks, **changes)
    sealrun.SealCallback(trainer, **seal or {})
    return trainer


def finish(output, *callbacks, **changes):
    trainer = sealed(output, *callbacks, **changes)
    trainer.train()
    return weights(trainer)


def pause(output, step, *callbacks, **changes):
    with pytest.raises(SystemExit) as stop:
        sealed(output, After(step), *callbacks, **changes).train()
    assert (stop.value.code, result(output)["status"], result(output)["sealed_step"]) == (75, "paused", step)


def result(output):
    return json.loads((output / "_sealed/result.json").read_text())


def steps(output):
    return command("status", output / "_sealed", "--json").json["checkpoints"]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """The weights that the Trainer reaches by itself."""
    trainer = make_trainer(tmp_path_factory.mktemp("plain"), save_strategy="no")
    trainer.train()
    return weights(trainer)


def test_a_sealed_run_has_the_plain_trainers_weights_and_verifies(tmp_path, plain):
    handler = signal.getsignal(signal.SIGTERM)
    trainer = sealed(tmp_path)
    assert trainer.train().global_step == 9 and signal.getsignal(signal.SIGTERM) == handler
    trainer.evaluate(), trainer.save_model()
    assert weights(trainer) == plain == result(tmp_path)["weights_sha256"]
    assert steps(tmp_path) == [2, 4, 6, 8, 9]
    assert (tmp_path / "checkpoint-4/optimizer.pt").is_file()
    assert [line["step"] for line in read_lines(tmp_path / "_sealed/metrics.jsonl")] == list(range(1, 10))
    assert command("verify", tmp_path / "_sealed", "--json").json["finished"]
    assert "_sealed" in command("verify", tmp_path, status=2).stderr
    assert "--replay" in command("verify", tmp_path / "_sealed", "--replay", status=2).stderr
    (tmp_path / "_sealed/plan.json").unlink()
    assert "Run its script again" in command("verify", tmp_path / "_sealed", status=1).stdout
    assert finish(tmp_path) == plain and sealrun.verify(tmp_path / "_sealed")["ok"]
    flip_a_bit(tmp_path / "checkpoint-4")
    assert "step-00000004/optimizer.pt" in command("verify", tmp_path / "_sealed", status=1).stdout


def test_a_finished_run_is_left_alone_and_hands_the_script_its_trained_model(tmp_path):
    first = sealed(tmp_path, lora=True)
    output = first.train()
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*") if path.is_file()}
    again = sealed(tmp_path, After(1, pytest.fail), lora=True)
    assert again.train(resume_from_checkpoint=True) == output
    assert (weights(again), again.state.global_step) == (weights(first), 9)
    assert before == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*") if path.is_file()}


def test_a_pause_at_every_step_changes_nothing_even_with_evaluation_between_epochs(tmp_path):
    keys = {"lora": True, "eval_strategy": "epoch", "save_strategy": "epoch", "num_train_epochs": 2}
    unbroken = finish(tmp_path / "unbroken", **keys)
    for step in range(1, 6):
        pause(tmp_path / "broken", step, **keys)
    assert finish(tmp_path / "broken", **keys) == unbroken
    lines = [read_lines(tmp_path / name / "_sealed/metrics.jsonl") for name in ("broken", "unbroken")]
    assert lines[0] == lines[1] and [line["step"] for line in lines[0] if "eval_loss" in line] == [3, 6]


def test_a_grpo_script_resumes_to_the_weights_that_it_reaches_without_the_callback(tmp_path):
    def script(name, *callbacks):
        sizes = {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 4}
        plainly = {"use_cpu": True, "bf16": False, "pad_to_multiple_of": None, "disable_tqdm": True}
        return trl.GRPOTrainer(
            str(shared_tiny_model()),
            lambda completion_ids, **others: [sum(ids) % 7 for ids in completion_ids],
            trl.GRPOConfig(str(tmp_path / name), num_train_epochs=2, learning_rate=0.01, **sizes, **plainly),
            train_dataset=Dataset.from_dict({"prompt": list("abcd")}),
            callbacks=list(callbacks),
        )

    alone = script("alone")
    alone.train()
    for step in (2, 3):  # between the epochs, and inside the second
        sealrun.SealCallback(paused := script("sealed", After(step)))
        with pytest.raises(SystemExit):
            paused.train()
    sealrun.SealCallback(resumed := script("sealed"))
    resumed.train()
    assert weights(resumed) == weights(alone) != result(tmp_path / "sealed")["initial_weights_sha256"]


def flip_a_bit(checkpoint):
    data = bytearray((checkpoint / "optimizer.pt").read_bytes())
    data[len(data) // 2] ^= 1
    (checkpoint / "optimizer.pt").write_bytes(data)


def lose_a_file(checkpoint):
    (checkpoint / "rng_state.pth").unlink()


def tear(checkpoint):
    with (checkpoint / "model.safetensors").open("r+b") as file:
        file.truncate(100)
    (checkpoint / "seal.json").unlink()


@pytest.mark.parametrize("damage", [flip_a_bit, lose_a_file, tear])
def test_a_damaged_checkpoint_is_never_unpickled_and_costs_only_steps(tmp_path, plain, damage, monkeypatch):
    pause(tmp_path, 5)
    damage(tmp_path / "checkpoint-5")
    loaded, load = set(), torch.load
    monkeypatch.setattr(torch, "load", lambda path, **keys: loaded.add(Path(path).parent.name) or load(path, **keys))
    assert finish(tmp_path) == plain
    assert loaded == {"step-00000004"}
    assert list(tmp_path.glob("_sealed/quarantine/*/checkpoints/step-00000005/optimizer.pt"))
    assert sealrun.verify(tmp_path / "_sealed")["ok"] and not (tmp_path / "checkpoint-5").is_symlink()


def test_save_total_limit_prunes_after_sealing_and_a_lost_last_checkpoint_needs_restart(tmp_path, plain):
    pause(tmp_path, 5, save_total_limit=1)
    assert steps(tmp_path) == [5] and [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-5"]
    flip_a_bit(tmp_path / "checkpoint-5")
    with pytest.raises(sealrun.SealrunError, match="restart=True"):
        finish(tmp_path, save_total_limit=1)
    trainer = sealed(tmp_path, seal={"restart": True}, save_total_limit=2)
    trainer.train()
    assert (weights(trainer), steps(tmp_path), trainer.args.save_total_limit) == (plain, [8, 9], 2)
    assert sealrun.verify(tmp_path / "_sealed")["ok"]


BEST = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True, "learning_rate": 0.1}


@pytest.mark.parametrize("strategy", ["steps", "best"])
def test_the_best_checkpoint_outlives_the_limit_and_becomes_the_model(tmp_path, strategy):
    keys = BEST | {"save_strategy": strategy, "save_total_limit": 1, "metric_for_best_model": "loss"}
    pause(tmp_path, 7, **keys)
    trainer = sealed(tmp_path, **keys)
    trainer.train()
    curve = {line["step"]: line["eval_loss"] for line in trainer.state.log_history if "eval_loss" in line}
    best = min(curve, key=curve.get)
    assert best < 7 and steps(tmp_path) == [best, 9] and result(tmp_path)["model_step"] == best
    assert trainer.evaluate()["eval_loss"] == curve[best] == result(tmp_path)["metrics"]["eval_loss"]
    assert Path(trainer.state.best_model_checkpoint).samefile(tmp_path / f"checkpoint-{best}")


def test_a_damaged_best_checkpoint_is_not_loaded(tmp_path):
    pause(tmp_path, 8, **BEST)
    best = result(tmp_path)["best"]["step"]
    tear(tmp_path / f"checkpoint-{best}")
    finish(tmp_path, **BEST)
    assert result(tmp_path)["model_step"] != best and not result(tmp_path)["same_bits"]


@pytest.mark.parametrize("early", [False, True])
def test_a_run_that_broke_off_after_its_last_checkpoint_trains_no_further(tmp_path, early):
    class Crash(transformers.TrainerCallback):
        def on_train_end(self, *arguments, **others):
            raise MemoryError("the script's own")

    keys, stop = BEST | {"max_steps": 8}, lambda: [transformers.EarlyStoppingCallback(1)] * early
    unbroken = finish(tmp_path / "unbroken", *stop(), **keys)
    assert (result(tmp_path / "unbroken")["steps"] < 8) == early
    with pytest.raises(MemoryError):
        finish(tmp_path / "broken", Crash(), *stop(), **keys)
    assert result(tmp_path / "broken")["status"] == "failed" and "script's own" in result(tmp_path / "broken")["error"]
    assert finish(tmp_path / "broken", *stop(), **keys) == unbroken
    assert result(tmp_path / "broken")["steps"] == result(tmp_path / "unbroken")["steps"]
    assert sealrun.verify(tmp_path / "broken/_sealed")["ok"]


def test_other_settings_or_rows_are_refused_and_other_logging_is_not(tmp_path, plain):
    pause(tmp_path, 1)
    with pytest.raises(sealrun.InputError, match=r"learning_rate: 0\.02 -> 0\.03"):
        finish(tmp_path, learning_rate=0.03)
    with pytest.raises(sealrun.InputError, match=r"dataset\.sha256"):
        finish(tmp_path, dataset=rows(start=1))
    recut = rows(20).select(range(10)).map(lambda row: row, writer_batch_size=3)
    assert finish(tmp_path, dataset=recut, save_strategy="no", logging_steps=5, run_name="other") == plain


def test_another_base_under_the_adapter_is_refused(tmp_path):
    pause(tmp_path, 1, lora=True)
    trainer = sealed(tmp_path, lora=True)
    trainer.model.get_base_model().model.norm.weight.data += 0.01
    with pytest.raises(sealrun.InputError, match="under the adapter has other weights"):
        trainer.train()
    finish(tmp_path, lora=True)
    assert result(tmp_path)["same_bits"]


def test_weights_that_the_trainer_fails_to_restore_stop_the_resume(tmp_path):
    def with_a_layer_that_peft_does_not_save(*callbacks):
        trainer = sealed(tmp_path, *callbacks, lora=True)
        trainer.model.get_base_model().model.norm.requires_grad_(True)
        return trainer

    with pytest.raises(SystemExit):
        with_a_layer_that_peft_does_not_save(After(1)).train()
    with pytest.raises(sealrun.SealrunError, match=r"did not restore .*model\.norm\.weight"):
        with_a_layer_that_peft_does_not_save().train()


def test_checkpoints_and_links_of_the_users_own_are_neither_moved_nor_overwritten(tmp_path, plain):
    pause(tmp_path, 2, save_total_limit=1)
    mine = [tmp_path / name / "notes.txt" for name in ("checkpoint-1", "checkpoint-2", "checkpoint-4")]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    mine = [path.resolve() for path in mine]
    (tmp_path / "checkpoint-best").symlink_to("on-another-disk")
    assert finish(tmp_path, save_total_limit=1) == plain and sealrun.verify(tmp_path / "_sealed")["ok"]
    assert [list(path.parent.iterdir()) for path in mine] == [[path] for path in mine]
    assert (tmp_path / "checkpoint-best").is_symlink() and not list(tmp_path.rglob("*.partial*"))


def test_a_save_that_wakes_up_in_another_run_writes_nothing_there(tmp_path):
    output, before = tmp_path / "out", {}
    finish(tmp_path / "other", max_steps=2)
    trainer = sealed(output)

    def suspended(*arguments, save=trainer._save_optimizer_and_scheduler):
        shutil.rmtree(output)
        before.update(contents((tmp_path / "other").rename(output)))
        save(*arguments)

    trainer._save_optimizer_and_scheduler = suspended
    with pytest.raises(sealrun.SealrunError, match="moved or replaced"):
        trainer.train()
    assert contents(output) == before


@pytest.mark.parametrize("part", ["weight", "exp_avg_sq"])
def test_a_state_that_is_not_finite_is_not_sealed_and_prunes_nothing(tmp_path, part):
    def overflow():
        weight = trainer.model.model.norm.weight
        (weight.data if part == "weight" else trainer.optimizer.state[weight][part])[0] = torch.inf

    trainer = sealed(tmp_path, After(4, overflow), save_total_limit=1)
    with pytest.raises(sealrun.SealrunError, match=f"After update 4, .*{part}"):
        trainer.train()
    assert steps(tmp_path) == [2] and result(tmp_path)["diverged"]


def test_a_token_among_the_arguments_is_not_recorded(tmp_path):
    trainer = sealed(tmp_path)
    trainer.args.lr_scheduler_kwargs = {"token": "dummy-secret", "kept": 1}
    assert script_plan(trainer)["definition"]["training"]["lr_scheduler_kwargs"] == {"kept": 1}


def test_what_cannot_be_sealed_is_refused_and_nothing_is_moved(tmp_path):
    with pytest.raises(sealrun.InputError, match="needs the trainer"):
        sealrun.SealCallback()
    with pytest.raises(sealrun.InputError, match="save_only_model"):
        finish(tmp_path, save_only_model=True)
    with pytest.raises(sealrun.InputError, match="no seal"):
        sealed(tmp_path / "new").train(resume_from_checkpoint=str(tmp_path / "checkpoint-7"))
    (tmp_path / "checkpoint-7").mkdir()
    with pytest.raises(sealrun.InputError, match="checkpoint-7, which was written without SealCallback"):
        finish(tmp_path)
    assert (tmp_path / "checkpoint-7").is_dir() and not (tmp_path / "_sealed").exists()


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2"])
def test_a_signal_from_outside_seals_and_exits_75(tmp_path, name):
    gate, output = tmp_path / "gate", tmp_path / "out"
    script = Command(output, json.dumps({"wait": str(gate)}), **SCRIPT).wait_until(gate.exists)
    script.send(getattr(signal, name))
    gate.unlink()
    assert script.wait().status == 75 and "Traceback" not in script.stderr and "weights" not in script.stdout
    assert (result(output)["reason"], steps(output)) == (name, [1])


def test_a_kill_during_the_trainers_save_costs_only_steps(tmp_path, plain):
    assert Command(tmp_path, '{"kill": true}', **SCRIPT).wait().status == -signal.SIGKILL
    assert command("status", tmp_path / "_sealed", "--json").json["status"] == "interrupted"
    assert finish(tmp_path) == plain
    assert [path.read_bytes() for path in tmp_path.glob("_sealed/quarantine/*/checkpoint-4/optimizer.pt")] == [b"PK"]


@pytest.mark.slow
def test_a_signal_to_one_rank_pauses_all_and_they_resume_to_the_same_weights(tmp_path):
    keys = {"gradient_accumulation_steps": 1, "save_total_limit": 2}
    on_ranks(2, tmp_path / "unbroken", json.dumps(keys), **SCRIPT)
    output, gates = tmp_path / "broken", [tmp_path / "gate0", tmp_path / "gate1"]
    ranks = start_ranks(2, output, json.dumps(keys | {"wait": str(tmp_path / "gate")}), **SCRIPT)
    ranks[1].wait_until(lambda: all(gate.exists() for gate in gates)).send(signal.SIGTERM)
    for gate in gates:
        gate.unlink()
    assert [rank.wait().status for rank in ranks] == [75, 75], ranks[0].stderr
    assert {"rng_state_0.pth", "rng_state_1.pth"} < set(
        json.loads((output / "checkpoint-1/seal.json").read_text())["files"]
    )
    on_ranks(2, output, json.dumps(keys), **SCRIPT)
    assert result(output)["weights_sha256"] == result(tmp_path / "unbroken")["weights_sha256"]
    assert steps(output) == [8, 9] and sealrun.verify(output / "_sealed")["ok"]


def test_the_example_trains_with_trl_and_is_finished_the_second_time(tmp_path, monkeypatch, capsys):
    example = Path(__file__).parents[2] / "examples/callback/train.py"
    monkeypatch.setattr(sys, "argv", ["", f"--model={shared_tiny_model()}", f"--output={tmp_path}", "--steps=2"])
    for _ in range(2):
        runpy.run_path(str(example), run_name="__main__")
    assert "already finished" in capsys.readouterr().err and sealrun.verify(tmp_path / "_sealed")["finished"]
    assert (tmp_path / "records.txt").read_text().count("step 1:") == 1
    saved = [(folder / "adapter_model.safetensors").read_bytes() for folder in (tmp_path, tmp_path / "_sealed/model")]
    assert saved[0] == saved[1]


def test_what_needs_a_recipe_says_where_the_scripts_model_is(tmp_path):
    sealrun.SealCallback(trainer := make_trainer(tmp_path / "out", max_steps=1))
    trainer.train()
    run = tmp_path / "out/_sealed"
    for attempt in (lambda: sealrun.export(run, tmp_path / "export"), lambda: sealrun.train(run)):
        with pytest.raises(sealrun.InputError, match=f"run the script again. Its finished model is {run}/model"):
            attempt()
    assert weights(trainer) == weights(SimpleNamespace(model=type(trainer.model).from_pretrained(run / "model")))
