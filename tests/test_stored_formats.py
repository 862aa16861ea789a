"""What earlier releases stored still opens, in another place, and goes on. See support/stores.py."""

import json
import tarfile
from pathlib import Path

import pytest
from support.processes import sealrun as command
from support.recipes import training_lines

import sealrun
from sealrun.plans.plan import read_plan

ARCHIVES = sorted(Path(__file__).with_name("fixtures").glob("*.tar.xz"))
CHANGED = {"allow_environment_change": True}


@pytest.fixture(scope="module", params=ARCHIVES, ids=lambda path: path.name.partition(".")[0])
def stores(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    with tarfile.open(request.param) as archive:
        archive.extractall(folder, filter="tar")
    return folder / "stores"


@pytest.fixture
def expected(stores):
    return json.loads((stores / "expected.json").read_text())


def test_there_are_archives():
    assert ARCHIVES


@pytest.mark.parametrize("name", ["sft", "trl", "fsdp", "grpo", "ladder", "gossip", "speech"])
def test_a_paused_run_keeps_its_id_and_resumes_to_the_same_losses(stores, expected, name):
    run, wanted = stores / name / "run", expected["runs"][name]
    status = command("status", run, "--json").json
    assert (status["status"], status["steps"]) == ("paused", 2) and sealrun.verify(run)["ok"]
    result = sealrun.train(run.with_suffix(".json"), **CHANGED)
    assert (result["status"], result["plan_id"]) == ("completed", wanted["plan_id"])
    assert [line["loss"] for line in training_lines(run)] == pytest.approx(wanted["losses"], rel=1e-4, abs=1e-6)
    assert sealrun.verify(run)["ok"] and not (run / "quarantine").exists()


def test_a_finished_run_is_evaluated_exported_and_reported(stores, tmp_path):
    run = stores / "sft/finished"
    assert sealrun.verify(run)["ok"]
    assert sealrun.evaluate(run, stores / "sft/train.jsonl", scorer="exact", max_new_tokens=2)["rows"] == 10
    sealrun.export(run, tmp_path / "merged", merge=True)
    command("report", run)
    assert (tmp_path / "merged/model.safetensors").exists() and (run / "report.html").exists()


def test_a_saved_plan_keeps_its_id(stores, expected):
    assert read_plan(stores / "sft/saved-plan.json").plan_id == expected["runs"]["sft"]["plan_id"]


def test_a_sweep_passes_its_audit_with_the_same_figures(stores, expected):
    groups = command("sweep", "run", stores / "sweep", "--json").json["groups"]
    assert [(group["settings"], group["mean"]) for group in groups] == [
        (group["settings"], pytest.approx(group["mean"])) for group in expected["groups"]
    ]


def test_a_learner_keeps_its_champion_and_finishes_its_open_round(stores):
    learner = stores / "learner/learner.json"
    tick = command("learner", "tick", learner, "--json").json
    assert (tick["round"], tick["steps"], tick["outcome"]) == (2, 8, "rejected")
    status = command("learner", "status", learner, "--json").json
    assert [round["outcome"] for round in status["rounds"]] == ["established", "promoted", "rejected"]
    assert status["champion"]["round"] == 1 and (learner.with_name("home") / "champion/model.safetensors").exists()
