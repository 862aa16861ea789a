"""The hash of a model's trained weights, and how far they have moved."""

import hashlib
import math
from collections.abc import Mapping

from torch import Tensor

from sealrun.storage import Json
from sealrun.training.shards import is_sharded, local, whole
from sealrun.training.workers import Workers


def hash_weights(weights: Mapping[str, Tensor]) -> str:
    """Of each tensor's name, shape and fp32 bytes, in the order of the names."""
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(f"{name} {list(weights[name].shape)}\n".encode())
        digest.update(whole(weights[name]).float().cpu().contiguous().numpy().data)
    return digest.hexdigest()


class InitialWeights:
    """A copy in host memory, of this worker's slices."""

    def __init__(self, weights: Mapping[str, Tensor], workers: Workers) -> None:
        self.sha256, self.workers = hash_weights(weights), workers
        self.copies = {name: local(value).to("cpu", copy=True) for name, value in weights.items()}

    def compare(self, weights: Mapping[str, Tensor]) -> Json:
        """The part of result.json that is about weights."""
        moved = sum(
            (local(weights[name]).cpu() - was).double().square().sum().item() for name, was in self.copies.items()
        )
        size = sum(was.double().square().sum().item() for was in self.copies.values())
        if any(map(is_sharded, weights.values())):
            moved, size = sum(self.workers.gather(moved)), sum(self.workers.gather(size))
        return {
            "weights_sha256": hash_weights(weights),
            "initial_weights_sha256": self.sha256,
            "trained_parameters": sum(value.numel() for value in weights.values()),
            "weight_change": {"l2": math.sqrt(moved), "relative": math.sqrt(moved / size) if size else None},
        }
