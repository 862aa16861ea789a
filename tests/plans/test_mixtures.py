import json
from collections import Counter

import pytest

from sealrun.data.order import Order
from sealrun.errors import InputError
from sealrun.plans.inputs import locate, planned_inputs
from sealrun.plans.plan import read_plan

MIX = "dataset=[{path: a.jsonl, weight: 0.7}, {path: b.csv, weight: 0.3, columns: {prompt: q, completion: a}}]"


@pytest.fixture
def mixed(project):
    project.rows("a.jsonl", 80)
    project.write("b.csv", "q,a\n" + "".join(f"Ask {n},{n}\n" for n in range(20)))
    return project


def shown(plan, stage=0):
    """The rows of each of a stage's updates."""
    rows = planned_inputs(plan).stages[stage]
    order, steps = Order(rows, plan.order_seed, stage), range(1, plan.total_updates + 1)
    located = (locate(plan, step) for step in steps)
    return [[rows[n] for n in order.update(places)] for number, places in located if number == stage]


def file_of(row):
    return row.place.partition(",")[0]


def test_the_plan_gives_each_sources_share_and_epochs_and_the_order_keeps_to_them(mixed):
    plan = mixed.plan("training: {global_batch_size: 10}", MIX)
    found = [(s.name, s.rows, s.share, s.presentations, s.epochs) for s in plan.stages[0].sources]
    assert found == [("a.jsonl", 80, 0.7, 70, 0.875), ("b.csv", 20, 0.3, 30, 1.5)]
    assert [Counter(map(file_of, update)) for update in shown(plan)] == [{"a.jsonl": 7, "b.csv": 3}] * 10


def test_without_weights_an_epoch_shows_every_row_once(mixed):
    mixed.rows("c.jsonl", 7, start=500)
    dataset = "dataset=[a.jsonl, {path: b.csv, columns: {prompt: q, completion: a}}, c.jsonl]"
    places = [row.place for (row,) in shown(mixed.plan("training: {num_train_epochs: 2}", dataset))]
    assert len(set(places[:107])) == len(set(places[107:])) == 107 and places[:107] != places[107:]


def test_a_longer_plan_begins_with_the_shorter_ones_updates(mixed):
    short, long = (shown(mixed.plan(f"training: {{global_batch_size: 8, max_steps: {n}}}", MIX)) for n in (9, 40))
    assert long[:9] == short != shown(mixed.plan("training: {global_batch_size: 8, max_steps: 9}", MIX, "seed=1"))


def test_the_id_covers_weights_rows_and_own_keys_but_neither_paths_nor_the_weights_scale(mixed):
    mixed.rows("elsewhere/copy.jsonl", 80)
    mixed.rows("other.jsonl", 80, start=1)
    first = mixed.plan("", MIX).plan_id
    assert mixed.plan("", MIX, "dataset.0.path=elsewhere/copy.jsonl").plan_id == first
    assert mixed.plan("", MIX, "dataset.0.weight=7", "dataset.1.weight=3", "dataset.1.overlong=error").plan_id == first
    changes = ["dataset.0.weight=0.6", "dataset.0.path=other.jsonl", "dataset.1.system=Hi", "dataset.1.overlong=drop"]
    assert len({first, *(mixed.plan("", MIX, change).plan_id for change in changes)}) == 5


def test_a_runs_plan_does_not_hide_a_change_to_a_sources_keys(mixed):
    plan = mixed.plan("", MIX)
    plan.save(mixed.folder / "saved.json")
    mixed.write("run/plan.json", (mixed.folder / "saved.json").read_text())
    assert mixed.plan("", MIX).plan_id == plan.plan_id != mixed.plan("", MIX, "dataset.1.system=Hi").plan_id


def test_a_list_of_files_is_still_one_dataset(mixed):
    mixed.rows("rest.jsonl", 5, start=80)
    mixed.rows("whole.jsonl", 85)
    assert mixed.plan("", "dataset=[a.jsonl, rest.jsonl]").plan_id == mixed.plan("", "dataset=whole.jsonl").plan_id


def test_a_sources_key_wins_over_the_recipes_also_as_null_and_also_in_a_saved_plan(mixed):
    mixed.rows("c.jsonl", 5, start=500)
    dataset = "dataset=[{path: a.jsonl}, {path: train.jsonl, system: Own}, {path: c.jsonl, system: null}]"
    mixed.plan("data: {system: Common}", dataset).save(file := mixed.folder / "plan.json")
    parts = planned_inputs(read_plan(file)).stages[0].parts
    assert [part[0].messages[0]["content"] for part in parts] == ["Common", "Own", "Question 500"]


def test_a_saved_plan_is_refused_when_a_weight_is_edited_or_a_source_changes(mixed):
    plan = mixed.plan("", MIX)
    document = plan.to_json()
    document["recipe"]["dataset"][0]["weight"] = 0.9
    with pytest.raises(InputError, match=r"dataset\.0\.weight: 0\.7 -> 0\.75"):
        read_plan(mixed.write("plan.json", json.dumps(document)))
    mixed.rows("a.jsonl", 80, start=1)
    with pytest.raises(InputError, match=r"a\.jsonl changed after planning"):
        planned_inputs(plan)


