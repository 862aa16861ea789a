"""Opens a dataset: every row checked and hashed, then read from a cache on demand."""

import functools
import inspect
import json
import math
from abc import ABC, abstractmethod
from array import array
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, Self

from sealrun.cache import open_or_build
from sealrun.data.columns import UNUSED, lacking
from sealrun.data.index import ROWS_FILE, Entry, Index
from sealrun.data.manifest import SUMMARY, Manifest
from sealrun.data.readers import file_format
from sealrun.data.reading import Context, R, Shape, contexts, without_file
from sealrun.data.scan import Scan, note
from sealrun.data.settings import DataSettings, Source
from sealrun.data.sources import find_files, manifest_folder
from sealrun.errors import InputError
from sealrun.storage import Json, hash_file, hash_value


@dataclass(frozen=True, eq=False)
class Dataset(ABC, Generic[R]):
    sha256: str
    """Of the rows as parsed, so the same for any path, format or encoding."""
    files: dict[str, str]
    """The SHA-256 of each file's bytes, the tools file's too, by absolute path."""
    notes: list[str]
    uses_tools: bool
    repeats: int
    """How many rows of the files repeat an earlier prompt."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, number: int) -> R: ...

    def __iter__(self) -> Iterator[R]:
        return map(self.__getitem__, range(len(self)))

    @property
    def parts(self) -> "list[Dataset[R]]":
        """The rows of each source. Only a mixture has several."""
        return [self]

    @property
    def spans(self) -> list[range]:
        """The numbers of each part's rows."""
        return [range(len(self))]

    @property
    def manifest(self) -> Manifest | None:
        """The one that it is, or is some rows of."""
        return None

    @property
    def sealed(self) -> Manifest | None:
        """The manifest, if it is all the rows of one."""
        return self.manifest if self.manifest and len(self) == self.manifest.summary.rows else None

    @property
    def is_checked(self) -> bool:
        """Whether its rows passed their method's checks when a manifest was made, so that planning need read none."""
        return self.manifest is not None

    @property
    def seconds(self) -> float:
        """Of its audio."""
        return 0.0

    @property
    @abstractmethod
    def is_all_in_its_files(self) -> bool: ...

    @abstractmethod
    def select(self, numbers: Sequence[int]) -> "Dataset[R]":
        """Some of the rows, by rising numbers, as a dataset with a hash of its own."""

    def read_by_user(self) -> Self:
        """For a user's function, which may read any column, so that unused ones need no note."""
        return self

    @abstractmethod
    def repeat_keys(self) -> Iterator[int]:
        """A number for each row, equal for rows that repeat one another."""

    @abstractmethod
    def prompt_keys(self) -> Iterator[int]:
        """A number for each row, equal for rows that ask the same."""

    def first_with(self, prompts: Collection[int]) -> dict[int, int]:
        """The number of the first row that has each of these `prompt_keys`, if any does."""
        if self.sealed:
            return self.sealed.first_with(prompts)
        found: dict[int, int] = {}
        for number, key in enumerate(self.prompt_keys()):
            if key in prompts:
                found.setdefault(key, number)
        return found


@dataclass(frozen=True, eq=False)
class FileRows(Dataset[R]):
    """The rows of one source."""

    source: Source
    scanned: Json = field(repr=False)
    """What `Scan` found. A manifest has its own record."""
    _index: Index | Manifest = field(repr=False)
    shape: Shape[R] = field(repr=False)
    _readers: list[Context] = field(repr=False)
    """One for each file, or one for a whole manifest."""
    _numbers: Sequence[int] = field(repr=False)
    _of_all_rows: dict[str, str] = field(repr=False)
    """The notes that hold for every row of the files, by their headings."""

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, number: int) -> R:
        if isinstance(self._index, Manifest):
            return self._index.row(self._numbers[number], self.shape, self.context)
        entry, value, aside = _stored(self._index, self._numbers[number])
        context = self._readers[entry.file]
        return self.shape.build(json.loads(value), aside, context.place(entry.line), context)

    def stored(self) -> Iterator[tuple[Entry, bytes, Any]]:
        """Each row's entry, its value as JSON, and what was kept aside."""
        assert isinstance(self._index, Index)
        return map(functools.partial(_stored, self._index), self._numbers)

    @property
    def context(self) -> Context:
        """That of the first file."""
        return self._readers[0]

    @property
    def _contexts(self) -> list[Context]:
        """One for each file or shard."""
        manifest = self.manifest
        return [manifest.context_of(shard, self.context) for shard in manifest.shards] if manifest else self._readers

    @property
    def manifest(self) -> Manifest | None:
        return self._index if isinstance(self._index, Manifest) else None

    @property
    def seconds(self) -> float:
        return self.sealed.summary.hours * 3600 if self.sealed else math.fsum(self._column("seconds"))

    def select(self, numbers: Sequence[int]) -> Self:
        chosen = array("Q", map(self._numbers.__getitem__, numbers))
        return replace(self, sha256=hash_value([self.sha256, list(numbers)]), _numbers=chosen)

    @property
    def is_all_in_its_files(self) -> bool:
        return not self.shape.reads_other_files

    def read_by_user(self) -> Self:
        """A column with a name of ours was rather meant for the model."""
        ours = tuple(f'{UNUSED} "{name}"' for name in self.shape.columns)
        notes = [each for each in self.notes if not each.startswith(UNUSED) or each.startswith(ours)]
        return replace(self, notes=notes)

    def repeat_keys(self) -> Iterator[int]:
        return self._column("key")

    def prompt_keys(self) -> Iterator[int]:
        return self._column("prompt")

    def _column(self, name: str) -> Iterator[Any]:
        return map(self._index.column(name).__getitem__, self._numbers)


