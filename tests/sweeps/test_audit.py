import csv
import json
import shutil
import statistics
import sys
from dataclasses import replace
from functools import partialmethod

import pytest
from pydantic import create_model
from support.in_process import exit_status
from support.mutations import mutations
from support.recipes import sums, write_rows
from support.sweeps import RATE, finished_sweep, formula, pretend, pretend_all, write_sweep

from sealrun.hosts.slurm_jobs import Attempt
from sealrun.operations.training import job_of
from sealrun.plans.cluster import CheckpointSettings
from sealrun.plans.environment import source_hash
from sealrun.plans.plan import Details, Plan, read_plan
from sealrun.storage import hash_file
from sealrun.sweeps import frozen, planning
from sealrun.sweeps.launches import read_launches
from sealrun.sweeps.results import audit


def edit(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document, indent=2) + "\n")


def rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def failures(sweep):
    return [failure["text"] for failure in audit(sweep)["failures"]]


def run_again(sweep, cell, job=lambda job: job, **metrics):
    shutil.rmtree(sweep.folder(cell))
    pretend(sweep.plan(cell), job(job_of(sweep.plan(cell))), **metrics)


def edit_result(sweep):
    edit(sweep.root / "runs/001-seed1/result.json", lambda result: result["metrics"].update(eval_loss=0.1))


def edit_plan(sweep):
    edit(sweep.root / "runs/001-seed2/plan.json", lambda plan: plan["recipe"]["training"].update(weight_decay=0.3))


def remove_run(sweep):
    shutil.rmtree(sweep.root / "runs/003-seed1")


def swap_seeds(sweep):
    one, two, aside = (sweep.root / "runs" / name for name in ("002-seed1", "002-seed2", "aside"))
    one.rename(aside), two.rename(one), aside.rename(two)


def change_source(sweep):
    with (sweep.source / "sealrun/training/stepper.py").open("a") as file:
        file.write("# changed\n")


def fail_task(sweep, state="FAILED", exit_code="1:0"):
    (launch,), _ = read_launches(sweep)
    ended = dict.fromkeys(launch.runs, Attempt(state="COMPLETED", exit_code="0:0", start=None, end=None))
    ended["003-seed2"] = Attempt(state=state, exit_code=exit_code, start=None, end=None)
    launch.model_copy(update={"job_id": "14", "ended": ended}).save(sweep)


def edit_grid(sweep):
    edit(sweep.root / "frozen/manifest.json", lambda manifest: manifest["protocol"].update(goal="max"))


def edit_frozen_plan(sweep):
    edit(sweep.root / "frozen/plans/001-seed1.json", lambda plan: plan["definition"].update(seed=7))


def add_run(sweep):
    shutil.copytree(sweep.root / "runs/002-seed1", sweep.root / "runs/002-seed3")


def add_source(sweep):
    (sweep.source / "sitecustomize.py").write_text("")


def edit_metrics(sweep):
    (sweep.root / "runs/001-seed1/metrics.jsonl").write_text('{"step": 1, "loss": 0.0}\n')


def edit_launch(sweep):
    edit(sweep.root / "launches/0001.json", lambda launch: launch.update(machine="another"))


def remove_launch(sweep):
    (sweep.root / "launches/0001.json").unlink()


TAMPERINGS = {
    edit_result: f"[seal] 001-seed1 ({RATE}=0.001): result.json: changed",
    edit_plan: "plan.json is not the frozen plan (recipe.training.weight_decay: 0.0 -> 0.3)",
    remove_run: f"[missing] 003-seed1 ({RATE}=0.1)",
    swap_seeds: f"[plan] 002-seed1 ({RATE}=0.01): it holds the run 002-seed2 (recipe.seed: 1 -> 2",
    change_source: "[frozen] frozen/source/sealrun/training/stepper.py: changed",
    fail_task: f"[slurm] 003-seed2 ({RATE}=0.1): task 14_5 ended as FAILED 1:0",
    edit_grid: "[frozen] frozen/manifest.json: changed",
    edit_frozen_plan: "[frozen] frozen/plans/001-seed1.json: changed",
    add_run: "[grid] runs/002-seed3 is no run of the grid",
    add_source: "[frozen] frozen/source/sitecustomize.py: extra",
    edit_metrics: "metrics.jsonl: changed",
    edit_launch: "[frozen] launches/0001.json: changed",
    remove_launch: "no record says that the sweep started it",
}


def test_a_sound_sweep_passes_and_names_its_winner(sweep, cli):
    found = cli("audit", sweep.root, "--json")
    assert (found["status"], found["failures"], found["warnings"]) == ("passed", [], [])
    assert found["winner"]["settings"] == {RATE: 0.01}
    assert cli("status", sweep.root, "--json")["groups"] == found["groups"]
    assert "The audit passed: 6 completed" in cli("audit", sweep.root)


