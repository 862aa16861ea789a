"""Reads records from tables: CSV, TSV and Parquet."""

import csv
import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sealrun.data.records import (
    MAX_DEPTH,
    MAX_ROW_CHARACTERS,
    TOO_DEEP,
    TOO_LONG,
    Records,
    RowError,
    parse_json,
    quoted,
    undecodable,
)
from sealrun.errors import InputError
from sealrun.storage import Json

_DELIMITERS = ",;\t|"
_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content|from)["']\s*:""")


def csv_records(lines: Iterator[str], usual_delimiter: str) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    skipped, first = 0, next(lines, "")
    while first and (not first.strip().strip(_DELIMITERS) or re.fullmatch(r"sep=.\n", first)):
        skipped, first = skipped + 1, next(lines, "")
    start = [first, next(lines, "")]
    bare = [re.sub(r'"[^"]*"?', "", line) for line in start]
    delimiter = max(usual_delimiter + _DELIMITERS, key=bare[0].count)
    # Typed as "a, b". A space in the header alone says nothing of the cells, whose spaces may be meant.
    spaced = all(0 < line.count(delimiter) == line.count(delimiter + " ") for line in bare)
    reader = csv.reader(itertools.chain(start, lines), delimiter=delimiter, strict=True, skipinitialspace=spaced)
    header: list[str] = []
    while True:
        line = skipped + reader.line_num + 1
        try:
            cells = next(reader, None)
            if cells is None:
                return
            if not _has_text(cells):
                continue
            if header:
                yield line, _record(header, cells, delimiter)
            else:
                header = _header(cells)
        except csv.Error as error:
            remedy = 'Put a cell that holds a quote inside quotes, and double the inner ones: "a ""b"" c".'
            yield line, RowError(TOO_LONG if "field limit" in str(error) else f"bad quoting ({error}). {remedy}")
        except RowError as error:
            yield line, error
        if not header:
            return


def _has_text(cells: list[str]) -> bool:
    text = "".join(cells)
    if len(text) > MAX_ROW_CHARACTERS:
        raise RowError(TOO_LONG)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise undecodable(text) from None
    return bool(text.strip())


def _header(cells: list[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    for place, name in enumerate(names):
        if name and name in names[:place]:
            raise RowError(f"the header repeats the column {quoted(name)}. Rename one of the two.")
    return names


def _record(header: list[str], cells: list[str], delimiter: str) -> dict[str, Any]:
    # A first column with no name is the index that pandas writes.
    stray = [cell for name, cell in itertools.zip_longest(header[1:], cells[1:], fillvalue="") if not name]
    if any(map(str.strip, stray)) or any(header[len(cells) :]):
        names = [name for name in header if name]
        found = "1 cell" if len(cells) == 1 else f"{len(cells)} cells"
        raise RowError(
            f"the row has {found}, and the header names {len(names)} ({quoted(', '.join(names))}). "
            f"The header must be the first line, and a cell that holds {quoted(delimiter)} must be in quotes."
        )
    if cells[-1].strip() == header[-1] and [cell.lstrip("\ufeff").strip() for cell in cells] == header:
        raise RowError("the row repeats the header. Remove it.")
    return {
        name: parse_json(cell, f"column {quoted(name)}") if _MESSAGES.match(cell) else cell
        for name, cell in zip(header, cells, strict=False)
        if name
    }


def parquet_records(path: Path) -> Records:
    import pyarrow
    import pyarrow.parquet

    try:
        with path.open("rb") as raw, pyarrow.parquet.ParquetFile(raw, pre_buffer=False, buffer_size=1 << 20) as file:
            names = file.schema_arrow.names
            _header(names)
            wanted = [name for name in names if not name.startswith("__index_level_")]
            batches = file.iter_batches(batch_size=512, columns=wanted, use_threads=False)
            records = (record for batch in batches for record in batch.to_pylist(maps_as_pydicts="strict"))
            yield from enumerate(map(_checked, records), 1)
    except (pyarrow.ArrowException, OSError, ValueError, KeyError, OverflowError, RowError) as error:
        raise InputError(f"{path} cannot be read as Parquet ({error}). Copy or write it again.") from error


def _checked(record: Json) -> Json | RowError:
    columns = {}
    for name, value in record.items():
        try:
            columns[name] = _as_written(value, 1)
        except RowError as error:
            return RowError(f"column {quoted(name)}: {error}")
    return RowError(TOO_LONG) if _characters(columns) > MAX_ROW_CHARACTERS else columns


def _as_written(value: Any, depth: int) -> Any:
    """Undoes the padding of a columnar file, which gives each object all the others' keys as nulls."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return None if math.isnan(value) else value  # NaN is a missing value, to pandas
    if isinstance(value, bytes):
        raise RowError("it holds binary data, such as an image or audio. Leave the column out.")
    if not isinstance(value, dict | list):
        return str(value)  # a date or a decimal
    if depth >= MAX_DEPTH:
        raise RowError(TOO_DEEP)
    if isinstance(value, list):
        return [_as_written(item, depth + 1) for item in value]
    return {str(key): plain for key, item in value.items() if (plain := _as_written(item, depth + 1)) is not None}


def _characters(value: Any) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict | list):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return 1
