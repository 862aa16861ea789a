"""The one generator, for GRPO, evaluation, `sealrun generate` and `sealrun chat`."""

import random
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from sealrun.compute.decoding import DIVERGED, Decoding, choose
from sealrun.compute.devices import tuning
from sealrun.compute.layout import Trunk
from sealrun.compute.network import Network
from sealrun.compute.prepacking import prepacked, rounded
from sealrun.compute.tree import Tree, common_length
from sealrun.models.loading import context_length
from sealrun.runs.interfaces import Diverged

_STEPS_WORTH_PACKING = 24
_MOST_STATE_BYTES = 2 * 2**30
_PREFILLED_PASSES, _CACHED_PASSES, _LARGEST_PASS = 16, 64, 2048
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
    watch: Callable[[list[int]], bool] | None
    completion: Completion = field(default_factory=Completion)

    def take(self, token: int) -> bool:
        """Whether it goes on after `token`."""
        if token == DIVERGED:
            raise Diverged("The model's logits are not finite, so it has diverged. Train it with a lower rate.")
        self.completion.ids.append(token)
        self.completion.finished = token in self.stop_ids
        if self.watch and not self.watch(self.completion.ids):
            return False
        return not self.completion.finished and len(self.completion.ids) < self.room


def prefill(network: Network, prompts: list[list[int]]) -> Trunk | None:
    """The prompts with their graph, to sample from and then to train on. None if they must be computed twice."""
    prefixes = [prompt[:-1] for prompt in prompts]
    if network.path == "plain" or network.has_dropout or not 0 < len(Tree(prefixes)) <= network.max_tokens:
        return None
    return network.extend(None, prefixes)


@torch.no_grad()
def remembered(network: Network, trunk: Trunk | None, prompts: list[list[int]]) -> Trunk | None:
    """`trunk` and all that the prompts add to it, to generate from. It stays as it is if they would not fit."""
    if network.path == "plain":
        return None
    prefixes, pass_tokens = [prompt[:-1] for prompt in prompts], min(network.max_tokens, _LARGEST_PASS)
    added = len(Tree(prefixes)) - (len(Tree([ids[: len(trunk.slots(ids))] for ids in prefixes])) if trunk else 0)
    held = len(trunk.positions) if trunk else 0
    if not 0 < added <= min(_PREFILLED_PASSES * pass_tokens, _CACHED_PASSES * pass_tokens - held):
        return trunk
    with generating(network):
        return network.extend(trunk, prefixes)


