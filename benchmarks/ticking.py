"""How long a learner's tick takes when there is nothing to do, as a whole process, the way cron starts it."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.figures import Figure

_MAKE_MODEL = "import sys; from support.tiny import save_tiny_model; save_tiny_model(sys.argv[1])"


def write_learner(folder: Path, rows: int) -> Path:
    """The model is tiny, since a no-op never opens it."""
    subprocess.run(
        [sys.executable, "-c", _MAKE_MODEL, folder / "model"], cwd=Path(__file__).parents[1] / "tests", check=True
    )
    lines = (json.dumps({"prompt": f"What follows {n}?", "completion": str(n + 1)}) + "\n" for n in range(rows))
    (folder / "rows.jsonl").write_text("".join(lines))
    (folder / "recipe.json").write_text(json.dumps({"model": "./model", "dataset": "rows.jsonl"}))
    learner = {"recipe": "recipe.json", "home": "home", "scorer": "exact", "max_new_tokens": 1}
    (folder / "learner.json").write_text(json.dumps(learner | {"trigger": {"min_new_rows": rows}}))
    return folder / "learner.json"


def timed_tick(learner: Path, kind: str) -> float:
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-m", "sealrun", "learner", "tick", learner, "--json"])
    if (found := json.loads(output)["kind"]) != kind:
        raise RuntimeError(f"The tick was {found}, not {kind}.")
    return time.perf_counter() - start


def measure(rows: int = 100_000) -> list[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        learner = write_learner(Path(folder), rows)
        timed_tick(learner, "baseline")
        seconds = statistics.median(timed_tick(learner, "no_op") for _ in range(5))
    note = f"median of 5 processes; SQLite, {rows:,} rows, after the baseline"
    return [Figure("A learner's no-op tick", seconds, "s", "under 3", note)]


if __name__ == "__main__":
    for figure in measure(*map(int, sys.argv[1:])):
        print(figure)
