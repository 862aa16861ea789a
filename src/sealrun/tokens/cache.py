"""A dataset's tokens, made once, kept on disk by content, and checked as they are read."""

import math
import struct
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sealrun.data.dataset import Dataset
from sealrun.data.manifest import Manifest
from sealrun.data.mixture import locate_in, spans_of
from sealrun.data.problems import Problems
from sealrun.data.rows import Row
from sealrun.errors import InputError
from sealrun.runs.interfaces import Team
from sealrun.storage import Json, hash_value
from sealrun.tokens.checked import CheckedFile, writing
from sealrun.tokens.overlong import AtLeast, Limit, Overlong
from sealrun.tokens.rendering import Renderer
from sealrun.tokens.sequences import Sequence
from sealrun.tokens.sharing import ALONE, built_together, slices
from sealrun.tokens.usage import Usage

DOUBTED = "shards_with_unreadable_calls"
_USUAL_ROOM = 128
"""Every limit first tries the tokens that were made for this one, so that a new limit seldom means tokenising again."""


class TokenizedRows:
    """`[i]` gives row i's sequences. A dropped row has none, and keeps its place.

    A row in the file `tokens` is, for each sequence: its two lengths, its ids, its trained indexes.
    """

    def __init__(self, read: Callable[[int], bytes], signed: np.ndarray, usage: Usage) -> None:
        self.read = read
        self.unread = signed < 0
        """The rows that were too long to read to their end. They have no tokens, and their length is a lower bound."""
        self.uncut = np.abs(signed)
        """The length of each row's longest sequence."""
        self.lengths = self.uncut.copy()
        """The same after any cut. A dropped row keeps its own."""
        self.cuts: dict[int, int] = {}
        """How many tokens each cut row has lost."""
        self._cut_at = self._room = math.inf
        self.usage = usage
        self.notes: list[str] = []

    @property
    def overlong(self) -> np.ndarray:
        """The numbers of the dropped rows."""
        return np.flatnonzero(self.lengths > self._room)

    @property
    def dropped(self) -> int:
        return len(self.overlong)

    def __len__(self) -> int:
        return len(self.uncut)

    def __getitem__(self, index: int) -> list[Sequence]:
        index = range(len(self))[index]
        if index in self.cuts:
            return [cut for whole in self._stored(index) if (cut := whole.cut(self._cut_at)).ids]
        return [] if self.lengths[index] > self._room else self._stored(index)

    def cut(self, numbers: Iterable[int], room: float) -> None:
        self._cut_at = room
        for number in numbers:
            whole = self._stored(number)
            left = [len(sequence.cut(room).ids) for sequence in whole]
            self.lengths[number] = max(left)
            self.cuts[number] = sum(len(ids) for ids, _ in whole) - sum(left)

    def drop_past(self, room: float) -> None:
        self._room = room

    def cuttable(self, room: float, *, scored: bool = False) -> set[int]:
        """The overlong rows that keep a target when they are cut. A `scored` row must keep its last prompt whole."""

        def needed(sequences: list[Sequence]) -> float:
            starts = [sequence.trained[0] for sequence in sequences if sequence.trained]
            return sequences[-1].last_prompt if scored and starts else min(starts, default=math.inf)

        return {number for number in self.longer_than(room) if needed(self._stored(number)) < room}

    def _stored(self, index: int) -> list[Sequence]:
        values = array("i", self.read(index)).tolist()
        sequences, start = [], 0
        while start < len(values):
            middle = start + 2 + values[start]
            end = middle + values[start + 1]
            sequences.append(Sequence(values[start + 2 : middle], values[middle:end]))
            start = end
        return sequences

    def longer_than(self, room: float) -> dict[int, int]:
        """Those rows' lengths, by row number."""
        numbers = np.flatnonzero(self.uncut > room).tolist()
        return {number: (AtLeast if self.unread[number] else int)(self.uncut[number]) for number in numbers}


def tokenized(
    rows: Dataset[Row],
    renderer: Renderer,
    limit: Limit,
    *,
    enforce: bool = True,
    scored: bool = False,
    team: Team = ALONE,
) -> TokenizedRows:
    """Each row's targets or, if `limit` keeps room for a completion, its prompt alone. A prompt is never cut.

    Without `enforce`, overlong rows are neither refused nor dropped. `scored` rows are also asked for an answer.
    """
    prompts, room = bool(limit.reserve), limit.room
    to_cut = [span for own, span in limit.by_source(rows) if own.policy == "truncate" and not prompts]
    tokens = _tokenized(rows, renderer, prompts, _USUAL_ROOM, team)
    if any(tokens.unread[span.start : span.stop].any() for span in to_cut):  # its start is needed, and its length
        tokens = _tokenized(rows, renderer, prompts, math.inf, team)
    elif (tokens.lengths[tokens.unread] <= limit.whole).any():
        tokens = _tokenized(rows, renderer, prompts, limit.whole, team)
    cuttable = tokens.cuttable(room, scored=scored)
    tokens.cut((number for number in sorted(cuttable) if any(number in span for span in to_cut)), room)
    if enforce:
        replace(limit, cuttable=cuttable).dropped_of(rows, tokens.longer_than(room))
        tokens.drop_past(room)
    for manifest in filter(None, (part.sealed for part in rows.parts)):
        tokens.notes += manifest.notes_if_stale(manifest_key(renderer, prompts))
    return tokens


