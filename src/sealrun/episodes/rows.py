"""Rows as an agent is shown them: with the schemas of the tools that it can call."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from sealrun.data.dataset import Dataset
from sealrun.data.mixture import Mixture
from sealrun.data.rows import Row
from sealrun.plans.inputs import Inputs
from sealrun.storage import Json, hash_value


@dataclass(frozen=True)
class Task(Row):
    number: int = 0
    """Among the rows of its dataset. It gives a held-out episode its seed, and its place in a log."""


@dataclass(frozen=True, eq=False)
class _Tasks(Dataset[Row]):
    rows: Dataset[Row]
    tools: list[Json]
    first: int

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, number: int) -> Row:
        own: Json = {"tools": self.tools or None, "number": self.first + number}
        return Task(**vars(self.rows[number]) | own)

    @property
    def is_all_in_its_files(self) -> bool:
        return self.rows.is_all_in_its_files

    def select(self, numbers: Sequence[int]) -> Dataset[Row]:
        return as_tasks(self.rows.select(numbers), self.tools, self.first)

    def repeat_keys(self) -> Iterator[int]:
        return self.rows.repeat_keys()

    def prompt_keys(self) -> Iterator[int]:
        return self.rows.prompt_keys()


def as_tasks(rows: Dataset[Row], tools: list[Json], first: int = 0) -> Dataset[Row]:
    """`tools` take the place of any that a row lists."""
    sha256 = hash_value([rows.sha256, repr(tools)])  # the order of their keys reaches the prompt
    if isinstance(rows, Mixture):
        parts = [as_tasks(part, tools, span.start) for part, span in zip(rows.parts, rows.spans, strict=True)]
        return replace(rows, sha256=sha256, uses_tools=True, datasets=parts)
    return _Tasks(sha256, rows.files, rows.notes, True, rows.repeats, rows, tools, first)


def with_tasks(inputs: Inputs, tools: list[Json]) -> Inputs:
    held_out = None if inputs.evaluation is None else as_tasks(inputs.evaluation, tools)
    return replace(inputs, stages=[as_tasks(rows, tools) for rows in inputs.stages], evaluation=held_out)