def test_the_audit_writes_each_run_each_setting_and_each_hash(sweep):
    audit(sweep)
    runs, summary = (rows(sweep.root / "audit" / name) for name in ("runs.csv", "summary.csv"))
    losses = [formula(sweep.plan(cell)) for cell in sweep.cells]
    assert [float(run["eval_loss"]) for run in runs] == losses
    assert all(int(run["peak_memory_bytes"]) > 0 and float(run["seconds"]) >= 0 for run in runs)
    assert (summary[0]["rank"], summary[0][RATE]) == ("1", "0.01")
    assert float(summary[0]["mean"]) == pytest.approx(statistics.mean(losses[2:4]))
    assert float(summary[0]["std"]) == pytest.approx(statistics.stdev(losses[2:4]))
    results = json.loads((sweep.root / "audit/results.json").read_text())
    files = {path for path in sweep.root.rglob("*") if path.is_file() and path.name not in (".lock", "results.json")}
    assert results["artefacts"] == {str(path.relative_to(sweep.root)): hash_file(path) for path in files}
    assert results["protocol"]["seeds"] == [1, 2] and results["environment"]["torch"] and all(results["dates"].values())


@pytest.mark.parametrize("tamper", TAMPERINGS, ids=lambda tamper: tamper.__name__)
def test_each_kind_of_tampering_is_caught_and_named(sweep, cli, tamper):
    tamper(sweep)
    assert TAMPERINGS[tamper] in cli("audit", sweep.root, status=1)


def test_all_failures_are_reported_at_once(sweep, cli):
    tamperings = [edit_result, edit_plan, remove_run, swap_seeds, change_source, fail_task]
    for tamper in tamperings:
        tamper(sweep)
    printed = cli("audit", sweep.root, status=1)
    assert [tamper.__name__ for tamper in tamperings if TAMPERINGS[tamper] not in printed] == []


def test_an_edited_result_cannot_win_or_reach_the_tables(sweep):
    edit_result(sweep)
    assert audit(sweep)["winner"]["settings"] == {RATE: 0.01}
    first = rows(sweep.root / "audit/runs.csv")[0]
    assert (first["eval_loss"], first["status"]) == ("", "rejected")


@pytest.mark.parametrize("content", ["", "[]", '{"status": "completed", "metrics": 3, "seconds": "x"}'])
@pytest.mark.parametrize(
    "file", ["runs/001-seed1/result.json", "runs/001-seed1/plan.json", "frozen/plans/001-seed1.json"]
)
def test_a_wrecked_file_is_a_failure_and_no_crash(sweep, cli, file, content):
    (sweep.root / file).write_text(content)
    found = cli("audit", sweep.root, "--json", status=1)
    assert {failure["run"] for failure in found["failures"]} - {None} == {"001-seed1"}


@pytest.mark.parametrize(
    "file",
    [
        *("frozen/manifest.json", "frozen/plans/001-seed1.json", "launches/0001.json"),
        *("runs/001-seed1/result.json", "runs/001-seed1/plan.json"),
    ],
)
@pytest.mark.slow
def test_no_value_in_a_record_gives_a_traceback_or_passes_the_audit(sweep, file):
    for case in mutations(sweep.root / file, most=3):
        assert exit_status("sweep", "status", sweep.root) <= 2 and exit_status("sweep", "audit", sweep.root), case


def test_strays_in_a_sweep_break_nothing(sweep, cli):
    for folder in (sweep.root, *(path for path in sweep.root.rglob("*") if path.is_dir())):
        for name in (".DS_Store", "._stepper.py", "notes.txt"):
            (folder / name).write_text("mine")
    assert cli("run", sweep.root, "--json")["failures"] == []
    assert source_hash(sweep.source / "sealrun") == sweep.manifest.environment["sealrun_source"]


def test_a_run_with_a_damaged_log_is_repaired_as_advised_and_the_audit_says_so(sweep, cli):
    edit_metrics(sweep)
    assert "`sealrun train` on its folder" in cli("compare", sweep.root, sweep.root, status=1)
    pretend(read_plan(sweep.root / "runs/001-seed1"))
    found = audit(sweep)
    assert found["ok"] and "001-seed1 has recorded a loss. metrics.jsonl" in found["warnings"][0]


