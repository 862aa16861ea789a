"""What the loop asks of an objective."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from sealrun.data.order import Order
from sealrun.plans.inputs import Inputs
from sealrun.plans.plan import Plan
from sealrun.runs.interfaces import Choices, Notify
from sealrun.storage import Json
from sealrun.training.executor import Work
from sealrun.training.workers import Workers


@dataclass
class Setting:
    plan: Plan
    inputs: Inputs
    workers: Workers
    earlier: Choices | None
    """What the last start settled on."""
    notify: Notify
    choices: Choices = Choices()  # noqa: RUF009 (it is frozen)
    """What this start settles on."""
    step: int = 0
    """The update whose weights an evaluation measures, or an export writes."""
    on_sample: bool = False
    """Whether that evaluation is of the sample of the held-out rows."""

    @property
    def plan_so_far(self) -> Plan:
        """For a model's card. The best model, or one that patience ended on, has had fewer updates than planned."""
        return self.plan.model_copy(update={"total_updates": self.step})

    def held_out(self, dropped: Collection[int] = ()) -> tuple[list[int], int]:
        """The numbers of the held-out rows to measure now, and how many more would be if they were not `dropped`."""
        whole = range(0 if self.inputs.evaluation is None else len(self.inputs.evaluation))
        sample = self.inputs.sample if self.on_sample else None
        asked = sample if sample and not all(row in dropped for row in sample) else whole
        kept = [row for row in asked if row not in dropped]
        return kept, len(asked) - len(kept)

    def note(self, kind: str, message: str) -> None:
        """Says something about the plan, at the run's first start only."""
        if self.earlier is None:
            self.notify(kind, message)


class Objective(ABC):
    """Every worker makes every call."""

    module: nn.Module
    """Holds all that is trained, on the worker's device."""

    def __init__(self, setting: Setting) -> None:
        self.setting, self.plan, self.inputs, self.workers = setting, setting.plan, setting.inputs, setting.workers
        self.totals: dict[str, int] = {}
        """Counts over the updates so far, which each checkpoint keeps, and result.json shows."""
        self.evaluation_logs: dict[str, list[Json]] = {}
        """The lines that its latest evaluation has for logs of its own."""
        self.orders = [Order(rows, self.plan.order_seed, number) for number, rows in enumerate(self.inputs.stages)]
        """Each stage's. An objective that drops rows, or shows something else than rows, sets its own."""

    @abstractmethod
    def prepare(self, step: int, stage: int, rows: list[int]) -> Work:
        """`rows` and the loss's denominator are those of the whole update."""

    @abstractmethod
    def evaluate(self) -> dict[str, float]:
        """Metrics over the rows of `Setting.held_out`, with their count as eval_rows."""

    @abstractmethod
    def export(self, folder: Path, weights_sha256: str) -> None:
        """Rank 0 writes the model."""

    def replay_from(self, run: Path) -> None:  # noqa: B027
        """From now on, what it would get from outside the process is taken from that run's logs."""

    def summary(self) -> Json:
        """What it adds to result.json."""
        return {}
