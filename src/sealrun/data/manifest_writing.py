"""Writes a manifest: the index of each shard by itself, and then what takes all of them."""

import hashlib
import json
import math
import os
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sealrun.data.dataset import FileRows
from sealrun.data.hashtree import TreeWriter
from sealrun.data.manifest import PLACE, SHARD_LIST, SHARDS, SUMMARY, TABLES, UNPACKED, Shard, Summary, row_digest
from sealrun.data.problems import Problems
from sealrun.data.readers import is_json_lines
from sealrun.data.scan import repeated_rows, repeats_that_of
from sealrun.errors import InputError
from sealrun.storage import Json, hash_file, hash_value, write_json

Measure = Callable[[FileRows[Any], TreeWriter], tuple[Json, Sequence[int]]]
"""Checks rows against the model, and may add sections to their index. It gives facts, and each row's length or none.

Over the shards, facts that are whole numbers are added up, lists are joined, and all others must be the same.
"""
_FIELDS = np.dtype([("", "V12"), ("line", "<u4"), ("key", "<u8"), ("prompt", "<u8"), ("seconds", "<f8"), ("_", "V16")])


@dataclass(frozen=True)
class Indexed:
    """What the whole needs to know of a shard."""

    shard: Shard
    rows_sha256: str
    scanned: Json
    settings: Json
    keyed_by: str
    measured: Json
    lengths: np.ndarray
    lines: np.ndarray
    keys: np.ndarray
    prompts: np.ndarray

    def place(self, line: int) -> str:
        return f"{self.shard.name}, {self.shard.unit} {line}"


def index_shard(rows: FileRows[Any], changed_ns: int, folder: Path, target: Path, measure: Measure | None) -> Indexed:
    """`rows` are those of one file. `folder` is where the manifest will be, and `target` where to write the index."""
    context, shape, places = rows.context, rows.shape, bytearray()
    path = context.file
    ends, digests = _lines(path, rows.files[str(path)]) if is_json_lines(path, context.settings.encoding) else ([], b"")

    def unpacked() -> Iterator[bytes]:
        """The rows that cannot be read from their line: it is packed, or parsing it would read other files."""
        offset = 0
        for entry, value, aside in rows.stored():
            where = ends[entry.line - 1 : entry.line + 1]
            if where and not aside:
                span, digest = (where[0], where[1] - where[0]), digests[16 * (entry.line - 1) : 16 * entry.line]
            else:
                yield (data := b"[%b,%b]" % (value, json.dumps(shape.portable(aside, path.parent)).encode()))
                span, digest, offset = (offset, len(data)), UNPACKED, offset + len(data)
            places.extend(PLACE.pack(*span, entry.line, entry.key, entry.prompt, entry.seconds, digest))

    with target.open("w+b") as file:
        writer = TreeWriter(file)
        writer.add("rows", unpacked())
        writer.add("places", [places])
        measured, lengths = measure(rows, writer) if measure else ({}, ())
        root = writer.finish()
    fields = np.frombuffer(places, _FIELDS)
    shard = Shard(
        path=os.path.relpath(path, folder),
        name=context.name,
        unit=context.unit,
        bytes=path.stat().st_size,
        changed_ns=changed_ns,
        sha256=rows.files[str(path)],
        rows=len(rows),
        hours=math.fsum(fields["seconds"]) / 3600,
        index=root,
    )
    columns = np.array(lengths, "<i4"), *(fields[name].copy() for name in ("line", "key", "prompt"))
    return Indexed(shard, rows.sha256, rows.scanned, context.described(shape), shape.keyed_by, measured, *columns)


def _lines(path: Path, sha256: str) -> tuple[Sequence[int], bytes]:
    """Where each line ends, after a 0, and their digests. Nothing, if the reader counts lines otherwise."""
    ends, digests, whole = array("Q", [0]), bytearray(), hashlib.sha256()
    with path.open("rb") as file:
        for line in file:
            if line.count(b"\r") > line.endswith(b"\r\n"):
                return [], b""
            whole.update(line)
            digests += row_digest(line)
            ends.append(ends[-1] + len(line))
    if whole.hexdigest() != sha256:
        raise InputError(f"{path} changed while it was being read. Wait until it is written, and try again.")
    return ends, bytes(digests)


