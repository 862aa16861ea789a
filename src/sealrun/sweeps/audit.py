"""Checks that a sweep ran as it was frozen. It finds every failure, and changes no run."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from sealrun.errors import InputError, SealrunError
from sealrun.plans.difference import execution_changes
from sealrun.plans.plan import Plan
from sealrun.runs.chain import read_record
from sealrun.runs.layout import is_run
from sealrun.storage import Json, hash_value, read_json
from sealrun.sweeps.accounts import Accounts, read_accounts
from sealrun.sweeps.checks import Finding, check_run
from sealrun.sweeps.definition import Cell
from sealrun.sweeps.evidence import facts, input_hashes
from sealrun.sweeps.frozen import RUNS, Sweep
from sealrun.sweeps.records import Record, describe
from sealrun.sweeps.status import SETTLED, Run, read_run

_SPOILING = {"frozen", "grid", "data", "plan", "seal", "environment"}


@dataclass(frozen=True)
class Failure:
    check: str
    message: str
    run: str | None = None
    settings: Json | None = None

    def __str__(self) -> str:
        run = f"{self.run} ({describe(self.settings)}): " if self.settings else f"{self.run}: " if self.run else ""
        return f"[{self.check}] {run}{self.message}"


@dataclass
class Findings:
    accounts: Accounts
    failures: list[Failure] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)
    """One for each run. A run that failed a check has no value."""

    @property
    def spoilt(self) -> list[str]:
        """The failures that show it is not what it claims to be, unlike those of runs that gave no result."""
        return [str(failure) for failure in self.failures if failure.check in _SPOILING]

    def require_unspoilt(self, sweep: Sweep, use: str) -> None:
        if self.spoilt:
            raise SealrunError(
                "\n  ".join([f"{sweep.root} fails its audit, so it cannot be {use}:", *self.spoilt])
                + "\nRestore those files. For a run, `sealrun train` on its folder repairs what it can; "
                "or remove that folder, and run the sweep again."
            )


def examine(sweep: Sweep, metric: str | None = None) -> Findings:
    metric, found = metric or sweep.protocol.metric, Findings(read_accounts(sweep))
    found.failures += [Failure("frozen", line) for line in [*sweep.damage(), *found.accounts.damage]]
    found.failures += [Failure("grid", line) for line in _grid(sweep)]
    owners = {plan_id: name for name, plan_id in sweep.manifest.plans.items()}
    inputs: dict[str, set[str]] = defaultdict(set)
    for cell in sweep.cells:
        run, plan = read_run(sweep, cell, found.accounts.queued), _frozen_plan(sweep, cell)
        if plan is None:
            findings = [("frozen", "its frozen plan is missing or was edited, so the run cannot be checked")]
        else:
            findings = list(check_run(run, plan, read_json(sweep.plan_file(cell)), metric, owners))
            for name, digest in input_hashes(plan).items():
                inputs[name].add(digest)
        findings += _launch(run, found.accounts)
        found.failures += [Failure(check, message, cell.name, cell.settings) for check, message in findings]
        note = "" if not findings else run.state if run.state != "completed" else f"failed the {findings[0][0]} check"
        value = None if findings else run.metric(metric)
        found.records.append(Record(cell.settings, cell.seed, value, note, facts(plan) if plan else {}))
        found.runs.append(run)
    changed = [name for name, digests in inputs.items() if len(digests) > 1]
    found.failures += [Failure("data", f"{name} is not the same in all the runs that read it") for name in changed]
    if len(owners) < len(sweep.manifest.plans):
        found.warnings.append(
            "Some settings make the same plan: they change how a run is executed, not what it learns."
        )
    found.warnings += _warnings(found)
    return found


def _frozen_plan(sweep: Sweep, cell: Cell) -> Plan | None:
    try:
        plan = sweep.plan(cell)
    except InputError:
        return None
    return plan if hash_value(plan.definition) == plan.plan_id == sweep.manifest.plans.get(cell.name) else None


def _grid(sweep: Sweep) -> Iterator[str]:
    """A missing run is named with the checks of runs."""
    names = {cell.name for cell in sweep.cells}
    for name in sorted(names ^ sweep.manifest.plans.keys()):
        yield f"the manifest's grid and its list of plans disagree about {name}"
    for path in sorted((sweep.root / RUNS).glob("[!.]*")):
        if path.name not in names and is_run(path):
            yield f"{RUNS}/{path.name} is no run of the grid"


def _launch(run: Run, accounts: Accounts) -> Iterator[Finding]:
    if run.cell.name not in accounts.latest:
        if run.state in SETTLED and not accounts.damage:
            yield "launch", "no record says that the sweep started it"
    elif problem := accounts.problem(run.cell.name):
        yield "slurm", problem


def _warnings(found: Findings) -> Iterator[str]:
    for run in found.runs:
        with suppress(InputError):  # of a later release, which is a failure already
            for loss in stored.losses if (stored := read_record(run.folder)) else []:
                yield f"{run.cell.name} has recorded a loss. {loss.path}: {loss.detail}."
    pairs = zip(found.records, found.runs, strict=True)
    sound = [(record, run.result) for record, run in pairs if run.result and not record.note]
    if len({record.facts.get("evaluation.dataset") for record, _ in sound}) > 1:
        yield "The settings were measured on different validation data, so the ranking compares unlike things."
    if dropped := max((result.metrics.get("eval_rows_dropped") or 0 for _, result in sound), default=0):
        yield f"Up to {dropped:,.0f} validation rows were dropped as overlong, as data.overlong allows."
    if cut := max((result.metrics.get("eval_rows_truncated") or 0 for _, result in sound), default=0):
        yield f"Up to {cut:,.0f} validation rows were cut, so runs of unlike training.max_length compare unlike things."
    first: dict[str, Json] = {}
    for record, result in sound:
        # Another setting may rightly run another way, but the seeds of one should not.
        if changes := execution_changes(
            first.setdefault(describe(record.settings), result.execution), result.execution
        ):
            yield f"The runs were not all executed alike ({'; '.join(changes)}), which changes their rounding."
            return
