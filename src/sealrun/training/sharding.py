"""FSDP2: each worker keeps a slice of every weight, and a layer is whole only while it runs."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from sealrun.compute.network import Network
from sealrun.training.workers import Workers


def shard(network: Network, workers: Workers, gradient_dtype: torch.dtype) -> None:
    """The network goes to the device slice by slice, so it never has to fit there."""
    mesh = init_device_mesh(workers.device.type, (workers.size,))
    policy = MixedPrecisionPolicy(reduce_dtype=gradient_dtype)
    layer_kinds = network.causal_lm._no_split_modules or ()
    layers = [module for module in network.modules() if type(module).__name__ in layer_kinds]
    for layer in reversed(layers):
        fully_shard(layer, mesh=mesh, mp_policy=policy)
    fully_shard(network, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
    network.lockstep = lambda passes: max(1, *workers.gather(passes))
