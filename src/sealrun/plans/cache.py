"""Folders of derived files, each made once and found again by what it was made from."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from sealrun.data.cache import open_or_build
from sealrun.errors import InputError
from sealrun.plans.environment import current_environment
from sealrun.storage import Json, hash_file, hash_value, read_json, write_json

FORMAT = 1
_INDEX = "index.json"


def cached(kind: str, identity: list[Any], write: Callable[[Path], Json]) -> tuple[Path, Json]:
    """The folder that `write` filled, and its index: the `facts` that `write` returned, and the `sha256` of it all."""

    def build(folder: Path) -> None:
        folder.mkdir()
        write_json(folder / _INDEX, _index(folder, write(folder)))

    return open_or_build(kind, hash_value([FORMAT, *identity, current_environment()]), _open_whole, build)


def _open_whole(folder: Path) -> tuple[Path, Json]:
    with suppress(InputError, KeyError):
        index = read_json(folder / _INDEX, newest_format=FORMAT)
        if index == _index(folder, index["facts"]):
            return folder, index
    raise OSError(f"{folder} is missing or damaged")


def _index(folder: Path, facts: Json) -> Json:
    files = {path.name: hash_file(path) for path in folder.iterdir() if path.name != _INDEX}
    return {"format": FORMAT, "facts": facts, "sha256": hash_value([facts, files])}
