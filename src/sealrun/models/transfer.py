"""Copies to a device that do not wait for it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def send(values: Any, device: torch.device) -> Tensor:
    """An array or a list, on the device. A copy from pageable memory would wait for all that the device has queued."""
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
