"""Attention over a prefix tree, at the cost of the tree and not of its square."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from sealrun.compute.tree import Tree

IMPLEMENTATION = "sealrun"

KeysAndValues = dict[int, tuple[Tensor, Tensor]]
"""By layer. Each tensor is [1, key heads, tokens, head width]."""


class Unsupported(Exception):
    """The model attends in a way that a tree would get wrong."""


class Layout(Protocol):
    """Says which tokens see which. A call to the model carries one as its `layout` argument."""

    windows: list[int | None]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float) -> Tensor:
        """Takes [batch, heads, tokens, head width], and returns [batch, tokens, heads, head width]."""


def layer_windows(config: Any) -> list[int | None]:
    """How far back each layer sees."""
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None)
    if other := set(kinds or []) - {"full_attention", "sliding_attention"}:
        raise Unsupported(f"it has {', '.join(sorted(other))} layers")
    if kinds:
        return [window if kind == "sliding_attention" else None for kind in kinds]
    return [window] * int(config.num_hidden_layers)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, layout: Layout | None = None, **options: Any
) -> Any:
    if layout is None:
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    if extras := [name for name in ("softcap", "s_aux", "position_bias") if options.get(name) is not None]:
        raise Unsupported(f"its attention takes {extras[0]}")
    if options.get("sliding_window") != layout.windows[module.layer_idx]:
        raise Unsupported("its attention and its configuration name different windows")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    return layout.attend(module.layer_idx, query, key, value, scale, options.get("dropout", 0.0)), None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)


@dataclass(frozen=True)
class _Blocks:
    """Runs of neighbouring queries, each with the only keys that any of them can see."""

    queries: list[int]
    keys: list[int]
    gather: Tensor | None
    """The keys of all blocks in a row. None if that is every key once, in order."""
    masks: list[Tensor | None]
    """None for a block that is plainly causal."""


class TreeLayout:
    """A tree that hangs below `trunk`, the keys and values of `offset` tokens that all of its nodes see."""

    def __init__(
        self, tree: Tree, windows: list[int | None], trunk: KeysAndValues, offset: int, *, keep: bool = False
    ) -> None:
        self.tree, self.windows, self.trunk, self.offset, self.keep = tree, windows, trunk, offset, keep
        self.kept: KeysAndValues = {}
        """With `keep`: the keys and values of the trunk, followed by those of the nodes."""
        self._blocks: dict[int | None, _Blocks] = {}

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float) -> Tensor:
        query, key = query.to(value.dtype), key.to(value.dtype)
        if self.offset:
            key, value = (torch.cat(pair, dim=2) for pair in zip(self.trunk[layer], (key, value), strict=True))
        if self.keep:
            self.kept.setdefault(layer, (key, value))  # gradient checkpointing comes here twice
        window = self.windows[layer]
        if window not in self._blocks:
            self._blocks[window] = self._plan(window, query)
        blocks = self._blocks[window]
        if blocks.gather is not None:
            # One gather and one split, since each slice would cost a gradient of the whole tensor's size.
            key, value = (
                tensor[0].transpose(0, 1).index_select(0, blocks.gather).transpose(0, 1)[None]
                for tensor in (key, value)
            )
        if not query.is_cpu and any(mask is not None for mask in blocks.masks):
            # On CUDA, no fused kernel takes both a mask and grouped heads.
            key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
        grouped = query.shape[1] != key.shape[1]
        parts = query.split(blocks.queries, 2), key.split(blocks.keys, 2), value.split(blocks.keys, 2), blocks.masks
        outputs = [
            scaled_dot_product_attention(q, k, v, mask, dropout, mask is None, scale=scale, enable_gqa=grouped)
            for q, k, v, mask in zip(*parts, strict=True)
        ]
        if len(outputs) == 1:
            return outputs[0].transpose(1, 2)
        return torch.cat([output.transpose(1, 2) for output in outputs], dim=1)

    def _plan(self, window: int | None, like: Tensor) -> _Blocks:
        tree, offset = self.tree, self.offset
        # The trunk's tokens are numbered first, as ancestors of every node.
        depths = np.concatenate([np.arange(offset), np.array(tree.depths) + offset])
        ends = np.concatenate([np.full(offset, len(tree)), tree.ends]) + offset
        queries, keys, masks = [], [], []
        for block in self._cut(window, least=96 if like.is_cpu else 1024):
            nodes = np.arange(block.start, block.stop) + offset
            # In depth-first order, an ancestor of any node of a block is in it, or is one of its first node.
            seen = np.concatenate([np.arange(offset), tree.ancestors(block.start) + offset, nodes])
            if window:
                seen = seen[depths[seen] > depths[nodes].min() - window]
            mask = None
            if not self._is_causal(block, window):
                visible = (seen <= nodes[:, None]) & (nodes[:, None] < ends[seen])
                if window:
                    visible &= depths[nodes, None] - depths[seen] < window
                mask = torch.from_numpy(np.where(visible, np.float32(0), np.float32("-inf"))).to(like)
            queries.append(len(block))
            keys.append(seen)
            masks.append(mask)
        gather = np.concatenate(keys)
        in_order = np.array_equal(gather, np.arange(len(depths)))
        index = None if in_order else torch.from_numpy(gather).to(like.device)
        return _Blocks(queries, [len(seen) for seen in keys], index, masks)

    def _is_causal(self, block: range, window: int | None) -> bool:
        depths = self.tree.depths
        is_root_chain = depths[block.start] == 0 and depths[block[-1]] == len(block) - 1
        return is_root_chain and not self.offset and len(block) <= (window or len(block))

    def _cut(self, window: int | None, least: int) -> Iterator[range]:
        """Whole chains where they fit: a block across two chains computes pairs that its mask then hides."""

        def size(block: range) -> int:
            """Each block has a copy of the keys before it. Growing with them keeps all the copies linear in size."""
            before = self.offset + self.tree.depths[block.start]
            return max(least, min(before, window or before) // 3)

        block = range(0)
        for chain in self.tree.chains:
            if block and len(block) + len(chain) > size(block):
                yield block
                block = range(chain.start, chain.start)
            block = range(block.start, chain.stop)
            while len(block) > size(block) and not self._is_causal(block, window):
                yield block[: size(block)]
                block = block[size(block) :]
        yield block
