"""The key and value cache of a batch that is being generated."""

import torch
from torch import Tensor

from sealrun.compute.attention import TreeLayout
from sealrun.compute.tree import common_length

_GROWTH = 128


class Decoding:
    """The layout of one new token for each row.

    The prefix of all rows is held once. Each row's own tokens lie right-aligned in a buffer with room to spare, so a
    step writes one column. The rows that are still going are the first `count`.
    """

    def __init__(self, prefilled: TreeLayout, prompts: list[list[int]], max_new_tokens: int) -> None:
        self.windows, self.count = prefilled.windows, len(prompts)
        self.shared_length = shared = common_length(min(prompts), max(prompts))
        self.column = max(map(len, prompts)) - shared
        self.limit = self.column + max_new_tokens
        device = prefilled.kept[0][0].device
        nodes = torch.zeros((self.count, self.column + min(max_new_tokens, _GROWTH)), dtype=torch.long)
        for row, path in enumerate(prefilled.tree.paths):
            nodes[row, self.column - len(path) + shared : self.column] = torch.from_numpy(path[shared:])
        nodes = nodes.to(device)
        self.positions = torch.tensor([len(prompt) for prompt in prompts], device=device)
        """Of each row's next token."""
        self.shared: dict[int, list[Tensor]] = {}  # [key heads, tokens, head width]
        self.own: dict[int, list[Tensor]] = {}  # [rows, key heads, tokens, head width]
        while prefilled.kept:
            layer, pair = prefilled.kept.popitem()
            self.shared[layer] = [tensor[0, :, :shared].contiguous() for tensor in pair]
            self.own[layer] = [tensor[0][:, nodes].transpose(0, 1).contiguous() for tensor in pair]
        self._masks: dict[int | None, Tensor] = {}

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float) -> Tensor:
        (shared_keys, shared_values), rows, heads = self.shared[layer], self.count, key.shape[1]
        keys, values = (buffer[:rows, :, : self.column + 1] for buffer in self.own[layer])
        keys[:, :, -1:], values[:, :, -1:] = key, value
        # The query heads that share a key head are the rows of one product, so no key is repeated.
        query = (query * scale).reshape(rows, heads, -1, query.shape[-1])
        to_shared = query.transpose(0, 1).flatten(1, 2) @ shared_keys.mT
        scores = torch.cat([to_shared.unflatten(1, (rows, query.shape[2])).transpose(0, 1), query @ keys.mT], dim=3)
        weights = (scores + self._mask(self.windows[layer])).softmax(dim=3).to(values.dtype)
        of_shared = weights[..., : self.shared_length].transpose(0, 1).flatten(1, 2) @ shared_values
        output: Tensor = weights[..., self.shared_length :] @ values + of_shared.unflatten(1, (rows, -1)).transpose(
            0, 1
        )
        return output.reshape(rows, 1, -1, output.shape[-1])

    def advance(self) -> None:
        self.column += 1
        self.positions += 1
        self._masks.clear()
        if self.column == self.own[0][0].shape[2] < self.limit:
            room = min(self.column, self.limit - self.column)
            for layer, pair in self.own.items():
                self.own[layer] = [torch.nn.functional.pad(buffer[: self.count], (0, 0, 0, room)) for buffer in pair]

    def remove(self, row: int) -> None:
        """The last row takes its place."""
        self.count -= 1
        if row != self.count:
            for tensor in (self.positions, *(buffer for pair in self.own.values() for buffer in pair)):
                tensor[row] = tensor[self.count]

    def _mask(self, window: int | None) -> Tensor:
        if window not in self._masks:
            now = self.positions[: self.count, None]
            shared = torch.arange(self.shared_length, device=now.device).expand(self.count, -1)
            own = now + torch.arange(-self.column, 1, device=now.device)
            hidden = torch.cat([shared < 0, own < self.shared_length], dim=1)
            if window:
                hidden |= now - torch.cat([shared, own], dim=1) >= window
            self._masks[window] = torch.where(hidden, -torch.inf, 0.0)[:, None, None]
        return self._masks[window]
