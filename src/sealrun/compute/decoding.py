"""A batch that is being generated: a fixed set of rows, each of which takes one prompt after another."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from sealrun.compute.attention import Window
from sealrun.compute.cutoff import Cutoff
from sealrun.compute.devices import repeats_ignored, tuning
from sealrun.compute.kernels.base import Softmax
from sealrun.compute.layout import Trunk
from sealrun.compute.network import Network
from sealrun.compute.replaying import replayed
from sealrun.compute.states import States
from sealrun.models.transfer import send

_LEAST_WIDTH = 64
DIVERGED = -1
"""Chosen in place of a token where the logits are not finite."""


class Decoding:
    """The layout of one new token for each row. Nothing in a step waits for the device.

    The prefix of all prompts is held once, and each row's own tokens in a cache with room to spare. A row's first step
    reads the last token of its prompt.
    """

    def __init__(self, network: Network, trunk: Trunk, shared: list[int], rows: int, most: int) -> None:
        """`trunk` holds `shared`. No row will reach more than `most` positions."""
        self.network, self.shared_length, self.widest = network, len(shared), most - len(shared)
        self.replays = tuning(network.device).replays_steps
        self.compiles = self.replays and network.path == "compiled"
        # The compiler would treat a length of 0 or 1 as a case of its own, so it gets two slots that nothing sees.
        slots = network.tensor(np.pad(trunk.slots(shared), (0, 2 if self.compiles else 0)))
        self.shared = [[whole[slots].transpose(0, 1).contiguous() for whole in pair] for pair in _attended(trunk)]
        self._shared_slots, self._room = len(slots), 0
        self.rows = max(rows, 2) if self.compiles else rows
        self.own = [  # [rows, key heads, width, head width]
            [part.new_zeros(self.rows, len(part), 0, part.shape[2]) for part in pair] for pair in self.shared
        ]
        mixing = (layer for layer in network.mixers if layer < len(trunk.layers) and trunk.layers[layer])
        self.states = {layer: States(network, layer, trunk, shared, self.rows) for layer in mixing}
        self.tokens, self.positions, self.last = (
            network.tensor([n] * self.rows) for n in (0, len(shared), len(shared))
        )
        """Of each row: the token to read, its position, and the position at which the row stands still."""
        self.draws = torch.zeros((self.rows, 1), dtype=torch.float64, device=network.device)
        self.width = self._captured_at = 0
        self._replay: Callable[[], Tensor] | None = None

    def admit(self, trunk: Trunk, rows: list[int], prompts: list[list[int]], rooms: list[int]) -> None:
        """`trunk` holds the prompts, but for their last tokens."""
        tensor, read = self.network.tensor, [trunk.slots(prompt[:-1]) for prompt in prompts]
        own = [slots[self.shared_length :] for slots in read]
        width = max(map(len, own))
        self.reach(self.shared_length + width + 1)
        places, slots = tensor(rows), tensor([np.pad(slots, (0, width - len(slots))) for slots in own])
        with repeats_ignored():
            for states in self.states.values():
                states.admit(trunk, rows, read)
            for pair, caches in zip(_attended(trunk), self.own, strict=True):
                for whole, cache in zip(pair, caches, strict=True):
                    cache[places, :, :width] = whole[slots].transpose(1, 2)
            self.tokens[places] = tensor([prompt[-1] for prompt in prompts])
            self.positions[places] = tensor([len(prompt) - 1 for prompt in prompts])
            self.last[places] = tensor([len(prompt) + room - 2 for prompt, room in zip(prompts, rooms, strict=True)])

    def reach(self, length: int) -> None:
        """Makes room for rows of `length` positions. The cache doubles, so a graph is captured only a few times."""
        needed, room = min(length - self.shared_length, self.widest), self._room
        if needed > room:
            added = min(needed + max(needed, _LEAST_WIDTH), max(self.widest, 2)) - room
            for pair in self.own:
                pair[:] = [pad(cache[: self.rows], (0, 0, 0, added)) for cache in pair]
            self._room = room = room + added
        self.width = room if self.replays else max(self.width, needed)

    def remove(self, row: int) -> None:
        """The last row takes its place. Only for steps that are not replayed."""
        self.rows -= 1
        caches = (cache[:, :, : self.width] for pair in self.own for cache in pair)
        states = (part for states in self.states.values() for part in states.now.values())
        for tensor in (self.tokens, self.positions, self.last, *caches, *states) if row != self.rows else ():
            tensor[row] = tensor[self.rows]

    def run(self, draws: np.ndarray, temperature: float) -> Tensor:
        """Takes [steps, rows] numbers from 0 to 1, and gives as many tokens. A row that has ended gives any."""

        def step() -> Tensor:
            return choose(self.logits(), self.draws[: self.rows], temperature, self.network.head.cutoff)

        chosen = []
        for drawn in send(draws, self.network.device):
            self.draws[: self.rows, 0] = drawn
            if self.replays and self._captured_at != self.width:
                self._replay, self._captured_at = replayed(step), self.width
            chosen.append(self._replay().clone() if self._replay else step())
            self.advance(chosen[-1])
        return torch.stack(chosen)

    def advance(self, tokens: Tensor) -> None:
        """Moves the rows on, after `logits`."""
        torch.clamp(tokens, min=0, out=self.tokens[: self.rows])
        torch.minimum(self.positions + 1, self.last, out=self.positions)
        for states in self.states.values():
            states.advance(self.rows)

    def logits(self) -> Tensor:
        """Of each row's next token. Until the rows move on, another call gives the same."""
        now, device = self.positions[: self.rows, None], self.positions.device
        shared, own = (torch.arange(count, device=device) for count in (self._shared_slots, self.width))
        shared = shared.masked_fill(shared >= self.shared_length, self.shared_length + self.widest)
        keys, self._hidden = torch.cat([shared, own + self.shared_length]), {}
        for window in set(self.network.windows):
            ages = window.spread(now) - window.spread(keys)
            self._hidden[window] = pad((ages < 1) | (ages >= (window.size or 2**30)), (0, 1))[:, None, None]
        # A row that has ended may run on past the cache's width.
        columns = (now[:, 0] - self.shared_length).clamp(max=self.width - 1)
        self._column = torch.arange(self.rows, device=device), slice(None), columns
        hidden = self.network.hidden(self.tokens[: self.rows, None].clone(), now.clone(), self)
        return self.network.head.logits(hidden[:, 0])

    def view(self, layer: int) -> "_View":
        window, own = self.network.windows[layer], self.own[layer]
        own = own if self.replays else [cache[: self.rows, :, : self.width] for cache in own]
        return _View(window, self._hidden[window], self.shared[layer], own, self.states.get(layer))

    def keep(self, layer: int, view: "_View") -> None:
        with repeats_ignored():
            for cache, new in zip(self.own[layer], view.made, strict=True):
                cache[self._column] = new[:, :, 0]


