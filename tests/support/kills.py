"""Trains in a process that kills itself at an exact moment, as a machine that is taken away would."""

import os
import signal

from support.processes import _FORKS


def train_until_killed(recipe, step, moment):
    """`moment` is "logged" (the update is done, and not saved), "written" (saved, and not sealed) or "sealed"."""
    process = _FORKS.Process(target=_train, args=(recipe, step, moment, dict(os.environ)))
    process.start()
    process.join(300)
    assert process.exitcode == -signal.SIGKILL


def _train(recipe, step, moment, environment):
    import sealrun
    from sealrun.runs.session import Session
    from sealrun.training.stepper import Training

    os.environ.update(environment)
    owner, name = {"logged": (Session, "log"), "written": (Training, "save"), "sealed": (Session, "seal")}[moment]
    original = getattr(owner, name)

    def and_die(self, *arguments):
        original(self, *arguments)
        if self.step == step:
            os.kill(os.getpid(), signal.SIGKILL)

    setattr(owner, name, and_die)
    sealrun.train(recipe)
