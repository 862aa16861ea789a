"""Finds a row's own columns again, under the names that its file gives them."""

import json
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from itertools import groupby
from typing import Any

from sealrun.data.columns import column_name
from sealrun.data.dataset import Dataset, FileRows
from sealrun.data.reading import Context, parse_record
from sealrun.data.records import RowError
from sealrun.storage import Json


def own_columns(rows: Dataset[Any]) -> list[Json]:
    """For each row, the columns that did not go into what the model reads. `rows` are in their files' order."""
    assert isinstance(rows, FileRows)
    found: list[Json] = []
    waiting = iter(rows)
    row = next(waiting, None)
    for context, place, records in _by_place(rows):
        for record in records:
            # A JSON array may have all its rows on one line.
            if row is not None and row.place == place and (len(records) == 1 or _gives(record, row, rows, context)):
                read = set(rows.shape.columns) - getattr(row, "columns", {}).keys()
                found.append(_without(record, read, context.mapping))
                row = next(waiting, None)
        if row is None:
            break
    return found + [{} for _ in range(len(rows) - len(found))]  # the file has been changed since it was read


def _by_place(rows: FileRows[Any]) -> Iterator[tuple[Context, str, list[Json]]]:
    for context in rows._contexts:
        for line, group in groupby(rows.shape.records(context.file, context.settings.encoding), lambda pair: pair[0]):
            yield context, context.place(line), [record for _, record in group if isinstance(record, dict)]


def _gives(record: Json, row: Any, rows: FileRows[Any], context: Context) -> bool:
    with suppress(RowError):
        parsed = parse_record(deepcopy(record), rows.shape, context)
        return bool(rows.shape.build(parsed.value, parsed.aside, row.place, context) == row)
    return False


def _without(record: Json, read: set[str], mapping: dict[str, str]) -> Json:
    """A column with one of our names is the user's own if another is mapped to that name."""
    names = set(map(column_name, record))
    mapped = {ours: theirs for ours, theirs in mapping.items() if theirs.partition(".")[0] in names or theirs in names}
    used = {mapped.get(ours, ours) for ours in read}
    own = {name: value for name, value in record.items() if column_name(name) not in used}
    return dict(json.loads(json.dumps(own, default=str), parse_constant=lambda _: None))
