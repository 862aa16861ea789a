"""Recipes, rows and scorers that are given as Python's own values."""

import datetime
import decimal
import json
import shutil
import tomllib
from pathlib import Path

import datasets
import numpy as np
import pandas
import pytest
from support.in_process import command
from support.recipes import sums, write_recipe, write_rows
from support.tiny import shared_tiny_model

import sealrun
from sealrun.operations import planning, training

ROWS, HELD = sums(10), sums(3, start=50)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def recipe(**keys):
    steps = {"max_steps": 4, "global_batch_size": 4, "learning_rate": 1e-3, "lr_scheduler_type": "constant"}
    whole = {"model": shared_tiny_model(), "dataset": ROWS, "output_dir": "run", "training": steps, "lora": {"r": 4}}
    return whole | keys


def files(folder="."):
    return sorted(map(str, Path(folder).rglob("*")))


@pytest.mark.parametrize(
    "layout",
    [
        lambda a, b: {"dataset": a, "evaluation": {"dataset": b}},
        lambda a, b: {"dataset": [{"path": a, "weight": 3}, {"path": b, "weight": 1}]},
        lambda a, b: {
            "stages": [{"name": "a", "dataset": a}, {"name": "b", "dataset": b}],
            "dataset": None,
            "training": {},
        },
    ],
)
def test_the_same_rows_give_the_same_plan_in_memory_as_in_a_file_and_planning_leaves_nothing(layout):
    table = datasets.Dataset.from_list
    kinds = [list, tuple, table, lambda rows: table(rows).to_pandas(), lambda rows: table(rows).with_format("numpy")]
    kinds += [lambda rows: table(rows)[:], lambda rows: table(rows).with_format("pandas")]
    ids = {sealrun.plan(recipe(**layout(kind(ROWS), kind(HELD))))["plan_id"] for kind in kinds}
    assert files() == []
    write_rows(Path("a.jsonl"), ROWS), write_rows(Path("b.jsonl"), HELD)
    Path("recipe.json").write_text(json.dumps(recipe(**layout("a.jsonl", "b.jsonl")), default=str))
    assert ids == {command("plan", "recipe.json", "--json").json["plan_id"]}


def test_the_nulls_that_a_dataset_pads_its_objects_with_are_not_trained_on():
    made = [{"name": "f", "arguments": {"city": "Oslo"}}, {"name": "g", "arguments": {"days": 2}}]
    rows = [{"prompt": call["name"], "completion": [call]} for call in made]
    table = datasets.Dataset.from_list(rows)
    assert table[0] != rows[0]
    assert sealrun.plan(recipe(dataset=table))["plan_id"] == sealrun.plan(recipe(dataset=rows))["plan_id"]


def test_a_dataset_gives_the_rows_that_its_transform_makes():
    table = datasets.Dataset.from_list(HELD).with_transform(lambda batch: batch | {"completion": batch["prompt"]})
    assert [row["reference"] for row in sealrun.evaluate(shared_tiny_model(), table)["results"]] == [
        "50+1",
        "51+2",
        "52+3",
    ]


def test_paths_and_numpy_numbers_stand_for_their_plain_values():
    Path("far").mkdir()
    Path("far/recipe.json").write_text(json.dumps(recipe(dataset="absent.jsonl", training={}), default=str))
    write_rows(Path("a.jsonl"), ROWS)
    changes = {
        "training.max_steps": np.int64(4),
        "training.learning_rate": np.float32(1e-3),
        "training.bf16": np.False_,
    }
    expected = sealrun.plan(recipe(training={"max_steps": 4, "learning_rate": 1e-3}))["plan_id"]
    for data in (Path("a.jsonl"), [Path("a.jsonl")], ROWS):
        assert sealrun.plan("far/recipe.json", overrides=changes | {"dataset": data})["plan_id"] == expected


def test_a_run_keeps_its_rows_and_so_verifies_moves_and_resumes_from_the_command_line(monkeypatch):
    whole = recipe(evaluation={"dataset": HELD})
    unbroken = sealrun.train(whole, overrides={"output_dir": Path("unbroken")})
    with monkeypatch.context() as patch:
        train = training.train
        patch.setattr(training, "train", lambda *arguments, **options: train(*arguments, **options, pause_after=2))
        assert sealrun.train(whole, go=sealrun.plan(whole)["plan_id"])["status"] == "paused"
    Path("far").mkdir()
    Path("run").rename("far/moved")
    assert command("train", "far/moved", "--json").json["weights_sha256"] == unbroken["weights_sha256"]
    verdict = sealrun.verify("far/moved", replay=True)
    assert verdict["ok"] and not verdict["strays"] and not Path("run").exists()

    (kept,) = Path("far/moved/given_rows").glob("dataset-*")
    kept.write_text(kept.read_text().replace("9", "8"))
    assert [problem["path"] for problem in sealrun.verify("far/moved")["problems"]] == [f"given_rows/{kept.name}"]
    sealrun.train(whole, overrides={"output_dir": "far/moved"})
    assert sealrun.verify("far/moved")["ok"]


def test_the_remote_copy_holds_the_rows_too():
    sealrun.train(recipe(checkpoint={"remote": Path("copy")}))
    shutil.copyfile("run/plan.json", "plan.json")
    shutil.rmtree("run")
    command("train", "plan.json")
    assert sealrun.verify("run")["ok"] and files("run/given_rows")


def test_a_refused_start_leaves_no_rows_behind():
    with pytest.raises(sealrun.InputError, match="not this plan's id"):
        sealrun.train(recipe(), go="other")
    assert files() == []
    sealrun.train(recipe())
    before = files()
    with pytest.raises(sealrun.InputError, match="another plan"):
        sealrun.train(recipe(dataset=HELD))
    assert files() == before


