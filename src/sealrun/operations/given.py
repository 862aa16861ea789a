"""Takes Python's own values, and rows that are in memory, to the plain values and the files that a recipe has."""

import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from decimal import Decimal
from difflib import get_close_matches
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from sealrun.data.manifest import reading_keys
from sealrun.data.settings import MixedSource
from sealrun.errors import InputError, SealrunError
from sealrun.plans.documents import MAX_DEPTH, Overrides
from sealrun.plans.given import GIVEN_ROWS, given_files
from sealrun.plans.plan import Plan
from sealrun.runs.lock import is_live
from sealrun.runs.originals import known_plan
from sealrun.storage import hash_file, staged

_TAKES_ROWS = re.compile(r"(stages\.\d+\.)?dataset(\.\d+\.path)?|evaluation\.\w*dataset(\.\d+\.path)?")
_TAKES_TOOLS = re.compile(r"(data|.*dataset\.\d+)\.tools")
_SOURCE_KEYS = list(MixedSource.model_fields)


class Given:
    """Holds rows in files of a temporary folder, until a run takes them over."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._keys: dict[str, str] = {}

    def rows(self, rows: Any, key: str) -> str:
        """The path of a file of them, whose name follows from its content."""
        file = self._folder / "unnamed"
        with file.open("wb") as opened:
            for number, row in enumerate(_each(rows, key), 1):
                try:
                    opened.write(json.dumps(_cell(row), ensure_ascii=False).encode() + b"\n")
                except (TypeError, ValueError, RecursionError) as error:
                    raise InputError(
                        f"{key}, row {number}: it cannot be saved as JSON ({error}). Use only text, numbers, lists and "
                        "dicts, and name audio by its absolute path."
                    ) from None
        file = file.replace(self._folder / f"{key}-{hash_file(file)[:16]}.jsonl")
        self._keys[file.name] = key
        return str(file)

    def worded(self, text: str) -> str:
        """Names rows as their user knows them, and not by their file."""
        for name, key in self._keys.items():
            text = text.replace(f"{self._folder}/{name}", name).replace(f"{name}, line ", f"{key}, row ")
            text = text.replace(name, key)
        return text

    def settled(self, plan: Plan) -> Plan:
        """With the paths that the rows have in its run. No path is part of the id."""
        if not self._keys:
            return plan
        now, later = (json.dumps(str(folder))[1:-1] for folder in (self._folder, plan.folder / GIVEN_ROWS))
        document = plan.to_json() | {"notes": list(map(self.worded, plan.notes))}
        return Plan.model_validate(json.loads(json.dumps(document).replace(now, later)))

    @contextmanager
    def in_run(self, plan: Plan) -> Iterator[None]:
        """Puts the rows into the run. If the start is refused, the folder is left as it was."""
        run, wanted = plan.folder, given_files(plan.to_json())
        names = [name for name in wanted if Path(name).name in self._keys]
        added = [name for name in names if not (run / name).exists()]
        folders = [folder for folder in (run / GIVEN_ROWS, run) if names and not folder.exists()]
        try:
            for name in names:
                if name in added or hash_file(run / name) != wanted[name]:
                    with staged(run / name) as partial:
                        shutil.copyfile(self._folder / Path(name).name, partial)
            for file in list(self._folder.iterdir()):  # a killed run would leave them behind
                file.unlink()
            yield
        finally:
            if added and not is_live(run):
                for name in set(added) - given_files(known_plan(run)).keys():
                    (run / name).unlink(missing_ok=True)
                for folder in folders:
                    with suppress(OSError):  # it is in use
                        folder.rmdir()


@contextmanager
def given() -> Iterator[Given]:
    with TemporaryDirectory(prefix="sealrun-rows-") as folder:
        held = Given(Path(folder).resolve())
        try:
            yield held
        except SealrunError as error:
            error.args = tuple(held.worded(part) if isinstance(part, str) else part for part in error.args)
            raise


def plain(value: Any, key: str = "", rows: Given | None = None) -> Any:
    """As a recipe's file would hold it. A path is from the current folder, as everywhere in Python."""
    if key.count(".") > MAX_DEPTH:
        raise InputError(f"{key[:60]}… is nested past the limit of {MAX_DEPTH} levels. Flatten it.")
    if rows and _TAKES_ROWS.fullmatch(key) and are_rows(value):
        return rows.rows(value, key)
    if _TAKES_TOOLS.fullmatch(key) and isinstance(value, list | tuple):
        raise InputError(
            f"{key} names a file. Save the tools as JSON and give that path, or put them in a tools column."
        )
    if isinstance(value, os.PathLike):
        return str(Path(os.fsdecode(value)).expanduser().absolute())
    value, prefix = _native(value), f"{key}." if key else ""
    if isinstance(value, Mapping):
        return {str(name): plain(item, f"{prefix}{name}", rows) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, f"{prefix}{place}", rows) for place, item in enumerate(value)]
    if value is None or isinstance(value, str | int | float):
        return value
    remedy = "Save it in a file, and name it as file.py:function" if callable(value) else "Give text, numbers or paths"
    raise InputError(f"{key} is of type {type(value).__name__}, which a recipe cannot hold. {remedy}.")


