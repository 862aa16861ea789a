"""Folders of derived files, each made once and found again by what it was made from."""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sealrun.errors import InputError
from sealrun.plans.environment import current_environment
from sealrun.storage import Json, cache_folder, hash_file, hash_value, read_json, staged, write_json

FORMAT = 1
_INDEX = "index.json"
_UNUSED_SECONDS = 30 * 24 * 3600


@contextmanager
def cached(kind: str, identity: list[Any], write: Callable[[Path], Json]) -> Iterator[tuple[Path, Json]]:
    """The folder that `write` filled, and its index: the `facts` that `write` returned, and the `sha256` of it all.

    A damaged folder is made again. Open its files inside the block.
    """
    from filelock import FileLock

    folder = cache_folder(kind) / hash_value([FORMAT, *identity, current_environment()])
    with FileLock(folder.with_suffix(".lock")):  # one worker writes, and the others wait for it
        if (index := _whole_index(folder)) is None:
            _make_room(folder)
            index = _build(folder, write)
        with suppress(OSError):
            os.utime(folder)
        yield folder, index


def _make_room(folder: Path) -> None:
    """Removes a damaged or half-built `folder`, and the others that have long been out of use."""
    for path in folder.parent.iterdir():
        with suppress(OSError):
            if path.is_dir() and (folder.name in path.name or path.stat().st_mtime < time.time() - _UNUSED_SECONDS):
                shutil.rmtree(path)


def _build(folder: Path, write: Callable[[Path], Json]) -> Json:
    try:
        with staged(folder) as partial:
            partial.mkdir()
            index = _index(partial, write(partial))
            write_json(partial / _INDEX, index)
    except OSError as error:
        raise InputError(
            f"{folder.parent} cannot be written ({error}).\n"
            "Free some space, or set SEALRUN_CACHE to a folder that has room."
        ) from error
    return index


def _whole_index(folder: Path) -> Json | None:
    try:
        index = read_json(folder / _INDEX, newest_format=FORMAT)
        return index if index == _index(folder, index["facts"]) else None
    except (InputError, OSError, KeyError):
        return None


def _index(folder: Path, facts: Json) -> Json:
    files = {path.name: hash_file(path) for path in folder.iterdir() if path.name != _INDEX}
    return {"format": FORMAT, "facts": facts, "sha256": hash_value([facts, files])}
