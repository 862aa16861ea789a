"""The cached file of a dataset: its parsed rows, then a fixed-size entry for each. Any row is two reads away."""

import os
import struct
import weakref
import zlib
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sealrun.errors import SealrunError
from sealrun.storage import Json

ROWS_FILE = "rows"
ENTRY = struct.Struct("<QIIIQQQd")


class Entry(NamedTuple):
    offset: int
    length: int
    checksum: int
    file: int
    line: int
    key: int
    prompt: int
    seconds: float


class Index:
    """Holds its file open, so the cache may be emptied under a live run. Threads and forks can share it."""

    def __init__(self, folder: Path, summary: Json) -> None:
        self._folder, self._descriptor = folder, os.open(folder / ROWS_FILE, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self.rows, self._start = int(summary["rows"]), int(summary["entries"])

    def read(self, number: int) -> tuple[Entry, bytes]:
        packed = os.pread(self._descriptor, ENTRY.size, self._start + number * ENTRY.size)
        if len(packed) == ENTRY.size:
            entry = Entry(*ENTRY.unpack(packed))
            if 0 < entry.length <= self._start - entry.offset:
                data = os.pread(self._descriptor, entry.length, entry.offset)
                if zlib.crc32(data) == entry.checksum:
                    return entry, data
        raise SealrunError(f"The cached rows in {self._folder} were damaged while in use. Run the command again.")

    def column(self, name: str) -> Sequence[Any]:
        """One field of every entry."""
        field, step = Entry._fields.index(name), ENTRY.size << 14
        values: array[Any] = array("d" if name == "seconds" else "Q")
        for start in range(self._start, self._start + self.rows * ENTRY.size, step):
            values.extend(entry[field] for entry in ENTRY.iter_unpack(os.pread(self._descriptor, step, start)))
        return values
