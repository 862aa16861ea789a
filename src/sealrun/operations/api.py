"""The public functions that take a recipe. Each returns what its command prints with --json."""

import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sealrun.errors import InputError
from sealrun.operations import extension, planning, training
from sealrun.operations.given import Given, given, plain, plain_overrides
from sealrun.plans.plan import Plan
from sealrun.runs.interfaces import Progress
from sealrun.storage import Json

GivenRecipe = str | Path | Mapping[str, Any]
"""A recipe's file, a saved plan, a run's folder, or the recipe itself."""


class _Logged(Progress):
    def say(self, message: str) -> None:
        logging.getLogger("sealrun").warning(message)


def plan(recipe: GivenRecipe, *, overrides: Mapping[str, Any] | None = None) -> Json:
    """Checks a recipe and every row, and starts no run. `overrides` maps dotted keys to values, as --set does."""
    with given() as rows:
        return _planned(recipe, overrides, rows).to_json()


def train(
    recipe: GivenRecipe,
    *,
    overrides: Mapping[str, Any] | None = None,
    workers: int | None = None,
    go: str | None = None,
    extend: bool = False,
    restart: bool = False,
    allow_environment_change: bool = False,
) -> Json:
    """Starts or resumes a run. The result's status is "completed" or "paused"; a failure raises SealrunError.

    Rows that are given in memory are saved in the run. With `extend`, a run goes on to the recipe's greater length.
    """
    invoked, workers = time.time(), plain(workers, "workers")
    if workers is not None and workers < 1:
        raise InputError(f"workers is {workers}. Give 1 or more.")
    with given() as rows:
        planned = _planned(recipe, overrides, rows, workers=workers, ask_stores=True)
        planned = extension.extended(planned) if extend else planned
        with rows.in_run(planned):
            return training.train(
                planned,
                workers=workers,
                go=go,
                restart=restart,
                allow_environment_change=allow_environment_change,
                progress=_Logged(),
                invoked=invoked,
            )


def _planned(recipe: GivenRecipe, overrides: Mapping[str, Any] | None, rows: Given, **options: Any) -> Plan:
    if isinstance(recipe, Mapping) and "plan_id" in recipe:
        raise InputError('This dict is a plan or a result. Give its recipe, and to confirm a plan, go=plan["plan_id"].')
    source = plain(recipe, "", rows) if isinstance(recipe, Mapping) else Path(recipe).expanduser()
    return rows.settled(planning.plan(source, plain_overrides(overrides, rows), **options))
