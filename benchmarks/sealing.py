"""How long a checkpoint of a 135M model with its optimizer state stalls training, beside a plain synced write."""

import os
import shutil
import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.figures import Figure
from sealrun.hosts.chain import chain_environment, chain_plan
from sealrun.plans.cluster import CheckpointSettings
from sealrun.runs.interfaces import Choices, Update
from sealrun.runs.job import Job
from sealrun.runs.session import Session
from sealrun.runs.verify import verify_run
from sealrun.storage import write_json


def make_state(layers: int, vocabulary: int) -> dict[str, torch.Tensor]:
    """Weights and both AdamW moments, in fp32 and in the shapes of SmolLM2-135M."""
    layer = [(576, 576), (192, 576), (192, 576), (576, 576), (1536, 576), (1536, 576), (576, 1536), (576,), (576,)]
    weights = [torch.rand(shape) for shape in [(vocabulary, 576), (576,), *layer * layers]]
    return {f"{kind}/{place}": weight + kind for kind in range(3) for place, weight in enumerate(weights)}


def plain_write(state: dict[str, torch.Tensor], folder: Path) -> float:
    """The tensors' bytes go straight to one file, with no copy, header or hash."""
    began = time.perf_counter()
    with (folder / "plain").open("wb", buffering=0) as file:
        for tensor in state.values():
            file.write(tensor.numpy().data)
        os.fsync(file.fileno())
    return time.perf_counter() - began


def sealed_write(state: dict[str, torch.Tensor], folder: Path) -> tuple[float, float]:
    """The seconds until training can go on, and until the seal is on the disk."""

    def save(checkpoint: Path) -> None:  # as the training stepper does
        save_file(state, checkpoint / "state-00000.safetensors")
        write_json(checkpoint / "state.json", {"format": 1, "step": 1})

    with closing(Session(Job(chain_plan(2), folder, chain_environment(), CheckpointSettings()))) as session:
        session.open()
        session.begin(Choices(), {})
        session.log(1, Update({"metrics.jsonl": [{"step": 1}]}))
        began = time.perf_counter()
        session.seal(save)
        stall = time.perf_counter() - began
        session.pause("benchmark")
        return stall, time.perf_counter() - began


def measure(layers: int = 30, vocabulary: int = 49152, turns: int = 3) -> list[Figure]:
    state, times = make_state(layers, vocabulary), []
    # Beside the repository, since the temporary folder may be in memory, where a sync costs nothing.
    with tempfile.TemporaryDirectory(dir=Path(__file__).parent, prefix=".sealing-") as scratch:
        for turn in range(turns):
            folder = Path(scratch, str(turn))
            folder.mkdir()
            plain = plain_write(state, folder)
            (folder / "plain").unlink()
            times.append((plain, *sealed_write(state, folder)))
            if turn == 0 and not verify_run(folder).ok:
                raise RuntimeError("The timed checkpoint does not verify.")
            shutil.rmtree(folder)
    plain, stall, whole = map(statistics.median, zip(*times, strict=True))
    gigabytes = sum(tensor.nbytes for tensor in state.values()) / 1e9
    note = f"{gigabytes:.2f} GB; {stall:.2f} s against {plain:.2f} s; medians of {turns} turns"
    return [
        Figure("Stall of sealing a checkpoint, over a plain synced write", stall / plain, "×", "at most 1.3", note),
        Figure("Time until that seal is on the disk, over the same write", whole / plain, "×", "", "training goes on"),
    ]
