import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from support.families import letters_tokenizer
from support.processes import on_ranks
from support.recipes import training_lines, write_rows
from support.speech import BOOKS, coded_rows, recorded_rows, tiny_codec, write_speech_recipe, write_tone
from support.tiny import shared_tiny_model, tiny_config

import sealrun
from sealrun.models.speech.codecs import Coder
from sealrun.operations import planning, training


def curve(run):
    return [(line["loss"], line["grad_norm"]) for line in training_lines(run)]


@pytest.fixture
def encoded(monkeypatch, tmp_path):
    """The length of each sound that gets encoded, from an empty cache."""
    tiny_codec(), tiny_codec(1), shared_tiny_model()
    monkeypatch.setenv("SEALRUN_CACHE", str(tmp_path / "cache"))
    lengths, encode = [], Coder.encode
    monkeypatch.setattr(Coder, "encode", lambda self, sound: lengths.append(sound.length) or encode(self, sound))
    return lengths


def test_the_plan_holds_the_codec_the_prompt_and_the_hours_and_needs_no_torch(tmp_path):
    rows = [row | {"language": "en"} for row in recorded_rows(tmp_path, 3)]
    write_rows(tmp_path / "dev.jsonl", [rows[0] | {"text": "other words"}])
    recipe = write_speech_recipe(tmp_path, rows=rows, evaluation={"dataset": "dev.jsonl"})
    script = "import sys, sealrun; sealrun.plan(sys.argv[1]); assert not {'torch', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script, recipe], check=True)
    plan = sealrun.plan(recipe)
    assert plan["stages"][0]["audio_hours"] == pytest.approx(0.75 / 3600) and plan["shared_prompts"] == 1
    codec = plan["definition"]["details"]["codec"]
    assert (codec["codebooks"], codec["codebook_size"], codec["frame_rate"]) == (BOOKS, 32, 12.5)

    def plan_id(key, value):
        return sealrun.plan(recipe, overrides={f"speech.{key}": value})["plan_id"]

    assert plan_id("codec.name", str(shutil.copytree(tiny_codec(), tmp_path / "moved"))) == plan["plan_id"]
    changes = {"codec.name": str(tiny_codec(1)), "codec.codebooks": 2, "prompt": ["length"], "talker.hidden_size": 8}
    assert len({plan["plan_id"], *map(plan_id, changes, changes.values())}) == 5


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("speech.codec.codebooks", 5, "codebooks is 5, and .* has 4"),
        ("speech.codec.name", "./absent", "speech.codec: .*absent must be a folder"),
        ("speech.codec.trust_remote_code", True, "only for OpenMOSS"),
        ("speech.prompt", ["language"], "no language, which speech.prompt lists"),
        ("speech.talker.num_attention_heads", 5, "a divisor of its width, 32"),
        ("evaluation", {"split": 0.2, "scorer": "wer"}, "sealrun eval RUN"),
        ("data.system", "Be brief.", "data.system belongs to method sft, grpo, dpo or kto"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, key, value, message):
    with pytest.raises(sealrun.InputError, match=message):
        sealrun.train(write_speech_recipe(tmp_path), overrides={key: value})


def test_audio_is_encoded_once_by_content_and_codec_and_a_damaged_entry_again(tmp_path, encoded):
    rows, steps = recorded_rows(tmp_path, 4), {"max_steps": 2}
    first = sealrun.train(write_speech_recipe(tmp_path, "first", rows, training=steps))
    assert len(encoded) == len(set(encoded)) == 4
    (tmp_path / "0.wav").rename(tmp_path / "renamed.wav")
    damaged = next(path for path in (tmp_path / "cache/codes").rglob("*") if path.is_file())
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"\1")
    again = sealrun.train(
        write_speech_recipe(tmp_path, "again", [rows[0] | {"audio": "renamed.wav"}, *rows[1:]], training=steps)
    )
    assert len(encoded) == 5 and again["weights_sha256"] == first["weights_sha256"]
    other = {"codec": {"name": str(tiny_codec(1)), "codebooks": BOOKS}}
    sealrun.train(
        write_speech_recipe(tmp_path, "other", speech=other, training={"max_steps": 1, "global_batch_size": 2})
    )
    assert len(encoded) == 7  # only the rows that it shows


def test_audio_that_changes_after_planning_is_not_trained_on(tmp_path):
    plan = planning.plan(write_speech_recipe(tmp_path, rows=recorded_rows(tmp_path, 2)))
    write_tone(tmp_path / "1.wav", pitch=999)
    with pytest.raises(sealrun.InputError, match="changed after planning"):
        training.train(plan)


def test_a_ladder_with_dropout_resumes_to_the_bit_even_when_the_cache_is_lost(tmp_path, encoded, monkeypatch):
    write_rows(tmp_path / "tones.jsonl", recorded_rows(tmp_path, 5))
    stages = [{"name": "codes", "dataset": "train.jsonl"}, {"name": "tones", "dataset": "tones.jsonl"}]
    model = {"config": tiny_config("qwen3", attention_dropout=0.3), "tokenizer": str(shared_tiny_model())}
    keys = {"model": model, "dataset": None, "stages": stages, "training": {"max_steps": None}}
    unbroken = sealrun.train(write_speech_recipe(tmp_path, "unbroken", **keys))
    plan = planning.plan(write_speech_recipe(tmp_path, **keys))
    training.train(plan, pause_after=2), training.train(plan, pause_after=3)
    shutil.rmtree(tmp_path / "cache/codes")
    monkeypatch.setattr("sealrun.training.objectives.speech.Speech._encode_ahead", lambda self: None)
    assert training.train(plan)["weights_sha256"] == unbroken["weights_sha256"] and len(encoded) == 10


