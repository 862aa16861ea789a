"""The examples on SNIPS plan, with a few made-up rows of its form and a tiny model."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
from support.learners import call
from support.processes import sealrun as command
from support.recipes import write_rows
from support.tiny import shared_tiny_model

import sealrun
from sealrun.plans.documents import read_document
from sealrun.storage import write_json

EXAMPLES = Path(__file__).parents[2] / "examples"
NAMES = ("search_creative_work", "search_screening_event")


@pytest.fixture
def snips(tmp_path):
    made = shutil.ignore_patterns("runs", "data", "intents-*")
    folder = shutil.copytree(EXAMPLES / "snips", tmp_path / "snips", ignore=made)
    for split in ("train", "dev"):
        write_rows(folder / f"data/{split}.jsonl", [call(f"{split} {n}", NAMES[n % 2]) for n in range(801)])
    tools = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in NAMES]
    (folder / "data/tools.json").write_text(json.dumps(tools))
    return folder


def test_the_sft_and_grpo_recipes_plan(snips):
    runpy.run_path(str(snips / "intents.py"), run_name="__main__")
    local = {"model": str(shared_tiny_model())}
    plans = [sealrun.plan(snips / f"{name}.yaml", overrides=local) for name in ("recipe", "warm-up", "grpo")]
    assert [(plan["rows"], plan["total_updates"]) for plan in plans] == [(801, 260), (801, 6), (801, 70)]


def test_the_learner_takes_its_rows_in_and_opens_its_baseline(snips, tmp_path, monkeypatch):
    folder = shutil.copytree(EXAMPLES / "learner", tmp_path / "learner", ignore=shutil.ignore_patterns("home"))
    monkeypatch.chdir(folder)
    runpy.run_path("prepare.py")["main"](snips / "data")
    write_json(folder / "recipe.yaml", read_document(folder / "recipe.yaml", {"model": str(shared_tiny_model())}))
    assert command("learner", "tick", "learner.yaml", "--max-steps", "0", "--json").json["kind"] == "baseline"
    assert command("learner", "add", "learner.yaml", "corrupted.jsonl", "--json").json["accepted"] == 200
