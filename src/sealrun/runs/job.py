"""What the driver is asked to run."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Literal

from sealrun.plans.cluster import CheckpointSettings
from sealrun.storage import Json

Goal = tuple[str, Literal["min", "max"]]


@dataclass(frozen=True)
class Job:
    plan: Json
    """The content of plan.json: at least plan_id, definition, total_updates, stages and environment."""
    folder: Path
    environment: dict[str, str]
    checkpoint: CheckpointSettings = field(default_factory=CheckpointSettings)
    max_invocation_seconds: float | None = None
    max_wall_seconds: float | None = None
    max_stop_seconds: float | None = None
    max_silence_seconds: float = 60
    best: Goal | None = None
    """The dev metric that decides which checkpoint is the best."""
    finish_with_best: bool = False
    patience: int | None = None
    """So many evaluations with no new best end the run."""
    settings: Json = field(default_factory=dict)
    """The values of those keys in the plan's id that a later start may change."""
    appended: dict[str, Path] = field(default_factory=dict)
    """The script's own file, for each log that is a copy of one."""
    deterministic: bool = True
    """Without that, the run never claims the same bits."""
    restart: bool = False
    """Start from the beginning if no checkpoint verifies. It never discards a whole one."""
    allow_environment_change: bool = False
    pause_after: int | None = None
    """Pause when this invocation has done that update."""
    evaluated_every: int | None = None
    """So many updates. The last one is evaluated too."""
    memory_advice: Callable[[int, int | None, bool], str] | None = None
    """What would take less memory. It takes the workers, the pass size, and whether only the model is left to write."""
    invoked: float = field(default_factory=time.time)
    """When this invocation began, in seconds since 1970. Both budgets count from it."""

    @property
    def plan_id(self) -> str:
        return str(self.plan["plan_id"])

    @property
    def total(self) -> int:
        return int(self.plan["total_updates"])

    @property
    def extends(self) -> dict[str, int]:
        """The shorter plans that the run had before, each with its last step."""
        return {earlier["plan_id"]: earlier["step"] for earlier in self.plan.get("extends", [])}

    def next_evaluation(self, step: int) -> int | None:
        every = self.evaluated_every
        return min((step // every + 1) * every, self.total) if every else None

    @property
    def boundaries(self) -> list[int]:
        """The last step of each stage of a ladder, and that of the model which the run had before each extension."""
        ends = list(accumulate(stage["updates"] for stage in self.plan["stages"]))
        models = [earlier["model_step"] for earlier in self.plan.get("extends", []) if earlier["model_step"]]
        return sorted({*models, *(ends if len(ends) > 1 else [])})
