"""Where a sweep stands. This believes each run's result.json: the audit is what checks them."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sealrun.errors import InputError
from sealrun.plans.difference import differences
from sealrun.plans.environment import current_environment
from sealrun.runs.lock import is_live, take_lock
from sealrun.runs.results import Result, read_result
from sealrun.storage import Json
from sealrun.sweeps.accounts import Accounts, read_accounts
from sealrun.sweeps.definition import Cell
from sealrun.sweeps.frozen import LOGS, Sweep
from sealrun.sweeps.ranking import rank
from sealrun.sweeps.records import Record

SETTLED = {"completed", "diverged"}
"""A diverged run would diverge again, so it is a result and not a job left to do."""
UNDER_WAY = {"running", "queued"}


def state_of(folder: Path, result: Result | None, *, queued: bool) -> str:
    status = result.status if result else None
    if status == "completed":
        return "completed"
    if is_live(folder):
        return "running"
    if result and result.diverged:
        return "diverged"
    if queued:
        return "queued"
    return str(status) if status in ("paused", "failed") else "interrupted" if status else "missing"


def metric_of(result: Result | None, metric: str) -> float | None:
    value = result.metrics.get(metric) if result else None
    return None if value is None else float(value)


def left_to_run(sweep: Sweep) -> list[Cell]:
    accounts = read_accounts(sweep)
    return [cell for cell in sweep.cells if _run(sweep, cell, accounts)["status"] not in SETTLED | UNDER_WAY]


@contextmanager
def claim(sweep: Sweep) -> Iterator[list[Cell]]:
    """The runs that are left, which nobody else starts meanwhile. The code and libraries must be the frozen ones."""
    sweep.require_whole()
    lock = take_lock(sweep.root)
    try:
        if cells := left_to_run(sweep):
            _require_libraries(sweep)
            (sweep.root / LOGS).mkdir(exist_ok=True)
        yield cells
    finally:
        lock.release()


def _require_libraries(sweep: Sweep) -> None:
    frozen = sweep.manifest.environment
    here = current_environment("trl" if "trl" in frozen else "sealrun") | {"sealrun_source": frozen["sealrun_source"]}
    if changes := differences(frozen, here):
        raise InputError(
            "\n  ".join([f"The libraries have changed since {sweep.root} was frozen:", *changes])
            + "\nGo back to those versions, or run the sweep with a new output_dir."
        )


def sweep_status(sweep: Sweep) -> Json:
    accounts = read_accounts(sweep)
    runs = [_run(sweep, cell, accounts) for cell in sweep.cells]
    counts = Counter(run["status"] for run in runs)
    records = [Record(run["settings"], run["seed"], run["value"], run["status"]) for run in runs]
    return {
        "status": "running" if UNDER_WAY & counts.keys() else "completed" if counts.keys() <= SETTLED else "unfinished",
        "sweep": str(sweep.root),
        "sweep_id": sweep.manifest.sweep_id,
        "counts": dict(counts),
        **rank_sweep(sweep, records),
        "runs": runs,
    }


def rank_sweep(sweep: Sweep, records: list[Record]) -> Json:
    protocol = sweep.protocol
    return rank(records, protocol.metric, protocol.goal, favourite=protocol.only[0] if protocol.only else None)


def _run(sweep: Sweep, cell: Cell, accounts: Accounts) -> Json:
    result = read_result(sweep.folder(cell))
    state = state_of(sweep.folder(cell), result, queued=cell.name in accounts.queued)
    task = accounts.problem(cell.name) if state not in SETTLED | UNDER_WAY else None
    return {
        "run": cell.name,
        "settings": cell.settings,
        "seed": cell.seed,
        "status": state,
        "value": metric_of(result, sweep.protocol.metric) if state == "completed" else None,
        "error": None if state in UNDER_WAY else (result and result.error) or task,
    }
