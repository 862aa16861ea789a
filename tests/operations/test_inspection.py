import json
import shutil

import pytest
from support.in_process import command
from support.recipes import write_recipe
from support.tiny import shared_tiny_model

from sealrun.operations.inspection import inspect


def chat(*texts):
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]}


def test_examples_show_the_text_and_what_of_it_is_trained(tmp_path):
    recipe = write_recipe(tmp_path, rows=[chat("Hi", "Hé", "More", "No"), *(chat(c, "x") for c in "abcd")])
    examples = command("inspect", recipe, "--json").json["examples"]
    assert len(examples) == 3
    assert examples[0]["trained_text"] == "Hé<|im_end|>No<|im_end|>"
    assert examples[1]["text"] == "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\nx<|im_end|>"
    assert not (tmp_path / "run").exists()


def test_no_weights_are_loaded(tmp_path):
    model = shutil.copytree(shared_tiny_model(), tmp_path / "model")
    (model / "model.safetensors").write_bytes(b"not weights")
    assert inspect(write_recipe(tmp_path, model=str(model)))["rows"] == 10


def test_trained_text_is_marked_and_a_rows_text_stays_text(tmp_path, monkeypatch):
    recipe = write_recipe(tmp_path, rows=[chat("[bold]a[/x]\x1b[2J", "b")])
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    plain = command("inspect", recipe).stdout
    assert "[bold]a[/x]\\x1b[2J" in plain and "assistant\n⟦b<|im_end|>⟧" in plain and "\x1b" not in plain
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert "assistant\n\x1b[32m\x1b[1mb<|im_end|>\x1b[0m" in command("inspect", recipe).stdout


def test_overlong_rows_are_listed_and_every_row_is_in_the_histogram(tmp_path):
    recipe = write_recipe(tmp_path, rows=[chat("a" * n, "b") for n in (1, 2, 40, 100)], training={"max_length": 61})
    result = inspect(recipe)
    lengths = result["lengths"]
    assert (lengths["min"], lengths["max"]) == (22, 121)
    assert [(part["from"], part["rows"]) for part in lengths["histogram"] if part["rows"]] == [
        (22, 2),
        (52, 1),
        (112, 1),
    ]
    assert [(row["place"][-6:], row["tokens"]) for row in result["overlong"]["first"]] == [("line 4", 121)]
    assert "Raise training.max_length to 121" in command("inspect", recipe).stdout


def test_the_saving_is_the_share_of_tokens_that_an_update_holds_more_than_once(tmp_path):
    recipe = write_recipe(tmp_path, rows=[chat("s" * 100 + c, "x") for c in "abcd"], training={"max_steps": 1})
    shared, own = 106, 16
    assert inspect(recipe)["sharing"]["saved"] == pytest.approx(3 * shared / (4 * (shared + own)))
    assert inspect(recipe, ["training.global_batch_size=1"])["sharing"]["saved"] == 0


def test_a_grpo_prompt_is_shared_by_its_completions(tmp_path):
    recipe = write_recipe(tmp_path, method="grpo", training={"num_generations": 4})
    result = inspect(recipe)
    assert result["sharing"]["saved"] == 0.75
    assert result["examples"][0]["text"].endswith("<|im_start|>assistant\n")
    assert "128 of them kept for the completion" in command("inspect", recipe).stdout


def test_a_stage_in_which_no_row_fits_is_shown_as_refused_even_if_rows_may_be_dropped(tmp_path):
    (tmp_path / "long.jsonl").write_text(json.dumps(chat("a" * 100, "b")))
    recipe = write_recipe(tmp_path, rows=[chat("a", "b")], data={"overlong": "drop"}, training={"max_length": 61})
    stages = [{"name": "short", "dataset": "train.jsonl"}, {"name": "long", "dataset": "long.jsonl"}]
    result = inspect(recipe, {"dataset": None, "training.max_steps": None, "stages": stages})
    assert result["overlong"]["remedy"] == "Raise training.max_length to 121: as it is, no row fits."
