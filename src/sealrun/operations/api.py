"""The public functions that take a recipe. Each returns what its command prints with --json."""

import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sealrun.errors import InputError
from sealrun.operations import planning, training
from sealrun.runs.interfaces import Progress
from sealrun.storage import Json


class _Logged(Progress):
    def say(self, message: str) -> None:
        logging.getLogger("sealrun").warning(message)


def plan(recipe: str | Path, *, overrides: Mapping[str, Any] | None = None) -> Json:
    """Checks a recipe and every row. `overrides` maps dotted keys to values, as --set does."""
    return planning.plan(Path(recipe), overrides).to_json()


def train(
    recipe: str | Path,
    *,
    overrides: Mapping[str, Any] | None = None,
    workers: int | None = None,
    go: str | None = None,
    restart: bool = False,
    allow_environment_change: bool = False,
) -> Json:
    """Starts or resumes a run. The result's status is "completed" or "paused"; a failure raises SealrunError."""
    invoked = time.time()
    if workers is not None and workers < 1:
        raise InputError(f"workers is {workers}. Give 1 or more.")
    return training.train(
        planning.plan(Path(recipe), overrides, workers=workers, ask_stores=True),
        workers=workers,
        go=go,
        restart=restart,
        allow_environment_change=allow_environment_change,
        progress=_Logged(),
        invoked=invoked,
    )
