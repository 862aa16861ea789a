import json
import statistics

import pytest
import torch
from support import in_process
from support.processes import sealrun as command
from support.recipes import LETTERS, grpo_recipe, read_lines, training_lines, write_rows
from support.steppers import events
from support.tiny import save_tiny_model

import sealrun
from sealrun.operations import planning, training
from sealrun.runs.interfaces import say_nothing
from sealrun.training.objectives.rollouts import advantages
from sealrun.training.stepper import Training
from sealrun.training.workers import Workers


def run(recipe, **options):
    return training.train(planning.plan(recipe), **options)


def test_held_out_reward_rises_by_more_than_its_interval(tmp_path):
    dev = write_rows(tmp_path / "dev.jsonl", [{"prompt": f"say {n}", "number": n} for n in range(40, 70)])
    steps = {"max_steps": 20, "global_batch_size": 16, "num_generations": 8, "learning_rate": 0.02}
    recipe = grpo_recipe(tmp_path, lora=None, training=steps, evaluation={"dataset": "dev.jsonl"})
    result = run(recipe)
    base = sealrun.plan(recipe)["model"]["weights"]["name"]
    options = {"scorer": f"{tmp_path}/run.py:reward", "max_new_tokens": 6}
    before, after = (sealrun.evaluate(model, dev, **options) for model in (base, tmp_path / "run"))
    assert after["score"] == pytest.approx(result["metrics"]["eval_score"])
    assert after["interval"][0] > before["interval"][1]


@pytest.mark.parametrize("lora", [{"r": 4, "dropout": 0.2}, None])
def test_a_resumed_run_has_the_same_rollouts_and_weights(tmp_path, lora):
    keys = {"lora": lora, "training": {"beta": 0.1, "temperature": 0.8}}
    unbroken = run(grpo_recipe(tmp_path, "unbroken", **keys))
    run(grpo_recipe(tmp_path, **keys), pause_after=2)
    assert run(tmp_path / "run.json")["weights_sha256"] == unbroken["weights_sha256"]
    assert (tmp_path / "run/rollouts.jsonl").read_bytes() == (tmp_path / "unbroken/rollouts.jsonl").read_bytes()
    assert len(read_lines(tmp_path / "run/rollouts.jsonl")) == 32
    assert training_lines(tmp_path / "run")[-1]["kl"] > 0

    log = tmp_path / "run/rollouts.jsonl"
    log.write_text(log.read_text().replace('"sample": 0', '"sample": 9', 1).replace('"sample":0', '"sample":9', 1))
    assert [problem["path"] for problem in sealrun.verify(tmp_path / "run")["problems"]] == ["rollouts.jsonl"]


def test_a_row_that_comes_twice_in_one_update_is_sampled_afresh(tmp_path):
    run(grpo_recipe(tmp_path, rows=[{"prompt": "say", "number": 0}], training={"max_steps": 1}))
    assert len({tuple(line["completion_ids"]) for line in read_lines(tmp_path / "run/rollouts.jsonl")}) == 8


def test_an_unscored_completion_leaves_the_baseline():
    spread = statistics.stdev([1.0, 3.0]) + 1e-4
    assert advantages([[1.0, None, 3.0]], "group") == [[-1 / spread, 0.0, 1 / spread]]
    assert advantages([[0.1, 0.1, 0.1], [None, 5.0, None]], "group") == [[0.0] * 3] * 2


def first_gradient_norm(folder, name, reward, **steps):
    steps = {"max_steps": 1, "global_batch_size": 24} | steps
    run(grpo_recipe(folder, name, reward, training=steps))
    return training_lines(folder / name)[0]["grad_norm"]


def test_unscored_completions_leave_the_denominator_and_groups_with_no_advantage_stay_in_it(tmp_path):
    level = first_gradient_norm(tmp_path, "level", f"({LETTERS}) if n < 2 else 1.0", loss_type="dr_grpo")
    unscored = first_gradient_norm(tmp_path, "unscored", f"({LETTERS}) if n < 2 else None", loss_type="dr_grpo")
    assert level > 0 and unscored == pytest.approx(3 * level, rel=1e-5)
    assert training_lines(tmp_path / "unscored")[0]["unscored_share"] == pytest.approx(2 / 3)
    assert training_lines(tmp_path / "level")[0]["no_signal_share"] == pytest.approx(2 / 3)


