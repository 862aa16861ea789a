"""Our maths against TRL's own trainers, unchanged. These run on CUDA where there is a device."""

import copy
import random
from pathlib import Path

import datasets
import peft
import pytest
import torch
import transformers
import trl
from support.agents import call
from support.recipes import training_lines, write_recipe
from support.tiny import save_tiny_model

from sealrun.compute.generation import Completion
from sealrun.data.order import Order
from sealrun.models.loading import choose_device
from sealrun.operations import planning, training
from sealrun.plans.inputs import locate, planned_inputs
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
    model = transformers.AutoModelForCausalLM.from_pretrained(ours.plan.model.weights.name, dtype=torch.float32)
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
    shown = Order(planned_inputs(plan).stages[0], plan.recipe.seed, 0)
    order = [shown[place] for step in range(1, 21) for place in locate(plan, step)[1]]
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


@pytest.mark.parametrize(
    "keys", [{"scale_rewards": "batch"}, {"scale_rewards": "none"}, {"use_bias_correction_kl": False}], ids=str
)
def test_the_other_scales_of_advantages_and_the_plain_kl_term_are_those_of_trl(tmp_path, keys):
    outcome, gradient, line, theirs = grpo_update(tmp_path, LORA, beta=0.3, **keys)
    # Under "batch", TRL reports the share of groups by the spread of the whole batch.
    assert_same_update(outcome, gradient, line | {"frac_reward_zero_std": 1 / 3}, theirs)


AGENT = '''
def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.

    Returns:
        Their sum.
    """
    return a + b

class Counter:
    def reset(self, start, **row):
        self.count = start
        return f" It stands at {start}."

    def bump(self, by: int = 1) -> int:
        """Raises the count.

        Args:
            by: How far.
        """
        self.count += by
        return self.count

    def get_reward(self):
        return self.count / 4

given = []

def reward(prompts, completions, completion_ids, environments, **others):
    given.append([prompts, completions, completion_ids, [each.count for each in environments]])
    return [len(turns) + len(turns[-1]["content"]) / 9 for turns in completions]
'''
SCRIPTS = [
    ["Five."],
    [call("add", a=2, b=3), "It is 5."],
    [f"First this.\n{call('bump', by=2)}\n{call('add', a=1, b=1)}", call("bump"), "Done"],
    [call("bump"), call("bump"), call("bump")],
]
"""The last meets the limit of two rounds."""


@pytest.mark.filterwarnings("ignore:.*environment_factory")
@pytest.mark.parametrize(("loss_type", "lora"), [("dapo", LORA), ("grpo", None), ("dr_grpo", LORA)])
def test_grpo_has_the_loss_and_gradients_of_trls_own_tool_loop_on_scripted_turns(tmp_path, loss_type, lora):
    template = (Path(trl.__file__).parent / "chat_templates/qwen2_5.jinja").read_text()
    model = save_tiny_model(tmp_path / "model", template=template, max_position_embeddings=4096)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)

    def scripted():
        rounds = iter(range(3))

        def turn():
            number = next(rounds)
            return [tokenizer.encode(f"{script[number]}<|im_end|>") for script in SCRIPTS if number < len(script)]

        return turn

    shared = {"num_generations": 4, "max_completion_length": 900, "temperature": 0.7, "max_steps": 1, "beta": 0.3}
    shared |= {"loss_type": loss_type, "max_tool_calling_iterations": 2}
    (tmp_path / "agent.py").write_text(AGENT)
    rows = [{"prompt": [{"role": "user", "content": "Count."}], "start": 3}]
    keys = {"tools": ["agent.py:add"], "environment": "agent.py:Counter", "rewards": ["agent.py:reward"]}
    keys |= {"rows": rows, "model": str(model), "training": shared | {"global_batch_size": 4}}
    ours, our_turn = untrained(planning.plan(write_recipe(tmp_path, method="grpo", lora=lora, **keys))), scripted()
    torch.manual_seed(1)
    for value in ours.rule.parameters.values():
        value.detach().add_(0.02 * torch.randn_like(value))
    ours.objective.rollouts.turn_sampler = lambda: lambda *_: [Completion(ids, True) for ids in our_turn()]
    outcome = ours.backward(1)

    exec(AGENT, code := {})
    trainer = peer(
        trl.GRPOTrainer,
        trl.GRPOConfig,
        ours,
        tmp_path,
        shared | {"per_device_train_batch_size": 4, "max_grad_norm": 0.0},
        train_dataset=datasets.Dataset.from_list(rows),
        reward_funcs=[code["reward"]],
        tools=[code["add"]],
        environment_factory=code["Counter"],
        callbacks=[gradients := Gradients()],
    )
    their_turn = scripted()
    trainer._generate_single_turn = lambda *_, **__: (their_turn(), None, None)
    trainer.train()
    line = trainer.state.log_history[0]
    assert_same_update(outcome, flat_gradient(ours.objective.module.model), line, gradients.flat)
    assert outcome.metrics["tools/call_frequency"] == line["tools/call_frequency"] == 1.5
    assert outcome.metrics["completion_length"] == line["completions/mean_length"]
    assert outcome.metrics["rewards/Counter"] == line["rewards/Counter/mean"]
    (_, *theirs), (prompts, *given) = code["given"][0], vars_of(ours.objective.rewards.scorers[0])["given"][0]
    assert given == theirs and prompts == [[{"role": "user", "content": "Count. It stands at 3."}]] * 4


def vars_of(scorer):
    return scorer.loaded.function.__globals__
