"""Log-probabilities and gradients of token sequences under a causal LM, on prefix trees where those are right."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sealrun.compute.attention import IMPLEMENTATION, KeysAndValues, Layout, TreeLayout, Unsupported, layer_windows
from sealrun.compute.head import Head
from sealrun.compute.passes import Pass, Trunk, cut_passes, cut_with_trunks
from sealrun.compute.tree import Tree
from sealrun.models.lora import fuse_adapters
from sealrun.tokens.sequences import Sequence

Loss = Callable[[Pass, Tensor], Tensor]
"""Takes the indexes of some sequences and the log-probabilities of their targets in a row, and gives their loss."""


class Network(nn.Module):
    """`model` is a transformers model or a PeftModel, and stays usable as one."""

    def __init__(
        self,
        model: Any,
        *,
        path: str | None = None,
        bf16: bool = False,
        max_tokens: int | None = None,
        max_examples: int | None = None,
    ) -> None:
        super().__init__()
        self.model, self._max_tokens, self.max_examples = model, max_tokens, max_examples
        self.head = Head(self.causal_lm)
        self.windows: list[int | None] = []
        self.lockstep: Callable[[int], int] | None = None
        """With sharded weights: takes this worker's count of passes, and gives the count that all must make."""
        self.reason: str | None = None
        """Why the probe chose the plain path."""
        self.bf16 = False
        self.eval()
        if path is None:
            self.reason = self._probe()
        elif path == "tree":
            self._use_trees()
        self.path = path or ("plain" if self.reason else "tree")
        self.bf16 = bf16
        fuse_adapters(model)

    @property
    def causal_lm(self) -> Any:
        return self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def max_tokens(self) -> int:
        # A CPU's matrix products are at full speed long before a GPU's, and past that only the memory grows.
        return self._max_tokens or (1024 if self.device.type == "cpu" else 2048)

    def rows_per_pass(self, length: int) -> int:
        """How many rows go in a plain batch that is `length` tokens wide."""
        fitting = max(1, self.max_tokens // length)
        return min(fitting, self.max_examples or fitting)

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16)

    def backward(self, sequences: list[Sequence], loss: Loss, temperature: float = 1.0) -> float:
        """Adds the gradient of the summed `loss` to the parameters' gradients, and returns that sum."""
        total = torch.zeros((), dtype=torch.float64, device=self.device)
        for indexes, logprobs in self._passes(sequences, temperature):
            share = loss(indexes, logprobs) if indexes else logprobs.sum() * 0
            share.backward()
            total += share.detach()
        return total.item()

    @torch.no_grad()
    def score(self, sequences: list[Sequence], temperature: float = 1.0) -> list[Tensor]:
        """The log-probabilities of each sequence's targets."""
        scores: dict[int, Tensor] = {}
        for indexes, logprobs in self._passes(sequences, temperature):
            if indexes:
                scores.update(zip(indexes, logprobs.split([len(sequences[i].trained) for i in indexes]), strict=True))
        return [scores[index] for index in range(len(sequences))]

    def losses(self, sequences: list[Sequence]) -> list[float]:
        return [-logprobs.double().sum().item() for logprobs in self.score(sequences)]

    def forward(
        self, sequences: list[Sequence], temperature: float = 1.0, trunk: KeysAndValues | None = None, offset: int = 0
    ) -> Tensor:
        """One pass. `trunk` stands for the first `offset` tokens of every sequence."""
        with self.autocast():
            if self.path == "plain":
                return torch.cat([self._plain(sequence, temperature) for sequence in sequences])
            # A last token is only predicted, so it needs no node.
            tree = Tree([ids[offset:-1] for ids, _ in sequences])
            hidden = self.tree_hidden(TreeLayout(tree, self.windows, trunk or {}, offset))
            nodes, targets = [], []
            for (ids, trained), path in zip(sequences, tree.paths, strict=True):
                nodes += path[np.array(trained, dtype=np.int64) - 1 - offset].tolist()
                targets += [ids[place] for place in trained]
            return self.head.logprobs(hidden.index_select(0, self.tensor(nodes)), self.tensor(targets), temperature)

    def hidden(self, tokens: Tensor, positions: Tensor, layout: Layout) -> Tensor:
        """The last hidden states, [batch, tokens, width]."""
        unused_mask = torch.ones((1, 1, 1, 1), dtype=torch.bool)  # given four axes, transformers builds none
        outputs = self.causal_lm.base_model(
            input_ids=tokens, position_ids=positions, attention_mask=unused_mask, use_cache=False, layout=layout
        )
        hidden: Tensor = outputs.last_hidden_state
        return hidden

    def tree_hidden(self, layout: TreeLayout) -> Tensor:
        positions = self.tensor(layout.tree.depths) + layout.offset
        return self.hidden(self.tensor(layout.tree.tokens)[None], positions[None], layout)[0]

    def tensor(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.device)

    def _plain(self, sequence: Sequence, temperature: float) -> Tensor:
        ids, trained = self.tensor(sequence.ids), self.tensor(sequence.trained)
        logits = self.model(input_ids=ids[None], use_cache=False).logits[0].index_select(0, trained - 1)
        return -nn.functional.cross_entropy(logits.float() / temperature, ids[trained], reduction="none")

    def _passes(self, sequences: list[Sequence], temperature: float) -> Iterator[tuple[Pass, Tensor]]:
        """A pass must have had its backward before the next one is asked for."""

        def walk(branches: list[Pass | Trunk], trunk: KeysAndValues, offset: int) -> Iterator[tuple[Pass, Tensor]]:
            for branch in branches:
                if not isinstance(branch, Trunk):
                    yield branch, self([sequences[index] for index in branch] or [_IDLE], temperature, trunk, offset)
                    continue
                layout = TreeLayout(Tree([branch.ids]), self.windows, trunk, offset, keep=True)
                with self.autocast():
                    self.tree_hidden(layout)
                # The branches' gradients gather at the cut, and then go through the trunk all at once.
                cut = {layer: (_cut_off(key), _cut_off(value)) for layer, (key, value) in layout.kept.items()}
                yield from walk(branch.branches, cut, offset + len(branch.ids))
                pairs = [pair for layer in cut for pair in zip(layout.kept[layer], cut[layer], strict=True)]
                if reached := [(whole, leaf.grad) for whole, leaf in pairs if leaf.grad is not None]:
                    wholes, gradients = zip(*reached, strict=True)
                    torch.autograd.backward(wholes, gradients)
                layout.kept.clear()

        limits = self.max_tokens, 1 if self.path == "plain" else self.max_examples
        if self.path == "tree" and self.lockstep is None:
            return walk(cut_with_trunks(sequences, *limits), {}, 0)
        passes = cut_passes(sequences, *limits)
        idle = self.lockstep(len(passes)) - len(passes) if self.lockstep else 0
        return walk([*passes, *([] for _ in range(idle))], {}, 0)

    def _use_trees(self) -> None:
        config = self.causal_lm.config.get_text_config()
        self.windows = layer_windows(config)
        if any(isinstance(module, nn.Conv1d | nn.RNNBase) for module in self.modules()):
            raise Unsupported("it has recurrent or convolutional layers")
        if any(kind in str(getattr(config, "rope_parameters", "")) for kind in ("longrope", "dynamic")):
            raise Unsupported("its position encoding depends on the length of the row")
        if not self.causal_lm._supports_attention_backend:
            raise Unsupported("its attention cannot be replaced")
        self.causal_lm.set_attn_implementation(IMPLEMENTATION)

    @torch.no_grad()
    def _probe(self) -> str | None:
        """Why trees cannot be used, if they cannot."""
        original = self.causal_lm.config._attn_implementation
        self.path = "plain"
        expected = self(_PROBE)
        try:
            self._use_trees()
            self.path = "tree"
            if (self(_PROBE) - expected).abs().max() <= 1e-3 * expected.std() + 1e-5:
                return None
            reason = "a probe on a tree gave other results than the model itself"
        except Unsupported as error:
            reason = str(error)
        except Exception as error:  # an architecture can reject a tree in any way, and the plain path still serves
            reason = f"a probe on a tree raised {type(error).__name__}"
        if self.causal_lm.config._attn_implementation != original:
            self.causal_lm.set_attn_implementation(original)
        return reason


def _cut_off(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


_IDLE = Sequence([0, 0], [1])
_PROBE = [
    Sequence(ids, list(range(1, len(ids)))) for ids in ([5, 9, 4, 12, 7, 15, 6], [5, 9, 4, 14, 8, 3], [11, 13, 10, 5])
]
