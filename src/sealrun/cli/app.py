"""The `sealrun` command. Commands import their work when called, so that --help stays quick."""

import json
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

import sealrun
from sealrun.cli import (
    clusters,
    exporting,
    learners,
    manifests,
    models,
    pairs,
    pruning,
    recipes,
    reports,
    runs,
    speech,
    starting,
    sweeps,
    verifying,
)
from sealrun.cli.output import say
from sealrun.errors import InputError, SealrunError, Stopped
from sealrun.usercode import own_process
from sealrun.watchdog import farewell

app = typer.Typer(
    help="Train language models in runs that you can kill, resume and prove.",
    epilog="Exit status: 0 done, 1 failed, 2 bad input, 75 paused and resumable.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for module in (
    starting,
    manifests,
    recipes,
    runs,
    verifying,
    pruning,
    models,
    pairs,
    exporting,
    speech,
    reports,
    clusters,
    sweeps,
    learners,
):
    app.add_typer(module.commands)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"sealrun {sealrun.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> None:
    if arguments is None:
        with own_process():
            return main(sys.argv[1:])

    def report(error: SealrunError) -> None:
        stopped = isinstance(error, Stopped) and error.result
        say(str(error) if stopped else f"error: {error}")
        if "--json" in arguments:  # not sys.stdout as it is then, which a user's function may have in use
            print(json.dumps(stopped or {"status": "failed", "error": str(error)}), file=stdout, flush=True)

    stdout = sys.stdout
    try:
        try:
            with farewell(report):
                app(arguments, prog_name="sealrun")
        except OSError as error:
            kind = InputError if isinstance(error, _BAD_PATH) else SealrunError
            raise kind(f"{error}. Check the path, its permissions and the free space.") from error
    except SealrunError as error:
        report(error)
        sys.exit(error.exit_status)


_BAD_PATH = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError, PermissionError)
