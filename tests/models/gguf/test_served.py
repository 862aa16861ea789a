"""A real model, converted by llama.cpp and served by llama-server and by Ollama."""

import json

import pytest
from support.families import WEATHER, calls, family_tokenizer, says, template_names, template_tokenizer
from support.in_process import command
from support.recipes import write_recipe, write_rows
from support.serving import BOOK, MOST_TOKENS, SMOL, SYSTEM, TOOLS, desk_rows, llama_server, needed, ollama
from transformers import AutoTokenizer

import sealrun
from sealrun.errors import InputError
from sealrun.models.gguf.jinja import for_llama_cpp
from sealrun.models.gguf.ollama import modelfile
from sealrun.models.gguf.programs import LlamaCpp
from sealrun.models.gguf.trial import try_served
from sealrun.tokens.rendering import Renderer
from sealrun.tokens.templates import render

pytestmark = pytest.mark.slow

BOOKING = {"type": "function", "function": {"name": "book", "arguments": {"seats": 2, "area": "café"}}}
ASKED = [
    [says("user", "Weather in Zürich?")],
    [says("system", "Answer in French."), says("user", "Weather in Quito?")],
    [says("user", "Hello."), says("assistant", "Hello!"), says("user", "Weather in Hanoi?")],
    [says("user", "Weather in Oslo?"), calls("Oslo"), says("tool", '{"sky": "<clear> & cold"}')],
    [says("user", "For two."), says("assistant", "Gladly.", tool_calls=[BOOKING]), says("tool", "Booked.")],
]


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    needed("SEALRUN_LLAMA_CPP")
    folder = tmp_path_factory.mktemp("served")
    (folder / "tools.json").write_text(json.dumps(TOOLS))
    recipe = write_recipe(
        folder,
        rows=desk_rows(["Oslo", "Lima", "Rome", "Cairo"]),
        model={"name": SMOL, "allow_download": True},
        data={"system": SYSTEM, "tools": "tools.json"},
        training={"max_steps": 16, "learning_rate": 2e-3},
        lora={"r": 8},
        runtime={"compile": False},
    )
    command("train", recipe)
    return folder / "run", command("export", folder / "run", folder / "out", "--gguf", "f16", "--json").json


@pytest.fixture(scope="module")
def evaluated(shipped):
    """For each of ASKED: the messages, the ids that `eval` prompted the run with, and its answer."""
    run, prompts, prompt = shipped[0], {}, Renderer.prompt
    data = write_rows(run.parent / "test.jsonl", [{"messages": [*asked, says("assistant", "-")]} for asked in ASKED])

    def recorded(self, row, *room):
        prompts[row.place] = row.prompt, prompt(self, row, *room)
        return prompts[row.place][1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Renderer, "prompt", recorded)
        results = sealrun.evaluate(run, data, scorer="exact", max_new_tokens=MOST_TOKENS)["results"]
    found = [(*prompts[result["place"]], result["completion"]) for result in results]
    assert found[0][0][0] == says("system", SYSTEM)
    assert found[0][2].startswith('<tool_call>{"name": "get_weather"'), "the model has learnt to call its tool"
    return found


def test_the_export_is_in_the_bases_dtype_and_its_own_trial_finds_no_difference(shipped):
    run, result = shipped
    assert result["dtype"] == "bfloat16" and not [note for note in result["notes"] if "llama-server" in note]
    assert str(run.parent).encode() not in (run.parent / "out/model-f16.gguf").read_bytes()


def test_llama_server_gives_the_prompt_ids_and_the_greedy_answers_of_eval(shipped, evaluated, tmp_path):
    with llama_server(shipped[1]["gguf"], tmp_path) as ask:
        for messages, ids, answer in evaluated:
            prompt = ask("/apply-template", messages=messages, tools=TOOLS)["prompt"]
            assert ask("/tokenize", content=prompt, add_special=True)["tokens"] == ids
            reply = ask("/v1/chat/completions", messages=messages, tools=TOOLS, max_tokens=MOST_TOKENS)
            assert reply["usage"]["prompt_tokens"] == len(ids)
            assert as_text(reply["choices"][0]["message"]) == answer


def as_text(message):
    """A reply as the model wrote it, if the server has read calls from it."""
    made = [call["function"] for call in message.get("tool_calls") or ()]
    made = [
        (call["name"], json.loads(given) if isinstance(given := call["arguments"], str) else given) for call in made
    ]
    texts = [json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False) for name, arguments in made]
    return (message["content"] or "") + "\n".join(f"<tool_call>{text}</tool_call>" for text in texts)


