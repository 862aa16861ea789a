"""`eval` on preference rows, `pairs`, and what `init` and `inspect` make of such rows."""

import json
import shutil

import pytest
import torch
import yaml
from support.in_process import command
from support.preferences import labelled, pairs, preference_recipe
from support.processes import Command
from support.recipes import read_lines, write_recipe, write_rows
from support.tiny import CHATML, save_tiny_model, shared_tiny_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import sealrun
from sealrun.compute.generation import Completion
from sealrun.errors import InputError
from sealrun.evaluation import sampling


def as_questions(rows):
    return [{"question": row["prompt"], "answer": row["completion"], "label": row["label"]} for row in rows]


def numbered(count):
    return [row | {"label": int(row["label"])} for row in labelled(count)]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranking")
    write_rows(folder / "test.jsonl", pairs(12, 50))
    keys = {"evaluation": {"dataset": "test.jsonl"}, "checkpoint": {"every_steps": 1, "keep": 4}}
    sealrun.train(preference_recipe(folder, lora=None, **keys))
    return folder


def test_a_model_with_no_reference_is_ranked_by_its_mean_log_probability(trained):
    model = AutoModelForCausalLM.from_pretrained(shared_tiny_model())
    tokenizer = AutoTokenizer.from_pretrained(shared_tiny_model())

    def mean(prompt, answer):
        asked = f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"
        ids = torch.tensor([tokenizer.encode(f"{asked}{answer}<|im_end|>")])
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(tokenizer.encode(asked)), -100)
        return -model(ids, labels=labels).loss.item()

    expected = [mean(row["prompt"], row["chosen"]) - mean(row["prompt"], row["rejected"]) for row in pairs(12, 50)]
    found = sealrun.evaluate(shared_tiny_model(), trained / "test.jsonl")
    assert [row["margin"] for row in found["results"]] == pytest.approx(expected, abs=1e-5)
    assert (found["ranked_by"], found["score"]) == ("likelihood", sum(gap > 0 for gap in expected) / 12)
    assert found["interval"][0] <= found["score"] < found["interval"][1] and list(found["rankings"]) == ["likelihood"]


@pytest.mark.parametrize("name", ["run", "run/model", "run@4"])
def test_a_dpo_model_is_ranked_by_reward_as_in_its_training(trained, name):
    found, last = (
        sealrun.evaluate(trained / name, trained / "test.jsonl"),
        read_lines(trained / "run/metrics.jsonl")[-1],
    )
    assert (found["ranked_by"], found["reference"]) == ("reward", str(shared_tiny_model()))
    assert found["score"] == last["eval_accuracy"] and list(found["rankings"]) == ["reward", "likelihood"]
    assert 0.1 * sum(row["margin"] for row in found["results"]) / 12 == pytest.approx(last["eval_margin"], abs=1e-4)


def test_against_its_base_the_output_names_each_rule_and_compares_by_the_shared_one(trained, tmp_path):
    arguments = "eval", trained / "run", "--data", trained / "test.jsonl", "--against", shared_tiny_model()
    found = command(*arguments, "--out", tmp_path / "rows.csv", "--json").json
    assert found["difference"]["mean"] == pytest.approx(found["score"] - found["against"]["score"])
    alike = found["rankings"]["likelihood"]["score"] - found["against"]["score"]
    assert 0 < found["differences"]["likelihood"]["mean"] == pytest.approx(alike)
    printed = command(*arguments, "--out", tmp_path / "rows.csv").stdout
    assert "ranked rightly by reward, against" in printed and "both by likelihood" in printed


def test_a_model_away_from_its_run_says_that_it_needs_its_reference(trained, tmp_path):
    shutil.copytree(trained / "run/model", tmp_path / "copy")
    found = sealrun.evaluate(tmp_path / "copy", trained / "test.jsonl")
    assert found["ranked_by"] == "likelihood" and "--reference" in found["notes"][0]
    given = sealrun.evaluate(tmp_path / "copy", trained / "test.jsonl", reference=shared_tiny_model())
    assert given["results"] == sealrun.evaluate(trained / "run", trained / "test.jsonl")["results"]


def test_a_loss_with_no_reference_is_ranked_as_it_was_trained(tmp_path):
    keys = {"training": {"loss_type": "simpo", "max_steps": 1}, "evaluation": {"dataset": "train.jsonl"}}
    metrics = sealrun.train(preference_recipe(tmp_path, **keys))["metrics"]
    found = sealrun.evaluate(tmp_path / "run", tmp_path / "train.jsonl")
    assert (found["ranked_by"], found["score"], found["notes"]) == ("likelihood", metrics["eval_accuracy"], [])
    sealrun.export(tmp_path / "run", tmp_path / "adapter")
    assert sealrun.evaluate(tmp_path / "adapter", tmp_path / "train.jsonl")["results"] == found["results"]


