"""How long the audit of a sweep takes. Its runs are really sealed, keep no weights, and train nothing."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from benchmarks.figures import Figure
from sealrun.operations.training import job_of
from sealrun.plans.plan import Plan
from sealrun.runs.driver import drive
from sealrun.runs.interfaces import Choices, Update
from sealrun.storage import Json
from sealrun.sweeps.launches import new_launch
from sealrun.sweeps.planning import prepare

_LOG = "x" * 450_000  # about 3,100 lines of metrics, as a run of the reference experiment has


class _Logger:
    """Logs, in one update, as many bytes as a long run does: the audit hashes them."""

    def __init__(self, plan: Plan) -> None:
        self.choices = Choices()
        self.execution: Json = {}
        self.metrics = {"eval_loss": 3 + int(plan.plan_id[:4], 16) / 2**16, "eval_rows": 2}

    def advance(self, step: int) -> Update:
        return Update({"metrics.jsonl": [{"step": step, "lines": _LOG}]}, tokens=1)

    def save(self, folder: Path) -> None:
        (folder / "state.json").write_text("{}")

    def load(self, folder: Path) -> None:
        raise AssertionError("no run is resumed")

    def finish(self, model_folder: Path | None, best: Path | None) -> Json:
        return {"metrics": self.metrics}


def _make_sweep(folder: Path, runs: int) -> Path:
    (folder / "model").mkdir()
    for name in ("config.json", "model.safetensors"):
        (folder / "model" / name).write_text("{}")
    rows = ({"prompt": f"{n} + 1", "completion": str(n + 1)} for n in range(10))
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    recipe = {"model": "./model", "dataset": "rows.jsonl", "evaluation": {"split": 0.2}, "training": {"max_steps": 1}}
    (folder / "base.json").write_text(json.dumps(recipe | {"checkpoint": {"keep": 0, "save_model": False}}))
    grid = {"training.learning_rate": [(n + 1) / 1000 for n in range(runs // 3)]}
    file = {"recipe": "base.json", "output_dir": "sweep", "grid": grid, "seeds": [42, 43, 44]}
    (folder / "sweep.json").write_text(json.dumps(file))
    with mock.patch("os.fsync"):  # making the runs is not what is measured
        sweep = prepare(folder / "sweep.json")
        new_launch(sweep, sweep.cells).save(sweep)
        for plan in map(sweep.plan, sweep.cells):
            drive(job_of(plan), lambda *_, plan=plan: _Logger(plan))
    os.sync()
    return sweep.root


def _seconds_to_audit(runs: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "sealrun", "sweep", "audit", str(_make_sweep(Path(folder), runs)), "--json"]
        start = time.perf_counter()
        done = subprocess.run(command, check=True, capture_output=True)
        seconds = time.perf_counter() - start
    assert json.loads(done.stdout)["counts"] == {"completed": runs}
    return seconds


def measure(runs: int = 240) -> list[Figure]:
    small, large = _seconds_to_audit(runs), _seconds_to_audit(10 * runs)
    note = f"the whole command, with warm caches; no weights, and {len(_LOG) // 1000} kB of metrics a run"
    return [
        Figure(f"Audit of {runs:,} runs", small, "s", "under 5 s", note),
        Figure(f"Audit of {10 * runs:,} runs, against {runs:,}", large / small, "×", "about 10", f"{large:.1f} s"),
    ]
