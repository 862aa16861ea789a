"""The life of a file or folder in the cache: built once, checked on each opening, and removed when out of use."""

import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from sealrun.errors import InputError
from sealrun.storage import cache_folder, staged

T = TypeVar("T")
_UNUSED_SECONDS = 30 * 24 * 3600


def open_or_build(
    kind: str,
    key: str,
    open_whole: Callable[[Path], T],
    build: Callable[[Path], None],
    is_current: Callable[[T], bool] = lambda _: True,
) -> T:
    """`open_whole` raises OSError or ValueError for a missing or damaged entry, which `build` then writes anew."""

    def existing(path: Path) -> T | None:
        try:
            entry = open_whole(path)
        except (OSError, ValueError):
            return None
        with suppress(OSError):
            os.utime(path)
        return entry if is_current(entry) else None

    try:
        path = cache_folder(kind) / key
        if (entry := existing(path)) is not None:
            return entry
        from filelock import FileLock

        # Workers that start together wait for the first, and then find its entry.
        with FileLock(path.with_suffix(".lock")):
            if (entry := existing(path)) is not None:
                return entry
            _make_room(path)
            with staged(path) as partial:
                build(partial)
            return open_whole(path)
    except OSError as error:
        raise InputError(
            f"The cache of {kind} cannot be written ({error}).\n"
            "Free some space, or set SEALRUN_CACHE to a folder that has room."
        ) from error


def _make_room(building: Path) -> None:
    """Removes what is left of this entry or of a killed build of it, and the entries that have long been out of use."""
    for path in set(building.parent.iterdir()) - {building.with_suffix(".lock")}:
        with suppress(OSError):
            if building.name in path.name or path.stat().st_mtime < time.time() - _UNUSED_SECONDS:
                (shutil.rmtree if path.is_dir() else os.unlink)(path)
