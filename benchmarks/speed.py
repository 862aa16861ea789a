"""The race on a CPU: each workload in turns with its peer, with the same threads, allocator setting, rows and order."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks import race
from benchmarks.figures import Figure
from benchmarks.peers import GENERATE, TRL
from benchmarks.race import PEER_ALLOCATOR, SEALRUN, TURNS, Python, Side, in_turns
from benchmarks.side import Facts, Task
from benchmarks.workloads import MODEL, SHAPES

TARGETS = {"tools-sft": 7.5, "math-sft": 2, "tools-grpo": 7, "greedy": 5, "qwen3.5-sft": 2.5, "gpt-oss-sft": 2.5}
TARGETS |= {"remarks-dpo": 3, "tools-dpo": 6}
UPDATE_ROWS, GREEDY_ROWS, MEMORY_TARGET = 16, 32, 1.1
_PEER = Python(variables=PEER_ALLOCATOR)


def measure(*, only: list[str] | None = None, tiny: bool = False) -> Iterator[Figure]:
    trials: dict[str, dict[int, float]] = {}
    rates: list[float] = []
    for workload in only or TARGETS:
        with tempfile.TemporaryDirectory() as folder:
            scratch = Path(folder)
            task, operations = _prepared(scratch, workload, tiny)
            if workload == "greedy":
                yield from _greedy(scratch, task)
                continue
            like = workload.replace("grpo", "sft")  # GRPO's training passes have the shape of that workload's
            if like not in trials:
                trials[like] = _trial(scratch, task if like == workload else _prepared(scratch, like, tiny)[0])
            yield from _updates(scratch, task, operations, trials[like], rates)


def _prepared(scratch: Path, workload: str, tiny: bool) -> tuple[Task, list[int]]:
    """In a process of its own, because a side's peak memory starts at the size of the process that starts it."""
    rows = GREEDY_ROWS if workload == "greedy" else UPDATE_ROWS
    shape = "tiny" if tiny else workload if workload in SHAPES else None
    task = Task(workload, str(scratch / "model") if shape else MODEL, str(scratch / workload), "cpu", rows, TURNS)
    with Side(f"{workload}, preparation", scratch, Python()) as helper:
        if shape:
            helper.call("workloads:random_model", task, shape=shape)
        elif not workload.endswith(("-sft", "-dpo")):
            task = replace(task, model=helper.call("workloads:briefly_tuned", task))
        return task, helper.call("workloads:prepare", task, compiled=not tiny and ("auto" if shape else True))


def _trial(scratch: Path, task: Task) -> dict[int, float]:
    """TRL's seconds for half an update at rising micro-batch sizes, on the same rows, until it clearly gets slower."""
    seconds: dict[int, float] = {}
    with Side(f"{task.workload}, trial", scratch, _PEER) as side:

        def timed(rows: int, size: int) -> float:
            [report] = side.turns("peers:updates", replace(task, rows=rows, turns=1), peer=TRL, micro_batch=size)
            return float(report["seconds"])

        timed(2, 2)  # to warm up
        for size in (1, 2, 4, 8):
            seconds[size] = timed(task.rows // 2, size)
            if seconds[size] > 1.1 * min(seconds.values()):
                break
    return seconds


def _updates(
    scratch: Path, task: Task, operations: list[int], trial: dict[int, float], rates: list[float]
) -> Iterator[Figure]:
    workload, size = task.workload, min(trial, key=trial.__getitem__)
    tried = ", ".join(f"{tried}: {seconds:.1f} s" for tried, seconds in trial.items())
    yield Figure(f"{workload}, TRL's best micro-batch", size, "rows", note=f"[{tried}]")
    with (
        Side(f"{workload}, {SEALRUN}", scratch, Python()) as our_side,
        Side("matrix rate", scratch, _PEER) as multiplier,
        Side(f"{workload}, {TRL}", scratch, _PEER) as their_side,
    ):
        ours, products, theirs = in_turns(
            our_side.turns("ours:updates", task),
            multiplier.turns("peers:matrix_rate", task),
            their_side.turns("peers:updates", task, peer=TRL, micro_batch=size),
        )
    rates += [turn["rate"] for turn in products]
    yield from _compared(workload, ours, TRL, theirs)
    if workload == "tools-grpo":
        lengths = [median(turn["length"] for turn in side[1:]) for side in (ours, theirs)]
        yield Figure(f"{workload}, our completions", lengths[0], "tokens", note=f"[TRL's: {lengths[1]:.1f}]")
    elif workload.endswith("-dpo"):  # its first loss is log 2 on any rows
        gap = abs(ours[0]["logp"] / theirs[0]["logp"] - 1)
        yield Figure(f"{workload}, first log-probabilities, relative difference", gap)
    else:
        yield race.loss_difference(workload, ours, theirs)
    if operations:
        yield race.share(workload, ours, operations, rates, target="80")


def _greedy(scratch: Path, task: Task) -> Iterator[Figure]:
    with (
        Side(f"greedy, {SEALRUN}", scratch, Python()) as our_side,
        Side(f"greedy, {GENERATE}", scratch, _PEER) as their_side,
    ):
        ours, theirs = in_turns(our_side.turns("ours:decoding", task), their_side.turns("peers:decoding", task))
    yield from _compared("greedy", ours, GENERATE, theirs)
    same = sum(a == b for a, b in zip(ours[0]["ids"], theirs[0]["ids"], strict=True))
    yield Figure("greedy, equal completions", same, f"of {task.rows}")


def _compared(workload: str, ours: list[Facts], peer: str, theirs: list[Facts]) -> Iterator[Figure]:
    yield race.warm_up(f"{workload}, {SEALRUN}", ours)
    yield race.warm_up(f"{workload}, {peer}", theirs)
    yield race.speed(workload, workload, TARGETS[workload], ours, {peer: theirs})
    peaks = ours[-1]["peak"], theirs[-1]["peak"]
    note = f"[{peaks[0] / 1e9:.2f} against {peaks[1] / 1e9:.2f} GB]"
    yield Figure(f"{workload}, peak memory", peaks[0] / peaks[1], f"× {peer}", f"at most {MEMORY_TARGET}", note)
