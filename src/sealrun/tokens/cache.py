"""A dataset's tokens, made once, kept on disk by content, and checked as they are read."""

import math
from array import array
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from sealrun.data.dataset import Dataset
from sealrun.data.problems import Problems
from sealrun.data.rows import Row
from sealrun.errors import InputError
from sealrun.plans.cache import cached
from sealrun.storage import Json, hash_value
from sealrun.tokens.checked import CheckedFile, writing
from sealrun.tokens.overlong import AtLeast, Limit, Overlong
from sealrun.tokens.rendering import Renderer
from sealrun.tokens.sequences import Sequence
from sealrun.tokens.usage import Usage

_USUAL_ROOM = 128
"""Every limit first tries the tokens that were made for this one, so that a new limit seldom means tokenising again."""


class TokenizedRows:
    """`[i]` gives row i's sequences. A dropped row has none, and keeps its place.

    A row in the file `tokens` is, for each sequence: its two lengths, its ids, its trained indexes.
    """

    def __init__(self, file: Callable[[str], CheckedFile], usage: Usage) -> None:
        self._tokens = file("tokens")
        self._ends = np.frombuffer(file("ends").read(), np.int64)
        signed = np.frombuffer(file("lengths").read(), np.int64)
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

    @property
    def overlong(self) -> np.ndarray:
        """The numbers of the dropped rows."""
        return np.flatnonzero(self.lengths > self._room)

    @property
    def dropped(self) -> int:
        return len(self.overlong)

    def __len__(self) -> int:
        return len(self._ends)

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
        stored = self._tokens.read(int(self._ends[index - 1]) if index else 0, int(self._ends[index]))
        values = array("i", stored).tolist()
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
    rows: Dataset[Row], renderer: Renderer, limit: Limit, *, enforce: bool = True, scored: bool = False
) -> TokenizedRows:
    """Each row's targets or, if `limit` keeps room for a completion, its prompt alone. A prompt is never cut.

    Without `enforce`, overlong rows are neither refused nor dropped. `scored` rows are also asked for an answer.
    """
    prompts, room = bool(limit.reserve), limit.room
    to_cut = [span for own, span in limit.by_source(rows) if own.policy == "truncate" and not prompts]
    tokens = _tokenized(rows, renderer, prompts, _USUAL_ROOM)
    if any(tokens.unread[span.start : span.stop].any() for span in to_cut):  # its start is needed, and its length
        tokens = _tokenized(rows, renderer, prompts, math.inf)
    elif (tokens.lengths[tokens.unread] <= limit.whole).any():
        tokens = _tokenized(rows, renderer, prompts, limit.whole)
    cuttable = tokens.cuttable(room, scored=scored)
    tokens.cut((number for number in sorted(cuttable) if any(number in span for span in to_cut)), room)
    if enforce:
        replace(limit, cuttable=cuttable).dropped_of(rows, tokens.longer_than(room))
        tokens.drop_past(room)
    return tokens


def _tokenized(rows: Dataset[Row], renderer: Renderer, prompts: bool, measured: float) -> TokenizedRows:
    """A huge row is read only until it is past `measured`."""

    def convert(row: Row) -> list[Sequence]:
        return [Sequence(renderer.prompt(row, measured), [])] if prompts else renderer.sequences(row, measured)

    key = hash_value([prompts, str(measured), rows.sha256, renderer.sha256, renderer.screens])
    entry = partial(cached, "tokens", [key], partial(_write, key=key, rows=rows, renderer=renderer, convert=convert))
    folder, index = entry()

    def file(name: str) -> CheckedFile:
        return CheckedFile(folder / name, key + name, lambda: entry()[0] / name)

    renderer.row_notes += [note for note in index["facts"]["notes"] if note not in renderer.row_notes]
    return TokenizedRows(file, Usage.from_json(index["facts"]))


def _write(
    folder: Path, key: str, rows: Dataset[Row], renderer: Renderer, convert: Callable[[Row], list[Sequence]]
) -> Json:
    ends, lengths = array("q"), array("q")
    problems, written, usage = Problems(), 0, Usage(set(), set())
    with writing(folder / "tokens", key + "tokens") as file:
        for row in rows:
            try:
                sequences = convert(row)
                length = max((len(sequence.ids) for sequence in sequences), default=0)
            except Overlong as overlong:
                sequences, length = [], -overlong.length
            except InputError as error:
                problems.add(row.place, error)
                continue
            values = array("i", [n for ids, trained in sequences for n in (len(ids), len(trained), *ids, *trained)])
            file.write(values)
            for ids, trained in sequences:
                usage.add(ids, map(ids.__getitem__, trained))
            written += len(values) * values.itemsize
            ends.append(written)
            lengths.append(length)
    problems.refuse()
    for name, numbers in (("ends", ends), ("lengths", lengths)):
        with writing(folder / name, key + name) as file:
            file.write(numbers)
    return {"notes": renderer.row_notes, **usage.to_json(renderer.tokenizer.added_tokens_decoder)}
