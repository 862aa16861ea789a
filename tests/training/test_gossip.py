import itertools
import math
import signal

import pytest
import torch
from support.pretraining import distance_from_saved, held_out_loss, mixing_matrix, pretrain_recipe, run, separate_models
from support.processes import on_ranks, start_ranks
from support.recipes import training_lines
from transformers import AutoModelForCausalLM

import sealrun
from sealrun.operations import planning
from sealrun.plans.decentralized import DecentralizedSettings
from sealrun.plans.documents import read_document
from sealrun.runs.interfaces import say_nothing
from sealrun.storage import write_json
from sealrun.training.gossip import mix
from sealrun.training.stepper import Training
from sealrun.training.workers import Workers

TOPOLOGIES = ["complete", "one_peer_ring", "one_peer_exponential"]
METHODS = list(itertools.product(["awc", "atc"], TOPOLOGIES))
OWN_ARITHMETIC = {
    "config": {"hidden_size": 24, "rope_parameters": {"rope_type": "dynamic", "factor": 1.0}},
    "training": {"adam_epsilon": None},
}
"""The default ε magnifies any other rounding than the plain loop's, so it goes with a model on the plain path,
whose products are too small for oneDNN."""
ALONE = Workers(torch.device("cpu"))
ONE_UPDATE = "--set", "runtime.max_invocation_seconds=0.001"


def gossip_recipe(folder, name="run", scheme="awc", topology="one_peer_exponential", count=4, adaptive=None, **keys):
    section = {"num_models": count, "scheme": scheme, "topology": topology, "adaptive_consensus": adaptive}
    return pretrain_recipe(folder, name, decentralized=section, **keys)


def assert_matches_separate_models(recipe):
    models, losses = separate_models(recipe)
    folder = recipe.with_suffix("")
    assert distance_from_saved(models, folder) < 1e-5
    assert [line["loss"] for line in training_lines(folder)] == pytest.approx(losses, abs=1e-5)
    return models


@pytest.mark.parametrize(("scheme", "topology"), METHODS)
def test_packed_workers_match_separate_models(tmp_path, scheme, topology):
    recipe = gossip_recipe(tmp_path, scheme=scheme, topology=topology)
    run(recipe)
    assert_matches_separate_models(recipe)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "topology", "keys"), [*((*method, OWN_ARITHMETIC) for method in METHODS), (*METHODS[2], {})]
)
def test_one_worker_on_each_rank_matches_separate_models(tmp_path, scheme, topology, keys):
    recipe = gossip_recipe(tmp_path, scheme=scheme, topology=topology, **keys)
    on_ranks(4, "train", recipe)
    assert_matches_separate_models(recipe)


@pytest.mark.parametrize(
    "keys",
    [
        {"adaptive": {"start_frac": 0.2, "p": 2.0}, "topology": "complete"},
        {"adaptive": {"start_frac": 0.0, "p": 0.5}, "scheme": "atc", "count": 3, "training": {"global_batch_size": 6}},
        {"training": {"max_steps": None, "max_tokens": 8 * 23}},
        OWN_ARITHMETIC | {"runtime": {"max_examples_per_pass": 2}},
        {"runtime": {"max_examples_per_pass": 2}},
    ],
    ids=["adaptive", "three workers", "short last update", "in turns at the default epsilon", "in turns"],
)
def test_other_settings_match_separate_models(tmp_path, keys):
    recipe = gossip_recipe(tmp_path, **keys)
    run(recipe)
    assert_matches_separate_models(recipe)


def test_the_tolerance_tells_schemes_topologies_and_clipping_apart(tmp_path):
    recipe = gossip_recipe(tmp_path)
    write_json(recipe, read_document(recipe, {"training.max_grad_norm": None}))
    run(recipe)
    assert_matches_separate_models(recipe)
    unclipped = {"training": {"max_grad_norm": 1e9}}
    for keys in [{}, unclipped | {"scheme": "atc"}, unclipped | {"topology": "one_peer_ring"}]:
        models, _ = separate_models(gossip_recipe(tmp_path, "other", **keys))
        assert distance_from_saved(models, tmp_path / "run") > 1e-4


def test_the_mean_of_the_workers_is_evaluated_and_exported_and_their_distance_is_logged(tmp_path):
    recipe = gossip_recipe(tmp_path, evaluation={"dataset": "dev.jsonl", "every_steps": 1})
    result = run(recipe)
    models = assert_matches_separate_models(recipe)  # so evaluating has left the workers alone
    workers = torch.stack([torch.nn.utils.parameters_to_vector(model.parameters()) for model in models])
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "run/model")
    assert (torch.nn.utils.parameters_to_vector(exported.parameters()) - workers.mean(0)).abs().max() < 1e-5
    assert result["metrics"]["eval_loss"] == pytest.approx(held_out_loss(exported), abs=1e-5)
    assert result["trained_parameters"] == workers.shape[1]
    distances = [line["consensus_distance"] for line in training_lines(tmp_path / "run")]
    assert distances[3] == pytest.approx((workers - workers.mean(0)).square().sum(1).mean().sqrt().item(), rel=1e-4)


def test_one_worker_is_plain_adamw(tmp_path):
    plain = run(pretrain_recipe(tmp_path, "plain"))
    assert run(gossip_recipe(tmp_path, count=1))["weights_sha256"] == plain["weights_sha256"]


