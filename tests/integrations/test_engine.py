import json
import signal
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from support import processes
from support.agents import agent_recipe
from support.in_process import command
from support.recipes import read_lines, sums, training_lines, write_recipe, write_rows
from support.tiny import save_tiny_model
from transformers import AutoModelForCausalLM

import sealrun
from sealrun.compute.generation import Completion, generate
from sealrun.episodes import playing
from sealrun.operations import planning, training
from sealrun.plans import engines, environment

TRL = {"engine": "trl"}
REWARD = """
def level(completion_ids, **others):
    return [None if ids[0] % 5 == 0 else sum(ids) % 7 for ids in completion_ids]
"""


def run(recipe, **options):
    return training.train(planning.plan(recipe), **options)


def grpo_keys(folder, **changes):
    (folder / "reward.py").write_text(REWARD)
    settings = {"max_steps": None, "num_train_epochs": 1, "global_batch_size": 6, "num_generations": 3}
    settings |= {"max_completion_length": 5, "beta": 0.2, "temperature": 0.8}
    return {"method": "grpo", "rows": sums(5), "rewards": ["reward.py:level"], "training": settings | changes}


def assert_alike(ours, theirs):
    """Two runs' folders hold the same metrics and weights, to rounding error."""
    for one, other in zip(read_lines(ours / "metrics.jsonl"), read_lines(theirs / "metrics.jsonl"), strict=True):
        assert other.pop("stage") == one.pop("stage")
        assert other == pytest.approx(one, rel=2e-4, abs=1e-6)
    models = [load_file(next(folder.glob("model/*.safetensors"))) for folder in (ours, theirs)]
    torch.testing.assert_close(*models, atol=2e-4, rtol=0)


def ladder_keys(folder):
    """Short last batches, dropped rows that leave an update empty, a conversation of two turns, and evaluation."""
    turns = [{"role": role, "content": role[:3]} for role in ["user", "assistant"] * 2]
    write_rows(folder / "long.jsonl", [*sums(1), *({"prompt": str(n), "completion": "x" * 200} for n in range(4))])
    write_rows(folder / "talk.jsonl", [{"messages": turns}])
    write_rows(folder / "dev.jsonl", sums(2, start=50))
    settings = {"max_steps": None, "max_length": 99, "warmup_steps": 1, "min_lr_rate": 0.2, "weight_decay": 0.3}
    return {
        "dataset": None,
        "stages": [{"name": name, "dataset": f"{name}.jsonl", "epochs": 1} for name in ("train", "long", "talk")],
        "training": settings | {"adam_epsilon": 1e-5, "use_cpu": True},
        "data": {"overlong": "drop"},
        "evaluation": {"dataset": "dev.jsonl", "scorer": "exact", "max_new_tokens": 3, "every_steps": 2},
    }


@pytest.mark.parametrize("lora", [{"r": 4}, None], ids=["lora", "all_weights"])
def test_trl_runs_the_same_sft_plan_into_the_same_kind_of_folder(tmp_path, lora):
    keys = ladder_keys(tmp_path) | {"lora": lora}
    ours = run(write_recipe(tmp_path, "ours", **keys))
    theirs = command("train", write_recipe(tmp_path, runtime=TRL | {"max_examples_per_pass": 3}, **keys), "--json").json
    assert_alike(tmp_path / "ours", tmp_path / "run")
    assert theirs.keys() == ours.keys() and theirs["plan_id"] != ours["plan_id"]
    for key in ("status", "steps", "tokens", "initial_weights_sha256", "trained_parameters", "dropped_rows"):
        assert theirs[key] == ours[key]
    for pattern in ("*", "model/*", "checkpoints/*"):
        listings = [sorted(path.name for path in (tmp_path / name).glob(pattern)) for name in ("ours", "run")]
        assert listings[0] == listings[1]
    assert (tmp_path / "run/checkpoints/step-00000006/optimizer.pt").is_file()
    assert sealrun.verify(tmp_path / "run")["ok"]
    sealrun.export(tmp_path / "run", tmp_path / "merged", merge=True)


