"""The one pass that checks every row of a dataset, hashes it, and writes its index."""

import hashlib
import json
import zlib
from collections import Counter
from typing import Any, BinaryIO

from pydantic_core import to_json

from sealrun.data.columns import UNUSED, SwitchedOff
from sealrun.data.index import ENTRY, Entry
from sealrun.data.problems import Problems
from sealrun.data.prompts import short_hash
from sealrun.data.reading import Context, Parsed, Shape, parse_record
from sealrun.data.records import Doubtful, RowError, TooLong
from sealrun.errors import InputError
from sealrun.storage import Json, hash_value

_MOST_NOTES = 40
_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False, allow_nan=False, separators=(",", ":")).encode


class NoRows(InputError):
    pass


def note(heading: str, count: int, place: str, detail: str) -> str:
    return f"{heading}: {count:,} (first at {place}{': ' if detail else ''}{detail})."


def repeated_rows(what: str, duplicates: str) -> str:
    return f"Rows with a repeated {what}, {'dropped' if duplicates == 'drop' else 'kept'}"


def repeats_that_of(what: str, place: str) -> str:
    return f'the {what} repeats that of {place}. Remove one of the two, or set data.duplicates to "drop" or "keep".'


class Scan:
    def __init__(self, contexts: list[Context], shape: Shape[Any], output: BinaryIO) -> None:
        self.contexts, self.shape, self.output = contexts, shape, output
        self.duplicates = contexts[0].settings.duplicates
        self.hash = hashlib.sha256()
        self.first_with_key: dict[int, int] = {}
        self.entries = bytearray()
        self.rows = self.offset = self.repeats = 0
        self.uses_tools = self.switched_off = self.has_asides = False
        self.remarks: Counter[str] = Counter()
        self.examples: dict[str, tuple[int, int, str]] = {}

    def run(self) -> Json:
        """The summary of the rows. It names files by number, since the cache outlives their paths."""
        problems = Problems()
        for file, context in enumerate(self.contexts):
            for line, record in self.shape.records(context.file, context.settings.encoding):
                try:
                    self._add(parse_record(record, self.shape, context), file, line)
                except SwitchedOff as heading:
                    self.switched_off = True
                    self._remark(str(heading), file, line, "")
                except RowError as error:
                    problems.add(context.place(line), error)
                    if isinstance(error, TooLong):
                        break  # it may go on for gigabytes
                if type(record) is Doubtful:
                    self._remark(record.doubt, file, line, "")
        problems.refuse()
        if not self.rows:
            names = ", ".join(str(context.file) for context in self.contexts[:5])
            causes = "".join(f" {heading}: {count:,}." for heading, count in self.remarks.items())
            raise NoRows(f"{names}: the dataset is empty.{causes} Add rows, or name another file.")
        self.output.write(self.entries)
        toolbox = self.contexts[0].toolbox
        return {
            "rows": self.rows,
            "entries": self.offset,
            "sha256": hash_value([self.hash.hexdigest(), json.dumps(toolbox.tools) if toolbox else None]),
            "repeats": self.repeats,
            "has_asides": self.has_asides,
            "keyed": bool(self.first_with_key),
            "switched_off": self.switched_off,
            "uses_tools": self.uses_tools,
            "remarks": [[heading, count, *self.examples[heading]] for heading, count in self.remarks.items()],
        }

    def _add(self, parsed: Parsed, file: int, line: int) -> None:
        value, key, prompt, aside, uses_tools, remarks, no_floats, seconds = parsed
        # pydantic writes the same bytes four times as fast, but its spelling of a float depends on its version.
        data = to_json(value) if no_floats else _stored(value)
        if key is None:
            key = short_hash(data)
        elif (first := self.first_with_key.setdefault(key, self.rows)) != self.rows:
            self.repeats += 1
            if self.duplicates == "error":
                entry = Entry(*ENTRY.unpack_from(self.entries, first * ENTRY.size))
                raise RowError(repeats_that_of(self.shape.keyed_by, self.contexts[entry.file].place(entry.line)))
            self._remark(repeated_rows(self.shape.keyed_by, self.duplicates), file, line, "")
            if self.duplicates == "drop":
                return
        stored = b"%b\n" % data
        self.hash.update(stored)
        if aside is not None:
            stored += _stored(aside)
        self.has_asides |= bool(aside)
        asked = key if prompt is None else prompt
        self.entries += ENTRY.pack(self.offset, len(stored), zlib.crc32(stored), file, line, key, asked, seconds)
        self.offset += self.output.write(stored)
        self.rows += 1
        self.uses_tools |= uses_tools
        for heading, detail in remarks:
            self._remark(heading, file, line, detail)

    def _remark(self, heading: str, file: int, line: int, detail: str) -> None:
        if len(self.remarks) >= _MOST_NOTES and heading.startswith(UNUSED) and heading not in self.remarks:
            heading = f"{UNUSED}s that are too many to name, once for each"
        self.remarks[heading] += 1
        self.examples.setdefault(heading, (file, line, detail))


def _stored(value: Any) -> bytes:
    """Not hash_value's spelling: the order of an object's keys reaches the tokens, so it must reach the hash."""
    try:
        return _encode(value).encode()
    except ValueError:
        raise RowError("the row holds an infinite number. Write it as a string, or leave it out.") from None
