"""What one side of a race is given, and the process that it runs in. Nothing here imports Sealrun."""

import gc
import json
import resource
import sys
import time
import traceback
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

Facts = dict[str, Any]


@dataclass(frozen=True)
class Task:
    """One workload on one model. It travels as JSON, since a peer may have another Python."""

    workload: str
    model: str
    folder: str
    device: str
    rows: int  # of an update, or of a batch to decode
    turns: int
    temperature: float = 0.0

    @property
    def recipe(self) -> Path:
        return Path(self.folder, "recipe.json")

    @property
    def inputs(self) -> Path:
        """What `ours.inputs` found, for the peers."""
        return Path(self.folder, "inputs.json")

    @property
    def bf16(self) -> bool:
        return self.device == "cuda"


class Turns:
    """Iterating waits for each turn, counted from 1. The work of a turn ends with `report`."""

    def __init__(self, line: Connection, task: Task) -> None:
        self.line, self.task, self.setting_up = line, task, 0.0
        self.began = time.perf_counter()

    def __iter__(self) -> Iterator[int]:
        for turn in range(1, self.task.turns + 1):
            self.wait()
            yield turn

    def wait(self) -> None:
        self.setting_up += self.now() - self.began
        self.line.recv_bytes()
        self.began = time.perf_counter()

    def report(self, **facts: Any) -> None:
        seconds = self.now() - self.began
        send(self.line, {"seconds": seconds, "setting_up": self.setting_up, "peak": self._peak(), **facts})
        self.began = time.perf_counter()

    def now(self) -> float:
        if cuda := _cuda():
            cuda.synchronize()
        return time.perf_counter()

    def _peak(self) -> int:
        if cuda := _cuda():
            return int(cuda.max_memory_allocated())
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def send(line: Connection, message: Any) -> None:
    line.send_bytes(json.dumps(message).encode())


def release_memory() -> None:
    gc.collect()
    if cuda := _cuda():
        cuda.empty_cache()
        cuda.reset_peak_memory_stats()


def _cuda() -> Any:
    """torch.cuda, once it is in use. Unsloth has to be the one that imports torch."""
    torch = sys.modules.get("torch")
    return torch.cuda if torch and torch.cuda.is_initialized() else None


def serve(line: Connection) -> None:
    """Calls each function that it is asked for, as `function(task, turns, **options)`, and sends what that returns."""
    warnings.simplefilter("ignore", FutureWarning)
    while True:
        if not (request := json.loads(line.recv_bytes())):
            continue  # a turn that was meant for a function that failed
        function, fields, options = request
        turns = Turns(line, Task(**fields))
        try:
            answer = {"returned": resolve_name(f"benchmarks.{function}")(turns.task, turns, **options)}
        except Exception as error:
            traceback.print_exc()
            answer = {"failed": f"{type(error).__name__}: {error}"}
        release_memory()
        send(line, answer)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
