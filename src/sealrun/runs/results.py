"""A run's result, as result.json holds it. docs/runs.md explains each key."""

from pathlib import Path

from pydantic import ValidationError

from sealrun.errors import InputError
from sealrun.runs.layout import RESULT
from sealrun.settings import Section
from sealrun.storage import Json, read_json


class Best(Section):
    step: int
    metrics: dict[str, float]


class Result(Section, extra="allow"):
    """A key that it was not given stays out of its JSON. What only some steppers add is in `model_extra`."""

    format: int = 1
    status: str
    plan_id: str
    steps: int = 0
    total_updates: int = 0
    sealed_step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    peak_memory_bytes: int = 0
    started: str | None = None
    finished: str | None = None
    deadline: str | None = None
    best: Best | None = None
    same_bits: bool | None = None
    environment: dict[str, str] = {}
    execution: Json = {}

    # When paused or failed.
    reason: str | None = None
    error: str | None = None
    diverged: bool = False

    # When completed.
    weights_sha256: str | None = None
    initial_weights_sha256: str | None = None
    trained_parameters: int | None = None
    peak_device_memory_bytes: int | None = None
    model_step: int | None = None
    metrics: dict[str, int | float | None] = {}

    def to_json(self) -> Json:
        return self.model_dump(exclude_unset=True)


def read_result(run: Path) -> Result | None:
    """None if result.json is absent or is no result. Only `require_finished` checks it against its seal."""
    try:
        return Result.model_validate(read_json(run / RESULT))
    except (InputError, ValidationError):
        return None


def is_completed(run: Path) -> bool:
    result = read_result(run)
    return result is not None and result.status == "completed"