def repeats_between(parts: list[Indexed]) -> list[np.ndarray]:
    """For each shard, the numbers of its first rows with a key that an earlier shard has. It may refuse them."""
    starts = np.cumsum([0, *(part.shard.rows for part in parts)])
    if not parts[0].scanned["keyed"]:
        return [np.array([], int) for _ in parts]
    keys, firsts = np.unique(np.concatenate([part.keys for part in parts]), return_index=True)
    found, problems = [], Problems()
    for part, start in zip(parts, starts, strict=False):
        own_keys, own = np.unique(part.keys, return_index=True)
        twins = firsts[np.searchsorted(keys, own_keys)]
        pairs = sorted(zip(own[twins < start].tolist(), twins[twins < start].tolist(), strict=True))
        found.append(np.array([row for row, _ in pairs], int))
        for row, twin in pairs if part.settings["data.duplicates"] == "error" else ():
            other = parts[number := int(np.searchsorted(starts, twin, "right")) - 1]
            first = other.place(other.lines[twin - starts[number]])
            problems.add(part.place(part.lines[row]), repeats_that_of(part.keyed_by, first))
    problems.refuse()
    return found


def write_manifest(folder: Path, parts: list[Indexed], repeated: list[tuple[str, int]], checks: list[str]) -> Summary:
    """`repeated` has the first place and the count of each shard's repeats of earlier shards."""
    prompts = np.concatenate([part.prompts for part in parts])
    lengths = np.concatenate([part.lengths for part in parts])
    order = np.argsort(prompts, kind="stable")
    with (folder / TABLES).open("w+b") as file:
        writer = TreeWriter(file)
        for name, table in {"prompts": prompts[order], "prompt_rows": order.astype("<u8"), "lengths": lengths}.items():
            writer.add(name, [table.data])
        tables = writer.finish()
    (folder / SHARDS).write_bytes(SHARD_LIST.dump_json([part.shard for part in parts], indent=1) + b"\n")
    settings, measured = parts[0].settings, _joined([part.measured for part in parts])
    summary = Summary(
        sha256=hash_value(["manifest", [part.rows_sha256 for part in parts]]),
        shards=len(parts),
        rows=len(prompts),
        hours=math.fsum(part.shard.hours for part in parts),
        repeats=sum(part.scanned["repeats"] for part in parts) + sum(count for _, count in repeated),
        keyed=parts[0].scanned["keyed"],
        uses_tools=any(part.scanned["uses_tools"] for part in parts),
        switched_off=any(part.scanned["switched_off"] for part in parts),
        settings=settings,
        checks=checks,
        measured=measured | ({"longest": int(lengths.max())} if len(lengths) else {}),
        remarks=_remarks(parts, repeated),
        shards_sha256=hash_file(folder / SHARDS),
        tables=tables,
    )
    stored = summary.model_dump(mode="json")
    write_json(folder / SUMMARY, stored | {"seal": hash_value(stored)})
    return summary


def _joined(facts: list[Json]) -> Json:
    whole = dict(facts[0])
    for name, first in whole.items():
        if isinstance(first, list):
            whole[name] = list(dict.fromkeys(value for each in facts for value in each[name]))
        elif isinstance(first, int):
            whole[name] = sum(each[name] for each in facts)
        elif any(each[name] != first for each in facts):
            raise InputError("The model's files changed while the manifest was being made. Make it again.")
    return whole


def _remarks(parts: list[Indexed], repeated: list[tuple[str, int]]) -> list[list[Any]]:
    each = [
        (heading, count, part.place(line), detail)
        for part in parts
        for heading, count, _, line, detail in part.scanned["remarks"]
    ]
    about = repeated_rows(parts[0].keyed_by, parts[0].settings["data.duplicates"])
    each += [(about, count, place, "") for place, count in repeated]
    found: dict[str, list[Any]] = {}
    for heading, count, place, detail in each:
        found.setdefault(heading, [heading, 0, place, detail])[1] += count
    rows = sum(part.scanned["rows"] for part in parts)
    return [[*remark, remark[1] == rows] for remark in found.values()]
