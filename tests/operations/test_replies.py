"""Every command that scores a reply reads it through the model's template."""

import json

import pytest
from support.families import WEATHER, calls, says, template_tokenizer
from support.recipes import read_lines, training_lines, write_recipe, write_rows
from support.tiny import tiny_model

import sealrun
from sealrun.compute.generation import Completion
from sealrun.data.settings import DataSettings
from sealrun.operations import evaluation, generation
from sealrun.plans.recipe import ModelSettings

ROWS = [
    {"messages": [says("user", "Sky?"), says("assistant", "blue")]},
    {"messages": [says("user", "Rain?"), calls("Oslo")]},
]
REPLIES = {
    "Sky?": "<|channel|>analysis<|message|>Red?<|end|><|start|>assistant<|channel|>final<|message|>blue<|return|>",
    "Rain?": ' to=functions.get_weather<|channel|>commentary json<|message|>{"city": "Oslo"}<|call|>',
}
CALL = {"name": "get_weather", "arguments": {"city": "Oslo"}}
MINE = f"""
def mine(completions):
    wanted = [{{"content": "<think>Red?</think>blue"}}, {{"tool_calls": [{{"type": "function", "function": {CALL}}}]}}]
    return [any(message | part == message for part in wanted) for [message] in completions]
"""


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    """For a model with gpt-oss's template, which gives REPLIES."""
    tokenizer = template_tokenizer("gptoss")
    tiny_model(vocab_size=len(tokenizer), max_position_embeddings=2048).save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    (tmp_path / "tools.json").write_text(json.dumps([WEATHER]))
    (tmp_path / "mine.py").write_text(MINE)

    def generate(network, prompts, *_, **__):
        texts = [reply for prompt in prompts for asked, reply in REPLIES.items() if asked in tokenizer.decode(prompt)]
        return [Completion(tokenizer.encode(text, add_special_tokens=False), True) for text in texts]

    for module in ("evaluation.scoring", "evaluation.candidate", "training.objectives.rollouts"):
        monkeypatch.setattr(f"sealrun.{module}.generate", generate)
    monkeypatch.setattr("sealrun.integrations.trainers.PlannedGrpo.complete", generate)
    common = {"model": str(tmp_path / "base"), "data": {"tools": "tools.json"}, "training": {"max_steps": 1}}
    return lambda rows=ROWS, **keys: write_recipe(tmp_path, rows=rows, **common | keys)


def test_evaluation_and_generation_see_no_framing(recipe, tmp_path):
    write_rows(tmp_path / "dev.jsonl", ROWS)
    result = sealrun.train(recipe(evaluation={"dataset": "dev.jsonl", "scorer": "exact"}))
    assert result["metrics"]["eval_score"] == 1
    found = sealrun.evaluate(tmp_path / "run", tmp_path / "dev.jsonl", scorer="tool_call")
    assert found["score"] == 1
    sky, rain = found["results"]
    assert (sky["thought"], sky["answer"], sky["tool_calls"], rain["tool_calls"]) == ("Red?", "blue", [], [CALL])
    assert REPLIES["Sky?"] == sky["completion"] + "<|return|>"
    sky, rain = generation.generate(tmp_path / "run", list(REPLIES))["completions"]
    assert (sky["completion"], sky["tool_calls"], rain["tool_calls"]) == ("<think>Red?</think>blue", [], [CALL])


@pytest.mark.parametrize("engine", ["sealrun", "trl"])
def test_rewards_see_no_framing(recipe, tmp_path, engine):
    sealrun.train(recipe(method="grpo", rewards=["exact", "tool_call", "mine.py:mine"], runtime={"engine": engine}))
    assert [line["rewards"] for line in read_lines(tmp_path / "run/rollouts.jsonl")] == [[1, 1, 1]] * 4


def test_calls_that_no_reply_could_match_are_refused_before_any_training(recipe, tmp_path):
    rows = [{"prompt": [says("user", "Rain?")], "solution": [CALL, CALL]}]
    for _ in range(2):
        with pytest.raises(sealrun.InputError, match=r"train\.jsonl, line 1: .*would score 0"):
            sealrun.train(recipe(rows, method="grpo", rewards=["tool_call"]))
    assert not list(tmp_path.glob("run/metrics.jsonl"))
    with pytest.raises(sealrun.InputError, match="would score 0"):
        overrides = {"data.tools": str(tmp_path / "tools.json")}
        sealrun.evaluate(tmp_path / "base", tmp_path / "train.jsonl", scorer="tool_call", overrides=overrides)
    mixed = write_rows(tmp_path / "mixed.jsonl", [*rows, ROWS[0]])
    model, settings = ModelSettings(name=str(tmp_path / "base")), DataSettings(tools=str(tmp_path / "tools.json"))
    for_a_learner = evaluation.evaluate_rows(model, str(mixed), settings, scorer="tool_call", loss=False)
    assert [(line["dropped"], line["score"]) for line in for_a_learner] == [(True, None), (False, 1)]
    sealrun.train(recipe(rows, method="grpo", rewards=["mine.py:mine"]))
    assert training_lines(tmp_path / "run")[0]["reward"] == 1
