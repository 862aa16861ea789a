"""An update on two workers that sum their shares in order, against one that ends in a plain all-reduce."""

import random
import statistics
import string
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.figures import Figure
from sealrun.hosts.rendezvous import Rendezvous
from sealrun.operations.launcher import on_workers
from sealrun.operations.planning import plan
from sealrun.plans.plan import Plan
from sealrun.runs.interfaces import Progress, say_nothing
from sealrun.storage import Json
from sealrun.training.executor import Executor, Sums, Work
from sealrun.training.machine import deterministic
from sealrun.training.rules import SynchronousAdamW
from sealrun.training.stepper import Training
from sealrun.training.workers import joined

_RECIPE = Path(__file__).parents[1] / "examples/pretraining/small.yaml"
_WORKERS, _WINDOW, _UPDATES = 2, 128, 15
_MODEL = {
    "model_type": "llama",
    "num_hidden_layers": 6,
    "hidden_size": 512,
    "num_attention_heads": 8,
    "intermediate_size": 1376,
    "vocab_size": 2048,
    "max_position_embeddings": _WINDOW,
}
_TARGETS = {16: "≤ 1.05", 2: ""}
"""By the windows of an update. One window a worker is the worst case, with next to nothing to compute."""


class _AllReduce(Executor):
    def update_rule(self) -> SynchronousAdamW:
        rule = super().update_rule()
        self.exchange, self.flat = None, rule.flat
        return rule

    def backward(self, step: int, work: Work) -> Sums:
        sums = super().backward(step, work)
        self.workers.sum_(self.flat)
        return sums


class _Plain(Training):
    def make_executor(self) -> Executor:
        return _AllReduce(self.objective.module, self.plan, self.workers)


def measure(batches: tuple[int, ...] = tuple(_TARGETS), updates: int = _UPDATES) -> list[Figure]:
    figures = []
    with tempfile.TemporaryDirectory() as scratch:
        text = Path(scratch, "text.txt")
        text.write_text("".join(random.Random(0).choices(string.ascii_lowercase + " \n", k=100_000)))
        changes = {"dataset": str(text), "output_dir": f"{scratch}/run", "model.config": _MODEL}
        changes |= {"evaluation": None, "decentralized": None}
        for batch in batches:
            planned = plan(_RECIPE, changes | {"training.global_batch_size": batch})
            found = on_workers(_WORKERS, partial(_race, planned, updates), Progress(), 60)
            ours, plain = (statistics.median(column) for column in zip(*found["seconds"], strict=True))
            note = (
                f"{ours:.3f} against {plain:.3f} s; a Llama of {found['size']:,} parameters, all trained, "
                f"median of {updates} updates"
            )
            name = f"an update on {_WORKERS} workers / with an all-reduce, {batch} × {_WINDOW} tokens"
            figures.append(Figure(name, ours / plain, "×", _TARGETS[batch], note))
    return figures


def _race(planned: Plan, updates: int, rendezvous: Rendezvous | None, _: Progress) -> Json:
    with deterministic(), joined(rendezvous, use_cpu=planned.recipe.training.use_cpu) as workers:
        pair = [kind(planned, workers, None, say_nothing) for kind in (Training, _Plain)]
        # In turns, so that both meet the same machine. The first update warms up.
        seconds = [[_time(stepper, step) for stepper in pair] for step in range(1, updates + 2)][1:]
        ours, plain = (stepper.rule.parameters.values() for stepper in pair)
        if not all(one.equal(other) for one, other in zip(ours, plain, strict=True)):
            raise RuntimeError("The two sides have other weights, though a sum of two has only one order.")
        return {"seconds": seconds, "size": sum(weight.numel() for weight in ours)}


def _time(stepper: Training, step: int) -> float:
    stepper.workers.gather(None)
    start = time.perf_counter()
    stepper.advance(step)
    stepper.workers.gather(None)
    return time.perf_counter() - start
