"""`eval` on plain text, held to what plain transformers computes."""

import math
from pathlib import Path

import pytest
import torch
from support.in_process import command
from support.pretraining import WINDOW, documents, pretrain_recipe
from support.recipes import write_rows
from support.tiny import save_tiny_model, tiny_model, tiny_tokenizer
from tokenizers import processors
from transformers import AutoModelForCausalLM, AutoTokenizer

import sealrun

CONTEXT = 16
TEXTS = ["così", "to be or not to be, " * 3, "x" * CONTEXT, "y" * (CONTEXT + 1)]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(Path("docs.jsonl"), [{"text": text, "id": number} for number, text in enumerate(TEXTS)])


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """It has no chat template."""
    return save_tiny_model(tmp_path_factory.mktemp("plain"), template=None, max_position_embeddings=CONTEXT)


@pytest.fixture(scope="module")
def worded(tmp_path_factory):
    """Its tokenizer has whole words, and puts a token before every text."""
    folder, tokenizer = tmp_path_factory.mktemp("worded"), tiny_tokenizer(None)
    tokenizer.add_tokens(["to be", " or not "])
    start = [("<|im_start|>", 1)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<|im_start|> $A", special_tokens=start)
    tokenizer.save_pretrained(folder)
    tiny_model(seed=1, vocab_size=len(tokenizer), max_position_embeddings=CONTEXT).save_pretrained(folder)
    return folder


def reference(folder, text, start=()):
    """A text's nats and tokens, each token predicted by a pass of its own."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    ids, total = tokenizer.encode(text, add_special_tokens=False), 0.0
    seen = list(start) or [tokenizer.eos_token_id]
    for token in ids:
        if len(seen) > CONTEXT:
            seen = [*start, seen[-1]]
        total -= model(torch.tensor([seen])).logits[0, -1].log_softmax(0)[token].item()
        seen.append(token)
    return total, len(ids)


@pytest.mark.parametrize(("name", "start"), [("plain", []), ("worded", [1])])
def test_every_token_counts_once_also_past_the_context(request, name, start):
    model = request.getfixturevalue(name)
    result = sealrun.evaluate(model, "docs.jsonl")
    nats, tokens = zip(*(reference(model, text, start) for text in TEXTS), strict=True)
    size = len("".join(TEXTS).encode())
    assert [row["target_tokens"] for row in result["results"]] == list(tokens)
    assert [row["loss"] * row["target_tokens"] for row in result["results"]] == pytest.approx(nats, rel=1e-5)
    loss = sum(nats) / sum(tokens)
    for key, value in {
        "loss": loss,
        "perplexity": math.exp(loss),
        "bits_per_byte": sum(nats) / math.log(2) / size,
    }.items():
        low, high = result[f"{key}_interval"]
        assert low < result[key] == pytest.approx(value, rel=1e-4) and result[key] < high
    assert (result["tokens"], result["bytes"], result["results"][1]["columns"]) == (sum(tokens), size, {"id": 1})


def test_models_with_other_tokenizers_are_paired_on_bits_per_byte(plain, worded):
    result = sealrun.evaluate(worded, "docs.jsonl", against=plain)
    paired, rows = result["bits_per_byte_difference"], result["results"]
    assert paired["mean"] == pytest.approx(result["bits_per_byte"] - result["against"]["bits_per_byte"])
    assert paired["wins"] == sum(row["bits_per_byte"] < row["against"]["bits_per_byte"] for row in rows) > 0
    assert paired["rows"] == len(TEXTS) and result["loss_difference"] is None
    assert "only their bits per byte" in result["notes"][-1]
    assert f"{paired['mean']:+.4f}" in command("eval", worded, "--data", "docs.jsonl", "--against", plain).stdout
    assert sealrun.evaluate(plain, "docs.jsonl", against=plain)["loss_difference"]["mean"] == 0


def test_a_text_file_is_one_document_whose_passages_give_an_interval(worded):
    text = "[1] " + "\n".join(documents(120))
    Path("book.txt").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    cut, whole = sealrun.evaluate(worded, "book.txt"), sealrun.evaluate(worded, [{"text": text}])
    assert cut["rows"] > 2 and cut["bits_per_byte_interval"] and whole["bits_per_byte_interval"] is None
    for key in ("tokens", "bytes", "loss", "bits_per_byte"):
        assert cut[key] == pytest.approx(whole[key], rel=1e-6)


def test_fresh_weights_are_read_in_the_windows_that_they_were_trained_on(tmp_path):
    rows = [{"body": text} for text in documents(30)]
    sealrun.train(pretrain_recipe(tmp_path, rows=rows, data={"columns": {"text": "body"}}, training={"max_steps": 1}))
    assert sealrun.evaluate("run", rows)["max_length"] == sealrun.evaluate("run@1", rows)["max_length"] == WINDOW
    assert sealrun.evaluate("run", "docs.jsonl", max_length=99)["max_length"] == 99


def test_an_export_and_a_later_run_keep_the_window_of_fresh_weights(tmp_path):
    sealrun.train(pretrain_recipe(tmp_path, training={"max_steps": 1}))
    sealrun.export("run", "out")
    ran, exported = (sealrun.evaluate(name, "docs.jsonl") for name in ("run", "out"))
    assert (exported["max_length"], exported["loss"]) == (WINDOW, ran["loss"])
    for name, length in {"shorter": WINDOW // 2, "longer": WINDOW + 4}.items():
        sealrun.train(pretrain_recipe(tmp_path, name, model="./out", training={"max_steps": 1, "max_length": length}))
        assert sealrun.evaluate(name, "docs.jsonl")["max_length"] == max(WINDOW, length)


@pytest.mark.parametrize(
    ("text", "arguments", "complaint"),
    [
        ("words", ["--scorer", "exact"], "no prompts to score"),
        ("words", ["--max-length", CONTEXT + 1], "is 16. Lower it"),
        (" \n", [], "blank"),
    ],
)
def test_bad_requests_get_a_clear_error(plain, text, arguments, complaint):
    Path("a.txt").write_text(text)
    assert complaint in command("eval", plain, "--data", "a.txt", *arguments, status=2).stderr


def test_conversations_stay_conversations_beside_a_text_column_or_in_a_txt_file(tmp_path):
    rows = write_rows(Path("rows.txt"), [{"prompt": "a", "completion": "b", "text": "a b"}])
    assert sealrun.evaluate(save_tiny_model(tmp_path / "chat"), rows)["results"][0]["reference"] == "b"
