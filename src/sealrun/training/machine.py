"""Sets a process up for training that repeats to the bit."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from sealrun.compute.kernels.tiles import compiler_version
from sealrun.runs.interfaces import Choices
from sealrun.storage import Json

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@contextmanager
def deterministic(*, enabled: bool = True) -> Iterator[None]:
    """Afterwards the process has its own count of threads again too."""
    own_threads = torch.get_num_threads()
    torch.set_num_threads(own_threads)  # which also stops MKL from choosing fewer
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    before = torch._C._get_deterministic_algorithms(), torch._C._get_deterministic_fill_uninitialized_memory()
    # The public switch also imports and configures the compiler, which costs seconds.
    torch._C._set_deterministic_algorithms(enabled)
    torch._C._set_deterministic_fill_uninitialized_memory(False)
    try:
        yield
    finally:
        torch.set_num_threads(own_threads)
        torch._C._set_deterministic_algorithms(before[0])
        torch._C._set_deterministic_fill_uninitialized_memory(before[1])


def keep_freed_memory() -> None:
    """glibc otherwise returns each large temporary to the system, and the next one pays a fault for every page."""
    if platform.libc_ver()[0] == "glibc":
        library = ctypes.CDLL(None)
        library.mallopt(_M_MMAP_MAX, 0)
        library.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def return_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def hardware(device: torch.device) -> Json:
    """What can change the rounding."""
    if device.type == "cuda":
        return {"device": torch.cuda.get_device_name(device)}
    instructions = torch.backends.cpu.get_cpu_capability()
    return {"device": f"cpu ({platform.machine()}, {instructions})", "threads": torch.get_num_threads()}


def machine(device: torch.device, choices: Choices) -> Json:
    """The hardware, and what a run makes of it."""
    built_here = device.type == "cpu" and choices.path in ("compiled", "fused")
    compiler = {"compiler": compiler_version()} if built_here else {}
    return hardware(device) | compiler | choices.model_dump(include={"path", "pass_tokens"})
