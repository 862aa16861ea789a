import json
import shlex
from collections import Counter

import pytest
from support.in_process import command
from support.kills import train_until_killed
from support.pretraining import WINDOW, documents, pretrain_recipe
from support.recipes import grpo_recipe, read_lines, sums, write_recipe, write_rows
from support.speech import coded_rows, write_speech_recipe
from support.sweeps import pretend_all, write_sweep

import sealrun
from sealrun.sweeps.evidence import facts
from sealrun.sweeps.planning import prepare
from sealrun.training.objectives.pretrain import Pretrain
from sealrun.training.objectives.sft import Sft
from sealrun.training.objectives.speech import Speech

COLUMNS = {"prompt": "q", "completion": "a"}


def two_sources(folder, first=None, second=None):
    write_rows(folder / "a.jsonl", sums(12))
    write_rows(folder / "b.jsonl", [{"q": f"ask {n}", "a": "yes"} for n in range(6)])
    a, b = {"path": "a.jsonl", "weight": 3}, {"path": "b.jsonl", "weight": 1, "columns": COLUMNS}
    return [a | (first or {}), b | (second or {})]


def watch(monkeypatch, objective, describe):
    """What `describe` makes of each row of each update."""
    updates, original = [], objective.prepare

    def watched(self, step, stage, rows):
        updates.append([describe(self, row) for row in rows])
        return original(self, step, stage, rows)

    monkeypatch.setattr(objective, "prepare", watched)
    return updates


def file_of(objective, row):
    return objective.inputs.stages[0][row].place.partition(",")[0]


def test_training_shows_each_source_its_share_and_resumes_exactly(tmp_path, monkeypatch):
    keys = {"dataset": two_sources(tmp_path), "training": {"max_steps": 8}, "checkpoint": {"every_steps": 3}}
    keys["evaluation"] = {"split": 0.2}
    train_until_killed(killed := write_recipe(tmp_path, "killed", **keys), 5, "logged")
    resumed = sealrun.train(killed)
    updates = watch(monkeypatch, Sft, file_of)
    unbroken = sealrun.train(write_recipe(tmp_path, **keys))
    assert resumed["weights_sha256"] == unbroken["weights_sha256"] and unbroken["metrics"]["eval_rows"] == 3
    assert list(map(Counter, updates)) == [{"a.jsonl": 3, "b.jsonl": 1}] * 8
    assert len({update.index("b.jsonl") for update in updates}) > 1


def test_dropped_rows_cost_a_weighted_source_none_of_its_share(tmp_path, monkeypatch):
    dataset = two_sources(tmp_path, second={"overlong": "drop"})
    write_rows(tmp_path / "b.jsonl", [{"q": f"ask {n}", "a": "yes " * (1 + 200 * (n > 1))} for n in range(6)])
    updates = watch(monkeypatch, Sft, lambda sft, row: (file_of(sft, row), len(sft.rows.stages[0][row])))
    output = command("train", write_recipe(tmp_path, dataset=dataset, training={"max_length": 64}), "--json")
    assert list(map(Counter, updates)) == [{("a.jsonl", 1): 3, ("b.jsonl", 1): 1}] * 4
    assert output.json["dropped_rows"] == 4 and "4 (4 of b.jsonl)" in output.stderr


def test_a_weighted_source_of_which_no_row_fits_is_refused(tmp_path):
    dataset = two_sources(tmp_path, second={"overlong": "drop", "system": "long " * 100})
    error = command("train", write_recipe(tmp_path, dataset=dataset, training={"max_length": 64}), status=2).stderr
    assert "b.jsonl, line 1: the row is" in error and "no row fits" in error


