"""What earlier releases stored still opens, in another place, and goes on. See support/stores.py."""

import json
import tarfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.processes import on_ranks
from support.processes import sealrun as command
from support.recipes import training_lines
from support.steppers import events

import sealrun
from sealrun.errors import InputError
from sealrun.plans.inputs import planned_inputs
from sealrun.plans.plan import read_plan

FIXTURES = Path(__file__).with_name("fixtures")
RUNS = {
    "format-1": ["sft", "trl", "fsdp", "grpo", "ladder", "gossip", "speech"],
    "format-1-pretrain": ["pretrain"],
    "format-1-workers": ["sft-workers", "grpo-workers"],
    # Under today's defaults, their recipes would give another split, length, order, document start and code hash.
    "format-1-defaults": ["split", "no-length", "onward", "bos", "helper"],
}
WHOLE = ["format-1"]
"""The archives that also hold a saved plan, a sweep and a learner."""
CHANGED = {"allow_environment_change": True}


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    @cache
    def unpack(name):
        folder = tmp_path_factory.mktemp("stored")
        with tarfile.open(FIXTURES / f"{name}.tar.xz") as archive:
            archive.extractall(folder, filter="tar")
        return folder / "stores"

    return unpack


@pytest.fixture(params=WHOLE)
def stores(request, unpacked):
    return unpacked(request.param)


def expected(stores):
    return json.loads((stores / "expected.json").read_text())


def weights(run):
    tensors = load_file(next((run / "model").glob("*.safetensors")))
    return np.concatenate([tensors[name].ravel() for name in sorted(tensors)])


def test_every_archive_is_opened():
    assert {path.name for path in FIXTURES.glob("*.tar.xz")} == {f"{name}.tar.xz" for name in RUNS}


@pytest.mark.parametrize(("archive", "name"), [(archive, name) for archive in RUNS for name in RUNS[archive]])
def test_a_paused_run_keeps_its_id_and_resumes_to_the_same_losses(unpacked, archive, name):
    """Today's kernels may round otherwise. Other rows, or another order, would move a loss far more."""
    run, wanted = unpacked(archive) / name / "run", expected(unpacked(archive))["runs"][name]
    status = command("status", run, "--json").json
    assert (status["status"], status["steps"]) == ("paused", 2) and sealrun.verify(run)["ok"]
    result = sealrun.train(run.with_suffix(".json"), **CHANGED)
    assert (result["status"], result["plan_id"], result["same_bits"]) == ("completed", wanted["plan_id"], False)
    assert [line["loss"] for line in training_lines(run)] == pytest.approx(wanted["losses"], rel=1e-4, abs=1e-6)
    assert sealrun.verify(run)["ok"] and not (run / "quarantine").exists()
    if name in ("sft", "pretrain"):
        unbroken = run.with_name("finished")
        assert [line["tokens"] for line in training_lines(run)] == [line["tokens"] for line in training_lines(unbroken)]
        assert np.linalg.norm(weights(run) - weights(unbroken)) < result["weight_change"]["l2"] / 1000


def test_a_run_from_two_workers_goes_on_on_two_in_a_share_for_each(tmp_path):
    with tarfile.open(FIXTURES / "format-1-workers.tar.xz") as archive:
        archive.extractall(tmp_path, filter="tar")
    run, wanted = tmp_path / "stores/sft-workers/run", expected(tmp_path / "stores")["runs"]["sft-workers"]
    result = on_ranks(2, "train", run.with_suffix(".json"), "--allow-environment-change", "--json").json
    assert (result["plan_id"], result["execution"]["shares"]) == (wanted["plan_id"], 2)
    assert [line["loss"] for line in training_lines(run)] == pytest.approx(wanted["losses"], rel=1e-4)
    assert sealrun.verify(run, replay=True, workers=1)["ok"]


def test_a_paused_run_whose_files_are_now_read_otherwise_goes_on_and_records_that(unpacked):
    """Its targets are numbers such as 3.10, which that release trained as 3.1."""
    run = unpacked("format-1-defaults") / "anew/run"
    result = sealrun.train(run.with_suffix(".json"), **CHANGED)
    assert result["plan_id"] == expected(run.parents[1])["runs"]["anew"]["plan_id"] and sealrun.verify(run)["ok"]
    assert result["status"] == "completed" and events(run, "rows_read_anew")
    run.with_name("train.jsonl").write_text(run.with_name("train.jsonl").read_text().replace("3.10", "3.11"))
    with pytest.raises(InputError, match="changed after planning"):
        planned_inputs(read_plan(run))


def test_such_a_run_never_goes_on_with_another_split(unpacked):
    run = unpacked("format-1-defaults") / "anew-split/run"
    with pytest.raises(InputError, match=r"Finish .* with that release"):
        sealrun.train(run.with_suffix(".json"), **CHANGED)
    assert sealrun.verify(run)["ok"]


@pytest.mark.parametrize(("archive", "name"), [(archive, name) for archive in RUNS for name in RUNS[archive]])
def test_a_paused_run_that_lost_its_plan_is_planned_to_the_same_id(unpacked, archive, name, tmp_path):
    run = unpacked(archive) / name / "run"
    (run / "plan.json").rename(tmp_path / "plan.json")
    try:
        assert sealrun.plan(run.with_suffix(".json"))["plan_id"] == expected(unpacked(archive))["runs"][name]["plan_id"]
    finally:
        (tmp_path / "plan.json").rename(run / "plan.json")


def test_a_finished_run_is_evaluated_exported_and_reported(stores, tmp_path):
    run = stores / "sft/finished"
    assert sealrun.verify(run)["ok"]
    assert sealrun.evaluate(run, stores / "sft/train.jsonl", scorer="exact", max_new_tokens=2)["rows"] == 10
    sealrun.export(run, tmp_path / "merged", merge=True)
    command("report", run)
    assert (tmp_path / "merged/model.safetensors").exists() and (run / "report.html").exists()


def test_a_saved_plan_keeps_its_id(stores):
    assert read_plan(stores / "sft/saved-plan.json").plan_id == expected(stores)["runs"]["sft"]["plan_id"]


def test_a_sweep_passes_its_audit_with_the_same_figures(stores):
    groups = command("sweep", "run", stores / "sweep", "--json").json["groups"]
    assert [(group["settings"], group["mean"]) for group in groups] == [
        (group["settings"], pytest.approx(group["mean"])) for group in expected(stores)["groups"]
    ]


def test_a_learner_keeps_its_champion_and_finishes_its_open_round(stores):
    learner = stores / "learner/learner.json"
    tick = command("learner", "tick", learner, "--json").json
    assert (tick["round"], tick["steps"], tick["outcome"]) == (2, 8, "rejected")
    status = command("learner", "status", learner, "--json").json
    assert [round["outcome"] for round in status["rounds"]] == ["established", "promoted", "rejected"]
    assert status["champion"]["round"] == 1 and (learner.with_name("home") / "champion/model.safetensors").exists()
