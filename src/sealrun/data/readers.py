"""Reads the records of one file, a few at a time, whatever its format."""

import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from sealrun.data.records import MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LONG, Records, RowError, parse_json
from sealrun.data.tables import csv_records, parquet_records
from sealrun.errors import InputError

_PIECE = 1 << 18
_SPACE = re.compile(r"\s*")
_OTHER_FORMATS = {
    b"PK\x03\x04": "a spreadsheet or a zip archive. Save the rows as CSV or JSON Lines",
    b"\xd0\xcf\x11\xe0": "a spreadsheet. Save it as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or compress it with gzip",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or compress it with gzip",
    b"BZh9": "compressed with bzip2. Unpack it, or compress it with gzip",
    b"ARROW1": "an Arrow file. Save it with Dataset.to_parquet or Dataset.to_json",
    b"\xff\xff\xff\xff": "an Arrow file. Save it with Dataset.to_parquet or Dataset.to_json",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}


def file_format(path: Path) -> str:
    """One of "parquet", "csv", "tsv", "txt" and "json", which is also what any other name is read as."""
    start = _first_bytes(path)
    for magic, remedy in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise InputError(f"{path} is {remedy}.")
    suffix = path.name.lower().removesuffix(".gz").rpartition(".")[2]
    if start.startswith(b"PAR1") or suffix == "parquet":
        return "parquet"
    return {"csv": "csv", "tsv": "tsv", "txt": "txt", "md": "txt"}.get(suffix, "json")


def read_records(path: Path, encoding: str) -> Records:
    kind = file_format(path)
    if kind == "parquet":
        yield from parquet_records(path)
        return
    with open_text(path, encoding) as file:
        if kind in ("csv", "tsv"):
            yield from csv_records(_lines(file), "\t" if kind == "tsv" else ",")
        else:
            yield from _json_records(file, path)


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    """The text of a file, which may be gzipped, with no BOM and with every line ending as "\\n".

    A byte that cannot be decoded comes as a lone surrogate; see `records.undecodable`.
    """
    opener = gzip.open if _first_bytes(path).startswith(b"\x1f\x8b") else open
    try:
        with opener(path, "rb") as raw, io.TextIOWrapper(raw, encoding, "surrogateescape") as file:
            first = file.read(2)
            if "\0" in first or first in ("\udcff\udcfe", "\udcfe\udcff"):
                raise InputError(
                    f"{path}, line 1: this is not {encoding} text. Save the file as UTF-8, or name its encoding "
                    'in data.encoding, such as "utf-16".'
                )
            file.seek(0)
            file.read(1 if first.startswith("\ufeff") else 0)
            yield file
    except UnicodeError as error:
        raise InputError(f"{path} is not {encoding} text ({error}). Correct data.encoding.") from error
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}). Copy or compress it again.") from error


def _first_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(32)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from error


def _lines(file: TextIO) -> Iterator[str]:
    """A line past the limit is cut just after it, so that it is refused without being held whole."""
    while line := file.readline(MAX_ROW_CHARACTERS + 2):
        yield line
        while line and line[-1] != "\n":
            line = file.readline(_PIECE)


def _json_records(file: TextIO, path: Path) -> Records:
    skipped = 0
    while (first := file.read(1)).isspace():
        skipped += first == "\n"
    if first == "[":
        yield from _Values(file, skipped + 1, "").array()
        return
    if first != "{" and first and path.suffix.lower() == ".txt":
        raise InputError(f'{path} is plain text, which has no prompts or targets. It suits method "pretrain".')
    lines = _lines(file)
    start = first + next(lines, "")
    if start.strip() == "{":
        yield from _Values(file, skipped + 1, start).objects()
        return
    for number, line in enumerate(itertools.chain([start], lines), skipped + 1):
        if len(line) > MAX_ROW_CHARACTERS + 1:
            yield number, RowError(TOO_LONG)
        elif line := line.lstrip("\ufeff").rstrip():  # files joined with cat have a BOM at each seam
            yield number, _parsed(line)


def _parsed(text: str) -> object:
    try:
        return parse_json(text)
    except RowError as error:
        return error


class _Values:
    """Cuts JSON values that may span lines out of a file, holding little more than one at a time."""

    def __init__(self, file: TextIO, line: int, text: str) -> None:
        self.file, self.line, self.text, self.position = file, line, text, 0
        # Only finds where a value ends. parse_json then judges it, as it does a line.
        self.decoder = json.JSONDecoder(strict=False, parse_int=str)

    def array(self) -> Records:
        try:
            while self._next() != "]":
                yield self._value()
                if self._next() == ",":
                    self.position += 1
                elif self._next() != "]":
                    raise RowError('the JSON array needs "," or "]" here. Correct it, or copy the whole file again.')
            self.position += 1
            if self._next():
                raise RowError("text follows the JSON array. Write one array of objects, or one object on each line.")
        except RowError as error:
            yield self.line, error

    def objects(self) -> Records:
        try:
            while self._next():
                yield self._value()
        except RowError as error:
            yield self.line, error

    def _next(self) -> str:
        """Skips spaces, and shows the character after them: "" at the end of the file."""
        while True:
            space = _SPACE.match(self.text, self.position)
            self._take(space.end() if space else self.position)
            if self.position < len(self.text) or not self._read_more():
                return self.text[self.position : self.position + 1]

    def _value(self) -> tuple[int, object]:
        while True:
            try:
                _, end = self.decoder.raw_decode(self.text, self.position)
            except RecursionError:
                raise RowError(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if cut_short and len(self.text) - self.position > MAX_ROW_CHARACTERS:
                    raise RowError(TOO_LONG) from None
                if cut_short and self._read_more():
                    continue
                self._take(error.pos)
                raise RowError(
                    f"this is not valid JSON ({error.msg}), so the rest of the file was not read. Correct it."
                ) from None
            line, text = self.line, self._take(end)
            return line, RowError(TOO_LONG) if len(text) > MAX_ROW_CHARACTERS else _parsed(text)

    def _take(self, end: int) -> str:
        text, self.position = self.text[self.position : end], end
        self.line += text.count("\n")
        return text

    def _read_more(self) -> bool:
        if more := self.file.read(max(_PIECE, len(self.text) - self.position)):
            self.text, self.position = self.text[self.position :] + more, 0
        return bool(more)
