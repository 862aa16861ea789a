import math
import runpy
import shutil
from pathlib import Path

import pytest
from support.processes import on_ranks
from support.recipes import training_lines, write_rows
from support.speech import recorded_rows, tiny_codec
from support.tiny import shared_tiny_model

import sealrun
from sealrun.operations.planning import read_recipe

EXAMPLE = Path(__file__).parents[2] / "examples/speech"


def test_the_digits_recipe_plans(tmp_path):
    for name, rows in zip(("train", "test"), [recorded_rows(tmp_path / "digits", 3)] * 2, strict=True):
        write_rows(tmp_path / f"digits/{name}.jsonl", rows)
    local = {"model.tokenizer": str(shared_tiny_model()), "speech.codec": {"name": str(tiny_codec()), "codebooks": 4}}
    plan = sealrun.plan(shutil.copy(EXAMPLE / "digits.yaml", tmp_path), overrides=local)
    assert [stage["name"] for stage in plan["stages"]] == ["all", "half", "few"]


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    return runpy.run_path(str(EXAMPLE / "stand_in.py"))["write_stand_in"](tmp_path_factory.mktemp("speech") / "ladder")


@pytest.mark.slow
def test_the_full_size_ladder_plans_for_128_gpus_with_the_right_totals(stand_in):
    plan, full = sealrun.plan(stand_in), read_recipe(EXAMPLE / "ladder.yaml").model_dump(mode="json")
    assert (plan["global_batch_size"], plan["rows"], plan["total_updates"]) == (4096, 19_705, 12)
    stages = plan["stages"]
    assert [stage["presentations"] for stage in stages] == [6000, 4097, 4096, 2500, 1500, 800, 800, 400, 200, 36]
    assert [stage["updates"] for stage in stages] == [2, 2, 1, 1, 1, 1, 1, 1, 1, 1]
    seconds = [sum(2 + row % 3 for row in range(stage["rows"])) * 0.08 for stage in stages]
    assert [stage["audio_hours"] * 3600 for stage in stages] == pytest.approx(seconds)
    assert all(plan["recipe"][section] == full[section] for section in ("runtime", "slurm", "checkpoint"))


def test_the_full_size_recipe_is_valid():
    recipe = read_recipe(EXAMPLE / "ladder.yaml")
    assert (len(recipe.stages), recipe.slurm.workers * recipe.training.per_device_train_batch_size) == (10, 4096)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "updates", "resumes"), [("smoke", 20, [11]), ("canary", 10, [])])
def test_its_rehearsals_pass_on_two_cpu_workers(stand_in, kind, updates, resumes):
    result = on_ranks(2, "train", stand_in, f"--{kind}", "--json").json
    verdict = result["rehearsal"]
    assert (verdict["verdict"], result["steps"], verdict["resumed_after"]) == ("passed", updates, resumes)
    assert (result["execution"]["workers"], verdict["production_workers"], verdict["notes"]) == (2, 128, [])
    guess = (math.log(2) + 32 * math.log(2048)) / 33
    assert training_lines(Path(verdict["folder"]))[0]["loss"] == pytest.approx(guess, rel=0.01)
    assert not (stand_in.parent / "runs/voice").exists()