def _attended(trunk: Trunk) -> list[tuple[Tensor, ...]]:
    """Each layer's keys and values, or nothing."""
    return [tensors[:2] if len(tensors) > 1 else () for tensors in trunk.layers]


@dataclass
class _View:
    window: Window
    hidden: Tensor
    """[rows, 1, 1, keys]: the shared keys, the row's own, and the new one."""
    shared: list[Tensor]
    own: list[Tensor]
    states: States | None
    made: tuple[Tensor, ...] = ()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, softmax: Softmax) -> Tensor:
        self.made, rows = (key, value), query.shape[0]
        # The query heads that share a key head are the rows of one product, so no key is repeated.
        query = (query * softmax.scale).reshape(rows, key.shape[1], -1, query.shape[-1])
        to_shared = _with_shared(query, self.shared[0].mT)
        scores = torch.cat([to_shared, query @ self.own[0].mT, (query * key).sum(3, True, dtype=key.dtype)], dim=3)
        scores = softmax.capped(scores).masked_fill_(self.hidden, -torch.inf)
        weights = softmax.weights(scores[:, :, :, None])[:, :, :, 0].to(value.dtype)
        of_shared, of_own, of_new = weights.split([to_shared.shape[3], self.own[1].shape[2], 1], dim=3)
        output: Tensor = (of_own @ self.own[1] + _with_shared(of_shared, self.shared[1])).addcmul_(of_new, value)
        return output.reshape(rows, 1, -1, output.shape[-1])

    def mix(self, mixer: nn.Module, hidden: Tensor) -> Tensor:
        assert self.states is not None
        return self.states.mix(mixer, hidden)

    def varying(self) -> list[tuple[Tensor, int]]:
        own = [(tensor, axis) for tensor in self.own for axis in (0, 2)]
        return [(self.hidden, 0), (self.hidden, 3), *((tensor, 1) for tensor in self.shared), *own]


def _with_shared(by_row: Tensor, shared: Tensor) -> Tensor:
    """[rows, key heads, group, a] @ [key heads, a, b], as one product for each key head."""
    product = by_row.transpose(0, 1).flatten(1, 2) @ shared
    return product.view(shared.shape[0], by_row.shape[0], by_row.shape[2], shared.shape[2]).transpose(0, 1)


def choose(logits: Tensor, draws: Tensor, temperature: float, cutoff: Cutoff | None = None) -> Tensor:
    """[rows, vocabulary] and [rows, 1] give [rows]. Greedy at temperature 0."""
    best, chosen = logits.max(dim=1, keepdim=True)
    if temperature:
        scaled = (logits - best).div_(temperature)
        if cutoff:
            scaled.masked_fill_(cutoff.excluded(scaled), -torch.inf)
        cumulative = scaled.exp_().cumsum(dim=1, dtype=torch.float64)
        chosen = torch.searchsorted(cumulative, draws * cumulative[:, -1:], right=True)
    return torch.where(best.isfinite(), chosen, DIVERGED)[:, 0]