@torch.no_grad()
def generate(
    network: Network,
    prompts: list[list[int]],
    stop_ids: Collection[int],
    max_new_tokens: int | list[int],
    *,
    temperature: float = 0.0,
    seeds: list[int] | None = None,
    trunk: Trunk | None = None,
    watch: Callable[[list[int]], bool] | None = None,
) -> list[Completion]:
    """Greedy at temperature 0. A row's random draws follow from its seed, whatever else is in the batch.

    `watch` gets a completion's tokens whenever it has one more, and says whether it may go on.
    """
    context = context_length(network.causal_lm.config)
    requests, rooms = [], max_new_tokens if isinstance(max_new_tokens, list) else [max_new_tokens] * len(prompts)
    for prompt, seed, most in zip(prompts, seeds or range(len(prompts)), rooms, strict=True):
        room = min(most, context - len(prompt)) if context else most
        requests.append(_Request(prompt, room, stop_ids, random.Random(seed), watch))
    waiting = sorted((request for request in requests if request.room > 0), key=lambda request: request.prompt)
    with generating(network, packs=max(rooms, default=0) >= _STEPS_WORTH_PACKING):
        if network.path == "plain":
            for request in waiting:
                _decode_plainly(network, request, temperature)
        else:
            most_rows, pass_tokens = tuning(network.device).decoded_rows, min(network.max_tokens, _LARGEST_PASS)
            if network.state_bytes:  # a step holds each state as it was, and as it will be
                most_rows = min(most_rows, max(_MOST_STATE_BYTES // (2 * network.state_bytes), 1))
            for batch in _batches(waiting, most_rows, _CACHED_PASSES * pass_tokens):
                _decode(network, deque(batch), most_rows, _PREFILLED_PASSES * pass_tokens, temperature, trunk)
    return [request.completion for request in requests]


def generating(network: Network, *, packs: bool = False) -> ExitStack:
    with ExitStack() as stack:
        stack.callback(network.train, network.training)
        stack.enter_context(network.eval().autocast())
        if network.dtype != torch.float32:
            stack.enter_context(rounded(network, network.dtype))
        elif packs and network.path != "plain":
            stack.enter_context(prepacked(network))
        if network.path != "plain":  # other models may keep what they compute, and could not train with it
            stack.enter_context(torch.inference_mode())
        return stack.pop_all()


def _batches(requests: list[_Request], most_rows: int, most_cached: int) -> Iterator[list[_Request]]:
    """The requests that take turns in one cache, which holds the prefix of them all only once."""
    batch: list[_Request] = []
    longest = 0
    for request in requests:
        length = len(request.prompt) + request.room
        if batch:
            before, shared = (common_length(batch[0].prompt, other.prompt) for other in (batch[-1], request))
            loses_its_prefix = len(batch) >= most_rows and before - shared > longest / 2
            if loses_its_prefix or min(len(batch) + 1, most_rows) * (max(longest, length) - shared) > most_cached:
                yield batch
                batch, longest = [], 0
        batch.append(request)
        longest = max(longest, length)
    if batch:
        yield batch


def _decode(
    network: Network,
    waiting: deque[_Request],
    most_rows: int,
    most_prefilled: int,
    temperature: float,
    trunk: Trunk | None,
) -> None:
    shared = waiting[0].prompt[: common_length(waiting[0].prompt[:-1], waiting[-1].prompt[:-1])]
    shared = shared[: min(len(request.prompt) for request in waiting) - 1]
    steps, most = tuning(network.device).steps_per_look, max(len(each.prompt) + each.room for each in waiting)
    trunk = network.extend(trunk, [shared])
    cache = Decoding(network, trunk, shared, min(len(waiting), most_rows), most)
    going: list[_Request | None] = [None] * cache.rows
    while waiting or any(going):
        free = [row for row, request in enumerate(going) if request is None]
        # Reading prompts costs as much as a step at least, so it waits until some rows are free.
        while waiting and len(free) >= min(len(waiting), len(going) / 8):
            admitted = _next_prompts(waiting, len(free), most_prefilled)
            rows, free, prompts = free[: len(admitted)], free[len(admitted) :], [each.prompt for each in admitted]
            prefilled = network.extend(trunk, [prompt[:-1] for prompt in prompts])
            cache.admit(prefilled, rows, prompts, [each.room for each in admitted])
            del prefilled
            for row, request in zip(rows, admitted, strict=True):
                going[row] = request
        for row in [] if waiting or cache.replays else reversed(free):
            cache.remove(row)
            going[row] = going[-1]
            going.pop()
        cache.reach(max(len(each.prompt) + len(each.completion.ids) for each in going if each) + steps - 1)
        draws = np.array([[each.draws.random() if each else 0.0 for each in going] for _ in range(steps)])
        for row, tokens in enumerate(cache.run(draws, temperature).T.tolist()):
            if (active := going[row]) and not all(map(active.take, tokens)):
                going[row] = None


def _next_prompts(waiting: deque[_Request], most_rows: int, most_tokens: int) -> list[_Request]:
    taken, tokens = [waiting.popleft()], 0
    while waiting and len(taken) < most_rows:
        tokens += len(waiting[0].prompt) - common_length(taken[-1].prompt, waiting[0].prompt)
        if tokens > most_tokens:
            break
        taken.append(waiting.popleft())
    return taken


def _decode_plainly(network: Network, request: _Request, temperature: float) -> None:
    """The model's own loop and cache, made to follow our choice of each token."""
    goes_on = True

    def force(ids: Tensor, logits: Tensor) -> Tensor:
        nonlocal goes_on
        draw = logits.new_tensor([[request.draws.random()]], dtype=torch.float64)
        token = choose(logits.float(), draw, temperature, network.head.cutoff)
        goes_on = request.take(int(token))
        return torch.full_like(logits, -torch.inf).index_fill_(1, token, 0.0)

    def has_ended(ids: Tensor, logits: Tensor, **_: object) -> Tensor:
        return ids.new_full((1,), not goes_on, dtype=torch.bool)

    model, prompt = network.causal_lm, network.tensor([request.prompt])
    own_settings = model.generation_config  # its repetition penalty and the like would change the policy
    model.generation_config = GenerationConfig(eos_token_id=list(request.stop_ids) or None, pad_token_id=0)
    try:
        mask = torch.ones_like(prompt)
        model.generate(
            prompt,
            attention_mask=mask,
            max_new_tokens=request.room,
            logits_processor=[force],
            stopping_criteria=[has_ended],
        )
    finally:
        model.generation_config = own_settings
