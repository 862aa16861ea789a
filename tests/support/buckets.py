"""`sealrun`, with buckets so small that a tiny model's gradient travels in many, during the backward pass."""

import os
import time

import pytest

from sealrun.cli import app
from sealrun.training import exchange
from sealrun.training.scaling import LossScale
from sealrun.training.stepper import Training


def overflow_at_first(patch):
    patch.setattr(LossScale.__init__, "__defaults__", (2.0**24, 0))


def main(arguments):
    """It hangs in the update that HANG_IN_UPDATE names, so that a test can kill it there."""
    exchange._SLICE, backward = 101, Training.backward

    def hanging(self, step):
        outcome = backward(self, step)
        if str(step) == os.environ.get("HANG_IN_UPDATE"):
            time.sleep(600)
        return outcome

    Training.backward = hanging
    overflow_at_first(pytest.MonkeyPatch())
    app.main(arguments)
