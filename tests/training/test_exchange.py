"""The sum over shares, on real workers."""

import json

import pytest
import torch
from support.gradients import branching, network_of
from support.processes import on_ranks
from support.tiny import tiny_model

from sealrun.compute.passes import Group
from sealrun.errors import SealrunError
from sealrun.hosts.rendezvous import find_rendezvous
from sealrun.training import exchange
from sealrun.training.exchange import Exchange
from sealrun.training.workers import joined

SIZES = [7, 300, 1, 41, 250]


def gradient_of(share):
    """So unlike in size that another order of the sum rounds otherwise."""
    draw = torch.Generator().manual_seed(share)
    return torch.randn(sum(SIZES), generator=draw) * 10 ** (4 * torch.rand(sum(SIZES), generator=draw))


class Weights:
    def __init__(self, workers, shares, sent_as=torch.float32):
        workers.shares = shares
        self.weights = [torch.zeros(size, requires_grad=True) for size in SIZES]
        flat = torch.zeros(sum(SIZES) + -sum(SIZES) % workers.size)
        self.gradient = flat[: sum(SIZES)]
        for weight, part in zip(self.weights, self.gradient.split(SIZES), strict=True):
            weight.grad = part
        self.exchange = Exchange(flat, self.weights, workers, sent_as)

    def loss(self, share, reached=slice(None), midway=lambda _: None):
        """Its backward pass goes from the last weight to the first, and calls `midway` before it gets there."""
        loss = torch.zeros(())
        for weight, slope in list(zip(self.weights, gradient_of(share).split(SIZES), strict=True))[reached]:
            term = weight @ slope
            if weight is self.weights[0]:
                term.register_hook(midway)
            loss = loss + term
        return loss


def sums_in_order(workers):
    for shares in (3, 4, 8):
        for sent_as in (torch.float32, torch.bfloat16):
            own = Weights(workers, shares, sent_as)

            def compute(share, own=own):
                if share % 2:  # workers need not agree on when their buckets set out
                    own.exchange.overlap()
                own.loss(share).backward()
                return share

            assert own.exchange.summed(compute) == list(range(workers.rank, shares, 3))
            parts = [gradient_of(share).to(sent_as).float() for share in range(shares)]
            assert torch.equal(own.gradient, sum(parts).to(sent_as).float())
            assert sent_as == torch.bfloat16 or not torch.equal(own.gradient, sum(reversed(parts)))


def overlaps(workers):
    own, swap, sent, midway = Weights(workers, 3), workers.swap_slices, [], []
    workers.swap_slices = lambda *tensors: sent.append(None) or swap(*tensors)

    def compute(share):
        own.loss(share, slice(4, None)).backward()
        own.exchange.overlap()
        own.loss(share, slice(4), lambda _: midway.append(len(sent))).backward()  # the last weight is not reached

    own.exchange.summed(compute)
    assert (midway, len(sent)) == ([9], 10) and torch.equal(own.gradient, sum(map(gradient_of, range(3))))


def outlasts_a_lack_of_memory(workers):
    own = Weights(workers, 7)

    def compute(share):
        own.exchange.overlap()
        own.loss(share, midway=lambda _: torch.empty(2**60) if share == 1 else None).backward()

    with pytest.raises(SealrunError, match="allocate"):
        workers.together(lambda: own.exchange.summed(compute))


def refuses_a_pass_after_the_last(workers):
    own = Weights(workers, 3)

    def compute(share):
        own.exchange.overlap()
        own.loss(share).backward()
        with pytest.raises(RuntimeError, match="said to be the last"):
            own.loss(share).backward()

    own.exchange.summed(compute)


CHECKS = [sums_in_order, overlaps, outlasts_a_lack_of_memory, refuses_a_pass_after_the_last]


def worker(_):
    exchange._SLICE = 20
    with joined(find_rendezvous(), use_cpu=True) as workers:
        print(json.dumps([check(workers) or check.__name__ for check in CHECKS]))


def test_three_workers_sum_in_share_order_during_the_last_backward_pass_whatever_befalls_one():
    assert on_ranks(3, program=f"{__name__}:worker").json == [check.__name__ for check in CHECKS]


@pytest.mark.parametrize(("max_tokens", "rows"), [(4096, slice(None)), (64, slice(None)), (64, slice(6))])
def test_passes_say_which_backward_pass_is_the_last(max_tokens, rows):
    """One pass, several with forks among them, and a fork that holds all."""
    network, happened = network_of(tiny_model(), "blocks", max_tokens=max_tokens), []
    network.model.get_input_embeddings().weight.register_hook(lambda _: happened.append("backward"))
    passes = network.passes([Group([row]) for row in branching()[rows]])
    passes.before_last = lambda: happened.append("last")
    for _, logprobs in passes:
        logprobs.sum().backward()
    assert happened[-2:] == ["last", "backward"] and happened.count("last") == 1
    assert (len(happened) > 2) == (max_tokens == 64)