class Converted(NamedTuple):
    """The tokens of some rows."""

    stored: list[bytes]
    lengths: list[int]
    """Negative for a row that was not read to its end."""
    facts: Json
    """Their notes, and the usage of added tokens."""
    problems: list[tuple[str, str]]


def convert(rows: Dataset[Row], renderer: Renderer, prompts: bool, measured: float, numbers: range) -> Converted:
    """A huge row is read only until it is past `measured`."""
    found, usage = Converted([], [], {}, []), Usage(set(), set())
    for row in map(rows.__getitem__, numbers):
        try:
            sequences = [Sequence(renderer.prompt(row, measured), [])] if prompts else renderer.sequences(row, measured)
            length = max((len(sequence.ids) for sequence in sequences), default=0)
        except Overlong as overlong:
            sequences, length = [], -overlong.length
        except InputError as error:
            found.problems.append((row.place, str(error)))
            continue
        values = array("i", [n for ids, trained in sequences for n in (len(ids), len(trained), *ids, *trained)])
        found.stored.append(values.tobytes())
        found.lengths.append(length)
        for ids, trained in sequences:
            usage.add(ids, map(ids.__getitem__, trained))
    found.facts.update(notes=list(renderer.row_notes), **usage.to_json(renderer.tokenizer.added_tokens_decoder))
    return found


def collected(parts: Iterable[Converted], facts: Json) -> Iterator[tuple[bytes, int]]:
    """Each row's tokens and length. At the end it refuses the bad rows, and `facts` has those of all the parts."""
    problems = Problems()
    for part in parts:
        for place, problem in part.problems:
            problems.add(place, problem)
        for name, values in part.facts.items():
            both = list(dict.fromkeys([*facts.get(name, ()), *values]))
            facts[name] = both if name == "notes" else sorted(both)
        yield from zip(part.stored, part.lengths, strict=True)
    problems.refuse()


def manifest_key(renderer: Renderer, prompts: bool) -> str:
    return hash_value(["conversations", prompts, renderer.sha256])


def unchecked_prompts(rows: Dataset[Row], renderer: Renderer, tokens: TokenizedRows) -> Iterator[Row]:
    """The kept rows, but for those of a manifest that found all their expected calls readable under this template."""
    dropped = set(tokens.overlong.tolist())
    for part, span in zip(rows.parts, rows.spans, strict=True):
        facts = part.manifest and part.manifest.measured(manifest_key(renderer, True))
        if not facts or facts.get(DOUBTED, 1):
            yield from (rows[number] for number in span if number not in dropped)


def _tokenized(rows: Dataset[Row], renderer: Renderer, prompts: bool, measured: float, team: Team) -> TokenizedRows:
    if rows.sealed and (facts := rows.sealed.measured(manifest_key(renderer, prompts))):
        return _with_facts(partial(_of_manifest, rows.sealed), rows.sealed.lengths(), facts, renderer)
    if rows.parts[0] is rows or not any(part.sealed for part in rows.parts):
        return _cached(rows, renderer, prompts, measured, team)
    parts = [_tokenized(part, renderer, prompts, measured, team) for part in rows.parts]
    spans = spans_of(list(map(len, parts)))

    def read(row: int) -> bytes:
        part, own = locate_in(spans, row)
        return parts[part].read(own)

    signed = np.concatenate([np.where(part.unread, -part.uncut, part.uncut) for part in parts])
    return TokenizedRows(read, signed, Usage.of_all(part.usage for part in parts))


def _of_manifest(manifest: Manifest, row: int) -> bytes:
    shard, own = manifest.locate(row)
    index = manifest.index(shard)
    return index.read("tokens", *struct.unpack("<2q", index.read("token_ends", 8 * own, 8 * own + 16)))


def _with_facts(read: Callable[[int], bytes], signed: np.ndarray, facts: Json, renderer: Renderer) -> TokenizedRows:
    renderer.row_notes += [note for note in facts["notes"] if note not in renderer.row_notes]
    return TokenizedRows(read, signed, Usage.from_json(facts))


def _cached(rows: Dataset[Row], renderer: Renderer, prompts: bool, measured: float, team: Team) -> TokenizedRows:
    key = hash_value([prompts, str(measured), rows.sha256, renderer.sha256, renderer.screens])
    jobs, work = partial(slices, len(rows), team), partial(convert, rows, renderer, prompts, measured)
    folder, index, mend = built_together(team, "tokens", key, jobs, work, partial(_write, key))

    def file(name: str) -> CheckedFile:
        return CheckedFile(folder / name, key + name, lambda: mend() / name)

    def read(row: int) -> bytes:
        return tokens.read(int(ends[row - 1]) if row else 0, int(ends[row]))

    tokens, ends = file("tokens"), np.frombuffer(file("ends").read(), np.int64)
    return _with_facts(read, np.frombuffer(file("lengths").read(), np.int64), index["facts"], renderer)


def _write(key: str, folder: Path, parts: Iterable[Converted]) -> Json:
    ends, lengths, written = array("q"), array("q"), 0
    facts: Json = {"notes": [], "read": [], "written": []}
    with writing(folder / "tokens", key + "tokens") as file:
        for stored, length in collected(parts, facts):
            file.write(stored)
            ends.append(written := written + len(stored))
            lengths.append(length)
    for name, numbers in (("ends", ends), ("lengths", lengths)):
        with writing(folder / name, key + name) as file:
            file.write(numbers)
    return facts
