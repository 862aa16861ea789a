"""Several datasets as one. Its rows are numbered source after source; `order.py` says how they are interleaved."""

import glob
import math
import os
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import Any

from sealrun.data.dataset import Dataset
from sealrun.data.reading import R
from sealrun.data.settings import MixedSource
from sealrun.storage import hash_value


@dataclass(frozen=True, eq=False)
class Mixture(Dataset[R]):
    key: str
    """Where the recipe has it, such as "stages.1.dataset"."""
    sources: list[MixedSource]
    datasets: list[Dataset[R]]

    @classmethod
    def of(cls, key: str, sources: list[MixedSource], datasets: list[Dataset[R]]) -> "Mixture[R]":
        notes = [note for rows in datasets for note in rows.notes]
        found_in = Counter(prompt for rows in datasets if not rows.manifest for prompt in set(rows.prompt_keys()))
        if shared := sum(count > 1 for count in found_in.values()):
            notes.append(f"Prompts or texts that are in more than one source of {key}, and stay in each: {shared:,}.")
        if datasets[1:] and any(rows.manifest for rows in datasets):
            notes.append(f"Rows that a manifest of {key} shares with its other sources are not looked for.")
        files = {file: digest for rows in datasets for file, digest in rows.files.items()}
        uses_tools, repeats = any(rows.uses_tools for rows in datasets), sum(rows.repeats for rows in datasets)
        return cls(_hash(datasets), files, notes, uses_tools, repeats, key, sources, datasets)

    @property
    def parts(self) -> list[Dataset[R]]:
        return self.datasets

    @cached_property
    def spans(self) -> list[range]:
        return spans_of([len(rows) for rows in self.datasets])

    @property
    def is_all_in_its_files(self) -> bool:
        return all(rows.is_all_in_its_files for rows in self.datasets)

    @property
    def seconds(self) -> float:
        return math.fsum(rows.seconds for rows in self.datasets)

    def first_with(self, prompts: Collection[int]) -> dict[int, int]:
        last_first = zip(self.datasets[::-1], self.spans[::-1], strict=True)
        return {key: span[row] for rows, span in last_first for key, row in rows.first_with(prompts).items()}

    def __len__(self) -> int:
        return self.spans[-1].stop

    def __getitem__(self, number: int) -> R:
        source, own = locate_in(self.spans, range(len(self))[number])
        return self.datasets[source][own]

    def select(self, numbers: Sequence[int]) -> "Mixture[R]":
        datasets = []
        for rows, span in zip(self.datasets, self.spans, strict=True):
            own = numbers[bisect_left(numbers, span.start) : bisect_left(numbers, span.stop)]
            datasets.append(rows.select([number - span.start for number in own]))
        return replace(self, sha256=_hash(datasets), datasets=datasets)

    def without_weights(self) -> "Mixture[R]":
        return replace(self, sources=[source.model_copy(update={"weight": None}) for source in self.sources])

    def repeat_keys(self) -> Iterator[int]:
        return chain.from_iterable(rows.repeat_keys() for rows in self.datasets)

    def prompt_keys(self) -> Iterator[int]:
        return chain.from_iterable(rows.prompt_keys() for rows in self.datasets)


def spans_of(sizes: Sequence[int]) -> list[range]:
    return [range(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


def locate_in(spans: Sequence[range], number: int) -> tuple[int, int]:
    """Which of the spans holds `number`, and its place there."""
    source = bisect_right(spans, number, key=lambda span: span.stop)
    return source, number - spans[source].start


def shares_of(sources: list[MixedSource]) -> list[Fraction] | None:
    """Exact, so that 7 and 3 mean just what 0.7 and 0.3 do. None without weights."""
    weights = [Fraction(str(source.weight)) for source in sources if source.weight is not None]
    return [weight / sum(weights) for weight in weights] or None


def labelled(sources: list[MixedSource]) -> list[tuple[str, str]]:
    """Each source's name, and what goes before the names of its files to tell them from another source's."""
    listed = [[source.path] if isinstance(source.path, str) else source.path or [] for source in sources]
    folders = [Path(path).parent for paths in listed for path in paths]
    root = os.path.commonpath(folders) if folders else ""
    ends = [Path(path).name for paths in listed for path in paths]
    ends_tell = len(set(ends)) == len(ends) and not any(map(glob.has_magic, ends))
    found = []
    for source, paths in zip(sources, listed, strict=True):
        names = [Path(path).name if ends_tell else os.path.relpath(path, root) for path in paths]
        folder = source.hub or os.path.commonpath([Path(name).parent for name in names])
        found.append((source.hub or ", ".join(names), folder and f"{folder}/"))
    return found


def _hash(datasets: list[Dataset[Any]]) -> str:
    return hash_value(["mixture", [rows.sha256 for rows in datasets]])
