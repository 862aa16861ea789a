import pytest
import torch
from support.gradients import assert_same, branching, gradient, network_of, through, with_adapter
from support.tiny import tiny_model
from transformers import LogitsProcessorList, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from sealrun.compute.cutoff import Cutoff
from sealrun.compute.decoding import choose
from sealrun.compute.generation import generate
from sealrun.tokens.sequences import Sequence

CUTOFFS = [Cutoff(top_k=5), Cutoff(top_p=0.6), Cutoff(min_p=0.3), Cutoff(40, 0.8, 0.2), Cutoff(top_k=10**6)]


def as_transformers(logits, cutoff):
    warpers = [TopKLogitsWarper(cutoff.top_k or 10**6), TopPLogitsWarper(cutoff.top_p), MinPLogitsWarper(cutoff.min_p)]
    return LogitsProcessorList(warpers)(None, logits)


@pytest.mark.parametrize("cutoff", CUTOFFS, ids=str)
def test_tokens_are_drawn_with_the_probabilities_that_transformers_leaves(cutoff):
    logits, count = torch.randn(1, 100, generator=torch.Generator().manual_seed(0)), 2000
    draws = (torch.arange(count, dtype=torch.float64)[:, None] + 0.5) / count
    shares = choose(logits.expand(count, -1), draws, 0.7, cutoff).bincount(minlength=100) / count
    expected = as_transformers(logits / 0.7, cutoff).softmax(1)[0]
    assert (shares - expected).abs().max() <= 1 / count and not shares[expected == 0].any()


@pytest.mark.parametrize("path", ["fused", "plain"])
def test_the_trained_log_probabilities_are_those_that_were_sampled_from(path):
    cutoff, prompts = Cutoff(40, 0.8, 0.2), [ids[:30] for ids, _ in branching()[7:]]
    network = network_of(with_adapter(tiny_model()), path)
    network.head.cutoff = cutoff
    made = generate(network, prompts, [], 12, temperature=0.7)
    rows = [Sequence(ids + each.ids, list(range(30, 42))) for ids, each in zip(prompts, made, strict=True)]
    model, total = with_adapter(tiny_model()), 0
    for weight, (ids, _) in enumerate(rows, 1):
        logits = as_transformers(model(input_ids=torch.tensor([ids])).logits[0, 29:-1] / 0.7, cutoff)
        total -= weight * logits.log_softmax(1)[range(12), ids[30:]].sum()
    total.backward()
    assert total.isfinite()
    assert_same(through(network, rows, 0.7), (total.item(), gradient(model)))
    assert all(scores.isfinite().all() for scores in network.score(branching()[:2], 0.7))
