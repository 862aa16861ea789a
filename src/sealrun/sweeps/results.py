"""What the audit writes: audit/runs.csv, audit/summary.csv and audit/results.json."""

from collections import Counter
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from sealrun.errors import InputError
from sealrun.plans.environment import source_hash
from sealrun.runs import layout
from sealrun.runs.chain import pruned_steps
from sealrun.runs.seals import CheckpointSeal, FinalSeal, entries, read_stamped
from sealrun.storage import Json, hash_file, timestamp, write_json
from sealrun.sweeps.audit import Findings, examine
from sealrun.sweeps.frozen import FORMAT, FROZEN, MANIFEST, RUNS, Sweep
from sealrun.sweeps.launches import LAUNCHES
from sealrun.sweeps.ranking import rank
from sealrun.sweeps.records import settings_key
from sealrun.sweeps.status import rank_sweep
from sealrun.sweeps.tables import FACT_COLUMNS, RUN_COLUMNS, read_runs, write_groups, write_table

AUDIT = "audit"
SUMMARY_COLUMNS = ("rank", "seeds", "mean", "std", "difference", "paired_std", "low", "high", "verdict")


def audit(sweep: Sweep) -> Json:
    """Examines the sweep and writes the three files, also when it fails: a run that failed a check has no value."""
    found, folder = examine(sweep), sweep.root / AUDIT
    summary = summarise(sweep, found)
    _write_runs(folder / "runs.csv", sweep, found)
    write_groups(folder / "summary.csv", summary["groups"], SUMMARY_COLUMNS)
    record = {
        "protocol": sweep.protocol.model_dump(mode="json"),
        "environment": sweep.manifest.environment,
        "audited_with": source_hash(),
        "launches": [launch.model_dump(exclude={"format", "plan_id"}) for launch in found.accounts.launches],
        "artefacts": _artefacts(sweep, found),
    }
    write_json(folder / "results.json", {"format": FORMAT} | summary | record)
    return summary


def summarise(sweep: Sweep, found: Findings) -> Json:
    ranking, results = rank_sweep(sweep, found.records), [run.result for run in found.runs if run.result]
    winner = ranking["winner"] and settings_key(ranking["winner"]["settings"])
    return {
        "status": "failed" if found.failures else "passed",
        "ok": not found.failures,
        "sweep": str(sweep.root),
        "sweep_id": sweep.manifest.sweep_id,
        "counts": dict(Counter(run.state for run in found.runs)),
        "failures": [asdict(failure) | {"text": str(failure)} for failure in found.failures],
        **ranking,
        "winner_runs": [str(run.folder) for run in found.runs if settings_key(run.cell.settings) == winner],
        "warnings": ranking["warnings"] + found.warnings,
        "dates": {
            "frozen": sweep.manifest.created,
            "first_start": min((result.started for result in results if result.started), default=None),
            "last_finish": max((result.finished for result in results if result.finished), default=None),
            "audited": timestamp(),
        },
    }


def summarise_file(path: Path, metric: str | None, goal: str | None, out: Path | None = None) -> Json:
    """The ranking of a CSV file of runs. Nothing in it can be checked."""
    if path.is_dir():
        raise InputError(f"{path} is a folder, not a CSV file. A sweep's folder is ranked by `sealrun sweep audit`.")
    if out and out.resolve() == path.resolve():
        raise InputError(f"--out {out} would overwrite the runs. Choose another file.")
    records = read_runs(path, metric)
    assert metric is not None
    if goal is None and not metric.casefold().endswith("loss"):
        raise InputError(f"Is less or more {metric} better? Add --goal min or --goal max.")
    ranking = rank(records, metric, "max" if goal == "max" else "min")
    if len(ranking["groups"]) == len(records) and len({record.seed for record in records}) > 1:
        names = ", ".join(records[0].settings)
        ranking["warnings"] = [
            f"No two runs have the same settings. If one of {names} is no setting, remove its column."
        ]
    if lost := Counter(record.note for record in records if record.value is None):
        reasons = ", ".join(f"{reason} ({count:,})" for reason, count in lost.items())
        ranking["warnings"].append(f"Runs with no result, whose settings are not ranked: {reasons}.")
    if out:
        write_groups(out, ranking["groups"], SUMMARY_COLUMNS)
    return {"path": str(path), "sha256": hash_file(path), "evidence": "on record", **ranking}


def _write_runs(path: Path, sweep: Sweep, found: Findings) -> None:
    rows = []
    for run, record in zip(found.runs, found.records, strict=True):
        cell, status = run.cell, "rejected" if run.state == "completed" and record.note else run.state
        known = (run.result.to_json() if run.result else {}) | record.facts
        known |= {"status": status, "run": cell.name, "plan_id": sweep.manifest.plans.get(cell.name)}
        rows.append([*cell.settings.values(), cell.seed, record.value, *map(known.get, RUN_COLUMNS + FACT_COLUMNS)])
    write_table(path, [*sweep.cells[0].settings, "seed", sweep.protocol.metric, *RUN_COLUMNS, *FACT_COLUMNS], rows)


def _artefacts(sweep: Sweep, found: Findings) -> dict[str, str]:
    """The hash of every file as it is now. Weights that were just verified are not read a second time."""
    names = [MANIFEST, f"{AUDIT}/runs.csv", f"{AUDIT}/summary.csv"]
    names += [f"{FROZEN}/{name}" for name in sweep.manifest.files]
    names += [f"{LAUNCHES}/{name}" for name in entries(sweep.root / LAUNCHES)]
    verified: dict[str, str] = {}
    for cell, record in zip(sweep.cells, found.records, strict=True):
        folder, prefix = sweep.folder(cell), f"{RUNS}/{cell.name}/"
        names += [prefix + name for name in entries(folder) if name.partition("/")[0] not in layout.UNSEALED]
        verified |= {} if record.note else {prefix + name: digest for name, digest in _sealed(folder).items()}
    hashes = {}
    for name in names:
        with suppress(FileNotFoundError, IsADirectoryError):  # named as a failure already, or pruned by a live run
            hashes[name] = verified.get(name) or hash_file(sweep.root / name)
    return hashes


def _sealed(run: Path) -> dict[str, str]:
    final = read_stamped(FinalSeal, run, run / layout.SEAL)
    hashes = {name: digest.sha256 for name, digest in final.files.items()}
    for step in set(final.checkpoints) - pruned_steps(run):
        folder = layout.checkpoint_path(run, step)
        files = read_stamped(CheckpointSeal, run, folder / layout.SEAL).files
        hashes |= {(folder / name).relative_to(run).as_posix(): digest.sha256 for name, digest in files.items()}
    return hashes
