"""Four packed workers against one model, at the same global batch."""

import random
import statistics
import string
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.figures import Figure
from sealrun.operations.planning import plan
from sealrun.runs.interfaces import say_nothing
from sealrun.training.machine import deterministic
from sealrun.training.stepper import Training
from sealrun.training.workers import Workers

_RECIPE = Path(__file__).parents[1] / "examples/pretraining/small.yaml"
_WINDOW, _BATCH, _UPDATES = 128, 64, 6
_MODEL = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 192,
    "num_attention_heads": 3,
    "intermediate_size": 512,
    "vocab_size": 2048,
    "max_position_embeddings": _WINDOW,
    "tie_word_embeddings": True,
}
_PASSES = {"default passes": None, "one batched pass": _WINDOW * _BATCH}


def measure() -> list[Figure]:
    figures = []
    with tempfile.TemporaryDirectory() as scratch, deterministic():
        text = Path(scratch, "text.txt")
        text.write_text("".join(random.Random(0).choices(string.ascii_lowercase + " \n", k=100_000)))
        for name, tokens in _PASSES.items():
            pair = [_stepper(text, tokens, decentralized) for decentralized in (None, {"num_models": 4})]
            # In turns, so that both meet the same machine. The first update warms up.
            seconds = [[_time(stepper, step) for stepper in pair] for step in range(1, _UPDATES + 2)][1:]
            one, packed = (_WINDOW * _BATCH / statistics.median(column) for column in zip(*seconds, strict=True))
            size = sum(weight.numel() for weight in pair[0].objective.module.parameters())
            note = (
                f"{packed:,.0f} against {one:,.0f} tokens/s; a Llama of {size:,} parameters, {_BATCH} × {_WINDOW} "
                f"tokens an update, AWC with the consensus distance logged, median of {_UPDATES} updates"
            )
            figures.append(Figure(f"4 packed workers / one model, {name}", packed / one, "×", "≥ 0.9", note))
    return figures


def _stepper(text: Path, tokens_per_pass: int | None, decentralized: dict[str, int] | None) -> Training:
    changes = {
        "dataset": str(text),
        "output_dir": str(text.with_name("run")),
        "model.config": _MODEL,
        "evaluation": None,
        "decentralized": decentralized,
        "training.global_batch_size": _BATCH,
        "training.logging_steps": 1,
        "runtime.max_tokens_per_pass": tokens_per_pass,
    }
    return Training(plan(_RECIPE, changes), Workers(torch.device("cpu")), None, say_nothing)


def _time(stepper: Training, step: int) -> float:
    start = time.perf_counter()
    stepper.advance(step)
    return time.perf_counter() - start