def by_prompt(objective, prompts, seeds):
    """Completions of several lengths, some cut off, that do not depend on how workers share them."""
    bodies = [[3 + seed // 7**place % 250 for place in range(1 + seed % 5)] for seed in seeds]
    return [Completion(ids, False) if len(ids) == 5 else Completion([*ids, 2], True) for ids in bodies]


@pytest.mark.parametrize(("loss_type", "lora"), [("grpo", {"r": 4}), ("dapo", None), ("dr_grpo", {"r": 4})])
def test_on_the_same_rollouts_both_engines_take_the_same_grpo_updates(tmp_path, monkeypatch, loss_type, lora):
    monkeypatch.setattr("sealrun.training.objectives.rollouts.Rollouts._sample", by_prompt)
    monkeypatch.setattr("sealrun.integrations.trainers.PlannedGrpo.complete", by_prompt)
    keys = grpo_keys(tmp_path, loss_type=loss_type, mask_truncated_completions=True, adam_epsilon=1e-5) | {"lora": lora}
    run(write_recipe(tmp_path, "ours", **keys))
    run(write_recipe(tmp_path, runtime=TRL | {"max_examples_per_pass": 4}, **keys))
    lines = training_lines(tmp_path / "run")
    assert all(any(line[key] for line in lines) for key in ("unscored_share", "cut_off_share", "kl", "grad_norm"))
    assert_alike(tmp_path / "ours", tmp_path / "run")
    assert read_lines(tmp_path / "run/rollouts.jsonl") == read_lines(tmp_path / "ours/rollouts.jsonl")


@pytest.mark.parametrize("method", ["sft", "grpo"])
def test_a_restart_at_every_step_and_a_damaged_pickle_give_the_same_bits(tmp_path, method):
    keys = grpo_keys(tmp_path) if method == "grpo" else {"training": {"max_steps": 3, "gradient_checkpointing": True}}
    keys |= {"lora": {"r": 4, "dropout": 0.3}, "runtime": TRL}
    unbroken = run(write_recipe(tmp_path, "unbroken", **keys))
    recipe = write_recipe(tmp_path, **keys)
    for step in (1, 2):
        assert run(recipe, pause_after=step)["sealed_step"] == step
    (tmp_path / "run/checkpoints/step-00000002/optimizer.pt").write_bytes(b"PK")
    result = run(recipe)
    assert result["weights_sha256"] == unbroken["weights_sha256"] != unbroken["initial_weights_sha256"]
    for log in ["metrics.jsonl", *["rollouts.jsonl"] * (method == "grpo")]:
        assert (tmp_path / "run" / log).read_bytes() == (tmp_path / "unbroken" / log).read_bytes()
    assert result["same_bits"] and list(tmp_path.glob("run/quarantine/*/checkpoints/step-00000002"))
    AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run/model")


def test_a_model_whose_files_name_its_weights_otherwise_resumes_too(tmp_path, monkeypatch):
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_local_experts": 3}
    monkeypatch.setitem(sys.modules["support.tiny"].FAMILIES, "mixtral", shape | {"num_attention_heads": 8})
    keys = {"model": str(save_tiny_model(tmp_path / "base", "mixtral")), "lora": None, "runtime": TRL}
    unbroken = run(write_recipe(tmp_path, "unbroken", **keys))
    run(write_recipe(tmp_path, **keys), pause_after=2)
    assert run(write_recipe(tmp_path, **keys))["weights_sha256"] == unbroken["weights_sha256"]
    folders = ("run/model", "run/checkpoints/step-00000004")
    torch.testing.assert_close(*(AutoModelForCausalLM.from_pretrained(tmp_path / f).state_dict() for f in folders))


def test_the_best_checkpoint_can_be_the_final_model(tmp_path):
    write_rows(tmp_path / "dev.jsonl", [{"prompt": "a", "completion": "other words"}])
    keys = {"evaluation": {"dataset": "dev.jsonl", "every_steps": 1, "final_model": "best"}, "lora": None}
    result = run(write_recipe(tmp_path, runtime=TRL, training={"learning_rate": 0.1}, **keys))
    assert result["model_step"] == result["best"]["step"] < 4 and result["metrics"] == result["best"]["metrics"]
    best = tmp_path / f"run/checkpoints/step-{result['model_step']:08}"
    models = [load_file(folder / "model.safetensors") for folder in (best, tmp_path / "run/model")]
    torch.testing.assert_close(*models, atol=0, rtol=0)


def test_a_run_that_diverges_or_whose_reward_raises_fails_with_the_cause(tmp_path):
    steps = {"learning_rate": 1e30, "max_steps": 9}
    failed = command("train", write_recipe(tmp_path, lora=None, training=steps, runtime=TRL), status=1)
    assert "not finite" in failed.stderr and json.loads((tmp_path / "run/result.json").read_text())["diverged"]
    keys = grpo_keys(tmp_path)
    (tmp_path / "reward.py").write_text("def level(**others):\n    raise KeyError('k')")
    failed = command("train", write_recipe(tmp_path, "other", runtime=TRL, **keys), status=1)
    assert "train.jsonl, line" in failed.stderr and "KeyError" in failed.stderr


def test_a_signal_pauses_the_command_and_it_sends_no_telemetry(tmp_path, monkeypatch):
    recipe = write_recipe(tmp_path, training={"max_steps": 10_000}, runtime=TRL)
    started = processes.Command("train", recipe, "--json").wait_until((tmp_path / "run/metrics.jsonl").exists)
    started.send(signal.SIGTERM)
    assert started.wait().status == 75 and started.json["reason"] == "SIGTERM" and "Warning" not in started.stderr
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setattr("trl.trainer.base_trainer.send_telemetry", lambda **_: pytest.fail("TRL reported the run"))
    assert run(recipe, pause_after=started.json["steps"] + 1)["steps"] == started.json["steps"] + 1


@pytest.mark.slow
def test_kills_during_saves_leave_the_same_weights_and_rollouts(tmp_path):
    keys = grpo_keys(tmp_path, num_train_epochs=3) | {"runtime": TRL, "checkpoint": {"every_steps": 1}}
    unbroken = run(write_recipe(tmp_path, "unbroken", **keys))
    recipe = write_recipe(tmp_path, **keys)
    for step in (2, 5):
        started = processes.Command("train", recipe)
        started.wait_until(lambda step=step: any(tmp_path.glob(f"run/.trainer.*.partial/checkpoint-{step}")))
        started.send(signal.SIGKILL)
        assert started.wait().status == -signal.SIGKILL
    assert run(recipe)["weights_sha256"] == unbroken["weights_sha256"]
    assert (tmp_path / "run/rollouts.jsonl").read_bytes() == (tmp_path / "unbroken/rollouts.jsonl").read_bytes()
    assert sealrun.verify(tmp_path / "run")["ok"]


def test_a_smoke_run_pauses_and_resumes_on_trl(tmp_path):
    assert command("train", write_recipe(tmp_path, runtime=TRL), "--smoke", "--json").json["status"] == "completed"


@pytest.mark.slow
def test_three_workers_train_as_one_does_and_resume_to_the_same_bits(tmp_path):
    keys = ladder_keys(tmp_path) | {"lora": None}
    run(write_recipe(tmp_path, "ours", **keys))
    recipe = write_recipe(tmp_path, runtime=TRL | {"max_examples_per_pass": 1}, **keys)
    unbroken = processes.on_ranks(3, "train", recipe, "--json").json
    assert_alike(tmp_path / "ours", tmp_path / "run")
    (tmp_path / "run/result.json").unlink()
    for step in (5, 6):
        (tmp_path / f"run/checkpoints/step-{step:08}/rng_state_2.pth").unlink()
    assert processes.on_ranks(3, "train", recipe, "--json").json["weights_sha256"] == unbroken["weights_sha256"]


@pytest.mark.slow
def test_grpo_on_two_workers_takes_the_updates_of_one_on_its_rollouts(tmp_path, monkeypatch):
    keys = grpo_keys(tmp_path, loss_type="grpo", adam_epsilon=1e-5, use_cpu=True)
    assert run(write_recipe(tmp_path, runtime=TRL, **keys), workers=2)["status"] == "completed"
    drawn = iter(read_lines(tmp_path / "run/rollouts.jsonl"))

    def as_drawn(objective, prompts, seeds):
        return [Completion(line["completion_ids"], line["finished"]) for _, line in zip(prompts, drawn, strict=False)]

    monkeypatch.setattr("sealrun.training.objectives.rollouts.Rollouts._sample", as_drawn)
    run(write_recipe(tmp_path, "ours", **keys))
    assert_alike(tmp_path / "ours", tmp_path / "run")


def test_planning_names_all_that_trl_lacks_and_imports_no_torch(tmp_path):
    keys = {"training": {"parameter_groups": {"mlp": {"learning_rate": 1.0}}}, "lora": {"target_modules": ["lm_head"]}}
    recipe = write_recipe(tmp_path, runtime=TRL | {"parallelism": "fsdp", "gradient_dtype": "bfloat16"}, **keys)
    message = command("plan", recipe, status=2).stderr
    assert all(name in message for name in ("parameter_groups", "lm_head", "parallelism", "gradient_dtype"))
    pretrain = write_recipe(tmp_path, method="pretrain", lora=None, runtime=TRL)
    assert "method pretrain" in command("plan", pretrain, status=2).stderr
    check = "import sealrun, sys; sealrun.plan(sys.argv[1]); assert not {'torch', 'trl'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check, write_recipe(tmp_path, runtime=TRL)], check=True)


def test_untested_or_missing_libraries_are_refused_by_name(tmp_path, monkeypatch):
    recipe, found, real = write_recipe(tmp_path, runtime=TRL), {}, environment.installed_version
    plan = planning.plan(recipe)
    monkeypatch.setattr(environment, "installed_version", lambda name: found.get(name) or real(name))
    found.update(trl="1.200.0", peft="0.21.3")
    with pytest.raises(sealrun.InputError, match=r"trl 1\.20 \(found: 1\.200\.0\), peft 0\.22 \(found: 0\.21\.3\)"):
        training.train(plan, allow_environment_change=True)
    found.update(trl="not installed")
    assert 'pip install ".[trl]"' in command("train", recipe, status=2).stderr
    assert not (tmp_path / "run").exists()


def test_the_extra_installs_the_tested_versions():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert set(project["optional-dependencies"]["trl"]) == {f"{name}=={v}.*" for name, v in engines.TESTED.items()}


@pytest.mark.parametrize("engine", ["sealrun", "trl"])
def test_a_recipe_pins_libraries_for_either_engine(tmp_path, engine):
    def pinned(version):
        runtime = {"engine": engine, "libraries": {"torch": version}}
        return write_recipe(tmp_path, training={"max_steps": 1}, runtime=runtime)

    assert f"torch 1.4 (found: {metadata.version('torch')})" in command("train", pinned("1.4"), status=2).stderr
    assert not (tmp_path / "run").exists()
    assert run(pinned(".".join(torch.__version__.split(".")[:2])))["status"] == "completed"


def test_episodes_and_the_other_settings_of_the_loss_give_the_same_updates_on_both_engines(tmp_path, monkeypatch):
    drawn, steps = [], {"max_steps": 2, "beta": 0.2, "scale_rewards": "batch", "use_bias_correction_kl": False}
    with monkeypatch.context() as patch:
        patch.setattr(playing, "generate", lambda *a, **k: drawn.append(generate(*a, **k)) or drawn[-1])
        run(agent_recipe(tmp_path, "ours", training=steps))
    with monkeypatch.context() as patch:
        patch.setattr("sealrun.integrations.trainers.PlannedGrpo.complete", lambda *_: drawn.pop(0))
        run(agent_recipe(tmp_path, "theirs", training=steps, runtime=TRL))
    assert_alike(tmp_path / "ours", tmp_path / "theirs")
    run(agent_recipe(tmp_path, training={"max_steps": 1}, runtime=TRL))
    assert training_lines(tmp_path / "run")[0]["tools/call_frequency"] > 0
    with pytest.raises(sealrun.InputError, match=r"cannot run training\.top_p"):
        planning.plan(agent_recipe(tmp_path, "cut", training={"min_p": 0.1}, runtime=TRL))