def test_a_run_is_extended_and_pruned():
    sealrun.train(recipe(), overrides={"training.max_steps": 2})
    longer = sealrun.train(recipe(), extend=True)
    assert longer["weights_sha256"] == sealrun.train(recipe(output_dir="whole"))["weights_sha256"]
    sealrun.prune("run", everything=True)
    assert not list(Path("run").glob("checkpoints/step-*")) and sealrun.verify("run")["ok"]


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"dataset": [*ROWS, {"prompt": "a"}]}, "dataset, row 11: the row has no completion"),
        ({"dataset": [{"prompt": "a", "completion": b"b"}]}, "dataset, row 1: it cannot be saved as JSON"),
        ({"dataset": []}, "empty list"),
        ({"dataset": iter(ROWS)}, "has no length"),
        ({"dataset": datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS))}, "the splits train"),
        ({"dataset": [{"path": ROWS, "wieght": 1}]}, "wieght"),
        ({"dataset": {"prompt": ["a", "b"], "completion": ["c"]}}, "prompt has 2, completion has 1"),
        ({"dataset": [datasets.Dataset.from_list(ROWS)] * 2}, "several datasets"),
        ({"data": {"tools": [{"name": "clock"}]}}, "Save the tools as JSON"),
        ({"method": "grpo", "rewards": [len]}, "rewards.0 .* file.py:function"),
        ({"trainng": {}}, 'the recipe: .*Did you mean "training"'),
    ],
)
def test_bad_values_get_a_clear_error(keys, complaint):
    with pytest.raises(sealrun.InputError, match=complaint):
        sealrun.train(recipe(**keys))
    assert files() == []


def test_rows_may_have_a_path_a_date_and_a_missing_value():
    row = {"path": "a/b", "prompt": "a", "completion": "b", "day": datetime.date(2020, 1, 2), "size": np.nan}
    row |= {"closed": pandas.NaT, "price": decimal.Decimal("1.50")}
    assert sealrun.plan(recipe(dataset=[row]))["rows"] == 1
    (found,) = sealrun.evaluate(shared_tiny_model(), [row])["results"]
    assert found["columns"] == {"path": "a/b", "day": "2020-01-02", "size": None, "closed": None, "price": "1.50"}
    assert found["place"] == "data, row 1" and files() == []


def test_a_function_scores_as_it_would_from_a_file():
    source = (
        "async def size(completions, solution, log_metric):\n"
        "    log_metric('rows', len(solution))\n"
        "    return [len(text) + int(wanted) for text, wanted in zip(completions, solution)]\n"
    )
    Path("judge.py").write_text(source)
    exec(source, names := {})
    options = {"max_new_tokens": np.int64(3), "overrides": {"data.system": np.str_("S")}}
    given, filed = (
        sealrun.evaluate(shared_tiny_model(), HELD, scorer=each, **options) for each in (names["size"], "judge.py:size")
    )
    assert given == filed | {"scorer": "size"} and given["logged"] == {"rows": 3} and given["score"] > 50
    with pytest.raises(sealrun.SealrunError, match=r"data, row 2: .*ZeroDivisionError at .*test_api.py, line"):
        sealrun.evaluate(
            shared_tiny_model(), HELD, scorer=lambda solution: [1 / (int(s) - 53) for s in solution], **options
        )


def test_a_note_says_which_step_the_last_was():
    training.train(planning.plan(write_recipe(Path.cwd())), pause_after=2)
    for result in (sealrun.evaluate("run@last", HELD), sealrun.generate("run@last", "a", max_new_tokens=1)):
        assert result["notes"] == [f"{Path.cwd()}/run@last is step 2."]
    sealrun.train("run")
    assert sealrun.evaluate("run@last", HELD)["notes"][0].endswith("is the run's final model.")


def test_generate_takes_one_prompt_or_several():
    one, both = (sealrun.generate(shared_tiny_model(), each, max_new_tokens=np.int8(3)) for each in ("ab", ("ab", "c")))
    assert one["completions"] == both["completions"][:1]
    assert one == command("generate", shared_tiny_model(), "ab", "--max-new-tokens", 3, "--json").json


def test_the_version_is_the_projects():
    version = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]["version"]
    assert sealrun.__version__ == version and command("--version").stdout == f"sealrun {version}\n"


def test_a_table_is_not_taken_for_prompts_nor_a_plan_for_a_recipe():
    for table in (pandas.DataFrame(ROWS), ROWS[0]):
        with pytest.raises(sealrun.InputError, match="one column"):
            sealrun.generate(shared_tiny_model(), table)
    with pytest.raises(sealrun.InputError, match="is a plan"):
        sealrun.train(sealrun.plan(recipe()))


@pytest.mark.parametrize("start", [["init", "--model"], ["eval"]])
def test_a_second_data_file_is_not_passed_over_in_silence(start):
    first, second = write_rows(Path("a.jsonl"), ROWS), write_rows(Path("b.jsonl"), HELD)
    assert "takes one file" in command(*start, shared_tiny_model(), "--data", first, "--data", second, status=2).stderr


def test_a_mixture_names_given_rows_without_their_temporary_folder():
    dataset = [{"path": ROWS}, {"path": write_rows(Path("b.jsonl"), HELD)}]
    first, second = (source["name"] for source in sealrun.plan(recipe(dataset=dataset))["stages"][0]["sources"])
    assert first.startswith("dataset.0.path-") and second == "b.jsonl"
