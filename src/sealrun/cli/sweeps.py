"""`sealrun sweep`: run, status, audit, confirm, summary and compare."""

import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from sealrun.cli import sweep_output
from sealrun.cli.output import JsonFlag, Place, SetOption, say, show
from sealrun.errors import PAUSED_EXIT_STATUS, InputError

if TYPE_CHECKING:
    from sealrun.plans.cluster import SlurmSettings
    from sealrun.sweeps.frozen import Sweep

commands = typer.Typer()
group = typer.Typer(help="Run a grid of settings, audit it, and compare it with another.", no_args_is_help=True)
commands.add_typer(group, name="sweep")

_THROTTLE = 8


Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The sweep's output_dir, or its file.")]
Jobs = Annotated[int | None, typer.Option(min=1, help=f"Runs at a time: 1 by default, and {_THROTTLE} on Slurm.")]
On = Annotated[Place, typer.Option(help="Run here, or submit a Slurm array.")]
Metric = Annotated[str | None, typer.Option(metavar="COLUMN", help="The metric. A CSV file needs it.")]
GoalOption = Annotated[
    Literal["min", "max"] | None, typer.Option(help="Whether less or more is better. A loss needs none.")
]


@group.command()
def run(
    path: Annotated[Path, typer.Argument(metavar="SWEEP", help="A sweep file, or the folder of a frozen sweep.")],
    jobs: Jobs = None,
    on: On = "local",
    overrides: SetOption = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check and list the runs, and write nothing.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Freeze grid × seeds with the code, and run whatever is not done."""
    from sealrun.sweeps.planning import prepare, preview, slurm_settings

    if dry_run:
        return show(preview(path, overrides or ()), as_json, sweep_output.planned)
    sweep = prepare(path, overrides or (), say)
    _start(sweep, slurm_settings(sweep, path, overrides or ()) if on == "slurm" else None, jobs, as_json)


@group.command()
def status(path: Folder, as_json: JsonFlag = False) -> None:
    """Show how far the runs are, and the ranking so far."""
    from sealrun.sweeps.planning import locate
    from sealrun.sweeps.status import sweep_status

    show(sweep_status(locate(path)), as_json, sweep_output.status)


@group.command()
def audit(path: Folder, as_json: JsonFlag = False) -> None:
    """Check every run against the frozen sweep, rank the settings, and write audit/."""
    from sealrun.sweeps import results
    from sealrun.sweeps.planning import locate

    found = results.audit(locate(path))
    show(found, as_json, sweep_output.audit)
    raise typer.Exit(0 if found["ok"] else 1)


@group.command()
def confirm(
    path: Folder,
    top: Annotated[int, typer.Option(min=2, help="How many of the best settings to run again.")] = 3,
    seeds: Annotated[int, typer.Option(min=2, max=1000, help="How many new seeds to give each.")] = 5,
    jobs: Jobs = None,
    on: On = "local",
    as_json: JsonFlag = False,
) -> None:
    """Run the best settings on new seeds, which had no part in picking them."""
    from sealrun.plans.environment import source_hash
    from sealrun.sweeps.confirmation import prepare_confirmation
    from sealrun.sweeps.planning import locate, slurm_settings

    first = locate(path)
    if first.manifest.environment["sealrun_source"] != source_hash():
        # The frozen code will run the new plans, and would refuse any key that recipes have gained since.
        _become_frozen(first, ["confirm", str(path), f"--top={top}", f"--seeds={seeds}", f"--on={on}"], jobs, as_json)
    sweep = prepare_confirmation(first, top, seeds)
    _start(sweep, slurm_settings(sweep, path) if on == "slurm" else None, jobs, as_json)


@group.command()
def summary(
    path: Annotated[Path, typer.Argument(metavar="CSV", help="A row for each run: settings, seed and metric.")],
    metric: Metric = None,
    goal: GoalOption = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the ranking here, as CSV.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Rank the runs in a CSV file, which are taken on record."""
    from sealrun.sweeps.results import summarise_file

    show(summarise_file(path, metric, goal, out), as_json, sweep_output.ranking)


@group.command()
def compare(
    a: Annotated[Path, typer.Argument(metavar="A", help="A sweep's folder, or a CSV file of runs.")],
    b: Annotated[Path, typer.Argument(metavar="B", help="The same, to subtract from A.")],
    metric: Metric = None,
    vary: Annotated[list[str] | None, typer.Option(metavar="KEY", help="A key that may differ. Repeat it.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Where to write: ./compare-A-B by default.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Pair the runs of two sweeps by settings and seed, and give the differences."""
    from sealrun.sweeps import compare as comparing

    comparison = comparing.compare(a, b, metric, [key.strip() for keys in vary or () for key in keys.split(",")])
    files = comparing.write_comparison(comparison, out or Path(f"compare-{a.resolve().stem}-{b.resolve().stem}"))
    show(comparison | {"files": list(map(str, files))}, as_json, sweep_output.comparison)


@group.command(hidden=True)
def task(folder: Path, runs: str) -> None:
    """What each task of a sweep's Slurm array does."""
    invoked = time.time()
    from sealrun.operations.training import train
    from sealrun.runs.interfaces import Printed
    from sealrun.runs.signals import catch_signals
    from sealrun.sweeps.arrays import plan_of_task
    from sealrun.sweeps.frozen import open_sweep

    with catch_signals():
        result = train(plan_of_task(open_sweep(folder), runs), progress=Printed(), invoked=invoked)
    raise typer.Exit(PAUSED_EXIT_STATUS if result["status"] == "paused" else 0)


def _start(sweep: "Sweep", slurm: "SlurmSettings | None", jobs: int | None, as_json: bool) -> None:
    from sealrun.operations.launcher import threads_for
    from sealrun.sweeps.arrays import submit_missing
    from sealrun.sweeps.local import run_missing
    from sealrun.sweeps.status import UNDER_WAY, left_to_run, sweep_status

    if slurm:
        submitted = submit_missing(sweep, slurm, jobs or _THROTTLE)
        return show(sweep_status(sweep) | submitted, as_json, sweep_output.submitted)
    if not sweep.is_executing and left_to_run(sweep):
        if jobs and jobs > 1:
            os.environ.setdefault("OMP_NUM_THREADS", str(threads_for(jobs)))
        _become_frozen(sweep, ["run", str(sweep.root)], jobs, as_json)
    outcomes = run_missing(sweep, jobs or 1, say)
    states, now = {outcome.state for outcome in outcomes}, sweep_status(sweep)
    if states == {"refused"}:
        raise InputError(
            f"No run could start{outcomes[0].detail}\n"
            f"The plans in {sweep.root} are frozen: to change them, remove it or choose a new output_dir."
        )
    if "paused" in states or UNDER_WAY & now["counts"].keys():
        show(now | ({"status": "paused"} if "paused" in states else {}), as_json, sweep_output.status)
        raise typer.Exit(PAUSED_EXIT_STATUS)
    audit(sweep.root, as_json)


def _become_frozen(sweep: "Sweep", arguments: list[str], jobs: int | None, as_json: bool) -> None:
    """Replaces this process by the frozen copy of Sealrun, so that signals and the exit status are its own."""
    sweep.require_whole()
    options = ([f"--jobs={jobs}"] if jobs else []) + (["--json"] if as_json else [])
    command = sweep.command("sweep", *arguments, *options)
    sys.stderr.flush()
    os.execvp(command[0], command)
