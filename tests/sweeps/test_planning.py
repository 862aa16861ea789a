import json
import shutil
from pathlib import Path

import pytest
from support.recipes import sums, write_rows
from support.sweeps import RATE, finished_sweep, pretend_all, write_sweep

from sealrun.errors import InputError, SealrunError
from sealrun.operations.planning import plan_recipe
from sealrun.plans.plan import read_plan
from sealrun.sweeps import planning
from sealrun.sweeps.confirmation import prepare_confirmation
from sealrun.sweeps.planning import prepare, slurm_settings
from sealrun.sweeps.results import audit

SUBSET = {
    "dataset": None,
    "stages": [{"name": "a", "dataset": "train.jsonl", "max_rows": 5}],
    "training": {"max_steps": None},
    "evaluation": {"dataset": "train.jsonl"},
}


@pytest.mark.parametrize(("recipe", "plannings"), [({}, 2), (SUBSET, 4)])
def test_each_plan_is_the_one_that_its_recipe_gets_alone_though_inputs_are_read_once(
    tmp_path, monkeypatch, recipe, plannings
):
    calls = []
    monkeypatch.setattr(
        planning, "plan_recipe", lambda recipe, **more: calls.append(recipe) or plan_recipe(recipe, **more)
    )
    grid = {RATE: [1e-3, 1e-2], "training.max_grad_norm": [None, 1], "training.global_batch_size": [2, 4]}
    sweep = prepare(write_sweep(tmp_path, recipe=recipe, grid=grid))
    assert (len(set(sweep.manifest.plans.values())), len(calls)) == (16, plannings)
    for cell in sweep.cells:
        frozen = read_plan(sweep.root / "frozen/plans" / f"{cell.name}.json")
        assert frozen.model_dump(exclude={"created"}) == plan_recipe(frozen.recipe).model_dump(exclude={"created"})
        assert (frozen.recipe.seed, frozen.recipe.training.learning_rate) == (cell.seed, cell.settings[RATE])


def test_each_run_gets_the_frozen_code_and_a_remote_of_its_own(tmp_path):
    (tmp_path / "mine.py").write_text("def reward(completions): return [0] * len(completions)\n")
    recipe = {"method": "grpo", "rewards": ["exact", "mine.py:reward"], "checkpoint": {"remote": "store"}}
    (tmp_path / "kit.py").write_text("def look(): pass\nclass Room: pass\n")
    recipe |= {"tools": ["kit.py:look"], "environment": "kit.py:Room"}
    sweep = prepare(write_sweep(tmp_path, recipe=recipe, grid={}, select={"metric": "eval_score", "goal": "max"}))
    plan = read_plan(sweep.root / "frozen/plans/001-seed2.json")
    assert all(name.startswith(f"{sweep.root}/frozen/") for name in (*plan.recipe.tools, plan.recipe.environment))
    file = Path(plan.recipe.rewards[1].name.removesuffix(":reward"))
    assert file.is_relative_to(sweep.root / "frozen") and file.read_text() == (tmp_path / "mine.py").read_text()
    assert Path(plan.recipe.checkpoint.remote).match(f"{tmp_path}/store/sweep-*/001-seed2")


def test_sweeps_of_one_recipe_share_no_place_in_the_store_and_each_finds_its_own_again(tmp_path):
    def places(sweep):
        return {sweep.plan(cell).recipe.checkpoint.remote for cell in sweep.cells}

    def anew(*overrides):
        shutil.rmtree(tmp_path / "sweep")
        return places(prepare(path, overrides))

    path = write_sweep(tmp_path, recipe={"checkpoint": {"remote": "store"}}, grid={RATE: [1e-3, 1e-2]})
    first = pretend_all(prepare(path))
    ours, confirmation = places(first), places(prepare_confirmation(first, 2, 2))
    namesake = places(prepare(path, ["output_dir=other/sweep"]))
    assert anew() == ours
    assert len(ours | confirmation | namesake | anew("training.max_grad_norm=null")) == 16


def test_a_dry_run_lists_the_runs_and_writes_nothing(tmp_path, cli):
    path = write_sweep(tmp_path)
    listed = cli("run", path, "--dry-run", "--json")
    assert "6 runs with 24 updates in all" in cli("run", path, "--dry-run")
    assert not (tmp_path / "sweep").exists()
    assert {run["run"]: run["plan_id"] for run in listed["runs"]} == prepare(path).manifest.plans


