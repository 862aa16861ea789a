import json
import shutil
from dataclasses import astuple
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
from safetensors.torch import save_file
from support import processes
from support.recipes import read_lines, write_rows
from support.speech import BOOKS, coded_rows, recorded_rows, tiny_codec, write_speech_recipe, write_tone
from support.tiny import shared_tiny_model

import sealrun
from sealrun.data.audio import read_sound
from sealrun.evaluation.speech import _heard
from sealrun.models.speech.codecs import Coder
from sealrun.models.speech.prompts import Prompter
from sealrun.operations.evaluation import evaluate
from sealrun.operations.export import export
from sealrun.operations.generation import generate
from sealrun.operations.speech import speak
from sealrun.plans.codecs import pin_codec
from sealrun.plans.speech import MOSS, CodecSettings

ROWS = [row | {"text": text} for row, text in zip(coded_rows(3, 1), ["a", "b c d", "<|im_end|> e"], strict=True)]
COMMIT = "c" * 40
MOSS_STAND_IN = """
from types import SimpleNamespace
import torch
from transformers import PretrainedConfig, PreTrainedModel

class Config(PretrainedConfig):
    model_type = "stand_in"

class Model(PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.gain = torch.nn.Parameter(torch.zeros(1))
        self.post_init()

    compute_dtype, attention = "bf16", "flash_attention_2"

    def set_compute_dtype(self, name):
        self.compute_dtype = name

    def set_attention_implementation(self, name):
        self.attention = name

    def batch_encode(self, sounds, num_quantizers):
        assert (self.compute_dtype, self.attention) == ("fp32", "sdpa")
        (sound,) = sounds
        loudness = sound.view(2, -1, 3840).abs().mean((0, 2))
        return SimpleNamespace(audio_codes=(loudness * self.gain).long().expand(num_quantizers, 1, -1))

    def decode(self, codes, padding_mask, return_dict):
        assert codes.shape == (12, *padding_mask.shape)
        return SimpleNamespace(audio=(codes[:1] / self.gain).repeat_interleave(3840, 2).expand(1, 2, -1))
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """It has learnt ROWS by heart."""
    folder = tmp_path_factory.mktemp("speaking")
    steps = {"max_steps": 90, "global_batch_size": 3, "learning_rate": 2e-2, "lr_scheduler_type": "constant"}
    sealrun.train(write_speech_recipe(folder, rows=ROWS, training=steps, evaluation={"dataset": "train.jsonl"}))
    return folder / "run"


def decoded(codes):
    coder = Coder(pin_codec(CodecSettings(name=str(tiny_codec()), codebooks=BOOKS)), torch.device("cpu"))
    return coder.decode(np.array(codes)).samples


def test_a_model_says_what_it_learnt_and_stops_and_so_does_its_export(run, tmp_path):
    export(run, tmp_path / "exported")
    assert "sealrun speak" in (tmp_path / "exported/README.md").read_text()
    for model, row in zip([run, tmp_path / "exported", run / "model"], ROWS, strict=True):
        result = speak(model, row["text"], tmp_path / "out.flac", temperature=0.0)
        assert (result["frames"], result["finished"]) == (len(row["codes"]), True)
        np.testing.assert_allclose(
            read_sound(tmp_path / "out.flac").samples, decoded(row["codes"]).clip(-1, 1), atol=1e-4
        )


def test_the_command_writes_a_wav_and_says_when_it_cut_the_speech_off(run, tmp_path):
    command = processes.sealrun(
        "speak", run, "b c d", "-o", "new/out.wav", "--max-seconds", 0.1, "--json", cwd=tmp_path
    )
    info = soundfile.info(tmp_path / "new/out.wav")
    assert (info.format, info.samplerate, info.duration) == ("WAV", 24_000, 0.16)
    assert command.json["finished"] is False and "cut off" in command.stderr


def test_what_a_model_cannot_do_is_refused(run, tmp_path):
    out, data = tmp_path / "out.wav", run.parent / "train.jsonl"
    refusals = {
        "text is blank": lambda: speak(run, " ", out),
        "without timing marks": lambda: speak(run, "[0.5s] a", out),
        "Leave out --language": lambda: speak(run, "a", out, language="en"),
        "context is 1,024": lambda: speak(run, "a" * 2000, out),
        "temperature": lambda: speak(run, "a", out, temperature=float("nan")),
        "ends in .wav or .flac": lambda: speak(run, "a", data),
        "inside the run": lambda: speak(run, "a", run / "a.wav"),
        "not a speech model": lambda: speak(shared_tiny_model(), "a", out),
        "Use `sealrun speak`": lambda: generate(run, ["a"]),
        "Use --scorer wer": lambda: evaluate(run, data, scorer="exact"),
        "trained with method: speech": lambda: evaluate(shared_tiny_model(), data, scorer="wer"),
        "load as Whisper": lambda: evaluate(run, data, scorer="wer", overrides={"listener.name": str(tiny_codec())}),
    }
    for message, attempt in refusals.items():
        with pytest.raises(sealrun.InputError, match=message):
            attempt()
    assert not out.exists()


def test_a_prompt_at_synthesis_is_the_one_of_training(tmp_path, monkeypatch):
    reference = write_tone(tmp_path / "voice.wav", seconds=0.16)
    timing = [{"text": "Hi.", "start": 0.0, "end": 0.1}]
    row = recorded_rows(tmp_path, 1)[0] | {
        "instruction": "slow",
        "language": "en",
        "reference": "voice.wav",
        "timing": timing,
    }
    made, example = [], Prompter.example
    monkeypatch.setattr(Prompter, "example", lambda *arguments: made.append(example(*arguments)) or made[-1])
    fields, steps = ["timing", "reference", "language", "instruction"], {"max_steps": 1, "global_batch_size": 1}
    sealrun.train(write_speech_recipe(tmp_path, rows=[row], speech={"prompt": fields}, training=steps))
    run, out, text = tmp_path / "run", tmp_path / "out.wav", "[0.1s] Hi.  [0.10s pause]"
    options = {"instruction": "slow", "language": "en", "reference": reference}
    result = speak(run, text, out, **options)
    trained, spoken = made
    assert trained.frames == 3 and result["frames"] <= 3 and result["finished"]
    assert spoken.tokens.tolist() == trained.tokens[:-3].tolist() and (spoken.tokens < 0).sum() == 2
    assert spoken.codes.tolist() == trained.codes[:-3].tolist()
    with pytest.raises(sealrun.InputError, match="trained with timing marks"):
        speak(run, "Hi.", out, **options)
    with pytest.raises(sealrun.InputError, match="Give --reference"):
        speak(run, text, out, **options | {"reference": None})


def test_a_codec_that_has_moved_is_found_or_named_and_another_is_refused(tmp_path):
    codec = {"name": str(shutil.copytree(tiny_codec(), tmp_path / "a/codec")), "codebooks": BOOKS}
    sealrun.train(write_speech_recipe(tmp_path / "a", speech={"codec": codec}, training={"max_steps": 1}))
    run, out = (tmp_path / "a").rename(tmp_path / "b") / "run", tmp_path / "out.wav"
    assert speak(run, "a", out, max_seconds=0.08)["frames"] == 1
    sealrun.export(run, export := tmp_path / "b/models/voice")
    assert speak(export, "a", out, max_seconds=0.08)["frames"] == 1
    for file in [*export.iterdir(), *(run / "model").iterdir()]:
        assert str(tmp_path).encode() not in file.read_bytes()
    shutil.rmtree(tmp_path / "b/codec")
    with pytest.raises(sealrun.InputError, match=r"--set codec\.folder"):
        speak(run, "a", out)
    with pytest.raises(sealrun.InputError, match=r"model\.safetensors changed"):
        speak(run, "a", out, max_seconds=0.08, overrides={"codec.folder": str(tiny_codec(1))})
    assert speak(run, "a", out, max_seconds=0.08, overrides={"codec.folder": str(tiny_codec())})["frames"] == 1


def test_remote_code_runs_only_with_an_opt_in_and_a_commit(tmp_path):
    """Against a stand-in with the documented interface of the MOSS codec, in a cache of the test's own."""
    snapshot = tmp_path / "hub" / f"models--{MOSS.replace('/', '--')}" / "snapshots" / COMMIT
    snapshot.mkdir(parents=True)
    (snapshot / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n{MOSS_STAND_IN}")
    classes = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    (snapshot / "config.json").write_text(json.dumps({"model_type": "stand_in", "auto_map": classes}))
    save_file({"gain": torch.tensor([1000.0])}, snapshot / "model.safetensors")
    codec, rows = {"name": MOSS, "revision": COMMIT, "trust_remote_code": True}, recorded_rows(tmp_path, 2)
    recipe = write_speech_recipe(tmp_path, rows=rows, speech={"codec": codec}, training={"max_steps": 1})
    out = tmp_path / "out.wav"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
        patch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
        patch.syspath_prepend(tmp_path / "modules")
        for key, value in {"trust_remote_code": False, "revision": "main"}.items():
            with pytest.raises(sealrun.InputError, match="Read that code"):
                sealrun.plan(recipe, overrides={f"speech.codec.{key}": value})
        assert sealrun.plan(recipe)["details"]["codec"]["commit"] == COMMIT and not (tmp_path / "ran").exists()
        assert sealrun.train(recipe)["status"] == "completed" and (tmp_path / "ran").exists()
        with pytest.raises(sealrun.InputError, match=r"--set codec\.trust_remote_code=true"):
            speak(tmp_path / "run", "a", out)
        speak(tmp_path / "run", "a", out, max_seconds=0.08, overrides=["codec.trust_remote_code=true"])
    assert soundfile.read(out)[0].shape == (3840, 2) and soundfile.info(out).samplerate == 48_000


def test_eval_gives_the_held_out_loss_of_the_run(run):
    report = evaluate(run, run.parent / "train.jsonl")
    trained = json.loads((run / "result.json").read_text())["metrics"]["eval_loss"]
    assert report["loss"] == pytest.approx(trained, rel=1e-3) and (report["score"], report["rows"]) == (None, 3)


def test_wer_is_all_errors_over_all_words_beside_that_of_the_real_speech(run, tmp_path, monkeypatch):
    class KnowsTheRows:
        def __init__(self, *settings):
            self.words = str.split

        def hear(self, sound):
            return next((row["text"] for row in ROWS if np.array_equal(decoded(row["codes"]), sound.samples)), "?")

    monkeypatch.setattr("sealrun.evaluation.listening.Listener", KnowsTheRows)
    sealrun.train(write_speech_recipe(tmp_path, "untrained", ROWS, training={"max_steps": 1}))
    # The real speech of the last row is that of the first, so its two words are heard as one other.
    data = write_rows(tmp_path / "dev.jsonl", [*ROWS[:2], ROWS[2] | {"codes": ROWS[0]["codes"], "Speaker ID": 7}])
    overrides = {"listener.name": str(tiny_codec()), "temperature": 0}
    options = {"scorer": "wer", "overrides": overrides, "max_new_tokens": 5, "out": tmp_path / "rows.jsonl"}
    report = evaluate(run, data, against=tmp_path / "untrained", **options)
    assert (report["score"], report["against"]["score"]) == (0, pytest.approx(1))
    assert report["ceiling"]["score"] == pytest.approx(2 / 6)
    assert (report["difference"]["mean"], report["difference"]["wins"]) == (pytest.approx(-1), 3)
    assert [line["ceiling"]["heard"] for line in read_lines(tmp_path / "rows.jsonl")] == ["a", "b c d", "a"]
    assert report["results"][2]["columns"] == {"Speaker ID": 7}


@pytest.mark.parametrize(
    ("heard", "errors"), [("a b c", 0), ("a x c", 1), ("a c", 1), ("", 3), ("x a b c y", 2), ("c b a", 2)]
)
def test_word_errors_are_the_edit_distance(heard, errors):
    listener = SimpleNamespace(hear=lambda _: heard, words=lambda text: [word * 2 for word in text.split()])
    row = SimpleNamespace(prompt=SimpleNamespace(text="a b c"))
    assert astuple(_heard(listener, None, row)) == (heard, 3, errors / 3)
