"""Training in float16: the loss scale, and what an overflow does."""

import json

import pytest
import torch
from support.pretraining import pretrain_recipe, run
from support.processes import on_ranks
from support.recipes import grpo_recipe, training_lines, write_recipe
from support.tiny import save_tiny_model, tiny_model

from sealrun.errors import InputError
from sealrun.operations import planning
from sealrun.plans.recipe import TrainingSettings
from sealrun.runs.interfaces import Diverged
from sealrun.training import scaling
from sealrun.training.objectives.rollouts import Rollouts
from sealrun.training.objectives.sft import Sft
from sealrun.training.scaling import LossScale

FP16 = {"fp16": True, "use_cpu": True}


def column(folder, key):
    return [line[key] for line in training_lines(folder)]


def gossip_recipe(folder, name, **keys):
    return pretrain_recipe(folder, name, decentralized={"num_models": 2}, **keys)


@pytest.mark.parametrize("write", [write_recipe, grpo_recipe, gossip_recipe])
def test_updates_that_overflow_are_those_of_fp32_and_resume_to_the_same_bits(tmp_path, monkeypatch, write):
    monkeypatch.setattr(LossScale.__init__, "__defaults__", (2.0**24, 0))
    monkeypatch.setattr(scaling, "_CALM_UPDATES", 2)
    steps = {"max_steps": 5, "learning_rate": 1e-3}
    drawn, sample = [], Rollouts._sample
    with monkeypatch.context() as patch:  # in fp32 a draw may fall on the next token, so that run replays these
        patch.setattr(Rollouts, "_sample", lambda *arguments: drawn.append(sample(*arguments)) or drawn[-1])
        unbroken = run(write(tmp_path, "half", training=steps | FP16))
        patch.setattr(Rollouts, "_sample", lambda *arguments: sample(*arguments) and drawn.pop(0))
        wide = run(write(tmp_path, "wide", training=steps))
    run(recipe := write(tmp_path, "run", training=steps | FP16), pause_after=3)
    assert run(recipe)["weights_sha256"] == unbroken["weights_sha256"] != wide["weights_sha256"]
    scales = column(tmp_path / "run", "loss_scale")
    assert scales == column(tmp_path / "half", "loss_scale") and 2**10 < scales[0] < 2**24
    for key in ("loss", "grad_norm", "tokens"):
        assert column(tmp_path / "run", key) == pytest.approx(column(tmp_path / "wide", key), rel=0.01, abs=1e-5)
    assert unbroken["weight_change"] == pytest.approx(wide["weight_change"], rel=0.01)
    assert unbroken.get("updates_with_signal") == wide.get("updates_with_signal")
    assert json.loads((tmp_path / "run/run.json").read_text())["choices"]["path"] == "fused"


def test_the_scale_grows_after_calm_and_one_wild_update_does_not_sink_it():
    scale = LossScale()
    scale.record(2.0**-3)
    assert scale.value == 2**12
    for _ in range(399):
        scale.record(scale.value)
    assert scale == LossScale(2.0**13, 199)


def test_a_gradient_that_no_scale_makes_finite_stops_the_run_before_that_update(tmp_path, monkeypatch):
    def spoiled(self, step, *rest):
        if step == 2:
            next(w for w in self.module.parameters() if w.requires_grad).register_hook(lambda slope: slope * torch.inf)
        return prepare(self, step, *rest)

    prepare = Sft.prepare
    monkeypatch.setattr(Sft, "prepare", spoiled)
    with pytest.raises(Diverged, match="update 2 is not finite in float16 at any loss scale"):
        run(write_recipe(tmp_path, training=FP16))
    assert column(tmp_path / "run", "step") == [1]


def test_a_model_whose_activations_pass_float16_is_told_what_to_use(tmp_path):
    model = tiny_model()
    model.model.layers[0].post_attention_layernorm.weight.data *= 1000
    model.save_pretrained(save_tiny_model(tmp_path / "base"))
    with pytest.raises(Diverged, match=r"float16 ends at 65,504.*training\.bf16"):
        run(write_recipe(tmp_path, model=str(tmp_path / "base"), training=FP16))


@pytest.mark.slow
@pytest.mark.parametrize("parallelism", ["data", "fsdp"])
def test_all_workers_redo_an_update_that_overflows_on_one(tmp_path, parallelism):
    """An update has one row, so the other worker has nothing that could overflow."""
    steps = {"global_batch_size": 1, "max_steps": 3, "learning_rate": 1e-3}
    run(write_recipe(tmp_path, "wide", lora=None, training=steps))
    on_ranks(2, "train", write_recipe(tmp_path, lora=None, training=steps | FP16, runtime={"parallelism": parallelism}))
    assert column(tmp_path / "run", "loss_scale")[0] < 2**16
    assert column(tmp_path / "run", "grad_norm") == pytest.approx(column(tmp_path / "wide", "grad_norm"), rel=0.01)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"training": FP16 | {"bf16": True}}, "bf16 and fp16 are both true"),
        ({"training": FP16, "runtime": {"engine": "trl"}}, "cannot run training.fp16"),
    ],
)
def test_planning_refuses_what_fp16_cannot_serve(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        planning.plan(write_recipe(tmp_path, **keys))


def test_bf16_on_a_card_that_only_emulates_it_says_to_use_fp16(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla T4")
    with pytest.raises(InputError, match=r"(?s)Tesla T4.*Set training\.fp16"):
        scaling.compute_dtype(TrainingSettings(bf16=True), torch.device("cuda"))
    assert scaling.compute_dtype(TrainingSettings(fp16=True), torch.device("cuda")) == torch.float16
