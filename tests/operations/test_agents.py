import csv

import pytest
from support.agents import agent_recipe, calling_model, table_recipe
from support.in_process import command
from support.recipes import grpo_recipe, read_lines, write_rows

import sealrun


def test_eval_plays_the_episodes_that_the_run_did_alone_and_against_another_model(tmp_path):
    recipe, run, dev = table_recipe(tmp_path, training={"max_steps": 1}), tmp_path / "run", tmp_path / "dev.jsonl"
    metrics = sealrun.train(recipe)["metrics"]
    found = sealrun.evaluate(run, dev, agent=run, against=calling_model())
    assert found["score"] == pytest.approx(metrics["eval_score"]) and found["difference"]["rows"] == 3
    assert found["tools"]["call_frequency"] == metrics["eval_tools/call_frequency"] > 0
    for result, logged in zip(found["results"], read_lines(run / "eval_episodes.jsonl"), strict=True):
        assert result["episode"]["turns"] == logged["episode"]["turns"]
        assert result["against"]["episode"]["observation"] == logged["episode"]["observation"]

    options = ["--data", dev, "--agent", recipe, "--out", tmp_path / "out.csv"]
    shown = command("eval", run, *options, "--set", "training.max_tool_calling_iterations=1").stdout
    assert "by rewards" in shown and "100.0% of rows met the turn limit" in shown
    assert len(list(csv.DictReader((tmp_path / "out.csv").open(encoding="utf-8-sig")))) == 3


def test_eval_runs_only_the_tools_that_it_is_given_and_says_when_calls_went_unanswered(tmp_path):
    sealrun.train(agent_recipe(tmp_path, training={"max_steps": 1}))
    (tmp_path / "ran").unlink()
    rows = write_rows(tmp_path / "test.jsonl", [{"prompt": "play", "solution": 3}])
    alone = sealrun.evaluate(tmp_path / "run", rows, scorer="number", max_new_tokens=9)
    assert any("add --agent" in note for note in alone["notes"]) and not (tmp_path / "ran").exists()
    tools = {"tools": [f"{tmp_path}/dice.py:roll"]}
    played = sealrun.evaluate(tmp_path / "run", rows, scorer="number", overrides=tools, max_new_tokens=600)
    assert played["tools"]["call_frequency"] > 0 and (tmp_path / "ran").exists()
    with pytest.raises(sealrun.InputError, match="Add --scorer"):
        sealrun.evaluate(tmp_path / "run", rows, overrides=tools)
    with pytest.raises(sealrun.InputError, match="names no tools and no environment"):
        sealrun.evaluate(tmp_path / "run", rows, agent=grpo_recipe(tmp_path, "plain"))


def test_inspect_shows_the_prompt_with_the_tools(tmp_path):
    report = command("inspect", agent_recipe(tmp_path), "--json").json
    assert "roll(sides: integer (How many.)): Rolls a die." in report["examples"][0]["text"]
