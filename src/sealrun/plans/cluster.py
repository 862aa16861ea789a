"""The recipe's `checkpoint` and `slurm` sections. Neither is part of a plan's id."""

from typing import Annotated

from pydantic import Field

from sealrun.settings import Count, Positive, Section, Text


class CheckpointSettings(Section):
    every_steps: Count | None = None
    every_seconds: Positive | None = 600.0
    keep: Annotated[int, Field(ge=0)] = 3
    """0 leaves no checkpoint behind in a finished run."""
    save_model: bool = True
    remote: Text | None = None


class SlurmSettings(Section):
    nodes: Count = 1
    gpus_per_node: Count | None = None
    time: Text | None = None
    partition: Text | None = None
    account: Text | None = None
    options: list[Text] = []
