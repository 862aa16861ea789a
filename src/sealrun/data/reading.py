"""The seam between files and kinds of row: a `Shape` checks one record and says what to keep of it."""

import codecs
import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, NamedTuple, Self, TypeVar

from sealrun.data.columns import Remarks, column_mapping, renamed
from sealrun.data.readers import file_format, read_records
from sealrun.data.records import Records, RowError, kind_of, quoted
from sealrun.data.settings import DataSettings, Source
from sealrun.data.sources import find_files, short_names
from sealrun.data.tools import Toolbox, load_tools
from sealrun.errors import InputError
from sealrun.storage import Json, hash_value

R = TypeVar("R")


@dataclass(frozen=True)
class Context:
    """What a record is read with."""

    settings: DataSettings
    toolbox: Toolbox | None
    """The tools of `data.tools`."""
    mapping: dict[str, str]
    """`data.columns`, with both sides spelled as `column_name` does."""
    file: Path
    name: str
    unit: str = "line"

    def place(self, number: int) -> str:
        return f"{self.name}, {self.unit} {number}"

    def described(self, shape: "Shape[Any]") -> Json:
        """All that decides which rows a file gives, by the keys that set it."""
        data = self.settings.model_dump(include={"system", "duplicates"}) | {"columns": self.mapping}
        data["encoding"] = codecs.lookup(self.settings.encoding).name
        data["tools"] = self.toolbox and hash_value(json.dumps(self.toolbox.tools))
        return shape.described | {"row switches": shape.trains} | {f"data.{key}": value for key, value in data.items()}


class Parsed(NamedTuple):
    value: Any
    """JSON that defines the row. The dataset's hash covers it."""
    key: int | None = None
    """Rows with the same 64-bit key are repeats. None for rows that may repeat freely."""
    prompt: int | None = None
    """Held-out rows are compared with training rows by this, or else by `key`."""
    aside: Any = None
    """JSON that is kept but not hashed, such as a path."""
    uses_tools: bool = False
    remarks: Remarks = ()
    no_floats: bool = False
    """A promise that `value` holds none, which makes it quicker to store."""
    seconds: float = 0.0
    """Of its audio."""


class Shape(ABC, Generic[R]):
    name: str
    """Part of the cache's key, so it must tell apart all shapes that parse differently."""
    columns: tuple[str, ...]
    """The names that `data.columns` may map."""
    keyed_by = "prompt"
    """What two rows with one key have in common."""
    reads_other_files = False
    """Whether `parse` looks at other files (audio), in which case each opening asks `is_current` of every row."""
    trains = True
    """Whether a column can switch a whole row off. In held-out rows, `train: false` only says what they are."""

    @property
    def described(self) -> Json:
        """As `name`, for a message about what differs."""
        return {"kind of row": self.name}

    def without_switches(self) -> Self:
        shape = copy(self)
        shape.trains = False
        return shape

    def records(self, file: Path, encoding: str) -> Records:
        return read_records(file, encoding)

    @abstractmethod
    def parse(self, record: Json, context: Context) -> Parsed:
        """Raises RowError. `record` is this call's to change; it has our column names, and no nulls."""

    @abstractmethod
    def build(self, value: Any, aside: Any, place: str, context: Context) -> R:
        """The row for what `parse` kept."""

    def portable(self, aside: Any, folder: Path) -> Any:
        """As `build` can take it when `folder`, which holds the file of rows, has moved."""
        return aside

    def is_current(self, aside: Any) -> bool:
        """Whether the other files that a cached row was parsed from are still as they were."""
        return False


@dataclass(frozen=True)
class Refusal:
    place: str
    reason: str
    record: Any = None
    """None if it could not even be read."""


def read_rows(source: Source, settings: DataSettings, shape: Shape[R]) -> Iterator[R | Refusal]:
    """Each row, or why it is refused, with no cache and no check for repeats."""
    for context in contexts(find_files(source)[0], settings, shape):
        for number, record in shape.records(context.file, settings.encoding):
            place = context.place(number)
            try:
                parsed = parse_record(record, shape, context)
            except RowError as error:
                yield Refusal(place, str(error), None if error is record else record)
            else:
                yield shape.build(parsed.value, parsed.aside, place, context)


def contexts(paths: list[Path], settings: DataSettings, shape: Shape[Any]) -> list[Context]:
    common = without_file(settings, shape)
    return [
        replace(common, file=path, name=name, unit="row" if file_format(path) == "parquet" else "line")
        for path, name in zip(paths, short_names(paths), strict=True)
    ]


def without_file(settings: DataSettings, shape: Shape[Any]) -> Context:
    try:
        "".encode(settings.encoding)
    except (LookupError, ValueError):
        raise InputError(
            f'data.encoding: there is no text encoding {quoted(settings.encoding)}. Use one like "utf-8" or "cp1252".'
        ) from None
    toolbox = Toolbox(load_tools(settings.tools)) if settings.tools else None
    return Context(settings, toolbox, column_mapping(settings.columns, shape.columns), Path(), "")


def parse_record(record: Any, shape: Shape[Any], context: Context) -> Parsed:
    if not isinstance(record, dict):
        if isinstance(record, RowError):
            raise record
        raise RowError(f'the row is {kind_of(record)}. Write an object, such as {{"{shape.columns[0]}": ...}}.')
    columns, remarks = renamed(record, context.mapping)
    parsed = shape.parse(columns, context)
    return parsed._replace(remarks=remarks + parsed.remarks) if remarks else parsed