def test_plan_and_inspect_show_every_source(tmp_path):
    recipe = write_recipe(tmp_path, dataset=two_sources(tmp_path))
    lines = [line.split() for line in command("plan", recipe).stdout.splitlines()]
    assert ["a.jsonl", "75.0%", "12", "12", "1.00"] in lines and ["b.jsonl", "25.0%", "6", "4", "0.67"] in lines
    examples = command("inspect", recipe, "--examples", 1, "--json").json["examples"]
    assert [example["place"] for example in examples] == ["a.jsonl, line 1", "b.jsonl, line 1"]


def test_grpo_samples_each_sources_prompts_by_its_share(tmp_path):
    for name in "ab":
        write_rows(tmp_path / f"{name}.jsonl", [{"prompt": f"{name} {n}", "number": n} for n in range(5)])
    dataset = [{"path": "a.jsonl", "weight": 0.25}, {"path": "b.jsonl", "weight": 0.75}]
    sealrun.train(grpo_recipe(tmp_path, dataset=dataset))
    rollouts = read_lines(tmp_path / "run" / "rollouts.jsonl")
    assert Counter(line["place"].partition(",")[0] for line in rollouts) == {"a.jsonl": 8, "b.jsonl": 24}


def test_pretraining_weighs_windows_and_none_holds_two_sources(tmp_path, monkeypatch):
    write_rows(tmp_path / "digits.jsonl", [{"body": f"{n}" * 30} for n in range(10)])
    write_rows(tmp_path / "words.jsonl", [{"text": text} for text in documents(30)])
    dataset = [{"path": "words.jsonl", "weight": 1}, {"path": "digits.jsonl", "weight": 3, "columns": {"text": "body"}}]
    recipe = pretrain_recipe(tmp_path, dataset=dataset, evaluation={"split": 0.1})

    def kinds(pretrain, row):
        (window,) = pretrain.corpus.stages[0].windows([row])
        text = pretrain.corpus.tokenizer.decode(window.ids, skip_special_tokens=True)
        return any(map(str.isdigit, text)), any(map(str.isalpha, text))

    updates = watch(monkeypatch, Pretrain, kinds)
    sealrun.train(recipe)
    assert list(map(Counter, updates)) == [{(True, False): 6, (False, True): 2}] * 4
    digits = sealrun.plan(recipe)["stages"][0]["sources"][1]
    assert digits["epochs"] == 24 / (9 * 31 // WINDOW)
    examples = command("inspect", recipe, "--examples", 1, "--json").json["examples"]
    assert [example["place"].partition(",")[0] for example in examples] == ["words.jsonl", "digits.jsonl"]


def test_speech_shows_each_source_its_share(tmp_path, monkeypatch):
    write_rows(tmp_path / "a.jsonl", coded_rows(9))
    write_rows(tmp_path / "b.jsonl", coded_rows(3, start=20))
    updates = watch(monkeypatch, Speech, file_of)
    dataset = [{"path": "a.jsonl", "weight": 1}, {"path": "b.jsonl", "weight": 1}]
    sealrun.train(write_speech_recipe(tmp_path, dataset=dataset, training={"max_steps": 2}))
    assert list(map(Counter, updates)) == [{"a.jsonl": 2, "b.jsonl": 2}] * 2


def test_a_mixture_passes_its_smoke_run(tmp_path):
    recipe = write_recipe(tmp_path, dataset=two_sources(tmp_path), evaluation={"split": 0.2})
    assert command("train", recipe, "--smoke", "--json").json["status"] == "completed"


def test_a_sweep_varies_a_weight_on_the_same_held_out_rows(tmp_path):
    path = write_sweep(tmp_path, recipe={"dataset": two_sources(tmp_path)}, grid={"dataset.0.weight": [1, 3]})
    sweep = pretend_all(prepare(path))
    plans = [sweep.plan(cell) for cell in sweep.cells]
    assert sorted(facts(plan)["dataset.0.weight"] for plan in plans) == [0.5, 0.5, 0.75, 0.75]
    assert len({plan.plan_id for plan in plans}) == 4 and len({plan.evaluation.sha256 for plan in plans}) == 1
    command("sweep", "audit", path)


@pytest.fixture(scope="module")
def two_ways(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    (folder / "tools.json").write_text(json.dumps([{"name": "clock"}]))
    dataset = two_sources(folder, {"system": "Add."}, {"system": "Agree: it's so.", "tools": "tools.json"})
    sealrun.train(write_recipe(folder, dataset=dataset, training={"max_steps": 1}))
    return folder


def test_eval_prompts_a_file_as_the_source_with_its_columns_was_and_says_so(two_ways, tmp_path):
    file = write_rows(tmp_path / "test.jsonl", [{"q": "ask 9", "a": "yes"}])
    found = sealrun.evaluate(two_ways / "run", file)
    assert any("get those of b.jsonl" in note for note in found["notes"])
    own = {"data.system": "Agree: it's so.", "data.tools": str(two_ways / "tools.json")}
    other = {"data.system": "Add.", "data.tools": None}
    losses = [sealrun.evaluate(two_ways / "run", file, overrides=way)["loss"] for way in (own, other)]
    assert found["loss"] == losses[0] != losses[1]


def test_a_file_in_another_encoding_finds_its_source_too(two_ways, tmp_path):
    for encoding in ("utf-8", "cp1252"):
        (tmp_path / f"{encoding}.csv").write_text("q,a\ncafé?,yes\n", encoding=encoding)
    plain = sealrun.evaluate(two_ways / "run", tmp_path / "utf-8.csv")
    legacy = sealrun.evaluate(two_ways / "run", tmp_path / "cp1252.csv", overrides={"data.encoding": "cp1252"})
    assert legacy["loss"] == plain["loss"]


def test_a_model_names_no_folder_of_its_sources(tmp_path):
    files = [write_rows(tmp_path / client / "rows.jsonl", sums(4)) for client in ("acme/secret", "zenith")]
    dataset = [{"path": str(file), "system": f"Be {number}."} for number, file in enumerate(files)]
    sealrun.train(write_recipe(tmp_path, dataset=dataset, training={"max_steps": 1}))
    sources = json.loads((tmp_path / "run/model/sealrun.json").read_text())["prompts"]["sources"]
    assert [source["name"] for source in sources] == ["rows.jsonl", "rows.jsonl (2)"]
    assert not any(b"zenith" in file.read_bytes() for file in (tmp_path / "run/model").iterdir())


def test_generate_prompts_as_the_main_source_and_gives_flags_that_choose_another(two_ways):
    def note(*flags):
        notes = command("generate", two_ways / "run", "hi", "--max-new-tokens", 1, "--json", *flags).json["notes"]
        return next(note for note in notes if "different system prompts" in note)

    assert "get those of a.jsonl" in (first := note())
    assert "get those of b.jsonl" in note(*shlex.split(first.partition("For b.jsonl: ")[2]))


def test_a_system_prompt_that_all_sources_have_is_the_models_own(tmp_path):
    dataset = two_sources(tmp_path, {"system": "Add."}, {"system": "Add."})
    sealrun.train(write_recipe(tmp_path, dataset=dataset, training={"max_steps": 1}))
    assert json.loads((tmp_path / "run/model/sealrun.json").read_text())["prompts"]["system"] == "Add."
    assert sealrun.evaluate(tmp_path / "run", tmp_path / "b.jsonl")["notes"] == []


def test_an_extended_mixture_has_the_bits_of_one_that_was_planned_as_long(tmp_path):
    keys = {"dataset": two_sources(tmp_path), "training": {"max_steps": 6, "lr_scheduler_type": "constant"}}
    command("train", short := write_recipe(tmp_path, "short", **keys), "--set=training.max_steps=2")
    extended = command("train", short, "--extend", "--json").json
    assert extended["weights_sha256"] == sealrun.train(write_recipe(tmp_path, **keys))["weights_sha256"]
