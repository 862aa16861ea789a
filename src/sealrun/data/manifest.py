"""Reads a manifest: a folder that says what some files of rows, its shards, hold. docs/manifests.md has the format."""

import hashlib
import json
import os
import struct
from array import array
from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from sealrun.cache import unwritable
from sealrun.data.hashtree import Root, TreeFile, changed, missing, read_span
from sealrun.data.reading import Context, R, Shape, parse_record
from sealrun.data.records import RowError, parse_json
from sealrun.data.scan import note
from sealrun.errors import InputError
from sealrun.settings import Section
from sealrun.storage import Json, cache_folder, hash_file, hash_value, read_json

if TYPE_CHECKING:  # planning seldom needs it, and must be quick
    import numpy as np

FORMAT = 1
SUMMARY, SHARDS, TABLES, INDEXES = "manifest.json", "shards.json", "tables", "indexes"
PLACE = struct.Struct("<QIIQQd16s")
UNPACKED = bytes(16)
"""In place of the digest of a row that lies in the index, as it was parsed."""


class Place(NamedTuple):
    """Where a row lies in its shard."""

    offset: int
    length: int
    line: int
    key: int
    prompt: int
    seconds: float
    digest: bytes


class Shard(Section):
    path: str
    """From the manifest's folder."""
    name: str
    unit: str
    bytes: int
    changed_ns: int
    """The ctime of the file that was hashed. Unlike its modification time, no copy or edit can keep that."""
    sha256: str
    rows: int
    hours: float
    index: Root


class Summary(Section):
    """All that planning reads, whose size does not depend on the rows."""

    format: int = FORMAT
    sha256: str
    """Of the rows as parsed, shard by shard."""
    shards: int
    rows: int
    hours: float
    repeats: int
    keyed: bool
    """Whether repeats were looked for."""
    uses_tools: bool
    switched_off: bool
    settings: Json
    """What the rows were read with."""
    checks: list[str]
    """The other settings that every row was checked for."""
    measured: Json
    """What the method's measurer found. Its "key" stands for all that this depended on, such as the tokenizer."""
    remarks: list[list[Any]]
    """Each a heading, a count, the first place, a detail, and whether it holds for every row."""
    shards_sha256: str
    tables: Root


SHARD_LIST = TypeAdapter(list[Shard])


def is_manifest(source: object) -> bool:
    return isinstance(source, str) and os.path.isfile(Path(source, SUMMARY))  # noqa: PTH113 (it never raises)


def reading_keys(source: object) -> Json:
    """If `source` is a manifest, the dotted keys with which its shards give the rows that it has."""
    made = Manifest(Path(str(source))).summary.settings if is_manifest(source) else {}
    keys = {key: made[key] for key in ("data.columns", "data.encoding") if made.get(key)}
    return keys | ({"data.duplicates": "drop"} if made.get("data.duplicates") == "drop" else {})


def row_digest(line: bytes) -> bytes:
    return hashlib.sha256(line).digest()[:16]


