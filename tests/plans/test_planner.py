import json
import subprocess
import sys
from collections import Counter

import pytest
from huggingface_hub import constants
from support.recipes import sums, write_recipe

from sealrun.cli.app import main
from sealrun.data.order import Order
from sealrun.errors import InputError
from sealrun.operations import planning
from sealrun.plans.environment import source_hash, unmet_versions
from sealrun.plans.inputs import locate, planned_inputs, planned_scorer

LADDER = """
training: {global_batch_size: 4}
stages:
  - {name: broad, tier: bronze, dataset: train.jsonl, epochs: 1.5}
  - {name: capped, dataset: b.jsonl, epochs: 9, max_steps: 2}
  - {name: sampled, dataset: b.jsonl, max_rows: 5}
"""


@pytest.mark.parametrize(
    ("training", "presentations", "updates"),
    [
        ("{}", 10, 10),
        ("{global_batch_size: 4}", 10, 3),
        ("{max_steps: 7, global_batch_size: 4}", 28, 7),
        ("{num_train_epochs: 3, global_batch_size: 4}", 30, 8),
        ("{num_train_epochs: 0.7}", 7, 7),
        ("{num_train_epochs: 1, per_device_train_batch_size: 2, gradient_accumulation_steps: 3}", 10, 2),
    ],
)
def test_the_plan_fixes_the_totals(project, training, presentations, updates):
    plan = project.plan(f"training: {training}")
    assert (plan.rows, plan.stages[0].presentations, plan.total_updates) == (10, presentations, updates)
    assert any("less than one epoch" in note for note in plan.notes) == (presentations < 10)


def test_a_ladder_has_each_stages_hash_and_totals(project):
    project.rows("b.jsonl", 7, start=100)
    plan = project.plan(LADDER, "dataset=null")
    totals = [(stage.name, stage.tier, stage.rows, stage.presentations, stage.updates) for stage in plan.stages]
    assert totals == [("broad", "bronze", 10, 15, 4), ("capped", None, 7, 8, 2), ("sampled", None, 5, 5, 2)]
    assert (plan.total_updates, len({stage.sha256 for stage in plan.stages}), plan.recipe.scheduler) == (8, 3, "cosine")
    batches = [locate(plan, step) for step in range(1, 9)]
    assert [(stage, len(places)) for stage, places in batches] == [
        *[(0, 4)] * 3,
        (0, 3),
        (1, 4),
        (1, 4),
        (2, 4),
        (2, 1),
    ]
    with pytest.raises(IndexError):
        locate(plan, 9)


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("stages.1.name=broad", '"broad" is repeated'),
        ("training.max_steps=5", "no meaning in a ladder"),
        ("evaluation.split=0.1", "Give evaluation.dataset"),
        ("stages.2.epoch=1", 'stages.2.epoch is not a known key. Did you mean "epochs"?'),
    ],
)
def test_a_bad_ladder_is_refused(project, override, words):
    assert words in project.refusal(LADDER, "dataset=null", override)


def test_each_epoch_shows_every_row_in_an_order_of_its_own(tmp_path):
    order = Order(planned_inputs(planning.plan(write_recipe(tmp_path, rows=sums(20)))).stages[0], 42, 0)
    first, second = (order.update(range(start, start + 20)) for start in (0, 20))
    assert first != second and Counter(first + second) == dict.fromkeys(range(20), 2)


def test_the_global_batch_counts_the_workers_until_a_run_has_fixed_it(project, monkeypatch):
    share = "training: {per_device_train_batch_size: 2}"
    assert project.plan(share + "\nslurm: {nodes: 32, gpus_per_node: 4}").global_batch_size == 256
    assert project.plan(share, workers=3).global_batch_size == 6
    monkeypatch.setenv("WORLD_SIZE", "many")
    assert "WORLD_SIZE" in project.refusal(share)
    monkeypatch.setenv("WORLD_SIZE", "4")
    plan = project.plan(share)
    plan.save(plan.folder / "plan.json")
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert (plan.global_batch_size, project.plan(share).plan_id) == (8, plan.plan_id)


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ("", "the dataset is empty"),
        ('{"prompt": " ", "completion": "a"}', "line 1: prompt is blank"),
        ('{"prompt": "a", "completion": ""}', "line 1: completion is blank"),
        ('{"prompt": "a", "completion": "b", "completion": "c"}', 'repeats the key "completion"'),
        ('{"prompt": "a", "completion": "b"}\n' * 2, "data.duplicates"),
    ],
)
def test_bad_rows_are_refused_when_planning(project, rows, words):
    project.write("train.jsonl", rows)
    assert words in project.refusal()