def test_cut_off_completions_leave_the_loss_and_its_denominator_together(tmp_path):
    steps = {"max_completion_length": 150, "mask_truncated_completions": True, "global_batch_size": 12}
    first_gradient_norm(tmp_path, "run", "len(ids) + sum(ids) % 7", **steps)
    [line], rollouts = training_lines(tmp_path / "run"), read_lines(tmp_path / "run/rollouts.jsonl")
    kept = [rollout for rollout in rollouts if rollout["finished"]]
    assert 0 < len(kept) < 12 and line["cut_off_share"] == pytest.approx(1 - len(kept) / 12)
    lengths = [len(rollout["completion_ids"]) for rollout in kept]
    expected = -sum(rollout["advantage"] * length for rollout, length in zip(kept, lengths, strict=True)) / sum(lengths)
    assert line["loss"] == pytest.approx(expected, rel=1e-5)


def test_a_run_with_no_signal_says_so_and_makes_no_backward_pass(tmp_path, monkeypatch):
    monkeypatch.setattr("sealrun.compute.probe._check_path", lambda *_: None)
    monkeypatch.setattr("torch.autograd.backward", lambda *_, **__: pytest.fail("a backward pass was made"))
    result = run(grpo_recipe(tmp_path, reward="0.1"))
    assert result["updates_with_signal"] == 0 and result["weights_sha256"] == result["initial_weights_sha256"]
    assert {line["no_signal_share"] for line in training_lines(tmp_path / "run")} == {1}
    assert "no_signal" in [event["kind"] for event in read_lines(tmp_path / "run/events.jsonl")]


def test_several_rewards_are_weighted_and_logged_each(tmp_path):
    (tmp_path / "half.py").write_text("def half(number): return [None if n % 2 else 1.0 for n in number]")
    rewards = [{"name": "run.py:reward", "weight": 2.0}, {"name": "half.py:half", "weight": -0.5}]
    run(grpo_recipe(tmp_path, rewards=rewards))
    rollouts = read_lines(tmp_path / "run/rollouts.jsonl")
    assert {rollout["rewards"][1] for rollout in rollouts} == {None, 1.0}
    assert all(n["reward"] == pytest.approx(2 * n["rewards"][0] - 0.5 * (n["rewards"][1] or 0)) for n in rollouts)


WATCHING = """
def reward(number, trainer_state, log_metric, log_extra):
    log_metric("number", sum(number) / len(number))
    log_metric("loss", trainer_state.max_steps)
    log_extra("done", [trainer_state.global_step] * len(number))
    return [trainer_state.global_step / trainer_state.max_steps] * len(number)
"""


@pytest.mark.parametrize(
    ("engine", "workers"), [("sealrun", 1), ("trl", 1), pytest.param("sealrun", 2, marks=pytest.mark.slow)]
)
def test_a_reward_sees_the_trainers_state_and_logs_and_a_rollout_names_its_row(tmp_path, engine, workers):
    (tmp_path / "watch.py").write_text(WATCHING)
    keys = {
        "rewards": ["watch.py:reward"],
        "evaluation": {"split": 0.34},
        "training": {"max_steps": 2, "use_cpu": True},
    }
    recipe = grpo_recipe(tmp_path, runtime={"engine": engine}, **keys)
    if workers == 1:
        run(recipe, pause_after=1)
    metrics = run(recipe, workers=workers)["metrics"]
    assert (metrics["eval_score"], metrics["eval_logged_loss"]) == (1, 2)

    rollouts = read_lines(tmp_path / "run/rollouts.jsonl")
    assert all(line["extra"] == {"done": line["step"] - 1} for line in rollouts)
    for step, line in enumerate(training_lines(tmp_path / "run"), 1):
        numbers = [
            int(each["place"].removeprefix("train.jsonl, line ")) - 1 for each in rollouts if each["step"] == step
        ]
        assert (line["reward"], line["logged_loss"], line["loss"]) == ((step - 1) / 2, 2, 0)
        assert line["number"] == statistics.fmean(numbers)

    found = sealrun.evaluate(
        tmp_path / "run", tmp_path / "train.jsonl", scorer=f"{tmp_path}/watch.py:reward", max_new_tokens=1
    )
    assert (found["score"], found["logged"]["number"], found["results"][0]["extra"]) == (1, 2.5, {"done": 1})