def test_the_trial_reports_a_number_that_llama_cpp_prints_otherwise_and_a_token_that_does_not_stop_it(shipped):
    tokenizer = AutoTokenizer.from_pretrained(shipped[1]["folder"])
    renderer = Renderer(tokenizer, other_stop_ids=[tokenizer.convert_tokens_to_ids("<gh_stars>")])
    tool = json.loads(json.dumps(BOOK).replace('"minimum": 1', '"minimum": 1.0'))
    prompts, stops = try_served(LlamaCpp.find("f16").server, shipped[1]["gguf"], renderer, None, [tool])
    assert "given its tools" in prompts and "=1.0" in prompts and "a question" not in prompts
    assert "does not stop at <gh_stars>" in stops


@pytest.mark.parametrize("family", ["gemma", "llama3_2", "qwen3"])
def test_llama_cpp_runs_all_that_sealrun_adds_to_a_template(shipped, tmp_path, family):
    """Gemma's gets a system role and tools, Llama's a fixed date, and Qwen's a setting that the server has too."""
    tokenizer = Renderer(
        family_tokenizer(family), uses_tools=True, template_kwargs={"enable_thinking": False}
    ).tokenizer
    (tmp_path / "template.jinja").write_text(for_llama_cpp(tokenizer, "<|im_end|>"))
    messages = [says("system", SYSTEM), *ASKED[3]]
    with llama_server(shipped[1]["gguf"], tmp_path, "--chat-template-file", tmp_path / "template.jinja") as ask:
        shown = ask("/apply-template", messages=messages, tools=TOOLS)["prompt"]
    assert shown == render(tokenizer, messages, TOOLS, prompt=True, settings={"bos_token": "<|im_start|>"})


@pytest.mark.exhaustive
def test_a_quantised_gguf_is_smaller_and_still_calls_the_tool(shipped, evaluated, tmp_path):
    result = sealrun.export(shipped[0], tmp_path / "out", gguf="Q4_K_M")
    assert (tmp_path / "out/model-q4_k_m.gguf").stat().st_size < 120e6
    with llama_server(result["gguf"], tmp_path) as ask:
        reply = ask("/v1/chat/completions", messages=evaluated[0][0], tools=TOOLS, max_tokens=MOST_TOKENS)
    assert "get_weather" in as_text(reply["choices"][0]["message"])


def rendered(chat, messages, tools=None):
    reply = chat(messages, tools, _debug_render_only=True)
    return reply["_debug_info"]["rendered_template"] if "error" not in reply else reply


@pytest.mark.exhaustive
def test_ollama_gives_the_prompts_and_the_greedy_answers_of_eval(shipped, evaluated, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(shipped[1]["folder"])
    with ollama(tmp_path) as (create, chat):
        create(shipped[1]["modelfile"])
        for asked, (_, ids, answer) in zip(ASKED, evaluated, strict=True):  # the Modelfile has the system prompt
            assert tokenizer.encode(rendered(chat, asked, TOOLS)) == ids
            reply = chat(asked, TOOLS)
            assert (reply["prompt_eval_count"], as_text(reply["message"])) == (len(ids), answer)
        assert chat(ASKED[0], TOOLS)["message"]["tool_calls"][0]["function"]["name"] == "get_weather"


@pytest.mark.exhaustive
def test_ollama_renders_each_template_as_transformers_does_or_refuses(shipped, tmp_path):
    (tmp_path / "model.gguf").symlink_to(shipped[1]["gguf"])
    new = {"type": "function", "function": WEATHER["function"] | {"name": "get_tides"}}
    hostile = 'Say """ and {{ .Prompt }}, \\n or `x`.\r\nFROM other'
    twice = [says("user", "Both?"), calls("Oslo", "Lima"), says("tool", "Cold."), says("tool", "Warm.")]
    same = {}
    with ollama(tmp_path) as (create, chat):
        for name in template_names():
            for tools in ([], TOOLS):
                try:
                    renderer = Renderer(template_tokenizer(name), uses_tools=bool(tools))
                except InputError:
                    continue
                text, notes = modelfile("model.gguf", renderer, hostile, tools, "")
                if text is None:
                    assert "cannot be carried to Ollama" in notes[0]
                    continue
                (tmp_path / "Modelfile").write_text(text)
                create(tmp_path / "Modelfile")
                cases = [(asked, tools) for asked in ([*ASKED, twice] if tools else ASKED[:3])]
                for asked, shown in cases + ([(ASKED[0], [new, BOOK])] if tools else []):
                    whole = asked if asked[0]["role"] == "system" else [says("system", hostile), *asked]
                    if isinstance(found := rendered(chat, asked, shown), str):
                        assert found == render(renderer.tokenizer, whole, shown, prompt=True), name
                        same[name] = same.get(name, 0) + 1
                    else:
                        assert "has no place for" in found["error"] or "Only the tools" in found["error"], name
    assert [same[name] for name in ("smollm2", "qwen2_5", "qwen3", "llama3", "gemma3")] == [10] * 5, same
    assert same["llama3_1"] >= 7