def test_an_exported_adapter_that_began_with_an_adapter_is_not_ranked_against_their_base(tmp_path):
    sealrun.train(write_recipe(tmp_path, "sft"))
    sealrun.train(preference_recipe(tmp_path, model="./sft"))
    sealrun.export(tmp_path / "run", tmp_path / "adapter")
    found = sealrun.evaluate(tmp_path / "adapter", tmp_path / "train.jsonl")
    assert found["ranked_by"] == "likelihood" and "--reference" in found["notes"][0]


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_run_whose_reference_has_gone_is_ranked_by_likelihood_and_says_so(tmp_path, is_replaced):
    sealrun.train(preference_recipe(tmp_path, model=str(base := save_tiny_model(tmp_path / "base")), lora=None))
    shutil.rmtree(base)
    if is_replaced:
        save_tiny_model(base, seed=1)
    found = sealrun.evaluate(tmp_path / "run", tmp_path / "train.jsonl")
    assert found["ranked_by"] == "likelihood" and f"no longer at {base}" in found["notes"][0]


def test_a_model_that_learnt_from_verdicts_is_judged_by_labels_of_0_and_1_or_of_one_kind(tmp_path):
    keys = {"method": "kto", "rows": numbered(9), "evaluation": {"dataset": "train.jsonl"}}
    metrics = sealrun.train(preference_recipe(tmp_path, **keys))["metrics"]
    assert sealrun.evaluate(tmp_path / "run", tmp_path / "train.jsonl")["score"] == metrics["eval_accuracy"]
    assert sealrun.evaluate(tmp_path / "run", labelled(2, 5)[1:])["ranked_by"] == "reward"


def test_a_pair_that_the_template_makes_equal_is_left_out_and_not_counted_as_wrong(tmp_path):
    model = save_tiny_model(
        tmp_path / "trims", template="{% filter replace('s <', 's<') %}" + CHATML + "{% endfilter %}"
    )
    found = sealrun.evaluate(model, [*pairs(2), {"prompt": "so?", "chosen": "yes", "rejected": "yes "}])
    assert (found["scored"], found["dropped"], found["results"][2]["score"]) == (2, 1, None)
    assert any("same tokens" in note for note in found["notes"])


def test_single_answers_are_judged_by_the_sign_of_their_reward_and_need_a_reference(tmp_path):
    metrics = sealrun.train(preference_recipe(tmp_path, method="kto", evaluation={"dataset": "train.jsonl"}))["metrics"]
    sealrun.export(tmp_path / "run", tmp_path / "adapter")
    assert sealrun.evaluate(tmp_path / "adapter", tmp_path / "train.jsonl")["score"] == metrics["eval_accuracy"]
    with pytest.raises(InputError, match=r"line 1 has one answer.*\n.*--reference"):
        sealrun.evaluate(shared_tiny_model(), tmp_path / "train.jsonl")


@pytest.fixture
def prompts(tmp_path):
    (tmp_path / "score.py").write_text(
        "def letters(completions, **_):\n    return [sum(map(str.isalpha, text)) for text in completions]\n"
        "def same(completions, **_):\n    return [1] * len(completions)\n"
    )
    data = write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"say {n}", "topic": n} for n in range(5)])
    return "pairs", shared_tiny_model(), "--data", data, "--max-new-tokens", 6, "--scorer"


def test_sampled_pairs_are_the_best_and_worst_are_marked_and_train_unconverted(tmp_path, prompts):
    arguments = *prompts, f"{tmp_path}/score.py:letters", "--keep-cut-off", "--json", "--out"
    found, rows = command(*arguments, tmp_path / "pairs.jsonl").json, read_lines(tmp_path / "pairs.jsonl")
    assert found["pairs"] == len(rows) == 5 and [row["topic"] for row in rows] == list(range(5))
    for row in rows:
        chosen, rejected = (sum(map(str.isalpha, row[side][0]["content"])) for side in ("chosen", "rejected"))
        assert row["meta_pair"]["chosen_score"] == chosen > rejected and row["label_source"] == "model-labelled"
    assert str(tmp_path) not in (tmp_path / "pairs.jsonl").read_text()
    command(*arguments, tmp_path / "again.jsonl")
    assert read_lines(tmp_path / "again.jsonl") == rows
    assert "exists, and is kept" in command(*arguments, tmp_path / "pairs.jsonl", status=2).stderr
    recipe = write_recipe(tmp_path, method="dpo", dataset="pairs.jsonl")
    assert sealrun.plan(recipe)["notes"] == [] and sealrun.train(recipe)["status"] == "completed"


@pytest.mark.parametrize(
    ("scorer", "more", "remedy"), [("letters", [], "--max-new-tokens"), ("same", ["--keep-cut-off"], "graded scores")]
)
def test_ties_and_cut_answers_make_no_pair(tmp_path, prompts, scorer, more, remedy):
    arguments = *prompts, f"{tmp_path}/score.py:{scorer}", *more, "--out", tmp_path / "pairs.jsonl"
    assert remedy in command(*arguments, status=1).stderr and not (tmp_path / "pairs.jsonl").exists()


def test_a_second_file_of_prompts_is_refused(tmp_path, prompts):
    assert "--data takes one file" in command(*prompts, "exact", "--data", tmp_path / "more.jsonl", status=2).stderr


