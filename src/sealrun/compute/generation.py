"""The one generator, for GRPO, evaluation and `sealrun generate`."""

import random
from collections.abc import Collection, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers import GenerationConfig

from sealrun.compute.attention import TreeLayout
from sealrun.compute.decoding import Decoding
from sealrun.compute.network import Network
from sealrun.compute.prepacking import prepacked
from sealrun.compute.tree import Tree, common_length
from sealrun.models.loading import context_length
from sealrun.runs.interfaces import Diverged

_ROWS_PER_BATCH, _STEPS_WORTH_PACKING = 64, 24
_PREFILLED_PASSES, _CACHED_PASSES = 16, 64
"""A batch's limits on tokens, in training passes: with no gradients, a token takes far less memory."""


@dataclass
class Completion:
    ids: list[int] = field(default_factory=list)
    """With the stop token, if there was one."""
    finished: bool = False
    """False if it was cut off."""


@dataclass
class _Request:
    prompt: list[int]
    room: int
    stop_ids: Collection[int]
    draws: random.Random
    completion: Completion = field(default_factory=Completion)

    def take(self, token: int) -> bool:
        """Whether it goes on after `token`."""
        self.completion.ids.append(token)
        self.completion.finished = token in self.stop_ids
        return not self.completion.finished and len(self.completion.ids) < self.room


@torch.no_grad()
def generate(
    network: Network,
    prompts: list[list[int]],
    stop_ids: Collection[int],
    max_new_tokens: int,
    *,
    temperature: float = 0.0,
    seeds: list[int] | None = None,
) -> list[Completion]:
    """Greedy at temperature 0. A row's random draws follow from its seed, whatever else is in the batch."""
    context = context_length(network.causal_lm.config)
    requests = []
    for prompt, seed in zip(prompts, seeds or range(len(prompts)), strict=True):
        room = min(max_new_tokens, context - len(prompt)) if context else max_new_tokens
        requests.append(_Request(prompt, room, stop_ids, random.Random(seed)))
    waiting = sorted((request for request in requests if request.room > 0), key=lambda request: request.prompt)
    was_training = network.training
    try:
        network.eval()
        with network.autocast():
            if network.path == "tree":
                with prepacked(network) if max_new_tokens >= _STEPS_WORTH_PACKING else nullcontext():
                    for batch in _batches(waiting, network.max_tokens):
                        _decode(network, batch, temperature)
            else:
                for request in waiting:
                    _decode_plainly(network, request, temperature)
    finally:
        network.train(was_training)
    return [request.completion for request in requests]


def _batches(requests: list[_Request], pass_tokens: int) -> Iterator[list[_Request]]:
    """As few as fit, and of like size: a step costs nearly the same for one row as for many."""
    rows = -(-len(requests) // -(-len(requests) // _ROWS_PER_BATCH)) if requests else 0
    batch: list[_Request] = []
    prefilled = 0
    for request in requests:
        if batch:
            prefilled += len(request.prompt) - common_length(batch[-1].prompt, request.prompt)
            longest = max(len(member.prompt) + member.room for member in [*batch, request])
            cached = (len(batch) + 1) * (longest - common_length(batch[0].prompt, request.prompt))
            if (
                len(batch) == rows
                or prefilled > _PREFILLED_PASSES * pass_tokens
                or cached > _CACHED_PASSES * pass_tokens
            ):
                yield batch
                batch, prefilled = [], 0
        batch.append(request)
    if batch:
        yield batch


@torch.inference_mode()
def _decode(network: Network, going: list[_Request], temperature: float) -> None:
    prompts = [request.prompt for request in going]
    prefill = TreeLayout(Tree(prompts), network.windows, {}, 0, keep=True)
    hidden = network.tree_hidden(prefill)[network.tensor([int(path[-1]) for path in prefill.tree.paths])]
    cache = Decoding(prefill, prompts, max(request.room for request in going))
    while True:
        tokens = _choose(network.head.logits(hidden), going, temperature)
        for row in reversed(range(len(going))):
            if not going[row].take(tokens[row]):
                cache.remove(row)
                going[row] = going[-1]
                going.pop()
        if not going:
            return
        last = network.tensor([request.completion.ids[-1] for request in going])
        hidden = network.hidden(last[:, None], cache.positions[: len(going), None], cache)[:, 0]
        cache.advance()


def _decode_plainly(network: Network, request: _Request, temperature: float) -> None:
    """The model's own loop and cache, made to follow our choice of each token."""

    def force(ids: Tensor, logits: Tensor) -> Tensor:
        [token] = _choose(logits.float(), [request], temperature)
        request.take(token)
        return torch.full_like(logits, -torch.inf).index_fill_(1, network.tensor([token]), 0.0)

    model, prompt = network.causal_lm, network.tensor(request.prompt)[None]
    own_settings = model.generation_config  # its repetition penalty and the like would change the policy
    model.generation_config = GenerationConfig(eos_token_id=list(request.stop_ids) or None, pad_token_id=0)
    try:
        mask = torch.ones_like(prompt)
        model.generate(prompt, attention_mask=mask, max_new_tokens=request.room, logits_processor=[force])
    finally:
        model.generation_config = own_settings


def _choose(logits: Tensor, requests: list[_Request], temperature: float) -> list[int]:
    best = logits.max(dim=1, keepdim=True)
    if not best.values.isfinite().all():
        raise Diverged("The model's logits are not finite, so it has diverged. Train it with a lower rate.")
    if not temperature:
        return best.indices[:, 0].tolist()
    cumulative = (logits - best.values).div_(temperature).exp_().cumsum(dim=1, dtype=torch.float64)
    draws = cumulative.new_tensor([[request.draws.random()] for request in requests])
    return torch.searchsorted(cumulative, draws * cumulative[:, -1:], right=True)[:, 0].tolist()
