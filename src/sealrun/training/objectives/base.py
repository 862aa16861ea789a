"""What the loop asks of an objective."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor, nn

from sealrun.plans.inputs import Inputs
from sealrun.plans.plan import Plan
from sealrun.runs.interfaces import Choices, Notify
from sealrun.storage import Json
from sealrun.training.rules import SynchronousAdamW
from sealrun.training.workers import Workers


@dataclass(frozen=True)
class Setting:
    plan: Plan
    inputs: Inputs
    workers: Workers
    choices: Choices | None
    notify: Notify


@dataclass(frozen=True)
class Outcome:
    """Of the whole update, so the same on every worker."""

    loss: float
    tokens: int
    """As the rows hold them, before any sharing."""
    metrics: Json = field(default_factory=dict)
    logs: dict[str, list[Json]] = field(default_factory=dict)


class Objective(ABC):
    """Every worker makes every call."""

    module: nn.Module
    """Holds all that is trained, on the worker's device."""

    def __init__(self, setting: Setting) -> None:
        self.plan, self.recipe, self.inputs = setting.plan, setting.plan.recipe, setting.inputs
        self.workers, self.notify = setting.workers, setting.notify
        self.first_start, self.choices = setting.choices is None, setting.choices or Choices()
        """What the run's first start settled on."""
        self.totals: Json = {}
        """Counts over the updates so far, which each checkpoint keeps."""

    @abstractmethod
    def backward(self, step: int, stage: int, rows: list[int]) -> Outcome:
        """Leaves this worker's part of the gradient. `rows` and the denominator are those of the whole update."""

    @abstractmethod
    def evaluate(self) -> dict[str, float]:
        """Metrics over all the held-out rows, with their count as eval_rows."""

    @abstractmethod
    def export(self, folder: Path, weights: Mapping[str, Tensor], weights_sha256: str) -> None:
        """Rank 0 writes the model."""

    def epoch_length(self, stage: int) -> int:
        """How many rows a stage draws from."""
        return self.plan.stages[stage].rows

    def update_rule(self) -> SynchronousAdamW:
        return SynchronousAdamW(dict(self.module.named_parameters()), self.recipe, self.workers)

    def summary(self) -> Json:
        """What it adds to result.json."""
        return {}