def open_source(source: Source, settings: DataSettings, shape: Shape[R], label: str = "") -> Dataset[R]:
    """A recipe's source. Of a manifest, it reads no row."""
    if folder := manifest_folder(source):
        return _of_manifest(folder, replace(without_file(settings, shape), name=label), shape)
    return open_dataset(source, settings, shape, label)


def open_dataset(source: Source, settings: DataSettings, shape: Shape[R], label: str = "") -> Dataset[R]:
    """`label` goes before the files' names in messages. A manifest stands for its shards, as any kind of row."""
    paths, source = find_files(source)
    watched = [*paths, *([Path(settings.tools).absolute()] if settings.tools else [])]
    states = {path: _state(path) for path in watched}
    if manifest := manifest_folder(source):
        Manifest(Path(manifest)).require_hashes({str(path): state[-1] for path, state in states.items()})
    readers = [replace(context, name=label + context.name) for context in contexts(paths, settings, shape)]

    def write(folder: Path) -> Json:
        try:
            with (folder / ROWS_FILE).open("wb") as file:
                return Scan(readers, shape, file).run()
        finally:  # also after a refusal: a file that is still being written explains a bad row best
            if changed := next((path for path in watched if _state(path) != states[path]), None):
                raise InputError(f"{changed} changed while it was being read. Wait until it is written, and try again.")

    identity = [
        _code_hash(inspect.getfile(type(shape))),
        [shape.name, shape.trains],
        settings.model_dump(include={"columns", "system", "encoding", "duplicates"}),
        [[states[path][-1], file_format(path)] for path in paths],
        repr(readers[0].toolbox and readers[0].toolbox.tools),
        [str(path.parent) for path in paths] if shape.reads_other_files else None,
    ]
    folder, entry = open_or_build("rows", identity, write, functools.partial(_is_current, shape))
    summary, hashes = entry["facts"], {str(path): state[-1] for path, state in states.items()}
    notes = [
        note(heading, count, readers[file].place(line), detail)
        for heading, count, file, line, detail in summary["remarks"]
    ]
    facts = summary["sha256"], hashes, notes, summary["uses_tools"], summary["repeats"], source, summary
    common = {
        remark[0]: notes[place] for place, remark in enumerate(summary["remarks"]) if remark[1] == summary["rows"]
    }
    return FileRows(*facts, Index(folder, summary), shape, readers, range(summary["rows"]), common)


def _of_manifest(source: str, context: Context, shape: Shape[R]) -> FileRows[R]:
    manifest, tools = Manifest(Path(source)), context.settings.tools
    manifest.require_read_with(context.described(shape))
    summary, notes = manifest.summary, manifest.notes(context.name)
    files = {
        str(path): _state(path)[-1]
        for path in [manifest.folder / SUMMARY, *([Path(tools).absolute()] if tools else [])]
    }
    facts = summary.sha256, files, list(notes.values()), summary.uses_tools, summary.repeats, source
    common = {remark[0]: notes[remark[0]] for remark in summary.remarks if remark[-1]}
    return FileRows(*facts, {}, manifest, shape, [context], range(summary.rows), common)


def _stored(index: Index, number: int) -> tuple[Entry, bytes, Any]:
    entry, data = index.read(number)
    value, _, aside = data.partition(b"\n")
    return entry, value, json.loads(aside) if aside else None


def require_mapped(datasets: Sequence[Dataset[Any]], only: str = "") -> None:
    """Refuses a name in `data.columns` that none of `datasets` has, since their own column would take its place."""
    parts = [part for rows in datasets for part in rows.parts if isinstance(part, FileRows)]
    for ours, theirs in dict.fromkeys(pair for rows in parts for pair in rows.context.mapping.items()):
        mapped = [rows for rows in parts if rows.context.mapping.get(ours) == theirs]
        if only in ("", ours) and all(notes := [rows._of_all_rows.get(lacking(ours, theirs)) for rows in mapped]):
            raise InputError(f"{notes[0]}\nThat is every row. Correct data.columns.{ours}, or remove it.")


def _state(path: Path) -> tuple[int, int, str]:
    """The time tells of a change that was undone; the hash, of one too quick for the clock."""
    try:
        status = path.stat()
        return status.st_size, status.st_mtime_ns, hash_file(path)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from error


def _is_current(shape: Shape[Any], folder: Path, summary: Json) -> bool:
    if not shape.reads_other_files or not summary["has_asides"]:
        return True
    index = Index(folder, summary)
    return all(shape.is_current(_stored(index, number)[2]) for number in range(index.rows))


@functools.cache
def _code_hash(shape_file: str) -> list[str]:
    """Rows that other code parsed are not reused."""
    return [hash_file(path) for path in [*sorted(Path(__file__).parent.glob("*.py")), Path(shape_file)]]
