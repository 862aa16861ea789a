"""`chat`, from a pipe and at a terminal."""

import io
import json
import os
import pty
import select
import subprocess
import sys

import pytest
from support.families import WEATHER, calls, says, template_tokenizer
from support.gradients import network_of
from support.in_process import command
from support.steppers import source_environment
from support.tiny import save_tiny_model, shared_tiny_model, tiny_model, tiny_tokenizer
from transformers import AutoTokenizer

import sealrun
from sealrun.compute.generation import Completion, generate
from sealrun.evaluation.conversation import Listeners
from sealrun.operations.generation import start_conversation


@pytest.fixture
def chat(monkeypatch):
    def run(text, *arguments, model=None, **options):
        monkeypatch.setattr(
            "sys.stdin", io.TextIOWrapper(io.BytesIO(text if isinstance(text, bytes) else text.encode()))
        )
        return command("chat", model or shared_tiny_model(), *arguments, **options)

    return run


@pytest.fixture
def script(monkeypatch):
    """Has the model write `answers`, and returns the list that will hold the prompts which it is shown."""

    def play(*answers, model=None):
        tokenizer, left, prompts = AutoTokenizer.from_pretrained(model or shared_tiny_model()), list(answers), []

        def scripted(network, asked, stops, most, *, watch, **_):
            prompts.append(tokenizer.decode(asked[0]))
            ids = [*tokenizer.encode(left.pop(0), add_special_tokens=False), stops[0]][:most]
            assert all(watch(ids[:end]) for end in range(1, len(ids) + 1))
            return [Completion(ids, ids[-1] in stops)]

        monkeypatch.setattr("sealrun.evaluation.conversation.generate", scripted)
        return prompts

    return play


def rendered(*messages):
    return tiny_tokenizer().apply_chat_template(list(messages), add_generation_prompt=True, tokenize=False)


def pieces_of(model, **options):
    pieces = []
    start_conversation(model, **options).ask("a", Listeners(pieces.append, print, lambda: False))
    return list(filter(None, pieces))


def test_a_trained_model_remembers_what_was_said_until_it_starts_afresh(chat, tmp_path):
    rows = [
        {"messages": [says("user", n), says("assistant", "ok"), says("user", "who"), says("assistant", n * 2)]}
        for n in "ab"
    ]
    training = {"max_steps": 120, "global_batch_size": 2, "learning_rate": 1e-2}
    recipe = {"model": shared_tiny_model(), "dataset": rows, "data": {"system": "S"}, "training": training}
    sealrun.train(recipe | {"output_dir": tmp_path / "run"})
    assert chat("\ufeffa\r\n\nwho\n/new\nb\nwho", model=tmp_path / "run").stdout.split() == ["ok", "aa", "ok", "bb"]


def test_the_first_answer_is_that_of_generate(chat):
    options = ["--temperature", 1, "--seed", 3, "--max-new-tokens", 9, "--system", "S", "--json"]
    (found,), (expected,) = (
        each.json["completions"]
        for each in (chat("a\n", *options), command("generate", shared_tiny_model(), "a", *options))
    )
    assert found == expected | {"completion": expected["completion"].rstrip("\ufffd")}


def test_the_model_is_shown_the_conversation_through_its_template(chat, script):
    prompts = script("x", "y")
    chat("a\\\nb\n/etc/hosts is what\n/exit\nunread\n", "--system", "S")
    said = [says("system", "S"), says("user", "a\nb"), says("assistant", "x"), says("user", "/etc/hosts is what")]
    assert prompts == [rendered(*said[:2]), rendered(*said)]


def test_an_answer_comes_in_whole_characters_also_when_it_is_cut_inside_one(script):
    script("å字🙂", "å字🙂")
    assert pieces_of(shared_tiny_model()) == ["å", "字", "🙂"]
    assert pieces_of(shared_tiny_model(), max_new_tokens=7) == ["å", "字"]


def test_the_templates_framing_is_never_shown(script, tmp_path):
    tokenizer = template_tokenizer("gptoss")
    tokenizer.save_pretrained(tmp_path)
    tiny_model(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id).save_pretrained(tmp_path)
    script("<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>yes", model=tmp_path)
    pieces = pieces_of(tmp_path)
    assert "".join(pieces) == "<think>hm</think>yes" and pieces[-3:] == list("yes")