def test_a_run_whose_rollouts_name_no_place_still_replays(tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr("sealrun.training.objectives.rollouts.Rollout.line", lambda rollout: {"row": rollout.row})
        run(grpo_recipe(tmp_path, training={"max_steps": 1}))
    assert sealrun.verify(tmp_path / "run", replay=True)["replay"]["ok"]


def test_a_reward_of_nan_stops_the_run_naming_the_row(tmp_path):
    with pytest.raises(sealrun.SealrunError, match=r"train\.jsonl, line 4: .* returned nan"):
        run(grpo_recipe(tmp_path, reward="float('nan') if n == 3 else 0.0"))


def test_a_reward_that_raises_stops_the_run_resumably_naming_the_row(tmp_path):
    service, steps = tmp_path / "service", {"global_batch_size": 4, "max_steps": 6}
    reward = f"({LETTERS}) + (n == 3 and len(open({str(service)!r}).read()))"
    with pytest.raises(sealrun.SealrunError, match=r"train\.jsonl, line 4: .*FileNotFoundError"):
        run(grpo_recipe(tmp_path, reward=reward, training=steps))
    failed = json.loads((tmp_path / "run/result.json").read_text())
    assert failed["status"] == "failed" and failed["sealed_step"] == failed["steps"] > 0
    service.touch()
    unbroken = run(grpo_recipe(tmp_path, "unbroken", reward=reward, training=steps))
    assert run(tmp_path / "run.json")["weights_sha256"] == unbroken["weights_sha256"]


def test_rollouts_from_prepacked_weights_resume_to_the_same_bits(tmp_path):
    """The model is wide enough, and the completions long enough, for a CPU to prepack."""
    model = str(save_tiny_model(tmp_path / "wide", hidden_size=256, intermediate_size=256))
    keys = {"model": model, "training": {"max_completion_length": 24}}
    unbroken = sealrun.train(grpo_recipe(tmp_path, "unbroken", **keys))
    training.train(planning.plan(recipe := grpo_recipe(tmp_path, **keys)), pause_after=2)
    resumed = command("train", recipe, "--json").json
    assert resumed["weights_sha256"] == unbroken["weights_sha256"] != unbroken["initial_weights_sha256"]
    assert read_lines(tmp_path / "run/rollouts.jsonl") == read_lines(tmp_path / "unbroken/rollouts.jsonl")


@pytest.mark.parametrize(
    ("keys", "times"),
    [
        ({}, 1),
        ({"training": {"gradient_checkpointing": True}}, 1),
        ({"lora": {"r": 4, "dropout": 0.1}}, 2),
        ({"runtime": {"max_tokens_per_pass": 150}}, 2),
    ],
)
def test_a_prompt_is_computed_once_unless_there_is_dropout_or_no_room(tmp_path, keys, times):
    rows = [{"prompt": letter * 100, "number": 0} for letter in "ab"]
    plan = planning.plan(grpo_recipe(tmp_path, rows=rows, reward="sum(ids) % 7", **keys))
    stepper, computed = Training(plan, Workers(torch.device("cpu")), None, say_nothing), []
    embeddings = stepper.objective.module.model.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, ids, __: computed.append(ids[0].numel()))
    stepper.advance(1)
    assert 220 * times < sum(computed) < 220 * times + 180


def test_training_on_the_prompts_that_were_sampled_from_gives_the_same_updates(tmp_path, monkeypatch):
    keys = {"rows": [{"prompt": "say" + " so" * n, "number": n} for n in range(6)], "training": {"beta": 0.1}}
    run(grpo_recipe(tmp_path, **keys))
    monkeypatch.setattr("sealrun.training.prefills.prefill", lambda *_: None)
    run(grpo_recipe(tmp_path, "twice", **keys))
    once, twice = ([line["grad_norm"] for line in training_lines(tmp_path / name)] for name in ("run", "twice"))
    assert all(once) and once == pytest.approx(twice, rel=1e-4)


def test_progress_shows_the_reward_and_each_reward_has_its_own_mean(tmp_path):
    (tmp_path / "other.py").write_text("def reward(completions, **rest):\n    return [None] + [3.0] * 7\n")
    recipe = grpo_recipe(tmp_path, rewards=["run.py:reward", {"name": "other.py:reward", "weight": 0.0}])
    shown = in_process.command("train", recipe).stderr
    lines = training_lines(tmp_path / "run")
    assert f"reward {lines[-1]['reward']:.4f}" in shown and "loss" not in shown
    assert all((line["rewards/reward"], line["rewards/reward_2"]) == (line["reward"], 3.0) for line in lines)
    (told,) = events(tmp_path / "run", "cut_off")
    assert told["step"] == 1 and "of 16 completions so far were cut off at 6 tokens" in shown
