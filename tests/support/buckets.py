"""`sealrun`, with buckets so small that a tiny model's gradient travels in many, during the backward pass."""

import os
import sys
import time

import pytest
import torch

from sealrun.cli import app
from sealrun.training import exchange
from sealrun.training.scaling import LossScale
from sealrun.training.stepper import Training
from sealrun.training.workers import Workers

OVERLAPPED = "A bucket set out during a backward pass."


def overflow_at_first(patch):
    patch.setattr(LossScale.__init__, "__defaults__", (2.0**24, 0))


def main(arguments):
    """It hangs in the update that HANG_IN_UPDATE names, so that a test can kill it there."""
    exchange._SLICE, backward, swap = 101, Training.backward, Workers.swap_slices

    def hanging(self, step):
        outcome = backward(self, step)
        if str(step) == os.environ.get("HANG_IN_UPDATE"):
            time.sleep(600)
        return outcome

    def telling(self, *tensors):
        if torch._C._current_graph_task_id() >= 0:
            print(OVERLAPPED, file=sys.stderr)
        return swap(self, *tensors)

    Training.backward, Workers.swap_slices = hanging, telling
    overflow_at_first(pytest.MonkeyPatch())
    app.main(arguments)
