"""Our maths against TRL's own trainers, unchanged. These run on CUDA where there is a device."""

import copy
import random

import datasets
import peft
import pytest
import torch
import transformers
import trl
from support.recipes import training_lines, write_recipe
from support.tiny import shared_tiny_model

from sealrun.compute.generation import Completion
from sealrun.models.loading import choose_device
from sealrun.operations import planning, training
from sealrun.plans.inputs import locate, row_at
from sealrun.runs.interfaces import say_nothing
from sealrun.training.stepper import Training
from sealrun.training.workers import Workers

pytestmark = pytest.mark.filterwarnings("ignore:.*(rollout_func|pin_memory)")
LORA = {"r": 4, "alpha": 8}


def untrained(plan):
    return Training(plan, Workers(choose_device()), None, say_nothing)


def peer(kind, config, ours, folder, settings, **arguments):
    """TRL's trainer on a model of its own, which is given the values of our trained weights."""
    plain = {"bf16": False, "activation_checkpointing": False, "save_strategy": "no", "pad_to_multiple_of": None}
    config = config(folder / "peer", logging_steps=1, disable_tqdm=True, report_to=[], **plain, **settings)
    config._n_gpu = min(config.n_gpu, 1)
    lora = peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", task_type="CAUSAL_LM")
    model = transformers.AutoModelForCausalLM.from_pretrained(shared_tiny_model(), dtype=torch.float32)
    trainer = kind(model, args=config, peft_config=lora if ours.plan.recipe.lora else None, **arguments)
    own = trained(ours.objective.module.model)
    assert trained(trainer.model).keys() == own.keys()
    trainer.model.load_state_dict(own, strict=False)
    return trainer


def trained(model):
    return {name: value for name, value in model.named_parameters() if value.requires_grad}


@pytest.mark.parametrize(("lora", "schedule"), [(LORA, "linear"), (None, "cosine")], ids=["lora", "all_weights"])
def test_twenty_sft_updates_have_the_loss_and_gradient_norm_of_trl(tmp_path, lora, schedule):
    rows = [{"prompt": f"Say it {n} times", "completion": "ab" * (1 + n % 9)} for n in range(24)]
    shared = {"max_steps": 20, "learning_rate": 5e-3, "warmup_steps": 3, "lr_scheduler_type": schedule}
    shared |= {"weight_decay": 0.5, "max_grad_norm": 2.0 if lora else 3.0}
    plan = planning.plan(write_recipe(tmp_path, rows=rows, lora=lora, training=shared))
    training.train(plan)
    lines = training_lines(plan.folder)

    ours = untrained(plan)
    order = [row_at(place, len(rows), plan.recipe.seed, 0) for step in range(1, 21) for place in locate(plan, step)[1]]
    examples = [
        {"input_ids": ids, "labels": [token if place in targets else -100 for place, token in enumerate(ids)]}
        for row in order
        for ids, targets in ours.objective.rows.stages[0][row]
    ]
    batches = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    as_given = {"train_sampling_strategy": "sequential", "dataset_kwargs": {"skip_prepare_dataset": True}}
    dataset = datasets.Dataset.from_list(examples)
    trainer = peer(trl.SFTTrainer, trl.SFTConfig, ours, tmp_path, shared | batches | as_given, train_dataset=dataset)
    trainer.train()

    assert len(lines) == 20 and lines[-1]["loss"] < 0.95 * lines[0]["loss"]
    assert {line["grad_norm"] > shared["max_grad_norm"] for line in lines} == {True, False}
    for key in ("loss", "grad_norm", "learning_rate"):
        theirs = [line[key] for line in trainer.state.log_history[:20]]
        assert [line[key] for line in lines] == pytest.approx(theirs, rel=1e-4), key


REWARDS = """
def length(completion_ids, **others):
    return [len(ids) / 10 for ids in completion_ids]

def level(prompts, completion_ids, **others):
    return [None if len(ids) == 3 else (sum(ids) % 5) / 4 for ids in completion_ids]
"""
LENGTHS = [2, 9, 3, 12, 7, 1, 12, 5]
"""Two groups of four. The longest are cut off."""