@pytest.mark.parametrize(
    ("target", "refused"),
    [("<think>\n</think>4", False), ("<think>Hm.</think>4", True), ("<think>4", True), ("4</think>", True)],
)
def test_thoughts_are_refused_with_thinking_off(project, target, refused):
    project.write("train.jsonl", json.dumps({"prompt": "2+2?", "completion": target}))
    off = "chat_template_kwargs: {enable_thinking: false}"
    assert project.plan().rows == 1
    assert "line 1: the target holds a <think>" in project.refusal(off) if refused else project.plan(off).rows == 1


def test_prompts_in_both_training_and_evaluation_are_shown(project):
    project.write("dev.csv", "prompt,completion\nQUESTION  3,3\nQuestion 30,30\n")
    plan = project.plan("evaluation: {dataset: dev.csv}")
    assert plan.shared_prompts == 1 and "dev.csv, line 2 and train.jsonl, line 4" in plan.notes[-1]


def test_a_question_that_is_asked_under_several_system_prompts_stays_on_one_side(project):
    rows = [{"system": f"Be {way}.", "prompt": f"Q{n}", "completion": "A"} for n in range(100) for way in "abc"]
    held_out = []
    for order in (rows, rows[::-1]):
        project.write("train.jsonl", "".join(json.dumps(row) + "\n" for row in order))
        plan = project.plan("evaluation: {split: 0.1}")
        assert (plan.rows, plan.evaluation.rows, plan.shared_prompts) == (270, 30, 0)
        held_out.append({row.prompt[-1]["content"] for row in planned_inputs(plan).evaluation})
    assert held_out[0] == held_out[1]


@pytest.mark.parametrize("common", "abcdefgh")
def test_a_question_that_fills_most_of_a_dataset_is_never_the_one_held_out(project, common):
    rows = [{"system": f"Be {n}.", "prompt": common if n < 70 else f"Q{n}", "completion": "A"} for n in range(100)]
    project.write("train.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    assert project.plan("evaluation: {split: 0.2}").evaluation.rows == 20


def test_an_edit_to_a_rewards_helper_makes_another_plan(project):
    project.write("reward.py", "from helpers import reward")
    project.write("helpers.py", "def reward(completions): ...")
    first = project.plan("evaluation: {split: 0.2, scorer: reward.py:reward}")
    project.write("helpers.py", "def reward(completions): return []")
    assert project.plan("evaluation: {split: 0.2, scorer: reward.py:reward}").plan_id != first.plan_id
    with pytest.raises(InputError, match="changed after planning"):
        planned_scorer(first, first.recipe.evaluation.scorer)


def test_a_split_holds_out_the_same_rows_for_every_seed(project):
    first, second = (project.plan("evaluation: {split: 0.2}", f"seed={seed}") for seed in (1, 2))
    assert (first.rows, first.evaluation.rows, first.shared_prompts) == (8, 2, 0)
    assert first.evaluation.sha256 == second.evaluation.sha256


@pytest.mark.parametrize(
    "override",
    [
        "output_dir=.",
        "output_dir=model",
        "dataset=run/a.jsonl",
        "evaluation.dataset=run/a.jsonl",
        "data.tools=run/t.json",
    ],
)
def test_the_output_folder_may_hold_no_input(project, override):
    project.rows("run/a.jsonl", 3)
    project.write("run/t.json", '[{"name": "f"}]')
    assert "holds the input" in project.refusal("", override)


def test_the_output_folder_is_no_file_and_planning_does_not_make_it(project):
    assert "is a file" in project.refusal("", "output_dir=train.jsonl/run")
    assert not project.plan().folder.exists()


def test_a_missing_or_incomplete_model_is_refused(project, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(project.folder / "hub"))
    assert "does not exist" in project.refusal("", "model=./gone")
    assert 'no folder is named "models/gone"' in project.refusal("", "model=models/gone")
    assert "for Hub models" in project.refusal("", "model.revision=main")
    (project.folder / "model/model.safetensors").rename(project.folder / "model/pytorch_model.bin")
    assert "no .safetensors weights" in project.refusal()
    (project.folder / "model/config.json").unlink()
    assert "no config.json" in project.refusal()


def test_a_hub_model_is_pinned_and_an_existing_run_keeps_its_commit(project, monkeypatch):
    def publish(commit, name="config.json"):
        project.write(f"hub/models--acme--tiny/snapshots/{commit}/{name}", "{}")
        project.write("hub/models--acme--tiny/refs/main", commit)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(project.folder / "hub"))
    publish("a" * 40)
    first = project.plan("", "model=acme/tiny")
    assert first.model.weights.commit == "a" * 40
    assert project.plan("", "model=acme/tiny", "model.revision=" + "a" * 40).plan_id == first.plan_id
    first.save(first.folder / "plan.json")
    publish("b" * 40)
    assert project.plan("", "model=acme/tiny").plan_id == first.plan_id
    assert project.plan("", "model=acme/tiny", "output_dir=other").model.weights.commit == "b" * 40
    publish("c" * 40, "adapter_config.json")
    assert "is an adapter" in project.refusal("", "model=acme/tiny", "output_dir=other")