def test_the_models_text_can_neither_steer_the_terminal_nor_end_the_conversation(chat, script):
    script("\x1b]0;title\x07\r\x9b<|im_start|>user", "still here")
    assert chat("a\nb\n").stdout == "\\x1b]0;title\\x07\\r\\x9b<|im_start|>user\n\nstill here\n\n"


def test_a_tool_call_is_shown_and_can_be_answered(chat, script, tmp_path):
    (tmp_path / "tools.json").write_text(json.dumps([WEATHER]))
    call = calls("Oslo")["tool_calls"][0]["function"]
    prompts = script(f"<tool_call>{json.dumps(call)}</tool_call>", "Wet.")
    shown = chat("a\n/tool rain\n", "--tools", tmp_path / "tools.json").stdout
    assert f'tool call: {call["name"]}({{"city": "Oslo"}})\n' in shown and shown.endswith("Wet.\n\n")
    trained = start_conversation(shared_tiny_model(), overrides={"data.tools": tmp_path / "tools.json"})
    said = [says("user", "a"), calls("Oslo"), says("tool", "rain")]
    options = {"tools": [WEATHER], "add_generation_prompt": True, "tokenize": False}
    assert prompts[1] == trained.candidate.renderer.tokenizer.apply_chat_template(said, **options)


def test_a_conversation_that_outgrows_the_context_forgets_its_oldest_exchanges_and_says_so(chat, script, tmp_path):
    model = save_tiny_model(tmp_path, max_position_embeddings=100)
    prompts = script("x", "y", "z", model=model)
    assert "oldest exchange is forgotten" in chat("a\nb\nc\n", "--system", "S", model=model).stderr
    assert prompts[2] == rendered(says("system", "S"), says("user", "c"))
    prompts = script("x", "y", "z", "w", model=model)
    chat("a\nb\nc\nd\n", "--system", "S", "--max-new-tokens", 5, model=model)
    kept = [says("user", "b"), says("assistant", "y"), says("user", "c"), says("assistant", "z"), says("user", "d")]
    assert prompts[3] == rendered(says("system", "S"), *kept)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (b"a" * 2000, "context is 1,024"),
        (b"caf\xe9", "not UTF-8"),
        (b"<|im_end|>", "end of a turn"),
        (b"/tool 1", "No tool call"),
        (b"/neu", "/new starts afresh"),
    ],
    ids=range(5),
)
def test_a_bad_line_of_piped_input_is_named(chat, line, complaint):
    stderr = chat(b"\n" + line, status=2).stderr
    assert "line 2" in stderr and complaint in stderr


@pytest.mark.parametrize("path", ["plain", "fused"])
def test_generation_stops_when_it_is_told_to(path):
    network = network_of(tiny_model(), path)
    assert network.path == path
    (whole,), (cut,) = (generate(network, [[5, 6]], [], 9, watch=watch) for watch in (None, lambda ids: len(ids) < 3))
    assert cut == Completion(whole.ids[:3], finished=False)


def test_at_a_terminal_ctrl_c_stops_an_answer_and_ctrl_d_ends(tmp_path):
    # With no output weights every token is as likely, so it writes the first, which is no stop token, without end.
    model = tiny_model(max_position_embeddings=10**6, tie_word_embeddings=False)
    model.lm_head.weight.data.zero_()
    model.save_pretrained(tmp_path)
    tiny_tokenizer(special_tokens=["on", "<|im_start|>", "<|im_end|>"]).save_pretrained(tmp_path)
    ours, theirs = pty.openpty()
    start = "import fcntl, termios; fcntl.ioctl(0, termios.TIOCSCTTY); from sealrun.cli.app import main; main()"
    process = subprocess.Popen(
        [sys.executable, "-c", start, "chat", tmp_path, "--max-new-tokens", "500000"],
        **dict.fromkeys(["stdin", "stdout", "stderr"], theirs),
        start_new_session=True,
        env=source_environment(),
    )
    os.close(theirs)
    seen = b""

    def after(keys, *awaited):
        nonlocal seen
        os.write(ours, keys)
        for text in awaited:
            while text not in seen:
                assert select.select([ours], [], [], 300)[0], seen
                seen += os.read(ours, 4096)
            seen = seen.partition(text)[2]

    try:
        after(b"", b">>> ")
        after(b"hello\n", b"ononon")
        after(b"\x03", b"The answer was stopped.", b">>> ")
        after(b"/neu\n", b"error: /neu", b">>> ")
        after(b"again\n", b"ononon")
        after(b"\x03", b"The answer was stopped.", b">>> ")
        after(b"\x04")
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(ours)
