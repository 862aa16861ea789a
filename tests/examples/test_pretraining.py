import shutil
from pathlib import Path

import pytest
import torch
from support.pretraining import documents
from support.processes import sealrun

from sealrun.models.loading import load_model
from sealrun.operations.planning import plan, read_recipe
from sealrun.plans.documents import read_document
from sealrun.storage import write_json
from sealrun.sweeps.planning import preview


@pytest.fixture
def example(tmp_path):
    """A copy, with local stand-ins for all that it would download."""
    source = Path(__file__).parents[2] / "examples/pretraining"
    folder = shutil.copytree(source, tmp_path / "example", ignore=shutil.ignore_patterns("runs", "sweeps", "data"))
    (folder / "data").mkdir()
    (folder / "data/shakespeare.txt").write_text("\n".join(documents(200)))
    assert read_recipe(folder / "reference.yaml").dataset.hub == "allenai/c4"
    local = {"model.tokenizer": "./bytes", "dataset": "data/shakespeare.txt", "evaluation.dataset": None}
    write_json(folder / "reference.yaml", read_document(folder / "reference.yaml", local | {"evaluation.split": 0.1}))
    return folder


def test_the_reference_model_has_exactly_the_published_size(example):
    with torch.device("meta"):
        model = load_model(plan(example / "reference.yaml").model, torch.device("meta"))
    assert sum(weight.numel() for weight in model.parameters()) == 20_403_520


def test_the_reference_sweep_has_240_runs_of_the_published_length(example):
    planned = plan(example / "reference.yaml")
    assert planned.stages[0].presentations * planned.details.tokens_per_row == 408_068_096
    assert planned.global_batch_size * planned.details.tokens_per_row == 131_072
    assert len({run["plan_id"] for run in preview(example / "reference-sweep.yaml")["runs"]}) == 240


def test_the_small_sweeps_have_three_seeds_for_each_rate(example):
    clipped, unclipped = (preview(example / f"small-{name}.yaml")["runs"] for name in ("clipped", "unclipped"))
    assert len({run["plan_id"] for run in clipped + unclipped}) == 18
    assert [(run["settings"], run["seed"]) for run in clipped] == [(run["settings"], run["seed"]) for run in unclipped]


@pytest.mark.slow
def test_a_short_version_of_a_small_sweep_passes_its_audit(example):
    recipe = example / "small.yaml"
    write_json(recipe, read_document(recipe, {"training.max_tokens": 3000}))
    sealrun("sweep", "run", example / "small-unclipped.yaml", "--set", "seeds=[42]")
    assert len(sealrun("sweep", "audit", example / "sweeps/unclipped", "--json").json["groups"]) == 3
