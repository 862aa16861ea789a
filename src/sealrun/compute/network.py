"""Log-probabilities of token sequences under a causal LM, pass by pass, on prefix trees where those are right."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from itertools import groupby
from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sealrun.compute.attention import Layout, Window
from sealrun.compute.devices import tuning
from sealrun.compute.head import Head
from sealrun.compute.kernels.base import Kernel
from sealrun.compute.kernels.blocks import Blocks
from sealrun.compute.layers import body_name
from sealrun.compute.layout import FILLER, TreeLayout, Trunk
from sealrun.compute.mixers import Rows
from sealrun.compute.passes import Cutter, Fork, Group, Pass, Passes
from sealrun.compute.routers import Balance, imbalance
from sealrun.models.transfer import send
from sealrun.tokens.sequences import Sequence

PATHS = ("compiled", "fused", "blocks", "plain")
"""Each is simpler than the one before. All but the last work on trees."""
SAFE_TOKENS = 2048
"""The size of a pass on a GPU whose memory was not consulted."""
_LEAST_MIXED = 1024
IDLE = Sequence([FILLER, FILLER], [1])


class Network(nn.Module):
    """`model` is a transformers model or a PeftModel, and stays usable as one. `probe.settle` picks the path."""

    def __init__(
        self,
        model: Any,
        *,
        dtype: torch.dtype = torch.float32,
        max_tokens: int | None = None,
        max_examples: int | None = None,
    ) -> None:
        super().__init__()
        self.model, self.dtype, self.max_examples = model, dtype, max_examples
        self.max_tokens = max_tokens or tuning(self.device).pass_tokens or SAFE_TOKENS
        self.head = Head(self.causal_lm)
        self._body = body_name(self.causal_lm)
        self._scales_queries = getattr(self.causal_lm.config.get_text_config(), "attn_temperature_tuning", False)
        self.balance: Balance | None = None
        """Set it before the path is settled."""
        self.path = "plain"
        self.windows: list[Window] = []
        self.key_shapes: list[tuple[torch.Size, ...]] = []
        """Of what a trunk holds of one token in each layer. The compiled path needs them."""
        self.mixers: dict[int, nn.Module] = {}
        """By layer."""
        self.carries = False
        """Whether the mixers can go on from a state with many tokens, and pass a gradient back through it."""
        self.state_bytes = 0
        """What the mixers remember of one row."""
        self.has_dropout = True
        self.lockstep: Callable[[int], int] | None = None
        """With sharded weights: takes this worker's count of passes, and gives the count that all must make."""
        self.eval()

    @property
    def causal_lm(self) -> Any:
        return self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model

    @property
    def body(self) -> Any:
        return self.causal_lm.get_submodule(self._body)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def rows_per_pass(self, length: int) -> int:
        """How many rows go in a plain batch that is `length` tokens wide."""
        fitting = max(1, self.max_tokens // length)
        return min(fitting, self.max_examples or fitting)

    def autocast(self) -> AbstractContextManager[Any]:
        kind = "cpu" if self.device.type == "cpu" else "cuda"
        return torch.autocast(kind, self.dtype, enabled=self.dtype != torch.float32)

    def passes(
        self, groups: list[Group], temperature: float = 1.0, trunk: Trunk | None = None, *, balances: bool = False
    ) -> Passes:
        """The groups of each pass, and the log-probabilities of their targets in a row.

        A pass must have had its backward before the next one is asked for. With sharded weights, some have no groups.
        `trunk` holds prefixes that were computed before, and is used up.
        With `balances`, one more number follows the log-probabilities: the sum of the rows' load-balancing losses.
        """

        def walk(
            branches: list[Pass | Fork], trunk: Trunk | None, ends_all: bool = True
        ) -> Iterator[tuple[list[Group], Tensor] | None]:
            for branch in branches:
                is_last = ends_all and not trunk and branch is branches[-1]
                if isinstance(branch, Fork):
                    yield from walk(branch.branches, self.extend(trunk, [branch.ids]), is_last)
                else:
                    if is_last:
                        yield None
                    held = [groups[index] for index in branch]
                    rows = [row for group in held for row in group.sequences] or [IDLE]
                    yield held, self(rows, temperature, trunk, balances)
            if trunk:
                if ends_all:
                    yield None
                trunk.backward()

        cutter = Cutter(groups, self.max_tokens, self.max_examples, trunk, shares=self.path != "plain")
        if not (trunk or self.lockstep or self.path == "plain"):
            return Passes(walk(cutter.forks(), None))
        passes = cutter.passes()
        idle = self.lockstep(len(passes)) - len(passes) if self.lockstep else 0
        return Passes(walk([*passes, *([] for _ in range(idle))], trunk))

    @torch.no_grad()
    def score(self, sequences: list[Sequence], temperature: float = 1.0) -> list[Tensor]:
        """The log-probabilities of each sequence's targets."""
        scores: dict[int, Tensor] = {}
        for held, logprobs in self.passes([Group([row], place) for place, row in enumerate(sequences)], temperature):
            parts = logprobs.split([len(group.sequences[0].trained) for group in held]) if held else ()
            scores.update(zip((group.facts for group in held), parts, strict=True))
        return [scores[index] for index in range(len(sequences))]

    def losses(self, sequences: list[Sequence]) -> list[float]:
        return [-logprobs.double().sum().item() for logprobs in self.score(sequences)]

    def forward(
        self, sequences: list[Sequence], temperature: float = 1.0, trunk: Trunk | None = None, balances: bool = False
    ) -> Tensor:
        """One pass."""
        with self.autocast():
            if self.path == "plain":
                alike = groupby(sequences, lambda sequence: len(sequence.ids))
                logprobs, losses = zip(
                    *(self._plain(list(rows), temperature, balances) for _, rows in alike), strict=True
                )
                return torch.cat([*logprobs, torch.cat(losses).sum()[None]] if balances else logprobs)
            # A last token is only predicted, so it needs no node.
            layout = self._layout([ids[:-1] for ids, _ in sequences], [row.untrained for row in sequences], trunk)
            rows = zip(sequences, layout.slots, strict=True)
            nodes = np.concatenate([slots[np.array(row.trained, np.int64) - 1] for row, slots in rows])
            pairs = (nodes - len(layout.trunk.positions)) << 32 | _targets(sequences)
            distinct, places = np.unique(pairs, return_inverse=True)
            hidden, tallies = self._tree_hidden(layout, balances)
            hidden, targets = hidden.index_select(0, self.tensor(distinct >> 32)), self.tensor(distinct & 0xFFFFFFFF)
            found = self.head.logprobs(hidden, targets, self.max_tokens, temperature, layout.compiles)
            found = found.index_select(0, self.tensor(places))
            return found if tallies is None else torch.cat([found, imbalance(layout.means(tallies))])

    def extend(self, trunk: Trunk | None, prefixes: list[list[int]]) -> Trunk:
        """A trunk that holds `prefixes`. Only what `trunk` lacks is computed."""
        layout = self._layout(prefixes, [len(ids) for ids in prefixes], trunk)
        if trunk and not layout.count:
            return trunk
        layout.kept = {}
        with self.autocast():
            _, tallies = self._tree_hidden(layout, torch.is_grad_enabled())
        return layout.as_trunk(tallies)

    def hidden(self, tokens: Tensor, positions: Tensor, layout: Layout) -> Tensor:
        """The last hidden states, [batch, tokens, width]."""
        unused_mask = torch.ones((1, 1, 1, 1), dtype=torch.bool)  # given four axes, transformers builds none
        ours = {"layout": layout} | ({"depths": positions} if self._scales_queries else {})
        outputs = self.body(
            input_ids=tokens, position_ids=positions, attention_mask=unused_mask, use_cache=False, **ours
        )
        hidden: Tensor = outputs.last_hidden_state
        return hidden

    def tensor(self, values: Any) -> Tensor:
        return send(np.asarray(values, np.int64), self.device)

    def _layout(self, sequences: list[list[int]], needed: list[int], trunk: Trunk | None) -> TreeLayout:
        kernel: type[Kernel] = Blocks if self.path == "blocks" else resolve_name(tuning(self.device).kernel)
        compiles = self.path == "compiled" and torch.is_grad_enabled()
        if compiles and not trunk:  # one that nothing sees, so that passes with and without share their code
            blank: Any = {"device": self.device, "dtype": self.dtype, "requires_grad": True}
            layers: Any = [[torch.zeros(kernel.multiple, *shape, **blank) for shape in two] for two in self.key_shapes]
            trunk = Trunk(layers, np.zeros(kernel.multiple, np.int64))
        most = max(2 * self.max_tokens, _LEAST_MIXED)  # with room for padding
        rows = partial(Rows, device=self.device, most_tokens=most, carries=self.carries) if self.mixers else None
        return TreeLayout(
            sequences, needed, trunk or Trunk(), kernel, self.windows, self.device, compiles=compiles, rows=rows
        )

    def _tree_hidden(self, layout: TreeLayout, balances: bool) -> tuple[Tensor, Tensor | None]:
        """The hidden states of the pass's own slots, and the routers' tallies of all."""
        forward = partial(self.hidden, self.tensor(layout.tokens[None]), self.tensor(layout.positions[None]), layout)
        if not (balances and self.balance):
            return forward().squeeze(0), None
        (hidden, own), trunk = self.balance.tallied(forward), layout.trunk
        held = trunk.tallies if trunk.prefixes else own.new_zeros(len(trunk.positions), *own.shape[1:])
        assert held is not None
        return hidden.squeeze(0), torch.cat([held, own])

    def _plain(self, sequences: list[Sequence], temperature: float, balances: bool) -> tuple[Tensor, Any]:
        """The model's own forward pass, on rows of one length, and their load-balancing loss if it is wanted."""
        width = len(sequences[0].ids) - 1
        places = [row * width + place - 1 for row, (_, trained) in enumerate(sequences) for place in trained]

        def forward() -> Any:
            return self.model(input_ids=self.tensor([ids[:-1] for ids, _ in sequences]), use_cache=False).logits

        logits, tallies = self.balance.tallied(forward) if balances and self.balance else (forward(), None)
        loss = None if tallies is None else imbalance(tallies.unflatten(0, (-1, width)).mean(1))
        chosen = logits.flatten(0, 1).index_select(0, self.tensor(places))
        return self.head.picked(chosen.float() / temperature, self.tensor(_targets(sequences))), loss


def _targets(sequences: list[Sequence]) -> np.ndarray:
    return np.array([ids[place] for ids, trained in sequences for place in trained], np.int64)