def plain_overrides(overrides: Overrides | None, rows: Given | None = None) -> Overrides:
    if isinstance(overrides, Mapping):
        return dict(plain(overrides, "", rows))
    return [overrides] if isinstance(overrides, str) else list(overrides or ())


def with_reading_keys(data: object, overrides: Overrides) -> Overrides:
    """If `data` is a manifest, its columns and encoding apply, unless the user sets others."""
    if not (isinstance(data, str | os.PathLike) and (keys := reading_keys(os.path.expanduser(data)))):  # noqa: PTH111
        return overrides
    if isinstance(overrides, Mapping):
        return {key: value for key, value in keys.items() if key not in overrides} | dict(overrides)
    return [*(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in keys.items()), *overrides]


def are_rows(value: Any) -> bool:
    """As against a path, several paths, a dataset on the Hub, or a mixture."""
    if value is None or isinstance(value, str | os.PathLike):
        return False
    if isinstance(value, Mapping):
        return hasattr(value, "column_names") or _are_columns(value)  # a DatasetDict gets an error of its own
    if isinstance(value, list | tuple):
        return not value or not (isinstance(value[0], str | os.PathLike) or _is_source(value[0]))
    return hasattr(value, "__iter__") or hasattr(value, "__getitem__")


def _are_columns(value: Mapping[Any, Any]) -> bool:
    """As a slice of a Dataset is."""
    are_lists = all(isinstance(_native(column), list | tuple) for column in value.values())
    return are_lists and bool(value.keys() - _SOURCE_KEYS)


def _is_source(item: Any) -> bool:
    if not isinstance(item, Mapping) or item.keys().isdisjoint({"path", "hub"}):
        return False
    return are_rows(item.get("path")) or all(get_close_matches(str(key), _SOURCE_KEYS, 1, 0.8) for key in item)


def _each(rows: Any, key: str) -> Iterator[Any]:
    if isinstance(rows, Mapping):
        if not _are_columns(rows):
            raise InputError(f"{key} holds the splits {', '.join(map(str, rows))}. Give one of them.")
        if len(set(map(len, rows.values()))) > 1:
            sizes = ", ".join(f"{name} has {len(column):,}" for name, column in rows.items())
            raise InputError(f"{key} has columns of different lengths: {sizes}. Give each a value for every row.")
        rows = [dict(zip(rows, cells, strict=True)) for cells in zip(*rows.values(), strict=True)]
    if not hasattr(rows, "__len__"):  # it may never end, or give other rows when the run is resumed
        raise InputError(f"{key} is of type {type(rows).__name__}, and has no length. Give a list of its rows.")
    if not len(rows):
        raise InputError(f"{key} is an empty list. Give at least one row or file.")
    if isinstance(rows, list | tuple) and are_rows(rows[0]) and not isinstance(rows[0], Mapping | list | tuple):
        raise InputError(
            f'{key} lists several datasets. Join them, or mix them: [{{"path": first}}, {{"path": second}}].'
        )
    features = rows.features if hasattr(rows, "column_names") and hasattr(rows, "features") else {}
    if features and (shown := getattr(rows, "format", {})).get("type") not in (None, "custom"):  # custom: a transform
        rows = rows.with_format(None, shown["columns"], shown["output_all_columns"])
    # Arrow gives each object all the others' keys as nulls, unless its column is kept as JSON.
    padded = {name for name, kind in features.items() if "Json(" not in repr(kind)}
    for row in rows.to_dict("records") if hasattr(rows, "iloc") else rows:
        yield row | {name: _unpadded(_native(row[name])) for name in padded & row.keys()} if padded else row


def _unpadded(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _unpadded(_native(item)) for name, item in value.items() if item is not None}
    return [_unpadded(_native(item)) for item in value] if isinstance(value, list) else value


def _native(value: Any) -> Any:
    """Of a number or an array of NumPy or torch. A float32 of 0.001 stays 0.001, and is not 0.0010000000474974513."""
    if not hasattr(value, "tolist"):
        return value
    if getattr(getattr(value, "dtype", None), "kind", "") == "f":
        return [_native(item) for item in value] if value.ndim else float(str(value))
    return value.tolist()


def _cell(value: Any) -> Any:
    """As from a Parquet file, NaN and NaT are missing values, and a date, a decimal or a path is its text."""
    value = _native(value)
    if isinstance(value, Mapping):
        return {str(name): _cell(item) for name, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return list(map(_cell, value))
    is_text = isinstance(value, Decimal) or hasattr(value, "isoformat")
    if (is_text or isinstance(value, float)) and value != value:
        return None
    if isinstance(value, os.PathLike):
        return plain(value)
    return str(value) if is_text else value
