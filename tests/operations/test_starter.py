import json
import re
import shlex
from pathlib import Path

import pytest
from support.families import WEATHER, calls, says
from support.in_process import command
from support.recipes import sums, write_rows
from support.tiny import save_tiny_model, shared_tiny_model

from sealrun.operations.planning import plan

SHARED_DATA = Path(__file__).parents[3] / "shared" / "data"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def init(data, *arguments, model=None, status=0):
    return command("init", "--model", model or shared_tiny_model(), "--data", data, *arguments, status=status)


def test_the_recipe_is_commented_and_plans_with_epochs_a_split_and_lora():
    result = init(write_rows(Path("train.jsonl"), sums(40)), "--json").json
    planned = plan(Path("recipe.yaml"))
    assert (planned.plan_id, planned.rows, planned.evaluation.rows, planned.notes) == (result["plan_id"], 36, 4, [])
    assert planned.stages[0].presentations == 3 * 36
    assert planned.recipe.lora and planned.recipe.training.learning_rate >= 1e-4
    assert "dataset: train.jsonl  " in Path("recipe.yaml").read_text()
    assert sorted(path.name for path in Path().iterdir()) == ["recipe.yaml", "train.jsonl"]


@pytest.mark.parametrize("rows", [sums(1), sums(1) * 30, sums(3), sums(20) * 2])
def test_few_rows_and_repeated_prompts_plan_too(rows):
    init(write_rows(Path("train.jsonl"), rows))
    planned = plan(Path("recipe.yaml"))
    assert planned.rows + (planned.evaluation.rows if planned.evaluation else 0) == len(rows)


def test_other_column_names_are_mapped():
    Path("qa.csv").write_bytes(b"\xef\xbb\xbfQuestion,Answer\r\n1+1,2\r\n")
    assert 'the prompt is "Question", the completion is "Answer"' in init("qa.csv").stdout
    assert plan(Path("recipe.yaml")).recipe.data.columns == {"prompt": "Question", "completion": "Answer"}


@pytest.mark.parametrize("system", ['no: "yes" # \\ {x}\n\u2028é😀\x85', "1e3", " it's  # long: " * 20])
def test_a_users_text_and_paths_reach_the_recipe_unchanged(system):
    data = write_rows(Path("a: #1/true").with_suffix(".jsonl"), [{"messages": [says("user", "a"), calls("b")]}])
    Path("tools.json").write_text(json.dumps([WEATHER]))
    init(data, "recipes/2024.yaml", "--system", system, "--tools", "tools.json")
    recipe = plan(Path("recipes/2024.yaml")).recipe
    assert (recipe.data.system, recipe.dataset) == (system, str(data.resolve()))
    assert recipe.data.tools == str(Path("tools.json").resolve())


def test_a_model_without_a_template_gets_plain_text():
    init(write_rows(Path("train.jsonl"), sums(3)), model=save_tiny_model(Path("base"), template=None))
    assert command("inspect", "recipe.yaml", "--json").json["examples"][1]["text"] == "1+12<|im_end|>"


def test_no_file_and_no_earlier_run_is_overwritten():
    Path("recipe.yaml").write_text("mine")
    assert "never overwritten" in init(write_rows(Path("train.jsonl"), sums(3)), status=2).stderr
    assert Path("recipe.yaml").read_text() == "mine"
    Path("runs/b").mkdir(parents=True)
    init("train.jsonl", "b.yaml")
    assert plan(Path("b.yaml")).folder.name == "b-2"


@pytest.mark.parametrize(
    ("rows", "model", "complaint"),
    [([{"a": 1, "b": 2}], None, "data.columns"), (sums(3), "./absent", "does not exist")],
)
def test_bad_input_leaves_no_recipe(rows, model, complaint):
    assert complaint in init(write_rows(Path("train.jsonl"), rows), model=model, status=2).stderr
    assert [path.name for path in Path().iterdir()] == ["train.jsonl"]


@pytest.mark.skipif(not SHARED_DATA.exists(), reason="../shared is absent")
@pytest.mark.parametrize(("name", "rows"), [("snips", 12_055), ("gsm8k", 2_500)])
def test_public_files_need_no_conversion(name, rows):
    result = init(SHARED_DATA / name / "train.jsonl", "--json").json
    assert result["rows"] + result["held_out_rows"] == rows


TICKETS = (
    '\ufeffTicket ID;Created;Customer Name;Subject;"Customer\'s\nMessage";Agent Reply ($);Priority\r\n'
    + "".join(f'T-{n};1/2/2026;Ann;Login;"I cannot log in;\r\nit is try {n}.";Reset it.;High\r\n' for n in range(30))
    + ";;;;;;\r\n"
)


@pytest.mark.parametrize("flags", [[], ["--column", "prompt=Mesage", "--column", "completion=agent_reply_($)"]])
def test_unknown_columns_are_shown_once_with_flags_that_work_when_pasted(flags):
    Path("tickets.csv").write_bytes(TICKETS.encode())
    message = init("tickets.csv", *flags, status=2).stderr
    assert message.count("tickets.csv") == 1 and len(message.splitlines()) == 10
    assert re.search(r'"Priority" +"High"', message)
    assert init("tickets.csv", *shlex.split(message.splitlines()[-1]), "--json").json["rows"] == 27
    example = command("inspect", "recipe.yaml", "--json").json["examples"][0]
    assert "I cannot log in" in example["text"] and example["trained_text"] == "Reset it.<|im_end|>"


def test_any_key_of_a_recipe_can_be_set():
    init(
        write_rows(Path("train.jsonl"), sums(20) * 2), "--set", "training.max_steps=2", "--set", "data.duplicates=drop"
    )
    planned = plan(Path("recipe.yaml"))
    assert (planned.total_updates, planned.rows + planned.evaluation.rows) == (2, 20)
    assert "b.yaml: seed is -1" in init("train.jsonl", "b.yaml", "--set", "seed=-1", status=2).stderr


def test_init_says_what_it_needs():
    assert "--from FILE" in command("init", "--model", "a/b", status=2).stderr


def test_a_title_above_the_header_is_named_as_the_likely_cause():
    Path("tickets.csv").write_text("Ticket export\nMarch\nBody,Reply\nHello,Hi\n")
    assert "not a title" in init("tickets.csv", status=2).stderr
