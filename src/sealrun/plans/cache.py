"""Derived files that also depend on Sealrun's source and the libraries' versions."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from sealrun.cache import find, open_or_build
from sealrun.plans.environment import current_environment
from sealrun.storage import Json


def cached(kind: str, identity: list[Any], write: Callable[[Path], Json]) -> tuple[Path, Json]:
    return open_or_build(kind, [*identity, current_environment()], write)


def found_cached(kind: str, identity: list[Any]) -> tuple[Path, Json] | None:
    return find(kind, [*identity, current_environment()])
