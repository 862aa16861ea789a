"""`sealrun report`."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from sealrun.cli.output import SHOWN, JsonFlag, more, say, say_notes, show
from sealrun.cli.runs import require_paths
from sealrun.cli.sweeps import GoalOption, Metric
from sealrun.errors import InputError, counted
from sealrun.storage import write_text

commands = typer.Typer()
_REPORT = "report.html"


@commands.command()
def report(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="PATH...", help="A run, several runs, a folder of runs, a sweep, comparison, learner or CSV file."
        ),
    ],
    out: Annotated[Path | None, typer.Option("--out", "-o", help=f"The page: {_REPORT} in PATH by default.")] = None,
    metric: Metric = None,
    goal: GoalOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Write one self-contained HTML page."""
    from sealrun.learner.home import is_learner, private_files

    path = paths[0]
    problems: list[str] = []
    if out and out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out {out} is not the name of a page. End it in .html.")
    if len(paths) == 1 and path.suffix.lower() in (".csv", ".tsv") and not path.is_dir():
        from sealrun.reports.sweep import file_page

        html, default = file_page(path, metric, goal), Path(f"{path.stem}.html")
    elif metric or goal:
        raise InputError(f"--metric and --goal are for a CSV file of runs, and {path} is none. Leave them out.")
    else:
        html, folder, problems = (None if paths[1:] else _page(path)) or _runs_page(paths, out)
        default = folder / _REPORT
    with private_files() if is_learner(path) else nullcontext():
        write_text(out or default, html)
    result = {"report": str(out or default)} | ({"status": "failed", "problems": problems} if problems else {})
    show(result, as_json, lambda result: [f"Wrote {result['report']}"])
    if problems:
        subject = "a run" if paths[1:] else path
        heading = f"error: {subject} fails verification, as the page says at its top:"
        say("\n  ".join([heading, *problems[:SHOWN], *more(problems)]))
        raise typer.Exit(1)
    require_paths(paths)


def _runs_page(paths: list[Path], out: Path | None) -> tuple[str, Path, list[str]]:
    from sealrun.reports.overview import read_overview
    from sealrun.reports.page import is_page
    from sealrun.reports.runs import runs_page

    folder = Path() if paths[1:] else paths[0]
    if not out and (folder / _REPORT).exists() and not is_page(folder / _REPORT):  # this folder is not Sealrun's own
        raise InputError(f"{folder / _REPORT} is not a page that Sealrun wrote. Name another file with --out.")
    found = read_overview(paths, thorough=True)
    say_notes(f"{path} {reason}, and is left out." for path, reason in found.left_out.items())
    title = counted(len(found.runs), "run") if paths[1:] else folder.resolve().name
    return runs_page(title, found), folder, found.problems


def _page(path: Path) -> tuple[str, Path, list[str]] | None:
    """The page, the folder that it belongs in, and whatever is not as it was sealed. None for any other folder."""
    from sealrun.learner.home import is_learner
    from sealrun.reports.comparison import comparison_page
    from sealrun.reports.overview import is_one_run
    from sealrun.reports.run import run_page
    from sealrun.reports.sweep import sweep_page
    from sealrun.runs.layout import is_run
    from sealrun.runs.verify import verify_run
    from sealrun.sweeps.audit import examine
    from sealrun.sweeps.compare import COMPARISON
    from sealrun.sweeps.frozen import is_sweep, open_sweep

    if is_run(path) and is_one_run([path]):
        verified = verify_run(path)
        return run_page(path, verified), path, list(map(str, verified.problems))
    if is_sweep(path):
        found = examine(sweep := open_sweep(path))
        return sweep_page(sweep, found), path, found.spoilt
    if (path / COMPARISON).is_file():
        return comparison_page(path / COMPARISON), path, []
    if is_learner(path):
        from sealrun.reports.learner import learner_page

        return *learner_page(path), []
    if path.is_dir():
        return None
    raise InputError(
        f"{path} {'holds nothing to report on' if path.exists() else 'does not exist'}. Give the folder of a run, "
        "a sweep or a comparison, a folder of runs, a learner, or a CSV file of runs."
    )
