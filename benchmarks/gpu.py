"""The CUDA tests, and the race on a GPU, within a budget of time.

Imports and compiling take longer than the timed work. So while the tests run, every side rehearses at once, on a model
of the full width with two layers, which needs little memory. Then the sides take turns with the whole device, since a
peer's best micro-batch fills it.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from benchmarks import race
from benchmarks.figures import Figure
from benchmarks.peers import GENERATE, LIGER, TRL, UNSLOTH
from benchmarks.race import PEER_ALLOCATOR, SEALRUN, TURNS, Python, Side, SideFailed
from benchmarks.side import Facts, Task
from benchmarks.workloads import KEPT, ROOT, SHAPES

TARGETS = {"tools-sft": 4, "math-sft": 1.15, "long-sft": 1.15, "sampling": 5}
TESTS = ["tests/training/test_cuda.py", "tests/integrations/test_parity.py"]
BUDGET = 520
_SIDES = [SEALRUN, GENERATE, LIGER, UNSLOTH, TRL]  # the slowest peer is last, where time may run out
# Parts of the budget: for the tests and rehearsals, the most for one side's turn, and what is kept for each later one.
_BEFORE_TIMING, _LONGEST_TURN, _SHORTEST_TURN = 0.6, 0.25, 0.03
_VARIABLES = {"HF_HUB_OFFLINE": "1", "UNSLOTH_DISABLE_STATISTICS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "4"}


def measure(
    *, shapes: list[str], only: list[str] | None, budget: float, tests: bool, unsloth: Python
) -> Iterator[Figure]:
    """The shape `tiny` runs on the CPU. A peer's failure is only reported; ours, or a test's, is the exit status."""
    began = time.monotonic()
    end, ready_by, passed = began + budget, began + _BEFORE_TIMING * budget, True
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        pool = stack.enter_context(ThreadPoolExecutor(len(shapes) * (len(_SIDES) + 2)))
        testing = stack.enter_context(_testing()) if tests else None
        heats = [Heat(shape, only or list(TARGETS), scratch / shape, unsloth, ready_by, stack) for shape in shapes]
        for done in as_completed([future for heat in heats for future in heat.get_ready(pool)]):
            yield from done.result()
        if testing:
            passed = yield from _test_results(testing, ready_by)
        yield Figure("ready to time after", time.monotonic() - began, "s")

        for heat in heats:
            heat.helper.deadline = end
            yield heat.measure_rate()
        turns = [(heat, name) for heat in heats for name in heat.sides]
        for taken, (heat, name) in enumerate(turns, 1):
            now, kept = time.monotonic(), (len(turns) - taken) * _SHORTEST_TURN * budget
            allowed = min(_LONGEST_TURN * budget, max(_SHORTEST_TURN * budget, end - now - kept))
            yield from heat.take_turn(name, min(end, now + allowed))
    yield Figure("in all", time.monotonic() - began, "s", f"at most {budget:g}")
    if not passed or not all(SEALRUN in reports for heat in heats for reports in heat.reports.values()):
        sys.exit(f"error: a test or Sealrun's side failed. The lines above say which, and the logs are in {KEPT}.")


class Heat:
    """Every workload on one shape. A side has one process for them all."""

    def __init__(
        self, shape: str, workloads: list[str], scratch: Path, unsloth: Python, ready_by: float, stack: ExitStack
    ) -> None:
        def started(name: str, python: Python, variables: dict[str, str]) -> Side:
            python = replace(python, variables=_VARIABLES | variables)
            return stack.enter_context(Side(f"{shape}, {name}", scratch, python, ready_by))

        self.shape, self.scratch = shape, scratch
        self.tasks = [self._task("whole", workload, SHAPES[shape].rows[workload], TURNS) for workload in workloads]
        self.rehearsals = [
            self._task("shallow", task.workload, task.rows if task.temperature else min(4, task.rows), 2)
            for task in self.tasks
            if task.workload != "long-sft" or len(workloads) == 1  # its rows need too much memory to share the device
        ]
        self.helper = started("preparation", Python(), {})
        self.sides = {
            name: started(name, unsloth if name == UNSLOTH else Python(), {} if name == SEALRUN else PEER_ALLOCATOR)
            for name in _SIDES
            if any(_enters(name, task) for task in self.tasks)
        }
        self.operations: dict[Task, list[int]] = {}
        self.reports: dict[str, dict[str, list[Facts]]] = {workload: {} for workload in workloads}
        self.rates: list[float] = []

    def get_ready(self, pool: ThreadPoolExecutor) -> list[Future[list[Figure]]]:
        def prepare_whole() -> list[Figure]:
            shallow.result()
            self._prepare(self.tasks, None)
            return []

        shallow = pool.submit(self._prepare, self.rehearsals, 2)
        rehearsals = [pool.submit(self._rehearse, name, shallow) for name in list(self.sides)]
        return [pool.submit(prepare_whole), *rehearsals]

    def measure_rate(self) -> Figure:
        reports = list(self.helper.turns("peers:matrix_rate", replace(self.tasks[0], turns=2)))
        self.helper.end("its work is done")
        self.rates = [turn["rate"] for turn in reports]
        note = f"[{reports[0]['device']}, {'bf16' if self.tasks[0].bf16 else 'fp32'}]"
        return Figure(f"{self.shape}, matrix rate", max(self.rates) / 1e12, "TFLOP/s", note=note)

    def take_turn(self, name: str, deadline: float) -> Iterator[Figure]:
        side = self.sides[name]
        side.deadline = deadline
        for task in (task for task in self.tasks if _enters(name, task)):
            title, reports = f"{self.shape} {task.workload}", self.reports[task.workload]
            runs, failures = runs_of(side, name, task)
            for failure in failures:
                yield Figure(f"{title}, {name}", None, note=f"failed: {failure}")
            if runs:
                reports[name] = min(runs, key=race.seconds)
                yield from self._figures(title, name, task, runs)
            if name == [entrant for entrant in self.sides if _enters(entrant, task)][-1]:
                peers = {peer: turns for peer, turns in reports.items() if peer != SEALRUN}
                if peers and SEALRUN in reports:
                    yield race.speed(title, task.workload, TARGETS[task.workload], reports[SEALRUN], peers)
                else:
                    yield Figure(f"{title}, speed", None, note="unknown, since a side is missing")
        side.end("its turn is over")

    def _figures(self, title: str, name: str, task: Task, runs: list[list[Facts]]) -> Iterator[Figure]:
        reports = self.reports[task.workload]
        best = reports[name]
        notes = [f"{run[0]['settings']}: {race.seconds(run):.3g} s" for run in runs if "settings" in run[0]]
        notes += [f"{sum(map(len, best[0]['ids']))} tokens"] if "ids" in best[0] else []
        notes += [f"peak {best[-1]['peak'] / 1e9:.1f} GB"]
        yield Figure(f"{title}, {name}", race.seconds(best), "s", note=f"[{'; '.join(notes)}]")
        yield race.warm_up(f"{title}, {name}", best)
        if self.operations[task] and name == SEALRUN:
            yield race.share(title, best, self.operations[task], self.rates)
        elif self.operations[task] and SEALRUN in reports:
            yield race.loss_difference(f"{title}, {name}", reports[SEALRUN], best)

    def _task(self, model: str, workload: str, rows: int, turns: int) -> Task:
        folders = str(self.scratch / model), str(self.scratch / f"{model}-{workload}")
        device = "cpu" if self.shape == "tiny" else "cuda"
        return Task(workload, *folders, device, rows, turns, temperature=1.0 if workload == "sampling" else 0.0)

    def _prepare(self, tasks: list[Task], layers: int | None) -> None:
        self.helper.call("workloads:random_model", tasks[0], shape=self.shape, layers=layers)
        for task in tasks:
            self.operations[task] = self.helper.call("workloads:prepare", task, compiled=self.shape != "tiny")

    def _rehearse(self, name: str, prepared: Future[None]) -> list[Figure]:
        side, notes = self.sides[name], []
        try:
            if name != SEALRUN:
                notes.append(side.call("peers:versions", self.tasks[0], peer=name))
        except SideFailed as failure:
            self.sides.pop(name).end("it is not available")
            return [Figure(side.name, None, note=f"not available: {failure}")]
        prepared.result()
        began = time.monotonic()
        for task in (task for task in self.rehearsals if _enters(name, task)):
            notes += [f"{task.workload} failed: {failure}" for failure in runs_of(side, name, task)[1]]
        with suppress(SideFailed):  # its turn will report that it has ended
            side.call("peers:forget_model", self.tasks[0])
        note = f"[{'; '.join(notes)}]" if notes else ""
        return [Figure(f"{side.name}, rehearsal", time.monotonic() - began, "s", note=note)]


def runs_of(side: Side, name: str, task: Task) -> tuple[list[list[Facts]], list[str]]:
    """The turns of each setting that worked, and why others did not.

    A trainer runs padding-free and then padded, at the largest micro-batch that fits. It checkpoints only if none does.
    """
    if name in (SEALRUN, GENERATE):
        function = f"{'ours' if name == SEALRUN else 'peers'}:{'decoding' if task.temperature else 'updates'}"
        try:
            return [list(side.turns(function, task))], []
        except SideFailed as failure:
            return [], [str(failure)]
    sizes = [size for size in range(task.rows, 0, -1) if task.rows % size == 0]
    ladder = [{"micro_batch": size, "checkpointing": saving} for saving in (False, True) for size in sizes]
    runs, failures, first = [], [], 0
    for layout, padding_free in (("padding-free", True), ("padded", False)):
        for rung in range(first, len(ladder)):
            options = {"peer": name, "padding_free": padding_free, "by_length": True, **ladder[rung]}
            try:
                runs.append(list(side.turns("peers:updates", task, **options)))
                first = rung  # padding needs no less memory
                break
            except SideFailed as failure:
                if side.ended:
                    return runs, [*failures, str(failure)]
                if "out of memory" not in str(failure).lower() or rung == len(ladder) - 1:
                    failures.append(f"{layout}: {failure}")
                    break
    return runs, failures


def _enters(name: str, task: Task) -> bool:
    return name == SEALRUN or (name == GENERATE) == (task.workload == "sampling")


@contextmanager
def _testing() -> Iterator[subprocess.Popen[bytes]]:
    KEPT.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-u", "-m", "pytest", "-q", "--tb=short", "-n", "2", *TESTS]
    with (KEPT / "tests.log").open("w") as log:
        tests = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log, start_new_session=True)
    try:
        yield tests
    finally:
        if tests.returncode is None:
            race.end_group(tests)


def _test_results(tests: subprocess.Popen[bytes], deadline: float) -> Generator[Figure, None, bool]:
    try:
        status = tests.wait(max(0, deadline - time.monotonic()))
    except subprocess.TimeoutExpired:
        status = None
    race.end_group(tests)
    lines = (KEPT / "tests.log").read_text(errors="replace").splitlines()
    verdict = {0: "passed", None: "ran out of time"}.get(status, "failed")
    yield Figure("tests", None, note="\n    ".join([verdict, *(lines[-1:] if status == 0 else lines[-40:])]))
    return status == 0
