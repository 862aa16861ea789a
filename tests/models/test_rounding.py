import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.exports import tensors
from support.in_process import command
from support.recipes import write_recipe
from support.tiny import tiny_model, tiny_tokenizer
from transformers import AutoModelForCausalLM

import sealrun
from sealrun.models.fingerprint import TOLERANCE


def trained(folder, rate, dtype=torch.bfloat16, change=lambda weights: None, **keys):
    tiny_model().to(dtype).save_pretrained(folder / "base")
    tiny_tokenizer().save_pretrained(folder / "base")
    change(weights := load_file(folder / "base/model.safetensors"))
    save_file(
        {name: each.clone() for name, each in weights.items()}, folder / "base/model.safetensors", {"format": "pt"}
    )
    command("train", write_recipe(folder, model="./base", training={"learning_rate": rate}, **keys))
    return folder / "run"


def dtypes(folder):
    return {tensor.dtype for tensor in tensors(folder).values()}


@pytest.mark.parametrize(("name", "lora"), [("bfloat16", {"r": 4}), ("float16", None), ("float32", {"r": 4})])
def test_an_export_has_its_bases_dtype_and_the_trained_weights_rounded_once(tmp_path, name, lora):
    run = trained(tmp_path, 1e-2, dtype := getattr(torch, name), lora=lora)
    result = sealrun.export(run, tmp_path / "out", merge=True)
    assert (result["dtype"], result["notes"], dtypes(tmp_path / "out")) == (name, [], {dtype})
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").dtype == dtype
    sealrun.export(run, tmp_path / "wide", merge=True, dtype=torch.float32)
    exact = tensors(tmp_path / "wide")
    assert dtypes(tmp_path / "wide") == {torch.float32}
    assert all(torch.equal(tensor, exact[key].to(dtype)) for key, tensor in tensors(tmp_path / "out").items())
    assert sorted(p.name for p in (tmp_path / "out").iterdir()) == sorted(p.name for p in (tmp_path / "wide").iterdir())


def test_an_update_that_rounding_would_erase_stays_in_float32_though_it_is_within_the_tolerance(tmp_path):
    run = trained(tmp_path, 2e-6, lora=None)
    said = command("export", run, tmp_path / "out", "--json")
    assert "stay float32, as rounding to bfloat16" in said.stderr and dtypes(tmp_path / "out") == {torch.float32}
    assert json.loads((tmp_path / "out/config.json").read_text())["dtype"] == said.json["dtype"] == "float32"
    ids = torch.tensor([json.loads((tmp_path / "out/sealrun.json").read_text())["fingerprint"]["ids"]])
    before, after = (
        AutoModelForCausalLM.from_pretrained(tmp_path / name, dtype=torch.float32)(ids).logits.log_softmax(-1)
        for name in ("base", "out")
    )
    assert 0 < (before - after)[0, :-1].gather(1, ids[0, 1:, None]).abs().max() < TOLERANCE
    assert "--dtype float32" in command("export", run, tmp_path / "narrow", "--dtype", "bf16", status=1).stderr
    assert not (tmp_path / "narrow").exists()


def test_a_dtype_that_is_asked_for_is_written_with_a_note_if_it_does_some_harm(tmp_path):
    run = trained(tmp_path, 1e-4, lora=None)
    assert sealrun.export(run, tmp_path / "default")["dtype"] == "float32"
    result = sealrun.export(run, tmp_path / "out", dtype="bfloat16")
    assert 0.1 < result["rounding"] < 0.5 and "sealrun eval" in result["notes"][0]
    assert dtypes(tmp_path / "out") == {torch.bfloat16}


def test_what_the_base_keeps_in_float32_stays_so(tmp_path):
    key = "model.norm.weight"
    run = trained(tmp_path, 1e-2, change=lambda weights: weights.update({key: weights[key].float() + 1e-4}))
    sealrun.export(run, tmp_path / "out", merge=True)
    assert [name for name, tensor in tensors(tmp_path / "out").items() if tensor.dtype == torch.float32] == [key]


def test_weights_that_overflow_are_refused(tmp_path):
    run = trained(tmp_path, 1e-2, change=lambda weights: weights["model.layers.0.mlp.up_proj.weight"][0, :2].fill_(1e5))
    assert "too large" in command("export", run, tmp_path / "out", "--merge", "--dtype", "float16", status=1).stderr


def test_a_whole_model_exports_without_its_base(tmp_path):
    run = trained(tmp_path, 1e-2, lora=None)
    shutil.rmtree(tmp_path / "base")
    result = sealrun.export(run, tmp_path / "out")
    assert result["dtype"] == "float32" and "starting model" in result["notes"][0]


def test_a_wrong_dtype_is_refused(tmp_path):
    run = trained(tmp_path, 1e-2)
    assert "Add --merge" in command("export", run, tmp_path / "out", "--dtype", "float16", status=2).stderr
    assert "bfloat16, float16" in command("export", run, tmp_path / "out", "--dtype", "int8", status=2).stderr


def test_training_is_measured_on_its_own_rows_and_without_them_if_they_are_gone(tmp_path):
    run = trained(tmp_path, 1e-2)
    with_rows = sealrun.export(run, tmp_path / "a", merge=True)["rounding"]
    (tmp_path / "train.jsonl").unlink()
    assert 0 < with_rows < sealrun.export(run, tmp_path / "b", merge=True)["rounding"]
