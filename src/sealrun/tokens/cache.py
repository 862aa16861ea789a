"""A dataset's tokens, made once, kept on disk by content, and read through a memory map."""

from array import array
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from sealrun.data.dataset import Dataset
from sealrun.data.problems import SHOWN_PROBLEMS, Problems
from sealrun.data.rows import Row
from sealrun.errors import InputError
from sealrun.plans.cache import cached
from sealrun.storage import Json
from sealrun.tokens.rendering import Renderer
from sealrun.tokens.sequences import Sequence

_ARRAYS = {"tokens": np.int32, "ends": np.int64, "lengths": np.int64}
"""A row in `tokens` is, for each sequence: its two lengths, its ids, its trained indexes."""


class TokenizedRows:
    """`[i]` gives row i's sequences. A dropped row has none, and keeps its place."""

    def __init__(self, folder: Path, limit: int | None) -> None:
        self._tokens, self._ends, lengths = (np.memmap(folder / name, kind, "r") for name, kind in _ARRAYS.items())
        self.lengths = np.asarray(lengths)
        """Of each row's longest sequence, dropped or not."""
        self._limit = limit
        self.overlong = np.flatnonzero(self.lengths > limit) if limit is not None else np.empty(0, np.int64)
        self.dropped = len(self.overlong)

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, index: int) -> list[Sequence]:
        index = range(len(self))[index]
        if self._limit is not None and self.lengths[index] > self._limit:
            return []
        values = self._tokens[self._ends[index - 1] if index else 0 : self._ends[index]].tolist()
        sequences, start = [], 0
        while start < len(values):
            middle = start + 2 + values[start]
            end = middle + values[start + 1]
            sequences.append(Sequence(values[start + 2 : middle], values[middle:end]))
            start = end
        return sequences


def tokenized(
    rows: Dataset[Row], renderer: Renderer, *, max_length: int | None, overlong: str, context: int | None = None
) -> TokenizedRows:
    """`context` is the model's, past which an error does not advise raising `max_length`."""
    tokens = _cached(rows, renderer, "targets", renderer.sequences, max_length)
    _apply_policy(rows, tokens, overlong, max_length, 0, context)
    return tokens


def prompted(
    rows: Dataset[Row],
    renderer: Renderer,
    *,
    max_length: int | None,
    reserve: int,
    overlong: str,
    context: int | None = None,
) -> TokenizedRows:
    """Each row's prompt alone, with room for a completion of `reserve` tokens."""
    limit = None if max_length is None else max_length - reserve
    tokens = _cached(rows, renderer, "prompts", lambda row: [Sequence(renderer.prompt(row), [])], limit)
    _apply_policy(rows, tokens, overlong, max_length, reserve, context)
    return tokens


def overlong_remedy(needed: int, context: int | None, *, some_fit: bool) -> str:
    if context is None or needed <= context:
        remedy = f"Raise training.max_length to {needed:,}"
    else:
        remedy = f"Shorten what does not fit in the model's context of {context:,} tokens"
    return f'{remedy}, or set data.overlong to "drop".' if some_fit else f"{remedy}: as it is, no row fits."


def _apply_policy(
    rows: Dataset[Row], tokens: TokenizedRows, policy: str, max_length: int | None, reserve: int, context: int | None
) -> None:
    some_fit = tokens.dropped < len(tokens)
    if not tokens.dropped or (policy == "drop" and some_fit):
        return
    first, *others = (rows[int(index)].place for index in tokens.overlong[:SHOWN_PROBLEMS])
    length = int(tokens.lengths[tokens.overlong[0]])
    problem = f"the {'prompt' if reserve else 'row'} is {length:,} tokens long"
    problem += f", its completion may take {reserve:,} more" * bool(reserve)
    problem += f", and training.max_length is {max_length:,}"
    if others:
        shown = [place.removeprefix(first.rstrip("0123456789")) for place in others]
        shown += ["…"] * (tokens.dropped > SHOWN_PROBLEMS)
        problem += f" ({tokens.dropped - 1:,} more row{'s' * (len(others) > 1)} too: {', '.join(shown)})"
    remedy = overlong_remedy(int(tokens.lengths.max()) + reserve, context, some_fit=some_fit)
    raise InputError(f"{first}: {problem}.\n{remedy}")


def _cached(
    rows: Dataset[Row], renderer: Renderer, kind: str, convert: Callable[[Row], list[Sequence]], limit: int | None
) -> TokenizedRows:
    write = partial(_write, rows=rows, renderer=renderer, convert=convert)
    folder, index = cached("tokens", [kind, rows.sha256, renderer.sha256], write)
    renderer.row_notes += [note for note in index["facts"]["notes"] if note not in renderer.row_notes]
    return TokenizedRows(folder, limit)


def _write(folder: Path, rows: Dataset[Row], renderer: Renderer, convert: Callable[[Row], list[Sequence]]) -> Json:
    ends, lengths = array("q"), array("q")
    problems, written = Problems(), 0
    with (folder / "tokens").open("wb") as file:
        for row in rows:
            try:
                sequences = convert(row)
            except InputError as error:
                problems.add(row.place, error)
                continue
            values = array("i", [n for ids, trained in sequences for n in (len(ids), len(trained), *ids, *trained)])
            file.write(values)
            written += len(values)
            ends.append(written)
            lengths.append(max((len(sequence.ids) for sequence in sequences), default=0))
        file.write(array("i", [0]))  # an empty file cannot be mapped
    problems.refuse()
    (folder / "ends").write_bytes(ends)
    (folder / "lengths").write_bytes(lengths)
    return {"notes": renderer.row_notes}
