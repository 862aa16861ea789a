"""Adapters on fused experts, and LoRA's variants."""

import json
import shutil
import string

import pytest
import torch
from safetensors.torch import save_file
from support.exports import as_its_card_says, held_out_loss, measured_recipe, tensors
from support.pretraining import run
from support.tiny import save_tiny_model, shared_tiny_model
from support.towers import MIXTURES, checkpoint

import sealrun
from sealrun.errors import InputError

SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
SLOW = {"marks": pytest.mark.slow}


def assert_exports_are_the_run(folder, result, tolerance=1e-5):
    sealrun.export(folder / "run", folder / "adapter")
    sealrun.export(folder / "run", folder / "merged", merge=True)
    for name in ("adapter", "merged"):
        model = as_its_card_says(folder / name)[0].float()
        assert held_out_loss(model) == pytest.approx(result["metrics"]["eval_loss"], rel=tolerance)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("qwen3_moe", SEVEN),
        *(pytest.param(family, SEVEN, **SLOW) for family in ("mixtral", "gpt_oss", "qwen3_5_moe")),
        *(pytest.param(family, "all-linear", **SLOW) for family in (*MIXTURES, "qwen3_5_moe")),
    ],
)
def test_the_usual_targets_reach_the_experts_and_leave_the_router(tmp_path, family, targets):
    rows = [
        {"prompt": f"Spell {start}", "completion": string.printable[start:95:4]} for start in range(4)
    ]  # for every expert
    lora = {"target_modules": targets, "dropout": 0.1}
    result = run(measured_recipe(tmp_path, rows=rows, model=checkpoint(family), lora=lora))
    assert_exports_are_the_run(tmp_path, result)
    before, after = tensors(checkpoint(family)), tensors(tmp_path / "merged")
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    experts = {name for name in before if ".experts." in name and "bias" not in name}
    assert experts and experts <= changed
    assert not any(name.endswith((".gate.weight", ".router.weight")) for name in changed)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "router"), [("qwen3_moe", "gate"), ("gpt_oss", "router")])
def test_a_router_is_trained_as_a_saved_module(tmp_path, family, router):
    assert_exports_are_the_run(
        tmp_path, run(measured_recipe(tmp_path, model=checkpoint(family), lora={"modules_to_save": [router]}))
    )
    name = f"model.layers.0.mlp.{router}.weight"
    assert not torch.equal(tensors(checkpoint(family))[name], tensors(tmp_path / "merged")[name])


def test_an_mxfp4_checkpoint_is_trained_dequantised(tmp_path):
    base = save_tiny_model(tmp_path / "base", "gpt_oss", intermediate_size=32)
    stored, draw = tensors(base), torch.Generator().manual_seed(0)
    for name in [name for name in stored if name.endswith("_proj") and "experts" in name]:
        experts, inputs, outputs = stored.pop(name).shape
        stored[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=draw).byte()
        stored[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 122).byte()
    save_file(stored, base / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((base / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    (base / "config.json").write_text(json.dumps(config))
    assert_exports_are_the_run(tmp_path, run(measured_recipe(tmp_path, model=base)))
    assert "quantization_config" not in json.loads((tmp_path / "merged/config.json").read_text())
    assert "model.layers.0.mlp.experts.down_proj" in tensors(tmp_path / "merged")
    in_four_bits = measured_recipe(tmp_path / "nf4", model={"name": str(base), "quantization": "nf4"})
    assert_exports_are_the_run(tmp_path / "nf4", run(in_four_bits))


@pytest.mark.parametrize(
    ("lora", "saved"),
    [
        ({"use_rslora": True, "modules_to_save": ["norm"]}, "base_model.model.model.norm.weight"),
        ({"use_dora": True}, "base_model.model.model.layers.0.mlp.up_proj.lora_magnitude_vector"),
        pytest.param({"modules_to_save": ["embed_tokens", "lm_head"]}, "base_model.model.lm_head.weight", **SLOW),
        pytest.param({"modules_to_save": ["lm_head"]}, "base_model.model.lm_head.weight", **SLOW),
    ],
)
def test_a_variant_stays_on_trees_resumes_and_is_pefts_own(tmp_path, lora, saved):
    unbroken = run(measured_recipe(tmp_path, "unbroken", lora=lora))
    run(recipe := measured_recipe(tmp_path, lora=lora), pause_after=1)
    assert run(recipe)["weights_sha256"] == unbroken["weights_sha256"] and unbroken["path"] == "tree"
    assert_exports_are_the_run(tmp_path, unbroken)
    config = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert {key: config[key] for key in lora} == lora and saved in tensors(tmp_path / "adapter")


@pytest.mark.parametrize("family", ["gemma3_text", pytest.param("gpt_oss", **SLOW)])
@pytest.mark.parametrize("lora", [{}, {"modules_to_save": ["o_proj"], "target_modules": ["q_proj"]}])
def test_an_adapter_on_a_bf16_base_is_checked_in_fp32_without_holding_the_base_in_it(tmp_path, family, lora):
    base = shutil.copytree(shared_tiny_model(family), tmp_path / "base")
    rounded = {name: value.bfloat16() for name, value in tensors(base).items()}
    save_file(rounded, base / "model.safetensors", metadata={"format": "pt"})
    run(measured_recipe(tmp_path, model=base, lora=lora, training={"bf16": True}))
    for merge in (False, True):  # the merged model is wholly fp32
        result = sealrun.export(tmp_path / "run", tmp_path / f"out-{merge}", merge=merge, dtype="float32")
        assert result["largest_difference"] < 1e-4


@pytest.mark.parametrize(
    ("family", "lora", "message"),
    [
        ("mixtral", {"use_dora": True}, "no DoRA for a mixture's fused experts"),
        ("mixtral", {"modules_to_save": ["lm_haed"]}, r'modules_to_save.*"lm_haed".*lm_head'),
        ("mixtral", {"modules_to_save": ["self_attn", "q_proj"]}, "lies inside another module"),
    ],
)
def test_what_peft_cannot_do_is_refused(tmp_path, family, lora, message):
    with pytest.raises(InputError, match=message):
        run(measured_recipe(tmp_path, model=checkpoint(family), lora=lora))
