"""A file of which any part can be checked against one hash, without reading the rest.

Its content comes first. Then come the SHA-256 of each block of that, those of each block of these, and so on until one
block holds them all. The hash of that block stands for the whole.
"""

import functools
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

from sealrun.errors import InputError
from sealrun.settings import Section

_BLOCK, _DIGEST = 8192, 32


class Root(Section):
    sha256: str
    sections: dict[str, list[int]]
    """Where each part of the content starts and stops."""

    def size(self, section: str) -> int:
        start, stop = self.sections[section]
        return stop - start


class TreeWriter:
    def __init__(self, file: BinaryIO) -> None:
        """`file` is empty, and open for reading too."""
        self._file, self._sections = file, dict[str, list[int]]()

    def add(self, section: str, parts: Iterable[Any]) -> int:
        """Takes any buffers, and gives their bytes."""
        start = self._file.tell()
        self._file.writelines(parts)
        self._sections[section] = [start, self._file.tell()]
        return self._file.tell() - start

    def finish(self) -> Root:
        for level in _levels(self._file.tell()):
            self._file.flush()
            blocks = (
                os.pread(self._file.fileno(), len(level[at : at + _BLOCK]), level.start + at) for at in _starts(level)
            )
            digests = b"".join(hashlib.sha256(block).digest() for block in blocks)
            if len(digests) > _DIGEST:
                self._file.write(digests)
        return Root(sha256=digests.hex(), sections=self._sections)


class TreeFile:
    """It holds no file open, since a run may read from more of them than it may open."""

    def __init__(self, path: Path, root: Root) -> None:
        self.path, self.root = path, root
        self._levels = _levels(max(stop for _, stop in root.sections.values()))

    def read(self, section: str, start: int = 0, stop: int | None = None) -> bytes:
        """As a slice of the section."""
        wanted = range(*self.root.sections[section])[start:stop]
        first, skipped = divmod(wanted.start, _BLOCK)
        data = b"".join(_block(self, 0, number) for number in range(first, -(-wanted.stop // _BLOCK)))
        return data[skipped : skipped + len(wanted)]

    def check(self) -> None:
        for number in range(len(_starts(self._levels[0]))):
            self.checked_block(0, number)

    def checked_block(self, level: int, number: int) -> bytes:
        span = self._levels[level][number * _BLOCK : (number + 1) * _BLOCK]
        if level + 1 == len(self._levels):
            digest = bytes.fromhex(self.root.sha256)
        else:
            above, at = divmod(number * _DIGEST, _BLOCK)
            digest = _block(self, level + 1, above)[at : at + _DIGEST]
        if hashlib.sha256(block := read_span(self.path, span.start, len(span))).digest() != digest:
            raise changed(self.path)
        return block


_block = functools.lru_cache(maxsize=1024)(TreeFile.checked_block)


def read_span(path: Path, start: int, length: int) -> bytes:
    try:
        with path.open("rb", buffering=0) as file:
            return os.pread(file.fileno(), length, start)
    except OSError as error:
        raise missing(path, error) from error


def changed(path: Path) -> InputError:
    return InputError(
        f"{path} has changed since its manifest was made.\n"
        "Put the earlier file back, or make a new manifest and train into a new output_dir."
    )


def missing(path: Path, error: OSError) -> InputError:
    return InputError(f"{path}, which a manifest needs: {error.strerror}.\nKeep a manifest and its shards together.")


def _levels(size: int) -> list[range]:
    levels = [range(size)]
    while len(last := levels[-1]) > _BLOCK:
        levels.append(range(last.stop, last.stop + len(_starts(last)) * _DIGEST))
    return levels


def _starts(level: range) -> range:
    return range(0, len(level) or 1, _BLOCK)
