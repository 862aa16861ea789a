"""What needs no llama.cpp. The converter here is a script that records what it is given."""

import json
import sys

import pytest
from support.families import WEATHER, calls, family_tokenizer, says, template_tokenizer
from support.in_process import command
from support.recipes import write_recipe
from support.serving import SYSTEM, TOOLS
from support.tiny import CHATML, save_tiny_model, tiny_tokenizer

import sealrun
from sealrun.models.gguf.conversations import conversations
from sealrun.models.gguf.jinja import for_llama_cpp
from sealrun.models.gguf.ollama import modelfile
from sealrun.models.gguf.outline import find_outline
from sealrun.models.gguf.writing import added_bos
from sealrun.tokens.rendering import Renderer

RECORDER = """
import json, pathlib, sys
model, options = pathlib.Path(sys.argv[1]), dict(zip(sys.argv[2::2], sys.argv[3::2]))
seen = {name: json.loads((model / f"{name}.json").read_text()) for name in ("config", "tokenizer_config")}
pathlib.Path(options["--outfile"]).write_text(json.dumps(seen | {"type": options["--outtype"]}))
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    tiny_tokenizer(eos_token="<|endoftext|>").save_pretrained(save_tiny_model(folder / "base", eos_token_id=0))
    rows = [{"messages": [says("user", city), calls(city)], "tools": [WEATHER]} for city in "ABCD"]
    command("train", write_recipe(folder, rows=rows, model="./base", data={"system": "Be curt."}))
    return folder / "run"


@pytest.fixture
def converter(tmp_path, monkeypatch):
    (home := tmp_path / "llama.cpp").mkdir()
    monkeypatch.setenv("SEALRUN_LLAMA_CPP", str(home))
    monkeypatch.setenv("PATH", str(home))
    return home / "convert_hf_to_gguf.py"


def test_a_missing_program_is_named_with_the_way_to_get_it_before_the_run_is_read(tmp_path, converter, monkeypatch):
    def refusal(kind):
        return command("export", tmp_path / "no-run", tmp_path / "out", "--gguf", kind, status=2).stderr

    assert "git clone" in refusal("f16") and 'Did you mean "q4_k_m"' in refusal("Q4KM")
    converter.touch()
    assert "needs llama-quantize" in refusal("Q4_K_M")
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    assert ".[gguf]" in refusal("f16")


def test_the_converter_gets_unrounded_weights_and_the_token_that_ends_a_turn(run, tmp_path, converter):
    converter.write_text(RECORDER)
    result = sealrun.export(run, out := tmp_path / "out", gguf="Q8_0", dtype="float16")
    assert (result["kind"], result["dtype"], result["gguf"]) == ("merged", "float16", str(out / "model-q8_0.gguf"))
    seen = json.loads((out / "model-q8_0.gguf").read_text())
    assert (seen["type"], seen["config"]["dtype"]) == ("q8_0", "float32")
    assert (seen["tokenizer_config"]["eos_token"], seen["tokenizer_config"]["add_bos_token"]) == ("<|im_end|>", False)
    assert "were not compared" in result["notes"][0] and not list(out.glob(".*"))
    text = (out / "Modelfile").read_text()
    for part in (
        "FROM ./model-q8_0.gguf",
        'stop "<|im_end|>"',
        'stop "<|endoftext|>"',
        "Be curt.",
        "get_weather(city)",
    ):
        assert part in text


def test_a_converter_that_fails_is_quoted_and_leaves_nothing(run, tmp_path, converter):
    converter.write_text("raise SystemExit('Model Tiny is not supported')")
    assert "Tiny is not supported" in command("export", run, tmp_path / "out", "--gguf", "f16", status=1).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["llama.cpp"]


def test_a_server_that_cannot_start_is_reported(run, tmp_path, converter):
    converter.write_text(RECORDER)
    (server := converter.with_name("llama-server")).write_text("#!/bin/sh\necho 'error: unknown architecture'; exit 1")
    server.chmod(0o755)
    assert "unknown architecture" in command("export", run, tmp_path / "out", "--gguf", "f16").stderr


@pytest.mark.parametrize("family", ["smollm2", "gemma", "llama3_2", "qwen3"])
def test_the_template_for_llama_cpp_renders_as_the_trained_one_and_avoids_what_it_lacks(family):
    tokenizer = Renderer(
        family_tokenizer(family), uses_tools=True, template_kwargs={"enable_thinking": False}
    ).tokenizer
    trained = list(conversations(tokenizer, SYSTEM, TOOLS))
    tokenizer.chat_template = for_llama_cpp(tokenizer, "<other>")
    assert list(conversations(tokenizer, SYSTEM, TOOLS)) == trained and len(trained) == 6
    assert not any(text in tokenizer.chat_template for text in ("dict(", "map('tojson')", "strftime_now"))


def test_a_server_adds_bos_only_where_the_tokenizer_and_the_template_both_do():
    assert [added_bos(family_tokenizer(name)) for name in ("llama3", "qwen3")] == ["<|begin_of_text|>", ""]
    assert added_bos(tiny_tokenizer(bos_token="<|im_start|>")) == ""
    text, _ = modelfile("a.gguf", Renderer(family_tokenizer("llama3")), None, [], "<|begin_of_text|>")
    assert "<|start_header_id|>" in text and "<|begin_of_text|>" not in text


def test_the_outline_keeps_a_templates_own_system_prompt_and_a_tools_whole_schema():
    outline = find_outline(family_tokenizer("qwen2_5"), TOOLS)
    assert "You are Qwen" in outline.borders["start", "user"]
    assert [text for _, text in outline.tools] == [json.dumps(tool, ensure_ascii=False) for tool in TOOLS]


def test_a_template_that_ollama_cannot_follow_gets_no_modelfile_and_a_note():
    numbered = Renderer(tiny_tokenizer(CHATML.replace("+ '\n' +", "+ loop.index | string +")))
    text, (note,) = modelfile("a.gguf", numbered, None, [], "")
    assert text is None and "according to its place" in note
    xml = Renderer(template_tokenizer("glm4moe"))
    assert modelfile("a.gguf", xml, None, TOOLS, "")[0] is None
    assert ".Tools" not in modelfile("a.gguf", xml, None, [], "")[0], "so that Ollama refuses tools"


def test_what_a_template_does_to_a_messages_text_is_noted():
    notes = {name: modelfile("a", Renderer(family_tokenizer(name)), None, [], "")[1] for name in ("llama3", "qwen3")}
    assert "trims" in notes["llama3"][0] and "drops the thought" in notes["qwen3"][0]