def test_a_sweep_from_before_a_recipe_key_passes_and_setting_that_key_is_still_caught(tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        without = {"recipe": {"runtime": {"compile"}}}
        for name in ("model_dump", "model_dump_json"):
            earlier.setattr(Plan, name, partialmethod(getattr(Plan, name), exclude=without))
        sweep = finished_sweep(tmp_path, grid={}, seeds=[1])
    stored = sweep.root / "runs/001-seed1/plan.json"
    assert '"compile"' not in stored.read_text() + sweep.plan_file(sweep.cells[0]).read_text()
    assert failures(sweep) == []
    edit(stored, lambda plan: plan["recipe"]["runtime"].update(compile=True))
    assert "not the frozen plan (recipe.runtime.compile: (default) -> true)" in failures(sweep)[0]


def test_a_sweep_keeps_its_id_when_manifests_gain_a_field(sweep, monkeypatch):
    monkeypatch.setattr(frozen, "Manifest", create_model("Later", __base__=frozen.Manifest, owner=(str, "")))
    assert failures(frozen.open_sweep(sweep.root)) == []


def test_a_sweep_that_other_code_froze_is_confirmed_by_that_code(sweep, cli, monkeypatch):
    commands = []
    monkeypatch.setattr("sealrun.plans.environment.source_hash", lambda: "a later release")
    monkeypatch.setattr("os.execvp", lambda _, command: commands.append(command) or sys.exit(0))
    cli("confirm", sweep.root, "--top", 2)
    assert commands == [sweep.command("sweep", "confirm", str(sweep.root), "--top=2", "--seeds=5", "--on=local")]
    assert not list(sweep.root.glob("confirm-*"))


def test_a_task_that_timed_out_fails_although_its_exit_code_is_zero(sweep):
    fail_task(sweep, "TIMEOUT", "0:0")
    assert failures(sweep) == [f"[slurm] 003-seed2 ({RATE}=0.1): task 14_5 ended as TIMEOUT 0:0, not COMPLETED 0:0"]


def test_runs_that_are_sealed_but_not_as_planned_fail(sweep):
    cells = sweep.cells
    other = sweep.plan(cells[0]).environment | {"torch": "1.0"}
    run_again(sweep, cells[0], lambda job: replace(job, environment=other, allow_environment_change=True))
    run_again(sweep, cells[1], eval_rows=1)
    run_again(sweep, cells[2], eval_loss=None)
    run_again(sweep, cells[3], lambda job: replace(job, checkpoint=CheckpointSettings()))
    run_again(sweep, cells[4], lambda job: replace(job, pause_after=2))
    run_again(sweep, cells[5], lambda job: replace(job, plan=job.plan | {"total_updates": 3}))
    found = "\n".join(failures(sweep))
    for expected in (
        "[environment] 001-seed1",
        "-> 1.0",
        "measured on 1 of 2 validation rows",
        "no finite eval_loss",
        "it holds 1 checkpoints, and checkpoint.keep is 0",
        "it has a model, and checkpoint.save_model is false",
        "paused after 2 of 4 updates",
        "it did 3 updates, and 4 were planned",
    ):
        assert expected in found


def test_a_run_must_train_on_the_tokens_that_were_planned(tmp_path, monkeypatch):
    monkeypatch.setattr("sealrun.plans.methods.base.Method.details", lambda *_: Details(tokens_per_row=8))
    (found,) = failures(finished_sweep(tmp_path, grid={}, seeds=[1]))
    assert "it trained on 40 tokens, and 128 were planned" in found


def test_data_that_changed_between_two_plans_is_caught(tmp_path, monkeypatch):
    def plan_and_change(recipe, plan=planning.plan_recipe, **options):
        planned = plan(recipe, **options)
        write_rows(tmp_path / "train.jsonl", sums(11))
        return planned

    monkeypatch.setattr(planning, "plan_recipe", plan_and_change)
    sweep = pretend_all(planning.prepare(write_sweep(tmp_path, grid={"lora.r": [2, 4]}, seeds=[1])))
    found = audit(sweep)
    assert [f["text"] for f in found["failures"]] == [
        f"[data] {tmp_path}/train.jsonl is not the same in all the runs that read it"
    ]


@pytest.mark.parametrize(
    ("grid", "warning"),
    [
        ({"runtime.max_tokens_per_pass": [64, 128]}, "same plan"),
        ({"evaluation.split": [0.2, 0.3]}, "different validation"),
    ],
)
def test_a_ranking_that_cannot_mean_what_it_seems_to_gets_a_warning(tmp_path, grid, warning):
    found = audit(finished_sweep(tmp_path, grid=grid, seeds=[1]))
    assert found["ok"] and warning in found["warnings"][-1]


def test_a_sweep_that_keeps_weights_passes_and_records_their_hashes(tmp_path):
    sweep = finished_sweep(tmp_path, set={}, grid={}, seeds=[1])
    assert failures(sweep) == []
    artefacts = json.loads((sweep.root / "audit/results.json").read_text())["artefacts"]
    for name in ("model/weights", "checkpoints/step-00000004/state.json"):
        assert artefacts[f"runs/001-seed1/{name}"] == hash_file(sweep.root / "runs/001-seed1" / name)


def test_settings_that_look_like_formulas_stay_text_in_the_tables(tmp_path, cli):
    prompts = ["=1+1", '@a,"b"\nc', "-x"]
    sweep = finished_sweep(tmp_path, grid={"data.system": prompts}, seeds=[1])
    audit(sweep)
    assert [run["data.system"] for run in rows(sweep.root / "audit/runs.csv")] == ["'" + text for text in prompts]
    compared = cli("compare", sweep.root, sweep.root / "audit/runs.csv", "--json")
    assert sorted(group["settings"]["data.system"] for group in compared["groups"]) == sorted(prompts)
