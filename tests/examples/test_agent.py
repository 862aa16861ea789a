"""The agent example makes its data, and its recipes train a tiny model."""

import json
import runpy
import shutil
from pathlib import Path

from support.recipes import read_lines
from support.tiny import shared_tiny_model

import sealrun
from sealrun.storage import read_json


def test_the_warm_up_shows_the_tool_that_grpo_calls_and_no_test_problem_is_trained_on(tmp_path, monkeypatch):
    source, made = Path(__file__).parents[2] / "examples/agent", shutil.ignore_patterns("runs", "data")
    monkeypatch.chdir(folder := shutil.copytree(source, tmp_path / "agent", ignore=made))
    monkeypatch.syspath_prepend(folder)
    runpy.run_path("prepare.py", run_name="__main__")
    prompts = [row["prompt"] for name in ("train", "dev", "test") for row in read_lines(folder / f"data/{name}.jsonl")]
    assert len(set(prompts)) == len(prompts) == 796

    sealrun.train("warm-up.yaml", overrides={"model": str(shared_tiny_model()), "training.max_steps": 1})
    brief = {"training.max_steps": 1, "training.global_batch_size": 8, "evaluation.max_rows": 2}
    assert sealrun.train("grpo.yaml", overrides=brief)["status"] == "completed"
    first, second = (read_json(folder / f"runs/{name}/model/sealrun.json") for name in ("warm-up", "grpo"))
    assert (
        first["prompts"]["tools"] == second["prompts"]["tools"] == json.loads((folder / "data/tools.json").read_text())
    )