def test_a_split_takes_rows_of_every_source_and_no_prompt_leaks_through_another(mixed):
    mixed.rows("twins.jsonl", 30, start=20)
    mixed.rows("two.jsonl", 2, start=900)
    dataset = "dataset=[{path: a.jsonl}, {path: twins.jsonl, system: Hi}, {path: two.jsonl}]"
    plan = mixed.plan("evaluation: {split: 0.2}", dataset)
    inputs = planned_inputs(plan)
    trained, held = ({row.prompt[-1]["content"] for row in rows} for rows in inputs.all)
    assert not trained & held and len(trained | held) == 82
    counts = [source.rows for source in plan.evaluation.sources]
    assert 16 <= counts[0] <= 22 and 6 <= counts[1] <= 12 and counts[2] == 1
    assert any("more than one source of dataset, and stay in each: 30" in note for note in plan.notes)
    few = mixed.plan("evaluation: {split: 0.2, max_rows: 5}", dataset).evaluation
    assert few.rows == 5 and all(source.rows for source in few.sources)


def test_weights_change_neither_the_held_out_rows_nor_the_length(mixed):
    plans = [mixed.plan("evaluation: {split: 0.1}", MIX, f"dataset.1.weight={weight}") for weight in (0, 0.3, 5)]
    assert len({(plan.evaluation.sha256, plan.total_updates) for plan in plans}) == 1
    assert {file_of(row) for (row,) in shown(plans[0])} == {"a.jsonl"}


def test_a_source_with_one_prompt_is_trained_on_and_not_split(mixed):
    mixed.rows("one.jsonl", 1, start=3)
    plan = mixed.plan("evaluation: {split: 0.5}", "dataset=[{path: a.jsonl}, {path: one.jsonl}]")
    assert [source.rows for source in plan.evaluation.sources] == [40, 0] and plan.shared_prompts == 0


def test_a_source_that_is_repeated_often_or_barely_seen_gets_a_note(mixed):
    notes = "\n".join(mixed.plan("", MIX, "dataset.0.weight=5", "dataset.1.weight=95").notes)
    assert "goes through b.csv 4.8 times" in notes and "shows only 6.2% of a.jsonl" in notes
    assert mixed.plan("", MIX).notes == []


def test_a_stage_and_the_held_out_rows_may_be_mixtures(mixed):
    mixed.rows("test.jsonl", 4, start=700)
    stages = f"stages=[{{name: one, dataset: train.jsonl}}, {{name: two, dataset: {MIX.partition('=')[2]}}}]"
    held_out = "evaluation.dataset=[{path: test.jsonl, system: Hi}]"
    plan = mixed.plan("", "dataset=null", stages, held_out)
    assert Counter(file_of(row) for (row,) in shown(plan, 1)) == {"a.jsonl": 70, "b.csv": 30}
    assert planned_inputs(plan).evaluation[0].messages[0]["content"] == "Hi"
    plain = mixed.plan("evaluation: {dataset: test.jsonl}", MIX, "dataset.1.system=Hi")
    assert any("system key of b.csv does not reach the rows of evaluation.dataset" in note for note in plain.notes)


def test_a_bad_row_is_named_apart_from_another_sources_file_of_the_same_name(mixed):
    mixed.rows("x/rows.jsonl", 3)
    mixed.write("y/rows.jsonl", '{"prompt": "a", "completion": "b"}\n{"prompt": "", "completion": "b"}\n')
    assert mixed.refusal("", "dataset=[{path: x/rows.jsonl}, {path: y/rows.jsonl}]").startswith("y/rows.jsonl, line 2:")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["dataset.1.weight=null"], "dataset: source 1 (counted from 0) has no weight"),
        (["dataset.0.weight=0", "dataset.1.weight=0"], "dataset: every weight is 0"),
        (["dataset.0.weight=-1"], "dataset.0.weight is -1. It must be greater than or equal to 0"),
        (["dataset.0.wieght=1"], 'dataset.0.wieght is not a known key. Did you mean "weight"?'),
        (["dataset={path: a.jsonl}"], "dataset: path is a key of a source in a list"),
        (["dataset.0.path=null"], "dataset.0: give either path"),
        (["dataset.0.revision=main"], "dataset.0: revision belongs to a source with hub"),
        (["dataset.0.plain_text=true"], "dataset.0.plain_text differs from data.plain_text"),
        (["method=pretrain", "dataset.0.system=Hi"], "dataset.0.system belongs to method sft, grpo, dpo or kto"),
        (["dataset.0.columns.prompt=text"], 'Rows with no "text", which data.columns.prompt names: 80 (first at a.'),
        (["dataset.1.encoding=klingon"], "That is in dataset.1"),
        (["evaluation.dataset=[{path: a.jsonl, weight: 1}]"], "each held-out row counts once"),
    ],
)
def test_a_bad_mixture_is_refused_with_its_place(mixed, changes, message):
    refusal = mixed.refusal("", MIX, *changes)
    assert message in refusal and refusal.count("recipe.yaml") <= 1