def test_a_run_keeps_the_hub_files_that_it_began_with(project, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(project.folder / "hub"))
    for name in ("train_v1", "train_v2"):
        row = json.dumps({"prompt": name, "completion": "a"})
        project.write(f"hub/datasets--acme--rows/snapshots/{'a' * 40}/{name}.jsonl", row)
    source = f"dataset={{hub: acme/rows, revision: {'a' * 40}}}"
    assert "Set `files`" in project.refusal("", source)
    with monkeypatch.context() as lenient:
        lenient.setattr("sealrun.data.sources.choose_files", lambda repo, listed, patterns: listed)
        first = project.plan("", source)
    first.save(first.folder / "plan.json")
    assert (project.plan("", source).plan_id, first.rows) == (first.plan_id, 2)


def test_planning_imports_nothing_heavy_and_runs_no_code_of_the_users(project):
    project.write("score.py", "import torch\n\ndef score(**columns): ...")
    project.write("tools.json", '[{"name": "f"}]')
    more = "evaluation: {split: 0.2, scorer: 'score.py:score'}\ndata: {tools: tools.json}"
    command = [sys.executable, "-X", "importtime", "-m", "sealrun", "plan", "--json"]
    done = subprocess.run([*command, project.write("r.yaml", project.BASE + more)], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert "pydantic" in imported
    assert not imported & {"torch", "transformers", "numpy", "pyarrow", "scipy", "jsonschema", "huggingface_hub"}
    shown = json.loads(done.stdout)
    assert (len(shown["plan_id"]), shown["rows"], shown["total_updates"]) == (64, 8, 8)
    assert [(stage["name"], stage["updates"]) for stage in shown["stages"]] == [("train", 8)]


def test_a_model_whose_origin_file_lacks_keys_is_refused_by_that_files_name(project):
    project.write("model/sealrun.json", '{"format": 1}')
    assert "sealrun.json is not as Sealrun wrote it" in project.refusal()


def test_a_refusal_exits_2_and_shows_the_users_text_as_text(project, capsys):
    project.write("train.jsonl", json.dumps({"[/bold]{x}\x1b[2J": 1}))
    with pytest.raises(SystemExit) as caught:
        main(["plan", str(project.write("r.yaml", project.BASE))])
    output = capsys.readouterr()
    assert (caught.value.code, output.out) == (2, "") and r'"[/bold]{x}\x1b[2j"' in output.err


def test_the_environment_follows_the_source_and_compares_whole_version_parts(project):
    for folder, text in (("a", "x = 1"), ("b", "x = 1"), ("c", "x = 2")):
        project.write(f"{folder}/code.py", text)
    assert source_hash(project.folder / "a") == source_hash(project.folder / "b") != source_hash(project.folder / "c")
    project.write("d/code.py", "x = 1")
    project.write("d/kernel.c", "int x;")
    assert source_hash(project.folder / "d") != source_hash(project.folder / "a")
    major = pytest.__version__.partition(".")[0]
    assert unmet_versions({"pytest": major}) == []
    assert len(unmet_versions({"pytest": major + "0", "no-such-library": "1"})) == 2


def test_a_dataset_that_links_to_a_file_with_no_suffix_keeps_its_format(project):
    (project.folder / "rows.csv").symlink_to(project.write("blobs/0a1b", "prompt,completion\na,b\nc,d\n"))
    assert project.plan("", "dataset=rows.csv").rows == 2
