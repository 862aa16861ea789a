"""The workers of a run, on torch.distributed: gloo on CPU, NCCL on CUDA."""

import math
import os
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as distributed
from torch import Tensor
from torch._C._distributed_c10d import FileStore, PrefixStore, Store, TCPStore

from sealrun.errors import InputError, SealrunError, is_out_of_memory
from sealrun.hosts.rendezvous import Rendezvous
from sealrun.models.loading import choose_device
from sealrun.runs.failures import released
from sealrun.training.pulse import Heartbeats, LaunchersWord, Pulse

T = TypeVar("T")
_PATIENCE = timedelta(hours=2)
"""How long workers wait for one that is tokenising, uploading or exporting. The pulse shows one that has gone."""
_MEETING_PATIENCE = timedelta(minutes=15)
_NUMBERS_PER_MESSAGE = 2**24
_all_gather = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)  # PyTorch renamed it


class Workers:
    def __init__(self, device: torch.device, rank: int = 0, size: int = 1, pulse: Pulse | None = None) -> None:
        self.device, self.rank, self.size, self._pulse = device, rank, size, pulse or Pulse()
        self.shares = size
        """How many parts work is cut into. They are dealt out to the workers in turn."""
        self.in_lockstep = False
        """Whether they wait for each other inside a pass. One that runs out of memory there can only leave."""
        # Python objects travel by gloo in a group of their own, so that none can be mistaken for a gradient.
        self._objects = distributed.new_group(backend="gloo", timeout=_PATIENCE) if size > 1 else None

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        with self._talking():
            distributed.all_gather_object(values, value, group=self._objects)
        return values

    def missing(self, patience: float) -> str | None:
        return self._pulse.missing(patience)

    def together(self, work: Callable[[], T], *, shares_errors: bool = True) -> list[T]:
        """Every worker's result. All raise one's lack of memory, and with `shares_errors` its SealrunError."""
        try:
            outcome: tuple[Any, SealrunError | None] = work(), None
        except Exception as error:
            is_shared = shares_errors and isinstance(error, SealrunError)
            if not (is_shared or (is_out_of_memory(error) and not self.in_lockstep)):
                raise
            outcome = None, released(error)
        outcomes = self.gather(outcome)
        if failure := next((failure for _, failure in outcomes if failure), None):
            raise failure
        return [result for result, _ in outcomes]

    @property
    def own_shares(self) -> range:
        return range(self.rank, self.shares, self.size)

    def by_share(self, work: Callable[[], list[T]], *, shares_errors: bool = True) -> list[T]:
        """`work` gives a result for each of this worker's shares. This gives those of all shares, in their order."""
        results = self.together(work, shares_errors=shares_errors)
        return [results[share % self.size][share // self.size] for share in range(self.shares)]

    def share(self, items: Sequence[T], number: int) -> Sequence[T]:
        return _part(items, number, self.shares)

    def own_part(self, items: Sequence[T]) -> Sequence[T]:
        """One part for each worker, whatever the shares. What is computed from it may depend on their count."""
        return _part(items, self.rank, self.size)

    def sum_(self, numbers: Tensor) -> None:
        """Replaces a flat tensor with its sum over all workers, added in an order of the backend's choosing."""
        for part in numbers.split(_NUMBERS_PER_MESSAGE) if self.size > 1 else []:
            with self._talking():
                distributed.all_reduce(part)

    def swap_slices(self, sent: Tensor, received: Tensor) -> Callable[[], None]:
        """Starts to send slice i to worker i, and to receive slice i from it. Returns what waits for the end."""
        return self._start(distributed.all_to_all_single, sent, received)

    def gather_slices(self, sent: Tensor, received: Tensor) -> Callable[[], None]:
        """Starts to receive what worker i sends as slice i. Returns what waits for the end."""
        return self._start(_all_gather, sent, received)

    def _start(self, collective: Callable[..., Any], sent: Tensor, received: Tensor) -> Callable[[], None]:
        if self.size == 1:
            received.copy_(sent)
            return lambda: None
        with self._talking():
            transfer = collective(received, sent, async_op=True)

        def wait() -> None:
            with self._talking():
                transfer.wait()

        return wait

    def exchange(self, sent: list[tuple[Tensor, int]], received: list[tuple[Tensor, int]]) -> None:
        """Each tensor goes to, or is filled by, the rank beside it. Two ranks list what they share in one order."""
        messages = [distributed.P2POp(distributed.isend, tensor, rank) for tensor, rank in sent]
        messages += [distributed.P2POp(distributed.irecv, tensor, rank) for tensor, rank in received]
        with self._talking():
            for transfer in distributed.batch_isend_irecv(messages) if messages else []:
                transfer.wait()

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise ConnectionError(f"worker {self.rank} lost contact with another ({str(error)[:200]})") from error


def _part(items: Sequence[T], number: int, parts: int) -> Sequence[T]:
    """It may be empty. Neighbours stay together."""
    start, stop = (math.ceil(len(items) * each / parts) for each in (number, number + 1))
    return items[start:stop]


@contextmanager
def joined(rendezvous: Rendezvous | None, *, use_cpu: bool) -> Iterator[Workers]:
    device = choose_device(use_cpu)
    if rendezvous is None:
        yield Workers(device)
        return
    if device.type == "cuda":
        visible = torch.cuda.device_count()
        bound_by_slurm = visible == 1 and "SLURM_PROCID" in os.environ
        if rendezvous.local_rank >= visible and not bound_by_slurm:
            raise InputError(f"This machine has more workers than its {visible} GPUs. Start one worker for each GPU.")
        device = torch.device("cuda", rendezvous.local_rank % visible)
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    try:
        store = _store(rendezvous)
        distributed.init_process_group(backend, None, _PATIENCE, rendezvous.size, rendezvous.rank, store)
    except (RuntimeError, OSError) as error:
        raise SealrunError(f"The workers could not meet: {error}\nCheck MASTER_ADDR and MASTER_PORT.") from error
    pulse = LaunchersWord(rendezvous.fate) if rendezvous.fate else Heartbeats(store, rendezvous.rank, rendezvous.size)
    try:
        yield Workers(device, rendezvous.rank, rendezvous.size, pulse)
    finally:
        pulse.close()
        distributed.destroy_process_group()


def _store(rendezvous: Rendezvous) -> Store:
    """Workers that meet on loopback are all on this machine, and open no port to any other."""
    host, port, size = rendezvous.host, rendezvous.port, rendezvous.size
    if on_loopback := host in {"localhost", "127.0.0.1"}:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    if rendezvous.file:
        return FileStore(rendezvous.file, size)
    serves = rendezvous.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    listener = socket.create_server((host, port)).detach() if serves and on_loopback else None
    store = TCPStore(host, port, size, serves, _MEETING_PATIENCE, master_listen_fd=listener)
    return PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
