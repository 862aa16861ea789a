"""FSDP2: each worker keeps a slice of every weight, and a layer is whole only while it runs."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from sealrun.compute.layers import decoder_layers
from sealrun.compute.network import Network
from sealrun.compute.probe import probe_rows
from sealrun.training.workers import Workers


def shard(network: Network, workers: Workers, gradient_dtype: torch.dtype) -> None:
    """The network goes to the device slice by slice, so it never has to fit there."""
    mesh = init_device_mesh(workers.device.type, (workers.size,))
    policy = MixedPrecisionPolicy(reduce_dtype=gradient_dtype)
    for layer in reversed(decoder_layers(network.causal_lm)):
        fully_shard(layer, mesh=mesh, mp_policy=policy)
    fully_shard(network, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
    network.lockstep = lambda passes: max(1, *workers.gather(passes))
    if network.path == "compiled":  # sharded layers are compiled anew, and that too must be at the probe's size
        network.train()(probe_rows(network)).sum().backward()
        network.zero_grad()
