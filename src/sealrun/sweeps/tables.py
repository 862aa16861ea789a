"""CSV files of runs: those that we write, and those that other tools wrote."""

import csv
import io
import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unicodedata import normalize

from sealrun.data.readers import open_text
from sealrun.data.records import Doubtful, Records, RowError, quoted
from sealrun.data.spreadsheets import FORMULA, guarded
from sealrun.data.tables import table_records
from sealrun.errors import InputError, near_miss
from sealrun.storage import Json, write_text
from sealrun.sweeps.records import Record, describe, settings_key, spell

RUN_COLUMNS = (
    "status",
    "steps",
    "tokens",
    "seconds",
    "peak_memory_bytes",
    "peak_device_memory_bytes",
    "run",
    "plan_id",
)
FACT_COLUMNS = ("data_sha256", "environment_sha256")
"""With the seed and the metric, these are the columns of runs.csv that are not settings."""

MAX_LINE_CHARACTERS = 100_000

_NUMBER = re.compile(r"[-+]?(\d{1,400}+(\.\d*+)?|\.\d++)([eE][-+]?\d++)?", re.ASCII)
_PLAIN_DIGITS = {ord(plain) + 0xFEE0: plain for plain in "0123456789.+-"} | {ord("−"): "-"}
"""Full-width forms, and the typographic minus."""
_NO_VALUE = {"", "nan", "inf", "+inf", "-inf", "infinity", "-infinity", "null", "none", "na", "n/a", "#n/a"}
_SUCCESS = {"", "completed", "complete", "finished", "done", "ok", "success", "successful", "succeeded"}
_WORDS = {"": None, "none": None, "null": None, "true": True, "false": False}


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    file = io.StringIO()
    csv.writer(file).writerows([_cell(value) for value in row] for row in [header, *rows])
    write_text(path, file.getvalue())


def write_groups(path: Path, groups: list[Json], columns: Sequence[str]) -> None:
    """One line for each group: its settings, then `columns`."""
    keys = list(groups[0]["settings"])
    write_table(path, [*keys, *columns], ([*group["settings"].values(), *map(group.get, columns)] for group in groups))


def _cell(value: Any) -> str:
    if isinstance(value, str) and FORMULA.match(value):
        return guarded(value)
    return "" if value is None else spell(value)


def read_runs(path: Path, metric: str | None) -> list[Record]:
    """A row is a run. Every column is a setting, but for the seed, the metric and the others of runs.csv."""
    with open_text(path) as file:
        rows = list(_rows(path, table_records(file, ",", MAX_LINE_CHARACTERS)))
    if not rows:
        raise InputError(f"{path} is empty. It needs a header and a row for each run.")
    names = _names(path, *rows[0], metric)
    assert metric is not None
    keys = [name for name in names if name not in ("seed", metric, *RUN_COLUMNS, *FACT_COLUMNS)]
    records, lines = [], dict[Any, int]()
    for line, cells in rows[1:]:
        record = _record(f"{path}, line {line}", dict(zip(names, cells, strict=True)), keys, metric)
        if (first := lines.setdefault((settings_key(record.settings), record.seed), line)) != line:
            raise InputError(
                f"{path}, line {line}: seed {record.seed} of {describe(record.settings)} is on line {first} too. "
                "Keep one row for each run, or add the column that tells them apart."
            )
        records.append(record)
    if not records:
        raise InputError(f"{path} has a header and no runs. Add a row for each run.")
    return records


def _rows(path: Path, records: Records) -> Iterator[tuple[int, list[str]]]:
    """The header's names, and then each row's cells under them."""
    for line, record in records:
        if isinstance(record, RowError):
            raise InputError(f"{path}, line {line}: {record}")
        if isinstance(record, Doubtful) and "\n" in "".join(record.values()):
            raise InputError(f"{path}, line {line}: a quote makes one cell of several runs. Close it, or remove it.")
        cells = record.values() if isinstance(record, dict) else filter(None, record)
        yield line, [_unguarded(normalize("NFC", cell.strip())) for cell in cells]


def _unguarded(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell) else cell


def _names(path: Path, line: int, header: list[str], metric: str | None) -> list[str]:
    ours = {name.casefold(): name for name in ("seed", "status", metric or "")}
    names = [ours.get(name.casefold(), name) for name in header]
    if "seed" not in names:
        raise InputError(
            f'{path}, line {line}: the header has no column "seed" (it has: {", ".join(names)[:200]}). '
            "The first line must name the columns, with commas, semicolons or tabs between them."
        )
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f'{path}, line {line}: the column "{repeated[0]}" is repeated. Give each its own name.')
    others = [name for name in names if name != "seed"]
    if not metric:
        raise InputError(f"{path}: name the column to compare with --metric. Its columns are: {', '.join(others)}.")
    if metric not in others:
        raise InputError(f'{path} has no column "{metric}" for --metric. {near_miss(metric, others)}')
    return names


def _record(place: str, row: dict[str, str], keys: list[str], metric: str) -> Record:
    seed, cell = _value(row["seed"]), row[metric]
    if not _NUMBER.fullmatch(row["seed"]) or not isinstance(seed, int | float) or seed % 1:
        raise InputError(
            f"{place}: seed is {quoted(row['seed'])}. Give a whole number, or remove a line that is no run."
        )
    if cell.casefold() not in _NO_VALUE and not _NUMBER.fullmatch(cell):
        raise InputError(
            f"{place}: {metric} is {quoted(cell)}, which is not a plain number. Write it like 1234.5, with a decimal "
            "point, or leave the cell empty for a run with no result."
        )
    status = normalize("NFKC", row.get("status", "")).casefold().removesuffix(".")
    finite = _NUMBER.fullmatch(cell) and math.isfinite(float(cell))
    note = status if status not in _SUCCESS else "" if finite else f"no finite {metric}"
    facts = {name: row[name] for name in FACT_COLUMNS if row.get(name)}
    return Record({key: _value(row[key]) for key in keys}, int(seed), None if note else float(cell), note, facts)


def _value(cell: str) -> Any:
    """Reads a setting, so that 1e-3 pairs with 0.001 and TRUE with true."""
    if _NUMBER.fullmatch(number := cell.translate(_PLAIN_DIGITS)) and math.isfinite(float(number)):
        return int(number) if number.lstrip("+-").isdecimal() else float(number)
    if cell.startswith(("[", "{")):
        try:
            return json.loads(cell, parse_constant=str)
        except (ValueError, RecursionError):
            return cell
    return _WORDS.get(cell.casefold(), cell)
