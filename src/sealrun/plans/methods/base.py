"""What the planner asks of a method. The answers here suit any method that trains on rows."""

import math
from abc import ABC, abstractmethod
from fractions import Fraction
from typing import Any

from sealrun.data.dataset import Dataset
from sealrun.data.settings import Source
from sealrun.errors import InputError
from sealrun.plans.pins import ModelPin
from sealrun.plans.plan import Plan
from sealrun.plans.recipe import Recipe, Stage
from sealrun.storage import Json


class Method(ABC):
    def __init__(self, recipe: Recipe, earlier: Plan | None = None) -> None:
        self.recipe, self.earlier = recipe, earlier

    @abstractmethod
    def open(self, source: Source) -> Dataset[Any]:
        """Reads and checks the rows of a stage."""

    def open_evaluation(self, source: Source) -> Dataset[Any]:
        return self.open(source)

    def check_evaluation(self, rows: Dataset[Any]) -> None:
        """Refuses held-out rows that cannot be measured."""
        if self.recipe.evaluation and self.recipe.evaluation.scorer:
            raise InputError(f"evaluation.scorer has no use with method {self.recipe.method}. Remove it.")

    def rows_per_update(self, global_batch_size: int) -> int:
        return global_batch_size

    def presentations(self, stage: Stage, rows: Dataset[Any], rows_per_update: int, model: ModelPin) -> int:
        """How many rows the stage shows: its epochs (1 by default), or its cap on updates if that is less."""
        limits = [stage.max_steps * rows_per_update] if stage.max_steps else []
        if stage.epochs or not limits:
            limits.append(math.ceil(Fraction(str(stage.epochs or 1)) * len(rows)))
        return min(limits)

    def audio_hours(self, rows: Dataset[Any]) -> float | None:
        return None

    def details(self, model: ModelPin, earlier: Json | None) -> Json:
        """Whatever else defines the training. `earlier` is what an existing run's plan holds."""
        return {}

    def notes(self, stage: Stage, rows: Dataset[Any], presentations: int) -> list[str]:
        if presentations >= len(rows):
            return []
        return [
            f"{stage.name} shows {presentations:,} of its {len(rows):,} rows, which is less than one epoch. "
            "Train for longer to use them all."
        ]

    def shared_prompts(self, rows: Dataset[Any], evaluation: Dataset[Any]) -> tuple[int, list[str]]:
        return 0, []