def test_yaml_toml_and_overrides_give_the_same_sweep(tmp_path, cli):
    def ids(*arguments):
        return [run["plan_id"] for run in cli("run", *arguments, "--dry-run", "--json")["runs"]]

    expected = ids(write_sweep(tmp_path, set={"lora.r": 2}))
    start = 'recipe = "sweep-base.json"\noutput_dir = "x"\nseeds = [1, 2]\n'
    Path("s.toml").write_text(start + "[grid]\ntraining.learning_rate = [1e-3, 1e-2, 1e-1]\n[set]\nlora.r = 2\n")
    Path("s.yaml").write_text(start.replace(" =", ":") + "grid: {training: {learning_rate: [5e-5]}}\n")
    assert ids("s.toml") == ids("s.yaml", "--set", "lora.r=2", "--set", f"grid.{RATE}=[1e-3,1e-2,1e-1]") == expected


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"grid": {"training.lerning_rate": [1e-3]}}, 'Did you mean "learning_rate"?'),
        ({"grid": {RATE: [1e-3, -1]}}, f"(With {RATE}=-1.)"),
        ({"grid": {RATE: [1, 1.0]}}, "holds 1.0 twice"),
        ({"grid": {RATE: 1e-3}}, "It must be a list"),
        ({"grid": {RATE: []}}, "It must not be empty"),
        ({"grid": {"seed": [1]}}, "List the seeds under `seeds`"),
        ({"grid": {"slurm.time": ["1", "2"]}}, "grid cannot hold slurm keys"),
        ({"grid": {"dataset": ["train.jsonl", "absent.jsonl"]}}, "(With dataset=absent.jsonl.)"),
        ({"grid": {key: list(range(1, 200)) for key in ("lora.r", "lora.alpha")}}, "the limit is 20,000"),
        ({"set": {RATE: 1}}, "both set and in the grid"),
        ({"set": {"evaluation": None}}, "no evaluation"),
        ({"set": {"runtime.require_go": True}}, "require_go"),
        ({"seeds": [1, 1]}, "seeds holds 1 twice"),
        ({"seeds": [True]}, "seeds.0 is true"),
        ({"select": {"metric": "eval_score"}}, "Set goal"),
        ({"select": {"metric": "val_loss"}}, 'Did you mean "eval_loss"?'),
        ({"output_dir": "."}, "is not empty"),
        ({"sedes": [1]}, 'Did you mean "seeds"?'),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_is_written(tmp_path, cli, keys, message):
    path = write_sweep(tmp_path, **keys)
    before = set(tmp_path.iterdir())
    assert message in cli("run", path, status=2)
    assert set(tmp_path.iterdir()) == before


def test_a_frozen_sweep_is_never_changed_but_its_slurm_settings_are_free(tmp_path):
    path = write_sweep(tmp_path)
    sweep = prepare(path)
    with pytest.raises(InputError, match=r"recipe.training.max_steps: 4 -> 9\n  seeds: \[1, 2\] -> \[1\]"):
        prepare(path, ["seeds=[1]", "training.max_steps=9"])
    assert prepare(path, ["slurm.partition=long"]) == sweep
    assert slurm_settings(sweep, path, ["slurm.partition=long"]).partition == "long"


def test_running_again_says_which_edits_the_frozen_sweep_does_not_see(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text("def score(): pass")
    path, said = write_sweep(tmp_path, recipe={"evaluation": {"split": 0.2, "scorer": "mine.py:score"}}), []
    prepare(path), prepare(path, say=said.append)
    assert said == []
    (tmp_path / "mine.py").write_text("def score(): return 1")
    write_rows(tmp_path / "train.jsonl", sums(11))
    monkeypatch.setattr(planning, "source_hash", lambda: "newer")
    prepare(path, say=said.append)
    assert [Path(note.split()[1]).name for note in said] == ["Sealrun", "mine.py", "train.jsonl"]


def test_a_confirmation_runs_the_best_settings_on_new_seeds_with_the_same_code(sweep, cli):
    confirmation = pretend_all(prepare_confirmation(sweep, 2, 4))
    found = cli("confirm", sweep.root, "--top", 2, "--seeds", 4, "--json")
    assert found["confirmation"] == {"settings": {RATE: 0.01}, "verdict": "confirmed"} and len(found["groups"]) == 2
    assert [confirmation.plan(cell).definition["seed"] for cell in confirmation.cells] == [3, 4, 5, 6] * 2
    assert confirmation.manifest.environment == sweep.manifest.environment
    assert (
        json.loads((confirmation.root / "audit/results.json").read_text())["protocol"]["confirms"]
        == sweep.manifest.sweep_id
    )
    assert audit(sweep)["ok"]


def test_a_confirmation_needs_a_finished_sweep_and_its_data(tmp_path):
    with pytest.raises(SealrunError, match=r"6 runs .* have not finished"):
        prepare_confirmation(prepare(write_sweep(tmp_path, "unfinished")), 2, 2)
    sweep = finished_sweep(tmp_path, recipe=SUBSET)
    assert audit(pretend_all(prepare_confirmation(sweep, 2, 2)))["ok"]
    write_rows(tmp_path / "train.jsonl", sums(11))
    with pytest.raises(InputError, match="The inputs changed"):
        prepare_confirmation(sweep, 2, 3)
