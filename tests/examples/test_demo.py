import runpy
from pathlib import Path

import pytest
from support.recipes import read_lines
from support.tiny import shared_tiny_model

import sealrun

DEMO = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "demo" / "demo.py"))


def tiny_recipe(folder):
    """The demo's own recipe and rows, with a model that needs no download."""
    recipe = DEMO["write_task"](folder)
    lines = recipe.read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(shared_tiny_model())).splitlines()
    recipe.write_text("\n".join(line for line in lines if "revision" not in line))
    return recipe


def test_the_demo_plans_the_same_each_time_and_holds_out_new_requests(tmp_path):
    first, second = (
        sealrun.plan(tiny_recipe(tmp_path / name), overrides={"evaluation.dataset": "test.jsonl"}) for name in "ab"
    )
    assert (first["plan_id"], first["shared_prompts"], first["notes"]) == (second["plan_id"], 0, [])
    trained = (tmp_path / "a" / "train.jsonl").read_text()
    for row in read_lines(tmp_path / "a" / "test.jsonl"):
        arguments = row["messages"][1]["tool_calls"][0]["function"]["arguments"]
        assert any(f'"{value}"' not in trained for value in arguments.values() if isinstance(value, str))


@pytest.mark.slow
def test_the_demo_trains_and_prints_the_measured_accuracy(tmp_path, capsys):
    recipe = tiny_recipe(tmp_path)
    DEMO["train"](recipe)
    DEMO["compare"](recipe)
    results = read_lines(tmp_path / "results.jsonl")
    assert len(results) == DEMO["TEST_ROWS"]
    assert f"after:  {sum(result['score'] for result in results) / len(results):6.1%}" in capsys.readouterr().out
