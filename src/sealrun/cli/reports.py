"""`sealrun report`."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from sealrun.cli.output import JsonFlag, show
from sealrun.cli.sweeps import GoalOption, Metric
from sealrun.errors import InputError
from sealrun.storage import write_text

commands = typer.Typer()
_REPORT = "report.html"


@commands.command()
def report(
    path: Annotated[
        Path, typer.Argument(metavar="PATH", help="A run, sweep, comparison, learner or CSV file of runs.")
    ],
    out: Annotated[Path | None, typer.Option("--out", "-o", help=f"The page: {_REPORT} in PATH by default.")] = None,
    metric: Metric = None,
    goal: GoalOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Write one self-contained HTML page."""
    from sealrun.learner.home import is_learner, private_files

    if out and out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out {out} is not the name of a page. End it in .html.")
    if path.suffix.lower() in (".csv", ".tsv") and not path.is_dir():
        from sealrun.reports.sweep import file_page

        html, default = file_page(path, metric, goal), Path(f"{path.stem}.html")
    elif metric or goal:
        raise InputError(f"--metric and --goal are for a CSV file of runs, and {path} is none. Leave them out.")
    else:
        html, folder = _page(path)
        default = folder / _REPORT
    with private_files() if is_learner(path) else nullcontext():
        write_text(out or default, html)
    show({"report": str(out or default)}, as_json, lambda result: [f"Wrote {result['report']}"])


def _page(path: Path) -> tuple[str, Path]:
    """The page, and the folder that it belongs in."""
    from sealrun.learner.home import is_learner
    from sealrun.reports.comparison import comparison_page
    from sealrun.reports.run import run_page
    from sealrun.reports.sweep import sweep_page
    from sealrun.runs.layout import PLAN
    from sealrun.sweeps.compare import COMPARISON
    from sealrun.sweeps.frozen import is_sweep, open_sweep

    if (path / PLAN).is_file():
        return run_page(path), path
    if is_sweep(path):
        return sweep_page(open_sweep(path)), path
    if (path / COMPARISON).is_file():
        return comparison_page(path / COMPARISON), path
    if is_learner(path):
        from sealrun.reports.learner import learner_page

        return learner_page(path)
    raise InputError(
        f"{path} {'holds nothing to report on' if path.exists() else 'does not exist'}. Give the folder of a run, "
        "a sweep or a comparison, a learner, or a CSV file of runs."
    )
