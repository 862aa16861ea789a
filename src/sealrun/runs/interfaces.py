"""What the driver needs from the parts that it drives."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, TypeVar

from sealrun.errors import SealrunError
from sealrun.settings import Section
from sealrun.storage import Json

T = TypeVar("T")


@dataclass(frozen=True)
class Timing:
    """The seconds that the parts of an update took."""

    passes: float
    rule: float
    evaluation: float


@dataclass(frozen=True)
class Update:
    """What one update leaves behind. It is the same on every worker."""

    logs: dict[str, list[Json]]
    """Lines for the append-only logs, by file name, such as "metrics.jsonl". They hold no times."""
    loss: float | None = None
    tokens: int = 0
    evaluation: dict[str, float] = field(default_factory=dict)
    """The dev metrics, if this update was evaluated."""
    timing: Timing | None = field(default=None, compare=False)
    """Unlike the rest, this worker's own."""
    metrics: Json = field(default_factory=dict)
    """What its objective measured beside the loss, whether or not the update is logged."""
    seals: bool = False
    """Whether its logs took so long to make that it is sealed out of turn."""


class Choices(Section):
    """What a start settles on, and the next one is given."""

    path: str | None = None
    pass_tokens: int | None = None
    asked: Json | None = None
    """The settings and the device that those answer. While they stay the same, so does the answer."""
    context: int | None = None
    """The model's. A run that records none began with the length that the model states, however it is scaled."""
    token_rows: list[int] = []
    """The tokens that the model lacked or had never trained. An adapter trains their rows too."""
    decoder_targets: bool = False
    """Whether it loads a checkpoint's own class, and adapts the decoder with its experts. If not, it began with
    AutoModelForCausalLM and PEFT's own reading of the targets, and keeps them."""
    uses_tools: bool | None = None
    """Whether a row has tools, which decides the template. With it, a checkpoint gives a model without the rows."""
    tools: list[Json] | None = None
    """The schemas of the tools that the model can call. With them, neither a replay nor an export loads that code."""
    initial_weights_sha256: str | None = None
    """For a loop that cannot make its first weights again."""
    base_sha256: str | None = None
    """Of a sample of the frozen weights, for a loop whose plan does not pin them."""
    appended: Json = {}
    """The digest of each file that a script appends to, as it was before any update had added to it."""
    shares: int | None = None
    """How many an update is cut into. A run that records none had one for each worker."""
    shares_asked: int | None = None
    """The `runtime.shares` that this answers."""
    threads: int | None = None
    """Of each worker on a CPU."""


class Stepper(Protocol):
    """A computation that advances one update at a time. Every worker makes every call."""

    choices: Choices
    execution: Json
    """Whatever can change the bits without changing the plan: device, threads, pass size."""

    def advance(self, step: int) -> Update:
        """Does update `step`, counted from 1. If it raises, other than NotBegun, the state is not saved."""

    def save(self, folder: Path) -> None:
        """Writes this worker's files into an existing folder that all workers share."""

    def load(self, folder: Path) -> None:
        """Reads what any number of workers saved."""

    def finish(self, model_folder: Path | None, best: Path | None) -> Json:
        """Writes the model into an existing folder, and returns its part of result.json.

        `best` is the checkpoint to take as the final model, if the plan asks for the best one.
        """


class Team(Protocol):
    """The workers of one run. Rank 0 leads: it alone holds the lock and writes logs and seals."""

    rank: int
    size: int

    def gather(self, value: T) -> list[T]:
        """Every worker's value, in rank order, on every worker. It raises if one of them has exited."""

    def missing(self, patience: float) -> str | None:
        """Names a worker that has gone, or has been silent for so many seconds, and says how. It does not wait."""


class Alone:
    """The team of a run with one worker."""

    rank = 0
    size = 1

    def gather(self, value: T) -> list[T]:
        return [value]

    def missing(self, patience: float) -> str | None:
        return None


class Notify(Protocol):
    def __call__(self, kind: str, message: str, /, **details: object) -> None:
        """Tells the user something, and records it in events.jsonl."""


def say_nothing(kind: str, message: str, /, **details: object) -> None:
    pass


MakeStepper = Callable[[Choices | None, Notify], Stepper]
"""Takes the recorded choices, or None at the run's first start."""


class Progress:
    """Where a run shows how it is going. This one shows nothing."""

    def begin(self, step: int, total: int) -> None:
        """Training starts after update `step`."""

    def advance(self, step: int, update: Update, seconds: float) -> None:
        pass

    def say(self, message: str) -> None:
        pass

    def end(self) -> None:
        pass


class Printed(Progress):
    """For a run that nobody watches: its messages alone, on standard output."""

    def say(self, message: str) -> None:
        print(message, flush=True)


class NotBegun(SealrunError):
    """An update failed on every worker before it changed anything, so the state can still be saved."""


class WorkerLost(SealrunError):
    def __str__(self) -> str:
        return f"{self.args[0]}. The same command goes on from the last checkpoint."


class Diverged(SealrunError):
    """A stepper met a non-finite number. Unlike a crash, another try would end the same way."""