def test_inspect_shows_both_answers(tmp_path):
    recipe = preference_recipe(tmp_path)
    shown = command("inspect", recipe, "--examples", 1, "--json").json["examples"]
    assert [(each["answer"], each["trained_text"]) for each in shown] == [
        ("chosen", "yes<|im_end|>"),
        ("rejected", "no<|im_end|>"),
    ]
    assert "line 1, rejected" in command("inspect", recipe).stdout


@pytest.mark.parametrize(
    ("rows", "more", "method"),
    [
        (pairs(20), [], "dpo"),
        (pairs(20), ["--set", "method=kto"], "kto"),
        (labelled(20), [], "kto"),
        (pairs(20), ["--column", "completion=chosen"], None),
        ([{"prompt": f"is {n} odd?", "label": bool(n % 2)} for n in range(20)], [], "refused"),
        ([{"prompt": f"{n}?", "completion": "so", "label": n % 2} for n in range(20)], [], None),
        (numbered(20), [], "refused"),
        (as_questions(labelled(20)), [], "kto"),
        (as_questions(numbered(20)), [], "refused"),
        (as_questions(numbered(20)), ["--set", "method=kto"], "kto"),
        (numbered(20), ["--set", "method=kto"], "kto"),
        (numbered(20), ["--set", "method=sft"], "sft"),
    ],
)
def test_init_chooses_the_method_that_the_rows_call_for(tmp_path, rows, more, method):
    arguments = (
        "init",
        tmp_path / "r.yaml",
        "--model",
        shared_tiny_model(),
        "--data",
        write_rows(tmp_path / "d.jsonl", rows),
    )
    command(*arguments, *more, status=2 if method == "refused" else 0)
    if method != "refused":
        recipe = yaml.safe_load((tmp_path / "r.yaml").read_text())
        assert recipe.get("method") == method and "split" in recipe["evaluation"]


def test_a_model_that_was_tuned_on_the_chosen_answers_can_rank_the_pairs(tmp_path):
    sealrun.train(write_recipe(tmp_path, rows=pairs(8), data={"columns": {"completion": "chosen"}}))
    plain = sealrun.evaluate(tmp_path / "run", tmp_path / "train.jsonl")
    ranked = sealrun.evaluate(tmp_path / "run", tmp_path / "train.jsonl", overrides={"data.columns.chosen": "chosen"})
    assert plain["score"] is None and ranked["ranked_by"] == "likelihood"
    assert ranked["loss"] == pytest.approx(plain["loss"], abs=1e-5)


@pytest.mark.slow
def test_a_sweep_over_losses_gives_each_its_own_defaults_and_ranks_them_by_accuracy(tmp_path):
    preference_recipe(tmp_path, training={"max_steps": 2}, lora=None, evaluation={"split": 0.3})
    sweep = {
        "recipe": "run.json",
        "output_dir": "sweep",
        "seeds": [1],
        "grid": {"training.loss_type": ["ipo", "simpo"]},
    }
    (tmp_path / "sweep.json").write_text(json.dumps(sweep | {"select": {"metric": "eval_accuracy", "goal": "max"}}))
    assert Command("sweep", "run", tmp_path / "sweep.json").wait().status == 0
    runs = [seals.parent for seals in (tmp_path / "sweep").rglob("seals")]
    assert sorted(sealrun.plan(run)["recipe"]["training"]["beta"] for run in runs) == [0.1, 2]
    command("sweep", "audit", tmp_path / "sweep")
    command("report", runs[0])
    assert "accuracy" in next(runs[0].rglob("*.html")).read_text()


def test_a_sampled_call_is_written_as_a_call_even_to_a_tool_that_does_not_exist(tmp_path, monkeypatch):
    def calling(name):
        return [{"role": "assistant", "tool_calls": [{"name": name, "arguments": {"city": "Oslo"}}]}]

    tool = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
    row = {"prompt": "Is it cold?", "tools": [tool]}
    recipe = preference_recipe(tmp_path, rows=[row | {"chosen": calling("weather"), "rejected": calling("guess")}])
    texts = [each["trained_text"] for each in command("inspect", recipe, "--json").json["examples"]]
    written = [Completion(AutoTokenizer.from_pretrained(shared_tiny_model()).encode(text), True) for text in texts]
    monkeypatch.setattr(sampling, "generate", lambda *_, **__: written)
    data = write_rows(tmp_path / "asked.jsonl", [row | {"completion": calling("weather")}])
    arguments = "--data", data, "--scorer", "tool_call", "--samples", 2, "--out", tmp_path / "made.jsonl"
    command("pairs", shared_tiny_model(), *arguments)
    [pair] = read_lines(tmp_path / "made.jsonl")
    assert [pair[side][0]["tool_calls"][0]["function"]["name"] for side in ("chosen", "rejected")] == [
        "weather",
        "guess",
    ]
    shown = command("inspect", recipe, "--set", "dataset=" + str(tmp_path / "made.jsonl"), "--json").json["examples"]
    assert [each["trained_text"] for each in shown] == texts
