import copy
from types import SimpleNamespace

import pytest
import torch
from support.pretraining import mean_loss
from support.tiny import FAMILIES, VOCABULARY, tiny_model

from sealrun.compute.windows import WindowNetwork
from sealrun.models.loading import recompute_activations
from sealrun.training.packing import Pack

WINDOWS = torch.randint(VOCABULARY, (6, 101), generator=torch.Generator().manual_seed(0))
STREAM = SimpleNamespace(length=100, windows=lambda numbers: WINDOWS[list(numbers)])
SHARES = [[0, 3], [1, 4], [2, 5]]


def packed_and_separate(family, recomputes=False, **options):
    """Three workers with weights of their own, after one backward pass."""
    models = [tiny_model(family, seed) for seed in range(3)]
    network = WindowNetwork(copy.deepcopy(models[0]), **{"max_tokens": 600} | options)
    if recomputes:
        recompute_activations(network.model)
    pack, passes = Pack(network, 3), []
    for name, stack in pack.weights.items():
        stack.data.copy_(torch.stack([model.get_parameter(name.removeprefix("model.")) for model in models]))
        stack.grad = torch.zeros_like(stack)
    network.train().register_forward_pre_hook(lambda _, given: passes.append(tuple(given[0].shape[:-1])))
    loss = pack.backward(STREAM, SHARES)
    expected = sum(mean_loss(model, WINDOWS[share]) for model, share in zip(models, SHARES, strict=True))
    expected.backward()
    gradients = [[model.get_parameter(name.removeprefix("model.")).grad for model in models] for name in pack.weights]
    found = torch.cat([stack.grad.flatten() for stack in pack.weights.values()])
    wanted = torch.cat([gradient.flatten() for twins in gradients for gradient in twins])
    error = max(abs(loss / expected.item() - 1), ((found - wanted).norm() / wanted.norm()).item())
    return error, passes


@pytest.mark.parametrize("family", sorted(FAMILIES))
def test_each_worker_gets_the_gradient_of_its_own_model(family):
    error, passes = packed_and_separate(family)
    assert error < 1e-5
    reads_weights_directly = family in ("lfm2", "mamba")
    assert passes == ([(2,)] * 3 if reads_weights_directly else [(3, 2)])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"max_tokens": 400}, [(2, 2), (2,)]),
        ({"max_examples": 3}, [(2,)] * 3),
        ({"max_tokens": 50}, [(1,)] * 6),
        ({"recomputes": True}, [(3, 2)]),
    ],
)
def test_the_size_of_a_pass_changes_no_gradient(options, expected):
    error, passes = packed_and_separate("llama", **options)
    assert error < 1e-5 and passes == expected


def test_logits_in_chunks_stay_with_their_workers(monkeypatch):
    monkeypatch.setattr("sealrun.compute.head._LOGITS_PER_CHUNK", 1)
    assert packed_and_separate("llama")[0] < 1e-5


def test_packed_workers_run_under_bf16_autocast():
    error, passes = packed_and_separate("llama", bf16=True)
    assert 1e-5 < error < 0.05 and passes == [(3, 2)]
