"""Each workload in turns with its peer. Both sides have the same threads, allocator setting, rows and order."""

import multiprocessing
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.figures import Figure
from benchmarks.workloads import FIXED_FILES, write_recipe
from sealrun.storage import Json

TURNS = 3
TARGETS = {"tools-sft": 7, "math-sft": 1.6, "tools-grpo": 6, "greedy": 4}
# Each side is a fork of one small server that has made the imports, so its peak memory is its own.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["benchmarks.contenders"])


def measure(*, cuda: bool = False, only: list[str] | None = None) -> Iterator[Figure]:
    trials: dict[str, Json] = {}
    rates: list[float] = []
    for workload in only or TARGETS:
        with tempfile.TemporaryDirectory() as folder:
            if workload == "greedy":
                yield from _greedy(write_recipe(Path(folder), workload, cuda=cuda))
                continue
            like = workload.replace("grpo", "sft")  # GRPO's training passes have the shape of that workload's
            if like not in trials:
                with _process(write_recipe(Path(folder), like, cuda=cuda), "their_micro_batches") as turn:
                    trials[like] = turn()["by_size"]
            yield from _updates(workload, write_recipe(Path(folder), workload, cuda=cuda), trials[like], rates)


def _updates(workload: str, recipe: Path, trials: Json, rates: list[float]) -> Iterator[Figure]:
    size = min(trials, key=trials.__getitem__)
    ours, products, theirs = _in_turns(recipe, ["our_updates"], ["matrix_rate"], ["their_updates", size])
    rates += [turn["rate"] for turn in products]
    tried = ", ".join(f"{tried}: {seconds:.1f} s" for tried, seconds in trials.items())
    yield Figure(f"{workload}, TRL's best micro-batch", float(size), "rows", note=f"[{tried}]")
    yield from _ratios(workload, ours, theirs)
    if workload == "tools-grpo":
        lengths = [median(turn["length"] for turn in side[1:]) for side in (ours, theirs)]
        yield Figure(f"{workload}, our completions", lengths[0], "tokens", note=f"[TRL's: {lengths[1]:.1f}]")
        return
    yield Figure(f"{workload}, first loss, relative difference", abs(ours[0]["loss"] / theirs[0]["loss"] - 1))
    # A shared machine's rate drifts, and a slow moment would flatter the share. So it is of the best turn so far.
    least, *_, best = sorted(rates)
    share = median(turn["operations"] / turn["seconds"] for turn in ours[1:]) / best
    note = f"[of {best / 1e9:,.0f} GFLOP/s; the slowest turn had {least / 1e9:,.0f}]"
    yield Figure(f"{workload}, share of the matrix rate", 100 * share, "%", "80", note)


def _greedy(recipe: Path) -> Iterator[Figure]:
    ours, theirs = _in_turns(recipe, ["our_greedy"], ["their_greedy"])
    yield from _ratios("greedy", ours, theirs)
    same = sum(a == b for a, b in zip(ours[0]["ids"], theirs[0]["ids"], strict=True))
    yield Figure("greedy, equal completions", same, f"of {len(ours[0]['ids'])}")


def _ratios(workload: str, ours: list[Json], theirs: list[Json]) -> Iterator[Figure]:
    ratios = [their["seconds"] / our["seconds"] for our, their in zip(ours[1:], theirs[1:], strict=True)]
    seconds = " against ".join(f"{median(turn['seconds'] for turn in side[1:]):.2f} s" for side in (ours, theirs))
    rows = "fixed rows" if FIXED_FILES.exists() else "generated rows"
    note = f"[{min(ratios):.2f} to {max(ratios):.2f}; {seconds}; {rows}]"
    yield Figure(f"{workload}, speed", median(ratios), "× the peer's", f"{TARGETS[workload]}", note)
    peaks = ours[-1]["peak"], theirs[-1]["peak"]
    note = f"[{peaks[0] / 1e9:.2f} against {peaks[1] / 1e9:.2f} GB]"
    yield Figure(f"{workload}, peak memory", peaks[0] / peaks[1], "× the peer's", "at most 1.25", note)


def _in_turns(recipe: Path, *roles: list[Any]) -> list[list[Json]]:
    """What each role reported. Its first turn warms it up, and that time is not used."""
    with ExitStack() as stack:
        sides = [stack.enter_context(_process(recipe, *role)) for role in roles]
        turns = [[side() for side in sides] for _ in range(1 + TURNS)]
    return [list(reports) for reports in zip(*turns, strict=True)]


@contextmanager
def _process(recipe: Path, *role: Any) -> Iterator[Callable[[], Json]]:
    line, their_line = _FORKS.Pipe()
    process = _FORKS.Process(target=partial(_compete, their_line, recipe, *role))
    process.start()
    their_line.close()

    def turn() -> Json:
        line.send(True)
        return dict(line.recv())

    try:
        yield turn
    finally:
        process.kill()
        process.join()


def _compete(*arguments: Any) -> None:
    from benchmarks.contenders import compete

    compete(*arguments)
