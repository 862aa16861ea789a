"""The cache file that holds a dataset's parsed rows, and finds any of them in two reads.

Its parts, in order: the rows as JSON, one fixed-size entry for each, a summary as JSON, the summary's
length, and the SHA-256 of all that.
"""

import hashlib
import json
import os
import struct
import weakref
import zlib
from collections.abc import Iterator
from io import BufferedRandom
from pathlib import Path
from typing import NamedTuple

from sealrun.errors import SealrunError
from sealrun.storage import Json

FORMAT = 1
_ENTRY = struct.Struct("<QIIIQQQ")
_END = struct.Struct("<Q32s")
_PIECE = 1 << 20


class Entry(NamedTuple):
    offset: int
    length: int
    checksum: int
    file: int
    line: int
    key: int
    prompt: int


class IndexWriter:
    def __init__(self, file: BufferedRandom) -> None:
        self._file, self._entries = file, bytearray()
        self._offset = self.rows = 0

    def add(self, data: bytes, file: int, line: int, key: int, prompt: int) -> None:
        self._entries += _ENTRY.pack(self._offset, len(data), zlib.crc32(data), file, line, key, prompt)
        self._offset += self._file.write(data)
        self.rows += 1

    def entry(self, number: int) -> Entry:
        return Entry(*_ENTRY.unpack_from(self._entries, number * _ENTRY.size))

    def finish(self, summary: Json) -> None:
        text = json.dumps(summary | {"format": FORMAT, "rows": self.rows, "entries": self._offset}).encode()
        self._file.writelines([self._entries, text])
        self._file.seek(0)
        self._file.write(_END.pack(len(text), hashlib.file_digest(self._file, "sha256").digest()))


class Index:
    """Holds its file open, so the cache may be emptied under a live run. Threads and forks can share it."""

    def __init__(self, path: Path) -> None:
        """Raises OSError or ValueError unless the file is whole."""
        self._path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        size = os.fstat(self._descriptor).st_size - _END.size
        if size < 0:
            raise ValueError(f"{path} is cut short")
        length, expected = _END.unpack(self._read(size, _END.size))
        digest = hashlib.sha256()
        for start in range(0, size, _PIECE):
            digest.update(self._read(start, min(_PIECE, size - start)))
        if digest.digest() != expected or length > size:
            raise ValueError(f"{path} is damaged")
        self.summary: Json = json.loads(self._read(size - length, length))
        self.rows: int = self.summary["rows"]

    def read(self, number: int) -> tuple[Entry, bytes]:
        packed = self._read(self.summary["entries"] + number * _ENTRY.size, _ENTRY.size)
        if len(packed) == _ENTRY.size:
            entry = Entry(*_ENTRY.unpack(packed))
            if 0 < entry.length <= self.summary["entries"] - entry.offset:
                data = self._read(entry.offset, entry.length)
                if zlib.crc32(data) == entry.checksum:
                    return entry, data
        raise SealrunError(f"The cached rows in {self._path} were damaged while in use. Run the command again.")

    def column(self, name: str) -> Iterator[int]:
        """One field of every entry."""
        field, step = Entry._fields.index(name), _PIECE // _ENTRY.size
        for first in range(0, self.rows, step):
            count = min(step, self.rows - first)
            packed = self._read(self.summary["entries"] + first * _ENTRY.size, count * _ENTRY.size)
            yield from [entry[field] for entry in _ENTRY.iter_unpack(packed)]

    def _read(self, offset: int, length: int) -> bytes:
        return os.pread(self._descriptor, length, offset)