def test_passes_workers_and_recomputation_change_only_the_rounding(tmp_path):
    keys = {"training": {"max_steps": None, "num_train_epochs": 1}, "evaluation": {"split": 0.1}}
    whole = sealrun.train(write_speech_recipe(tmp_path, "whole", **keys))
    cut = {"runtime.max_examples_per_pass": 1, "training.gradient_checkpointing": True}
    results = {
        "cut": sealrun.train(write_speech_recipe(tmp_path, "cut", **keys), overrides=cut),
        # The last update has one row, and so has the evaluation: one worker gets nothing.
        "shared": on_ranks(2, "train", write_speech_recipe(tmp_path, "shared", **keys), "--json").json,
    }
    for name, result in results.items():
        torch.testing.assert_close(curve(tmp_path / name), curve(tmp_path / "whole"), rtol=1e-4, atol=0)
        assert result["metrics"] == pytest.approx(whole["metrics"], rel=1e-4)


def test_backbone_and_talker_are_groups_with_rates_of_their_own(tmp_path):
    groups = {"backbone": {"learning_rate": 1e-3}, "talker": {"learning_rate": 0.1}}
    sealrun.train(write_speech_recipe(tmp_path, training={"parameter_groups": groups, "max_steps": 1}))
    assert training_lines(tmp_path / "run")[0]["learning_rates"] == {"backbone": 1e-3, "talker": 0.1}
    before, after = (
        load_file(folder / "model.safetensors") for folder in (shared_tiny_model(), tmp_path / "run/model")
    )
    for name, value in after.items():  # Adam's first step is ±rate
        assert (value - before[name]).abs().max() == pytest.approx(1e-3, rel=1e-2)
    assert (load_file(tmp_path / "run/model/talker.safetensors")["norm.weight"] - 1).abs().max() == pytest.approx(
        0.1, rel=1e-2
    )


@pytest.mark.parametrize("lora", [None, {"r": 2}])
def test_a_run_goes_on_from_a_finished_one_with_its_talker_and_only_its_codec(tmp_path, lora):
    keys = {"evaluation": {"dataset": str(write_rows(tmp_path / "dev.jsonl", coded_rows(3, start=50)))}}
    first = sealrun.train(
        write_speech_recipe(tmp_path, "first", speech={"talker": {"hidden_size": 24}}, lora=lora, **keys)
    )
    recipe = write_speech_recipe(tmp_path, model="./first", training={"learning_rate": 1e-30, "max_steps": 1}, **keys)
    with pytest.raises(sealrun.InputError, match=r"already speaks.*\n.*codec\.files"):
        sealrun.plan(recipe, overrides={"speech.codec.name": str(tiny_codec(1))})
    assert sealrun.train(recipe)["metrics"]["eval_loss"] == pytest.approx(first["metrics"]["eval_loss"], rel=1e-5)
    assert json.loads((tmp_path / "run/model/speech.json").read_text())["talker"]["hidden_size"] == 24


def test_an_overlong_row_is_named_or_dropped(tmp_path):
    rows = [*coded_rows(2), {"text": "long", "codes": [[0] * BOOKS] * 60}]
    recipe = write_speech_recipe(
        tmp_path, rows=rows, training={"max_length": 64, "global_batch_size": 1, "max_steps": 3}
    )
    with pytest.raises(sealrun.InputError, match=r"line 3: the prompt and its frames take 78 positions"):
        sealrun.train(recipe)
    result = sealrun.train(recipe, overrides={"data.overlong": "drop"})
    assert (result["dropped_rows"], result["steps"]) == (1, 3)  # the dropped row's update is made, and logs no line
    assert sorted(line["frames"] for line in training_lines(tmp_path / "run")) == [1, 2]


@pytest.mark.parametrize("lora", [{"r": 4}, None])
@pytest.mark.parametrize("key", ["bf16", "fp16"])
def test_16_bits_stay_near_fp32_and_save_fp32(tmp_path, lora, key):
    keys = {"model": str(shared_tiny_model()), "lora": lora}
    sealrun.train(write_speech_recipe(tmp_path, "exact", **keys))
    sealrun.train(write_speech_recipe(tmp_path, **keys), overrides={f"training.{key}": True})
    assert curve(tmp_path / "run") != curve(tmp_path / "exact")
    torch.testing.assert_close(curve(tmp_path / "run"), curve(tmp_path / "exact"), rtol=0.05, atol=0)
    assert {weight.dtype for weight in load_file(tmp_path / "run/model/model.safetensors").values()} == {torch.float32}


def test_text_that_the_tokenizer_cannot_write_is_refused_by_its_row(tmp_path):
    letters_tokenizer().save_pretrained(tmp_path / "letters")
    recipe = write_speech_recipe(tmp_path, rows=[*coded_rows(2), {"text": "青", "codes": [[0] * BOOKS] * 3}])
    with pytest.raises(sealrun.InputError, match="line 3: the prompt holds '青'"):
        sealrun.train(recipe, overrides={"model.tokenizer": str(tmp_path / "letters")})
