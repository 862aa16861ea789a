"""Tensors that may be split among workers along their first axis, in memory and in a checkpoint."""

import math
from collections import defaultdict
from collections.abc import Container, Mapping
from contextlib import ExitStack
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from sealrun.errors import SealrunError
from sealrun.training.workers import Workers


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")


def local(tensor: Tensor) -> Tensor:
    """This worker's rows, sharing their memory."""
    detached = tensor.detach()
    return detached.to_local() if is_sharded(detached) else detached  # type: ignore[attr-defined]


def whole(tensor: Tensor) -> Tensor:
    """Every worker must ask."""
    detached = tensor.detach()
    return detached.full_tensor() if is_sharded(detached) else detached  # type: ignore[attr-defined]


def first_not_finite(tensors: Mapping[str, Tensor]) -> str | None:
    """The name of a tensor whose part on this worker holds a NaN or an infinity. It waits for each device once."""
    ranges: dict[torch.device, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        # A quantised tensor has a class of its own, and its scales cannot be reached in any common way.
        if type(own := local(tensor)) is Tensor and own.is_floating_point() and own.numel():
            ranges[own.device][name] = torch.stack(own.aminmax()).isfinite().all()  # a NaN reaches both ends
    for checks in ranges.values():
        for name, is_finite in zip(checks, torch.stack(list(checks.values())).tolist(), strict=True):
            if not is_finite:
                return name
    return None


def own_rows(count: int, workers: Workers) -> range:
    """Those of a sharded tensor's rows that FSDP gives this worker."""
    most = math.ceil(count / workers.size)
    return range(count)[most * workers.rank : most * (workers.rank + 1)]


def save_shard(
    folder: Path, tensors: Mapping[str, Tensor], workers: Workers, *, private: Container[str] = (), files: int = 0
) -> None:
    """Tensors that every worker holds whole are dealt out, so that all share the writing. `private` ones are not.

    Where all are whole, there may be another count of `files` than one for each worker.
    """
    files = files or workers.size
    for file in range(workers.rank, files, workers.size):
        own = {
            name: torch.atleast_1d(local(tensor)).contiguous()
            for number, (name, tensor) in enumerate(tensors.items())
            if name in private or is_sharded(tensor) or number % files == file
        }
        save_file(own, folder / f"state-{file:05}.safetensors")


class Saved(ExitStack):
    """A checkpoint's tensors. Each is its pieces in the order of the files, whoever wrote them."""

    def __init__(self, folder: Path, workers: Workers) -> None:
        super().__init__()
        self.folder, self.workers = folder, workers
        self._pieces: dict[str, list[Any]] = defaultdict(list)
        for path in sorted(folder.glob("state-*.safetensors")):
            file = self.enter_context(safe_open(path, "pt"))
            for name in file.keys():  # noqa: SIM118 (it is no dict)
                self._pieces[name].append(file.get_slice(name))

    def pieces(self, name: str, like: Tensor | None = None) -> list[tuple[Any, slice]]:
        """Unread, each with those of its rows that this worker holds of `like`. There may be none."""
        pieces = self._pieces[name]
        shapes = [piece.get_shape() for piece in pieces]
        if not pieces or (like is not None and sum(map(math.prod, shapes)) != like.numel()):
            raise SealrunError(f"{self.folder} does not hold {name} in this model's shape. Use the earlier libraries.")
        ends = list(accumulate((shape[0] for shape in shapes), initial=0))
        own = own_rows(len(like), self.workers) if like is not None and is_sharded(like) else range(ends[-1])
        return [
            (piece, slice(max(own.start, start) - start, min(own.stop, stop) - start))
            for piece, (start, stop) in zip(pieces, pairwise(ends), strict=True)
        ]

    def fill(self, tensors: Mapping[str, Tensor]) -> None:
        """In place. Of a sharded tensor, only this worker's rows are read."""
        for name, tensor in tensors.items():
            if parts := [piece[rows] for piece, rows in self.pieces(name, tensor) if rows.start < rows.stop]:
                local(tensor).copy_(torch.cat(parts).view(local(tensor).shape))
