"""How quickly `sealrun` answers, and how planning and resuming scale with the rows.

Run alone as `python -m benchmarks.planning [ROWS]`.
"""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from benchmarks.figures import Figure
from sealrun.data.order import Order
from sealrun.operations.planning import plan
from sealrun.plans.inputs import locate, planned_inputs

BATCH = 16
# A child's peak memory starts from its parent's, which may hold torch. So a small process starts the command.
LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(time.perf_counter() - start, peak / 1e6 * (1 if sys.platform == "darwin" else 1024))
"""


def measure(rows: int = 1_000_000) -> list[Figure]:
    with tempfile.TemporaryDirectory() as name, mock.patch.dict(os.environ, SEALRUN_CACHE=f"{name}/cache"):
        folder = Path(name)
        small, tenth, whole = (write_recipe(folder, count) for count in (200, rows // 10, rows))
        help_seconds = statistics.median(run("--help")[0] for _ in range(5))
        small_seconds = statistics.median(run("plan", str(small), cache=folder / f"cold-{n}")[0] for n in range(5))
        tenth_seconds, _ = run("plan", str(tenth))
        seconds, megabytes = run("plan", str(whole))
        again, _ = run("plan", str(whole))
        late = late_against_early(whole)
        size = f"{whole.with_suffix('.jsonl').stat().st_size / 1e6:,.0f} MB of `messages` rows, empty cache"
    return [
        Figure("`sealrun --help`", help_seconds, "s", "under 0.5", "median of 5 processes"),
        Figure("`plan`, 200 rows", small_seconds, "s", "under 1", "median of 5 processes, local model, empty cache"),
        Figure(f"`plan`, {rows:,} rows", seconds, "s", "under 30", size),
        Figure(f"`plan`, {rows:,} rows: peak memory", megabytes, "MB", "under 500", "resident set of that process"),
        Figure(f"`plan`, {rows:,} rows, again", again, "s", "", "the file and its index are hashed, not parsed"),
        Figure("`plan`, ten times the rows", seconds / tenth_seconds, "×", "about 10", "whole processes"),
        Figure("Fetching a late batch against an early one", late, "×", "about 1", "medians of 200 updates, in turns"),
    ]


def write_recipe(folder: Path, rows: int) -> Path:
    model = folder / "model"
    model.mkdir(exist_ok=True)
    # Planning hashes a model's files and never loads them.
    (model / "config.json").write_text('{"model_type": "llama"}')
    (model / "model.safetensors").write_bytes(bytes(1024))
    draw = random.Random(0)
    words = ["".join(draw.choices("abcdefghijklmnopqrstuvwxyz", k=draw.randint(2, 8))) for _ in range(5000)]
    texts = [" ".join(draw.choices(words, k=34)) for _ in range(1009)]
    with (folder / f"{rows}.jsonl").open("w") as file:
        for number in range(rows):
            user = f'{{"role": "user", "content": "{number}. {texts[number % 1009]}"}}'
            assistant = f'{{"role": "assistant", "content": "{texts[number * 7 % 1009]}"}}'
            file.write(f'{{"messages": [{user}, {assistant}]}}\n')
    recipe = {
        "model": "./model",
        "dataset": f"{rows}.jsonl",
        "output_dir": "run",
        "training": {"num_train_epochs": 3, "global_batch_size": BATCH},
    }
    path = folder / f"{rows}.yaml"
    path.write_text(json.dumps(recipe))
    return path


def run(*arguments: str, cache: Path | None = None) -> tuple[float, float]:
    """The seconds and the peak megabytes of one command."""
    environment = os.environ | ({"SEALRUN_CACHE": str(cache)} if cache else {})
    command = [sys.executable, "-c", LAUNCHER, sys.executable, "-m", "sealrun", *arguments]
    seconds, megabytes = subprocess.check_output(command, env=environment, text=True).split()
    return float(seconds), float(megabytes)


def late_against_early(recipe: Path) -> float:
    """All that a resumed run does to find its place in the data is to fetch the batch of its step."""
    planned = plan(recipe)
    rows = planned_inputs(planned).stages[0]

    def fetch(step: int) -> float:
        start = time.perf_counter()
        stage, places = locate(planned, step)
        for row in Order(rows, planned.recipe.seed, stage).update(places):
            rows[row]
        return time.perf_counter() - start

    pairs = [(fetch(step), fetch(planned.total_updates - step)) for step in range(1, 201)]
    early, late = map(statistics.median, zip(*pairs, strict=True))
    return late / early


if __name__ == "__main__":
    for figure in measure(*map(int, sys.argv[1:])):
        print(figure)
