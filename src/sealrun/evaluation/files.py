"""The file of per-row results, which never lies inside a run, and never replaces another kind of file."""

import codecs
import csv
import json
import re
from pathlib import Path
from typing import Any, TextIO

from sealrun.data.spreadsheets import guarded
from sealrun.errors import InputError
from sealrun.runs.layout import enclosing_run
from sealrun.storage import Json, staged

FORMAT = 1
_OPENING = re.compile(rb'\{"format": 1, "place": |' + codecs.BOM_UTF8 + rb'"format"[,\t]"place"[,\t]')
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_NESTED = ("against", "ceiling", "extra")


def check_destination(path: Path) -> None:
    if run := enclosing_run(path):
        raise InputError(f"{path} lies inside the run {run}, which is sealed. Write the results somewhere else.")
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file for the results, such as {path / 'results.jsonl'}.")
    if path.exists():
        with path.open("rb") as file:
            if not _OPENING.match(file.read(64)):
                raise InputError(f"{path} exists and is not a file of results, so it is kept. Choose another name.")
    path.parent.mkdir(parents=True, exist_ok=True)  # a bad path should fail now, and not after the work


def write_results(path: Path, results: list[Json]) -> None:
    """A table if the name says so, and else JSON Lines."""
    lines, delimiter = [{"format": FORMAT, **result} for result in results], _DELIMITERS.get(path.suffix.lower())
    encoding = "utf-8-sig" if delimiter else "utf-8"  # without the mark, Excel takes a table for a legacy encoding
    with staged(path) as partial, partial.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
        if delimiter:
            _write_table(file, lines, delimiter)
        else:
            file.writelines(json.dumps(line, ensure_ascii=False, allow_nan=False) + "\n" for line in lines)


def _write_table(file: TextIO, lines: list[Json], delimiter: str) -> None:
    flat, theirs = list(map(_flat, lines)), [line.get("columns", {}) for line in lines]
    ours = list(dict.fromkeys(key for line in flat for key in line))
    taken, headings = set(ours), {}
    for name in dict.fromkeys(name for columns in theirs for name in columns):
        heading = name
        while heading.strip().lower() in taken:
            heading = f"columns.{heading}"
        taken.add(heading.strip().lower())
        headings[name] = heading
    # All text is quoted, or a spreadsheet that parts cells at semicolons would find a formula behind one.
    writer = csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(guarded, [*ours, *headings.values()]))
    for line, columns in zip(flat, theirs, strict=True):
        writer.writerow(map(_cell, [*map(line.get, ours), *map(columns.get, headings)]))


def _flat(line: Json) -> Json:
    flat = {key: value for key, value in line.items() if key not in (*_NESTED, "columns")}
    for key in _NESTED:
        inner = (line.get(key) or {}) if key == "extra" else _flat(line[key]) if line.get(key) else {}
        flat |= {f"{key}.{name}": value for name, value in inner.items()}
    return flat


def _cell(value: Any) -> Any:
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False)
    return guarded(value) if isinstance(value, str) else value
