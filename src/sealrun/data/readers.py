"""Reads the records of one file, a few at a time, whatever its format."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import TextIO

from sealrun.data.records import MAX_DEPTH, MAX_ROW_CHARACTERS, TOO_DEEP, Records, RowError, TooLong, parse_json, quoted
from sealrun.data.tables import table_records
from sealrun.errors import InputError

_PIECE = 1 << 18
_UP_TO_AN_OBJECT = re.compile(r'(?s).[^{]*+(?:\{(?!\s*+(?:"|\Z))[^{]*+)*+')
"""It cuts a string only at its end, which matters since ijson scans a cut string again from its start."""
_SPREAD = re.compile(r"\[|\{\s*\n")
_GZIP = b"\x1f\x8b"
_LAST_COMMA = re.compile(r",\s*+\]\s*+\Z")
_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content|from)["']\s*:""")
_LEVELS = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}
_FORMATS = {"parquet": "parquet", "csv": "csv", "tsv": "tsv", "tab": "tsv", "txt": "txt", "md": "txt"}
_OTHER_FORMATS = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "a spreadsheet or a zip archive. Save the rows as CSV or JSON Lines",
    (b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh9"): "compressed with zstd, xz or bzip2. Unpack it, or use gzip",
    (b"ARROW1", b"\xff\xff\xff\xff"): "an Arrow file. Save it with Dataset.to_parquet or Dataset.to_json",
    (b"version https://git-lfs",): "a Git LFS pointer, not the data. Run `git lfs pull`",
}


def file_format(path: Path) -> str:
    """One of "parquet", "csv", "tsv", "txt" and "json", which is also what any other name is read as."""
    start = _first_bytes(path)
    for magic, remedy in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise InputError(f"{path} is {remedy}.")
    suffix = path.name.lower().removesuffix(".gz").rpartition(".")[2]
    return "parquet" if start.startswith(b"PAR1") else _FORMATS.get(suffix, "json")


def read_records(path: Path, encoding: str) -> Records:
    if (kind := file_format(path)) == "parquet":
        from sealrun.data.parquet import parquet_records

        yield from parquet_records(path)
        return
    with open_text(path, encoding) as file:
        if kind in ("csv", "tsv"):
            yield from _table(file, "\t" if kind == "tsv" else ",")
            return
        start = file.read(_PIECE).lstrip()
        file.seek(0)
        if start[:1] not in "{[" and "json" not in "".join(path.suffixes).lower():
            raise InputError(
                f'{path} holds no JSON rows. If it is plain text, end its name with ".txt" and use method "pretrain". '
                'If it is a table, end its name with ".csv" or ".tsv".'
            )
        yield from _spread_json(file, start[0] == "[") if _SPREAD.match(start) else _json_lines(file)


def is_json_lines(path: Path, encoding: str) -> bool:
    """Whether each record is a line of the file's own bytes, in UTF-8."""
    if file_format(path) != "json" or codecs.lookup(encoding).name != "utf-8" or _first_bytes(path).startswith(_GZIP):
        return False
    with open_text(path, encoding) as file:
        return not _SPREAD.match(file.read(_PIECE).lstrip())


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """The text of a file, which may be gzipped, with "\\n" for every line ending. `encoding` is data.encoding."""
    codec = "utf-8-sig" if codecs.lookup(encoding or "utf-8").name == "utf-8" else encoding
    opener = gzip.open if _first_bytes(path).startswith(_GZIP) else open
    remedy = "Save the file as UTF-8" + (', or set data.encoding, as to "cp1252" or "utf-16"' if encoding else "")
    with opener(path, "rb") as raw, io.TextIOWrapper(raw, codec) as file:
        try:
            yield file
        except UnicodeDecodeError as error:
            end = raw.tell() - len(error.object) + error.start
            raw.seek(0)
            line = 1 + sum(raw.read(min(_PIECE, end - at)).count(b"\n") for at in range(0, end, _PIECE))
            problem = f"the byte 0x{error.object[error.start]:02X} is not {encoding or 'UTF-8'} text"
            raise InputError(f"{path}, line {line}: {problem}. {remedy}.") from error
        except UnicodeError as error:
            raise InputError(f"{path} is not {encoding} text ({error}). {remedy}.") from error
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"{path} is a damaged gzip file ({error}). Copy or compress it again.") from error


def _first_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(32)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from error


def _table(file: TextIO, usual_delimiter: str) -> Records:
    for line, record in table_records(file, usual_delimiter, MAX_ROW_CHARACTERS):
        try:
            for name, cell in record.items() if isinstance(record, dict) else ():
                if _MESSAGES.match(cell):
                    record[name] = parse_json(cell, f"column {quoted(name)}")
        except RowError as error:
            record = error
        if not isinstance(record, list):
            yield line, record


def _json_lines(file: TextIO) -> Records:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 2), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS + 1:
            yield number, TooLong(MAX_ROW_CHARACTERS)
            while line and line[-1] != "\n":
                line = file.readline(_PIECE)
        elif line := line.rstrip():
            yield number, _parsed(line)


def _spread_json(file: TextIO, is_array: bool) -> Records:
    """ijson finds where each row ends. It keeps no line numbers and no spellings, so parse_json then reads the row."""
    import ijson

    events = ijson.sendable_list()
    parser = ijson.basic_parse_coro(events, multiple_values=not is_array)
    pieces = chain.from_iterable(map(_UP_TO_AN_OBJECT.findall, iter(lambda: file.read(_PIECE), "")))
    row, line, depth = "", 1, 0
    for piece in chain(pieces, [""]):
        try:
            parser.send(_LAST_COMMA.sub("]", piece).encode("ascii", "replace")) if piece else parser.close()
        except (ijson.JSONError, ValueError, ArithmeticError) as error:
            cause = quoted(" ".join(str(error).partition("(right here)")[0].split()), 200)
            problem = f"the JSON from here on cannot be read: {cause}. Correct it, or copy the whole file again."
            yield line + row.count("\n"), RowError(problem)
            return
        if not row:
            rest = (piece.replace("[", " ", 1) if is_array and not depth else piece).lstrip(", \t\n")
            line, piece = line + piece.count("\n", 0, len(piece) - len(rest)), rest
        row += piece
        for event, _ in events:
            depth += _LEVELS.get(event, 0)
        events.clear()
        if row[:1] not in "{]":
            yield line, RowError(f"{quoted(row, 20)} is no object. Write each row as one, with its columns as keys.")
            return
        if len(row) > MAX_ROW_CHARACTERS or depth > MAX_DEPTH + 1:
            yield line, RowError(TOO_DEEP) if depth > MAX_DEPTH else TooLong(MAX_ROW_CHARACTERS)
            return
        if depth <= (1 if is_array else 0):
            if text := row.rstrip("], \t\n"):
                yield line, _parsed(text)
            row, line = "", line + row.count("\n")


def _parsed(text: str) -> object:
    try:
        return parse_json(text)
    except RowError as error:
        return error
