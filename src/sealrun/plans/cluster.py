"""The recipe's `checkpoint` and `slurm` sections. Neither is part of a plan's id."""

import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, PlainSerializer, ValidationInfo, field_validator, model_validator

from sealrun.addresses import LEFT_OUT, shown
from sealrun.settings import Count, Positive, Section, Text, beside_document

MOST_WORKERS = "SEALRUN_MOST_WORKERS"
"""Tells a job with a range of nodes how many workers it may get. A sweep's frozen plans cannot."""
_MOST_NODES = 2**16


def _url_or_folder(value: str, info: ValidationInfo) -> str:
    if "://" not in value and not value.endswith(LEFT_OUT):
        if re.match(r"(?![/.~])([^/]*@|[^/]*:.*@|.*\?.*=)", value):
            raise ValueError("this is neither an address nor plainly a folder. Begin it with s3://, gs:// or ./")
        return beside_document(value, info)
    if re.match(r"\w+://[^/]*:[^/]*@", value):
        raise ValueError("the address holds a password. Give it in the environment.")
    return value.rstrip("/")


def _one_line(value: str) -> str:
    if not value.isprintable():
        raise ValueError("it holds a line break or another control character. Remove it.")
    return value


Remote = Annotated[Text, AfterValidator(_url_or_folder), PlainSerializer(shown)]
"""Whole only in memory: whatever is made of a recipe, such as plan.json, gets the harmless parts."""
Line = Annotated[Text, AfterValidator(_one_line)]


class CheckpointSettings(Section):
    every_steps: Count | None = None
    every_seconds: Positive | None = 600.0
    keep: Annotated[int, Field(ge=0)] = 3
    """0 leaves no checkpoint behind in a finished run, except those between stages."""
    save_model: bool = True
    remote: Remote | None = Field(default=None, repr=False)


class SlurmSettings(Section):
    nodes: int | str = 1
    """A count, or a range such as "2-8"."""
    gpus_per_node: Count | None = None
    time: Text | None = None
    partition: Line | None = None
    account: Line | None = None
    options: list[Line] = []

    @field_validator("nodes", mode="before")
    @classmethod
    def _is_a_count_or_a_range(cls, value: Any) -> int | str:
        text = "-".join(map(repr, value)) if isinstance(value, list) else str(value)
        match = re.fullmatch(r"([0-9]{1,9})(?: *- *([0-9]{1,9}))?", text)
        fewest, most = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
        if not 1 <= fewest <= most <= _MOST_NODES:
            raise ValueError("give a count of nodes, such as 4, or the fewest and the most, such as 2-8.")
        return most if fewest == most else f"{fewest}-{most}"

    @field_validator("time", mode="before")
    @classmethod
    def _is_a_time_limit(cls, value: Any) -> Any:
        value = str(value) if type(value) is int else value
        if isinstance(value, str) and not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", value, re.ASCII):
            raise ValueError('Slurm takes minutes, "hours:minutes:seconds" or "days-hours". Write it as "4:00:00".')
        return value

    @field_validator("options")
    @classmethod
    def _are_long_options(cls, options: list[str]) -> list[str]:
        for option in options:
            if not re.fullmatch(r"--[a-z][a-z-]*(=.+)?", option):
                raise ValueError(f'"{option}" is not one long sbatch option. Write each as --name or --name=value.')
        return options

    @model_validator(mode="after")
    def _leaves_the_range_open(self) -> Self:
        for option in self.options if self.is_range else []:
            if option.startswith(("--ntasks", "--nodes=", "--gpus=")):
                raise ValueError(
                    f'"{option}" would tie the job to one count of nodes, and slurm.nodes is a range. Remove it.'
                )
        return self

    @property
    def is_range(self) -> bool:
        return isinstance(self.nodes, str)

    @property
    def node_counts(self) -> range:
        ends = str(self.nodes).split("-")
        return range(int(ends[0]), int(ends[-1]) + 1)

    @property
    def workers_per_node(self) -> int:
        return self.gpus_per_node or 1

    @property
    def workers(self) -> int:
        """The most that the job may get."""
        return self.node_counts[-1] * self.workers_per_node

    @property
    def worker_counts(self) -> list[int]:
        return [nodes * self.workers_per_node for nodes in self.node_counts]