@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_mixing_follows_its_matrix_and_keeps_the_mean(topology):
    for count, turn, gamma in itertools.product([1, 2, 3, 5, 8], range(7), [1.0, 0.3]):
        before = torch.randn(count, 6, generator=torch.Generator().manual_seed(turn))
        after = before.clone()
        mix([after], DecentralizedSettings(num_models=count, topology=topology), turn, gamma, ALONE)
        torch.testing.assert_close(after, gamma * mixing_matrix(topology, count, turn) @ before + (1 - gamma) * before)
        torch.testing.assert_close(after.mean(0), before.mean(0))


@pytest.mark.parametrize("count", [2, 4, 16])
def test_a_cycle_of_exponential_mixes_gives_the_exact_mean(count):
    values = torch.arange(count, dtype=torch.float32).square()[:, None]
    mean = values.mean().item()
    for turn in range(5, 5 + int(math.log2(count))):
        assert values.std() > 0
        mix([values], DecentralizedSettings(num_models=count), turn, 1.0, ALONE)
    assert values.flatten().tolist() == [mean] * count


class ThirdOfEight(Workers):
    """Records to whom tensors travel."""

    def __init__(self):
        super().__init__(torch.device("cpu"))
        self.rank, self.size, self.traffic = 2, 8, []

    def gather(self, value):
        return [value] * self.size

    def sum_(self, numbers):
        self.traffic.append("all")

    def exchange(self, sent, received):
        self.traffic.append(([rank for _, rank in sent], [rank for _, rank in received]))


def test_a_rank_exchanges_weights_with_its_peer_only_until_the_mean_is_needed(tmp_path):
    rank = ThirdOfEight()
    stepper = Training(planning.plan(gossip_recipe(tmp_path, count=8)), rank, None, say_nothing)
    lines = [stepper.advance(step).logs["metrics.jsonl"][0] for step in range(1, 5)]
    assert rank.traffic == [([3], [1]), ([4], [0]), ([6], [6]), ([3], [1]), "all"]
    assert ["consensus_distance" in line for line in lines] == [False, False, False, True]


def test_packed_workers_resume_and_replay_to_the_same_bits(tmp_path):
    keys = {"adaptive": {"start_frac": 0.25, "p": 1.0}, "config": {"attention_dropout": 0.2}}
    unbroken = run(gossip_recipe(tmp_path, "unbroken", **keys))
    recipe = gossip_recipe(tmp_path, **keys)
    for step in (1, 3):
        assert run(recipe, pause_after=step)["steps"] == step
    assert run(recipe)["weights_sha256"] == unbroken["weights_sha256"]
    assert (tmp_path / "run/metrics.jsonl").read_bytes() == (tmp_path / "unbroken/metrics.jsonl").read_bytes()
    assert [line["consensus_gamma"] for line in training_lines(tmp_path / "run")] == pytest.approx([1, 1, 2 / 3, 1 / 3])
    assert sealrun.verify(tmp_path / "run", replay=True)["ok"]


def test_a_run_moves_between_packed_workers_and_ranks(tmp_path):
    recipe = gossip_recipe(tmp_path, training={"max_steps": 5})
    run(recipe, pause_after=1)
    on_ranks(4, "train", recipe, *ONE_UPDATE, status=75)
    on_ranks(2, "train", recipe, *ONE_UPDATE, status=75)
    assert sealrun.verify(tmp_path / "run")["ok"] and len(training_lines(tmp_path / "run")) == 3
    assert run(recipe)["same_bits"] is False
    assert_matches_separate_models(recipe)


@pytest.mark.slow
def test_ranks_that_are_killed_resume_to_the_same_bits(tmp_path):
    keys = {"config": {"attention_dropout": 0.2}, "training": {"max_steps": 12}, "checkpoint": {"every_steps": 3}}
    unbroken = on_ranks(4, "train", gossip_recipe(tmp_path, "unbroken", **keys), "--json").json
    recipe = gossip_recipe(tmp_path, **keys)
    ranks = start_ranks(4, "train", recipe)
    ranks[0].wait_until((tmp_path / "run/checkpoints/step-00000003").exists)
    for rank in ranks:
        rank.send(signal.SIGKILL)
    assert all(rank.wait().status for rank in ranks)
    result = on_ranks(4, "train", recipe, "--json").json
    assert (result["weights_sha256"], result["same_bits"]) == (unbroken["weights_sha256"], True)
    assert (tmp_path / "run/metrics.jsonl").read_bytes() == (tmp_path / "unbroken/metrics.jsonl").read_bytes()
    assert sealrun.verify(tmp_path / "run")["ok"]


def test_the_best_checkpoint_gives_the_mean_of_its_own_workers(tmp_path):
    evaluation = {"dataset": "dev.jsonl", "every_steps": 1, "final_model": "best"}
    overfitting = {"rows": [{"text": "x" * 300}], "training": {"learning_rate": 0.05}}
    result = run(gossip_recipe(tmp_path, evaluation=evaluation, **overfitting))
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "run/model")
    assert result["model_step"] < 4
    assert result["metrics"]["eval_loss"] == pytest.approx(held_out_loss(exported), rel=1e-4)


def test_ranks_that_cannot_share_the_workers_are_refused(tmp_path):
    with pytest.raises(sealrun.InputError, match="num_models is 4, which 8 processes cannot share"):
        Training(planning.plan(gossip_recipe(tmp_path)), ThirdOfEight(), None, say_nothing)


def test_workers_that_diverge_end_the_run_on_the_record(tmp_path):
    with pytest.raises(sealrun.SealrunError, match="not finite"):
        run(gossip_recipe(tmp_path, training={"learning_rate": 1e30}))
    assert '"diverged": true' in (tmp_path / "run/result.json").read_text()
