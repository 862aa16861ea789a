"""Shows how a run is going: a bar on a terminal, and plain lines anywhere else."""

import sys
import time
from collections import deque
from datetime import timedelta

import rich.progress
from rich.console import Console

from sealrun.cli.output import printable, say
from sealrun.runs.interfaces import Progress, Update
from sealrun.runs.status import leading

_SECONDS_BETWEEN_LINES = 5


def console_progress() -> Progress:
    return _Bar() if sys.stderr.isatty() else _Lines()


class _Lines(Progress):
    def __init__(self) -> None:
        self._recent: deque[tuple[int, float]] = deque(maxlen=20)
        self._shown_at = -float("inf")

    def begin(self, step: int, total: int) -> None:
        self.total = total

    def advance(self, step: int, update: Update, seconds: float) -> None:
        self._recent.append((update.tokens, seconds))
        tokens, elapsed = map(sum, zip(*self._recent, strict=True))
        left = timedelta(seconds=round(elapsed / len(self._recent) * (self.total - step)))
        figures = {"loss": update.loss} | update.metrics
        names = leading(figures), "accuracy"
        shown = "".join(f"{name} {figures[name]:.4f}  " for name in names if figures.get(name) is not None)
        self.show(step, f"{shown}{tokens / max(elapsed, 1e-9):,.0f} tokens/s  {left} left")
        if update.evaluation:
            self.say(f"step {step:,}: " + ", ".join(f"{key} {value:.6g}" for key, value in update.evaluation.items()))

    def show(self, step: int, figures: str) -> None:
        if step == self.total or time.monotonic() - self._shown_at >= _SECONDS_BETWEEN_LINES:
            self._shown_at = time.monotonic()
            say(f"step {step:,}/{self.total:,}  {figures}")

    def say(self, message: str) -> None:
        say(message)


class _Bar(_Lines):
    def __init__(self) -> None:
        super().__init__()
        columns = rich.progress.BarColumn(), rich.progress.MofNCompleteColumn(), "{task.description}"
        self._bar = rich.progress.Progress(*columns, console=Console(stderr=True), redirect_stdout=False)

    def begin(self, step: int, total: int) -> None:
        super().begin(step, total)
        self._task = self._bar.add_task("", total=total, completed=step)
        self._bar.start()

    def show(self, step: int, figures: str) -> None:
        self._bar.update(self._task, completed=step, description=figures)

    def say(self, message: str) -> None:
        self._bar.console.print(printable(message), markup=False, highlight=False, emoji=False, soft_wrap=True)

    def end(self) -> None:
        self._bar.stop()
        self._bar.remove_task(self._task)