class Manifest:
    def __init__(self, folder: Path) -> None:
        self.folder, self._opened = folder.resolve(), dict[int, TreeFile]()
        self._starts_of: dict[str, list[int]] = {}
        stored = read_json(self.folder / SUMMARY, newest_format=FORMAT)
        try:
            is_whole = stored.pop("seal", None) == hash_value(stored)
            self.summary = Summary.model_validate(stored)
        except ValidationError:
            is_whole = False
        if not is_whole:
            raise InputError(
                f"{self.folder / SUMMARY} was edited, or `sealrun manifest` did not write it. Restore it, or make the "
                "manifest again."
            )
        self.tables = TreeFile(self.folder / TABLES, self.summary.tables)

    @cached_property
    def shards(self) -> list[Shard]:
        try:
            text = (self.folder / SHARDS).read_bytes()
        except OSError as error:
            raise missing(self.folder / SHARDS, error) from error
        if hashlib.sha256(text).hexdigest() != self.summary.shards_sha256:
            raise changed(self.folder / SHARDS)
        return SHARD_LIST.validate_json(text)

    def path_of(self, shard: Shard) -> Path:
        return _beside(self.folder, shard.path)

    def notes(self, label: str = "") -> dict[str, str]:
        """By their headings."""
        return {each[0]: note(each[0], each[1], label + each[2], each[3]) for each in self.summary.remarks}

    def require_read_with(self, settings: Json) -> None:
        """Refuses settings that would give other rows than those that were checked."""
        made = dict(self.summary.settings)
        if made["row switches"] and not self.summary.switched_off:
            made["row switches"] = settings["row switches"]
        if self.summary.keyed and not self.summary.repeats:
            made["data.duplicates"] = settings["data.duplicates"]
        keys = [key for key in made | settings if made.get(key) != settings.get(key)]
        self.refuse([f"{key}: {json.dumps(made.get(key))} then, {json.dumps(settings.get(key))} now" for key in keys])

    def refuse(self, differences: list[str]) -> None:
        if differences:
            raise InputError(
                "\n  ".join([f"The manifest {self.folder} was made with other settings:", *differences])
                + "\nPut those back, or make it again with this recipe (with --held-out, if it is to be evaluated on)."
            )

    def measured(self, key: str) -> Json | None:
        """What the measurer found, if that holds for `key`."""
        return self.summary.measured if self.summary.measured.get("key") == key else None

    def notes_if_stale(self, key: str) -> list[str]:
        message = (
            f"{self.folder} was made with another tokenizer or chat template, so its rows are all read and tokenised "
            "again. To spare a start that, make the manifest again with this recipe."
        )
        return [message] if self.summary.measured and not self.measured(key) else []

    def locate(self, row: int) -> tuple[int, int]:
        """A row's shard, and its number there."""
        starts = self._starts("places")
        shard = bisect_right(starts, row * PLACE.size) - 1
        return shard, row - starts[shard] // PLACE.size

    def index(self, shard: int) -> TreeFile:
        """The first use of a shard checks it."""
        if shard not in self._opened:
            self._check_shard(self.shards[shard], trusts_times=True)
            self._opened[shard] = self._index(shard)
        return self._opened[shard]

    def context_of(self, shard: Shard, common: Context) -> Context:
        """`common` has the settings, and as its name what goes before the shards' names."""
        return replace(common, file=self.path_of(shard), name=common.name + shard.name, unit=shard.unit)

    def row(self, number: int, shape: Shape[R], context: Context) -> R:
        shard, own = self.locate(number)
        index, context = self.index(shard), self.context_of(self.shards[shard], context)
        place = Place(*PLACE.unpack(index.read("places", own * PLACE.size, (own + 1) * PLACE.size)))
        if place.digest == UNPACKED:
            value, aside = json.loads(index.read("rows", place.offset, place.offset + place.length))
        else:
            if row_digest(line := read_span(context.file, place.offset, place.length)) != place.digest:
                raise changed(context.file)
            try:
                parsed = parse_record(parse_json(line.decode("utf-8-sig").rstrip()), shape, context)
            except RowError as error:  # another release made the manifest
                raise InputError(f"{context.place(place.line)}: {error}") from error
            value, aside = json.loads(json.dumps([parsed.value, parsed.aside]))  # as plain as any stored row
        return shape.build(value, aside, context.place(place.line), context)

    def column(self, name: str) -> Sequence[Any]:
        """One field of every row's place. It reads the indexes, and no shard."""
        field = Place._fields.index(name)
        values: array[Any] = array("d" if name == "seconds" else "Q")
        for shard in range(len(self.shards)):
            values.extend(place[field] for place in PLACE.iter_unpack(self._index(shard).read("places")))
        return values

    def read(self, section: str, start: int, stop: int) -> bytes:
        """As a slice of that section of all the shards' indexes, one after the other."""
        starts, parts = self._starts(section), []
        while start < min(stop, starts[-1]):
            shard = bisect_right(starts, start) - 1
            parts.append(self.index(shard).read(section, start - starts[shard], stop - starts[shard]))
            start += len(parts[-1])
        return b"".join(parts)

    def lengths(self) -> "np.ndarray":
        """Of each row, as it was measured."""
        import numpy as np

        return np.frombuffer(self.tables.read("lengths"), "<i4")

    def first_with(self, prompts: Collection[int]) -> dict[int, int]:
        """By a binary search, which touches too little of the table to be worth a check of its blocks."""
        import numpy as np

        def table(name: str) -> np.ndarray:
            return np.memmap(self.tables.path, "<u8", "r", self.tables.root.sections[name][0], (self.summary.rows,))

        try:
            keys, rows, wanted = table("prompts"), table("prompt_rows"), np.array(sorted(prompts), "<u8")
        except OSError as error:
            raise missing(self.tables.path, error) from error
        except ValueError:
            raise changed(self.tables.path) from None
        places = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
        found = keys[places] == wanted
        return dict(zip(wanted[found].tolist(), rows[places[found]].tolist(), strict=True))

    def check_all_of(self, shard: int) -> None:
        self._check_shard(self.shards[shard], trusts_times=False)
        self._index(shard).check()

    def with_other_files(self, shard: int) -> Iterator[tuple[Any, Json]]:
        """The value and the aside of each row that names a file."""
        index = self._index(shard)
        for place in map(Place._make, PLACE.iter_unpack(index.read("places"))):
            if place.digest == UNPACKED:
                value, aside = json.loads(index.read("rows", place.offset, place.offset + place.length))
                if aside:
                    yield value, aside

    def require_hashes(self, hashes: dict[str, str]) -> None:
        for shard in self.shards:
            if hashes[str(self.path_of(shard))] != shard.sha256:
                raise changed(self.path_of(shard))

    def _index(self, shard: int) -> TreeFile:
        return TreeFile(self.folder / INDEXES / str(shard), self.shards[shard].index)

    def _starts(self, section: str) -> list[int]:
        if section not in self._starts_of:
            self._starts_of[section] = list(accumulate((shard.index.size(section) for shard in self.shards), initial=0))
        return self._starts_of[section]

    def _check_shard(self, shard: Shard, *, trusts_times: bool) -> None:
        """Rows are checked one by one as they are read, since a shuffle sends every worker to every shard at once.

        So a whole shard is hashed again only if it was copied or written to, by one of the workers that share a cache.
        """
        from filelock import FileLock

        path = self.path_of(shard)
        try:
            status = path.stat()
        except OSError as error:
            raise missing(path, error) from error
        if status.st_size != shard.bytes:
            raise changed(path)
        if trusts_times and status.st_ctime_ns == shard.changed_ns:
            return
        with unwritable("shards"):
            passed = cache_folder("shards") / hash_value([shard.sha256, str(path), status.st_ctime_ns])
            with FileLock(passed.with_suffix(".lock")):
                if not (trusts_times and passed.exists()) and _hash(path) != shard.sha256:
                    raise changed(path)
                passed.touch()


@lru_cache(maxsize=4096)
def _beside(folder: Path, name: str) -> Path:
    return Path(os.path.normpath(folder / name))


def _hash(path: Path) -> str:
    try:
        return hash_file(path)
    except OSError as error:
        raise missing(path, error) from error