def fixed_completions():
    draws = random.Random(0)
    bodies = [[draws.randrange(3, 259) for _ in range(length)] for length in LENGTHS]
    made = [Completion(ids, False) if len(ids) == 12 else Completion([*ids[:-1], 2], True) for ids in bodies]
    return [*made, *[copy.deepcopy(made[1])] * 4]  # a third group, whose rewards are equal


class Gradients(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **others):
        self.flat = flat_gradient(model)


def flat_gradient(model):
    return torch.cat([value.grad.flatten() for _, value in sorted(trained(model).items())])


def grpo_update(folder, lora, **shared):
    """Our outcome and gradient, and TRL's log line and gradient."""
    shared |= {"num_generations": 4, "max_completion_length": 12, "temperature": 0.7, "max_steps": 1}
    (folder / "rewards.py").write_text(REWARDS)
    keys = {
        "rows": [{"prompt": "Count" + " on" * n} for n in range(3)],
        "rewards": ["rewards.py:length", {"name": "rewards.py:level", "weight": 0.5}],
        "training": shared | {"global_batch_size": 12},
    }
    ours = untrained(planning.plan(write_recipe(folder, method="grpo", lora=lora, **keys)))
    torch.manual_seed(1)
    for value in ours.rule.parameters.values():  # away from the reference, so that the KL term has a gradient
        value.detach().add_(0.02 * torch.randn_like(value))
    prompts = []

    def complete(asked, seeds):
        prompts.extend(asked)
        return fixed_completions()

    def roll_out(asked, trainer):
        return {"prompt_ids": prompts, "completion_ids": [made.ids for made in fixed_completions()], "logprobs": None}

    ours.objective.rollouts.sampler = complete
    outcome = ours.backward(1)
    exec(REWARDS, functions := {})
    batches = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 3}
    trainer = peer(
        trl.GRPOTrainer,
        trl.GRPOConfig,
        ours,
        folder,
        shared | batches | {"reward_weights": [1.0, 0.5], "max_grad_norm": 0.0},
        train_dataset=datasets.Dataset.from_list(keys["rows"]),
        reward_funcs=[functions["length"], functions["level"]],
        rollout_func=roll_out,
        callbacks=[gradients := Gradients()],
    )
    trainer.train()
    return outcome, flat_gradient(ours.objective.module.model), trainer.state.log_history[0], gradients.flat


def assert_same_update(outcome, gradient, line, expected):
    assert expected.norm() > 0.01 and (gradient - expected).norm() < 1e-5 * expected.norm()
    assert outcome.loss == pytest.approx(line["loss"], rel=1e-5, abs=1e-6)
    assert outcome.metrics["reward"] == pytest.approx(line["reward"])
    assert outcome.metrics["no_signal_share"] == pytest.approx(line["frac_reward_zero_std"])
    assert outcome.metrics["cut_off_share"] == pytest.approx(line["completions/clipped_ratio"])


@pytest.mark.parametrize("lora", [LORA, None], ids=["lora", "all_weights"])
@pytest.mark.parametrize("beta", [0.0, 0.3])
@pytest.mark.parametrize("loss_type", ["grpo", "dapo", "dr_grpo"])
def test_grpo_has_the_loss_and_gradients_of_trl_on_fixed_rollouts(tmp_path, lora, beta, loss_type):
    assert_same_update(*grpo_update(tmp_path, lora, beta=beta, loss_type=loss_type))


def test_cut_off_completions_leave_the_dapo_loss_as_they_do_in_trl(tmp_path):
    assert_same_update(*grpo_update(tmp_path, LORA, beta=0.3, loss_type="dapo", mask_truncated_completions=True))


@pytest.mark.parametrize("loss_type", ["grpo", "dr_grpo"])
def test_trl_differs_only_in_keeping_cut_off_completions_in_its_denominator(tmp_path, loss_type):
    outcome, gradient, line, theirs = grpo_update(tmp_path, LORA, loss_type=loss_type, mask_truncated_completions=True)
    assert_same_update(outcome, gradient, line | {"loss": line["loss"] * 12 / 10}, theirs * 12 / 10)
