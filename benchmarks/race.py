"""What the races on a CPU and on a GPU share: a process for each side, turns, and the figures that follow from them."""

import json
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from multiprocessing import Pipe
from pathlib import Path
from statistics import median
from typing import Any, Self

from benchmarks.figures import Figure
from benchmarks.side import Facts, Task, send
from benchmarks.workloads import KEPT, ROOT, rows_source

TURNS = 4  # the first warms up
SEALRUN = "Sealrun"
# What Sealrun tells glibc for itself: keep freed memory, so that the next temporary pays no page faults.
PEER_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}


class SideFailed(Exception):
    pass


@dataclass(frozen=True)
class Python:
    """An interpreter, the folders that it imports from, and variables of its own."""

    program: str = sys.executable
    path: str = os.environ.get("PYTHONPATH", "")
    variables: dict[str, str] = field(default_factory=dict)


class Side:
    """A process that calls functions of this package, one at a time. At `deadline` it is ended."""

    def __init__(self, name: str, scratch: Path, python: Python, deadline: float = math.inf) -> None:
        self.name, self.python, self.deadline = name, python, deadline
        self.folder = scratch / "-".join(name.replace(",", "").split())
        self.log = KEPT / f"{self.folder.name}.log"
        self.ended = ""

    def __enter__(self) -> Self:
        for folder in (self.folder, KEPT):
            folder.mkdir(parents=True, exist_ok=True)
        paths = [str(Path(path).absolute()) for path in self.python.path.split(os.pathsep) if path]
        variables = {"TORCHINDUCTOR_CACHE_DIR": str(self.folder / "compiled"), **os.environ, **self.python.variables}
        variables["PYTHONPATH"] = os.pathsep.join([*paths, str(ROOT)])
        program = self.python.program
        self.line, their_line = Pipe()
        with their_line, self.log.open("w") as log:
            command = [str(Path(program).absolute()) if os.sep in program else program, "-u", "-m", "benchmarks.side"]
            try:
                self.process = subprocess.Popen(
                    [*command, str(their_line.fileno())],
                    cwd=self.folder,
                    env=variables,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=[their_line.fileno()],
                    start_new_session=True,
                )
            except OSError as error:
                self.ended = f"{program} does not start: {error.strerror}"
        return self

    def __exit__(self, *_: object) -> None:
        self.end("it was stopped")

    def end(self, reason: str) -> None:
        if not self.ended:
            self.ended = reason
            end_group(self.process)

    def call(self, function: str, task: Task, **options: Any) -> Any:
        """What a function that takes no turns returns."""
        return self._ask([function, asdict(task), options])["returned"]

    def turns(self, function: str, task: Task, **options: Any) -> Iterator[Facts]:
        """Each `next` gives the function a turn. It sets itself up in the first, and so disturbs no other side."""
        yield self._ask([function, asdict(task), options], None)
        for _ in range(1, task.turns):
            yield self._ask(None)
        self._ask()

    def _ask(self, *messages: Any) -> Facts:
        if self.ended:
            raise SideFailed(self.ended)
        try:
            for message in messages:
                send(self.line, message)
            if not self.line.poll(None if self.deadline == math.inf else max(0, self.deadline - time.monotonic())):
                self.end("it ran out of time")
                raise SideFailed(self.ended)
            answer: Facts = json.loads(self.line.recv_bytes())
        except (EOFError, ConnectionError) as error:
            self.end(f"its process ended with status {self.process.wait()}; see {self.log}")
            raise SideFailed(self.ended) from error
        if "failed" in answer:
            raise SideFailed(f"{' '.join(answer['failed'].split())[:200]}; see {self.log}")
        return answer


def end_group(leader: subprocess.Popen[bytes]) -> None:
    """Ends a process with those that it started, such as the compiler's workers, which frees the device."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader.pid, signal.SIGKILL)
    leader.wait()


def in_turns(*sides: Iterator[Facts]) -> list[list[Facts]]:
    """What each side reported, when one turn of each follows another."""
    return [list(reports) for reports in zip(*zip(*sides, strict=True), strict=True)]


def seconds(reports: list[Facts]) -> float:
    return float(median(turn["seconds"] for turn in reports[1:]))


def warm_up(name: str, reports: list[Facts]) -> Figure:
    setting_up, first = reports[0]["setting_up"], reports[0]["seconds"]
    note = f"[{setting_up:.1f} s to set up, {first:.1f} s for the first turn]"
    return Figure(f"{name}, warm-up", setting_up + first, "s", note=note)


def speed(name: str, workload: str, target: float, ours: list[Facts], peers: dict[str, list[Facts]]) -> Figure:
    """Against the quickest of `peers`. The figure names them all."""
    best = min(peers, key=lambda peer: seconds(peers[peer]))
    ratios = [their["seconds"] / our["seconds"] for our, their in zip(ours[1:], peers[best][1:], strict=True)]
    among = f"the best of: {', '.join(peers)}" if len(peers) > 1 else "no other peer"
    times = f"{seconds(ours):.3g} s against {seconds(peers[best]):.3g} s"
    note = f"[{min(ratios):.2f} to {max(ratios):.2f}; {times}; {rows_source(workload)}; {among}]"
    return Figure(f"{name}, speed", median(ratios), f"× {best}", f"{target}", note)


def loss_difference(name: str, ours: list[Facts], theirs: list[Facts]) -> Figure:
    return Figure(f"{name}, first loss, relative difference", abs(ours[0]["loss"] / theirs[0]["loss"] - 1))


def share(name: str, ours: list[Facts], operations: list[int], rates: list[float], target: str = "") -> Figure:
    """A shared machine's rate drifts, and a slow moment would flatter the share. So it is of the best rate so far."""
    reached = median(needed / turn["seconds"] for needed, turn in zip(operations[1:], ours[1:], strict=True))
    note = f"[of {max(rates) / 1e9:,.0f} GFLOP/s; the slowest turn had {min(rates) / 1e9:,.0f}]"
    return Figure(f"{name}, share of the matrix rate", 100 * reached / max(rates), "%", target, note)
