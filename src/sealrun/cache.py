"""Folders of derived files: built once, checked on each opening, and removed when out of use.

A folder's index lists the files that Sealrun wrote there. Nothing else is ever read or removed.
"""

import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from sealrun.errors import InputError
from sealrun.storage import Json, cache_folder, hash_file, hash_value, read_json, write_json

FORMAT = 2
_INDEX = "index.json"
_DAY = 24 * 3600
_ENTRY = re.compile(r"[0-9a-f]{64}")
_LOCK = re.compile(r"[0-9a-f]{64}\.lock")
_UNFINISHED = re.compile(r"\.([0-9a-f]{64})\.\w{8}\.partial")


def open_or_build(
    kind: str,
    identity: list[Any],
    write: Callable[[Path], Json],
    is_current: Callable[[Path, Json], bool] = lambda folder, facts: True,
    *,
    days: int = 30,
) -> tuple[Path, Json]:
    """The folder that `write` filled, and its index: the `facts` that `write` returned, and the `sha256` of it all.

    A build removes the folders of its kind that have not been used for so many `days`.
    """
    with unwritable(kind):
        if entry := find(kind, identity, is_current):
            return entry
        from filelock import FileLock

        # Workers that start together wait for the first, and then find its entry.
        folder = _folder(kind, identity)
        with FileLock(folder.with_suffix(".lock")):
            return find(kind, identity, is_current) or (folder, _build(folder, write, days))


def find(
    kind: str, identity: list[Any], is_current: Callable[[Path, Json], bool] = lambda folder, facts: True
) -> tuple[Path, Json] | None:
    """As `open_or_build`, if the folder is there and whole."""
    with unwritable(kind):
        folder = _folder(kind, identity)
    with suppress(OSError):
        index = _read_index(folder)
        if index and all(hash_file(folder / name) == digest for name, digest in index["files"].items()):
            with suppress(OSError):
                os.utime(folder)
            return (folder, index) if is_current(folder, index["facts"]) else None
    return None


@contextmanager
def unwritable(kind: str) -> Iterator[None]:
    """Explains a failure to write."""
    try:
        yield
    except ConnectionError:  # with another worker
        raise
    except OSError as error:
        raise InputError(
            f"The cache of {kind} cannot be written ({error}).\n"
            "Free some space, or set SEALRUN_CACHE to a folder that has room."
        ) from error


def _folder(kind: str, identity: list[Any]) -> Path:
    return cache_folder(kind) / hash_value([FORMAT, *identity])


def _index(facts: Json, files: dict[str, str]) -> Json:
    return {"format": FORMAT, "facts": facts, "files": files, "sha256": hash_value([facts, files])}


def _read_index(folder: Path) -> Json | None:
    with suppress(InputError, KeyError, ValueError):
        index = read_json(folder / _INDEX)
        if index == _index(index["facts"], index["files"]):
            return index
    return None


def _build(folder: Path, write: Callable[[Path], Json], days: int) -> Json:
    for path in folder.parent.iterdir():
        with suppress(OSError):
            _remove_if_unused(path, folder.name, days)
    with TemporaryDirectory(".partial", f".{folder.name}.", folder.parent) as name:
        partial = Path(name)
        facts = write(partial)
        files = {path.relative_to(partial).as_posix(): hash_file(path) for path in partial.rglob("*") if path.is_file()}
        # The index comes first, so that a kill leaves no file that it does not list.
        write_json(folder / _INDEX, _index(facts, files))
        for file in files:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (partial / file).replace(folder / file)
    return read_json(folder / _INDEX)


def _remove_if_unused(path: Path, building: str, days: int) -> None:
    """What is left of the entry that is being built, or of a killed build of it, is unused at any age."""
    status, unfinished = path.lstat(), _UNFINISHED.fullmatch(path.name)
    is_replaced = building == (unfinished[1] if unfinished else path.name)
    if path.is_symlink() or not (is_replaced or status.st_mtime < time.time() - days * _DAY):
        return
    if unfinished:
        shutil.rmtree(path)
    elif _LOCK.fullmatch(path.name) and not status.st_size and path.stem != building:
        path.unlink()
    elif _ENTRY.fullmatch(path.name) and (index := _read_index(path)):
        for name in [*index["files"], _INDEX]:
            (path / name).unlink(missing_ok=True)
        for inner in sorted({Path(), *(parent for name in index["files"] for parent in Path(name).parents)})[::-1]:
            (path / inner).rmdir()  # fails if someone keeps a file of their own there
