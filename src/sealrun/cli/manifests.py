"""`sealrun manifest`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from sealrun.cli.output import JsonFlag, SetOption, say, show
from sealrun.errors import InputError, counted
from sealrun.storage import Json

commands = typer.Typer()


@commands.command()
def manifest(
    files: Annotated[
        list[str] | None, typer.Argument(metavar="FILES", help="The shards, or patterns for them.")
    ] = None,
    recipe: Annotated[
        Path | None, typer.Option("--recipe", metavar="RECIPE", help="The recipe whose settings the rows are for.")
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="FOLDER", help="A new folder.")] = None,
    held_out: Annotated[bool, typer.Option("--held-out", help="The rows are for evaluation.dataset.")] = False,
    check: Annotated[
        Path | None, typer.Option(metavar="MANIFEST", help="Make none, but hash all the shards of this one.")
    ] = None,
    workers: Annotated[int | None, typer.Option(min=1, help="Shards to read at once. Default: one a core.")] = None,
    overrides: SetOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Check a large dataset once, so that planning and starting a run need not read it."""
    from sealrun.operations import manifests

    if check and (files or recipe or output or held_out or overrides):
        raise InputError("--check takes only a manifest. Leave the rest out.")
    if check:
        result = manifests.check_manifest(check, workers=workers)
    elif files and recipe and output:
        result = manifests.make_manifest(files, recipe, output, overrides, held_out=held_out, workers=workers, say=say)
    else:
        raise InputError(
            "Give the files, --recipe and --output, as in: sealrun manifest *.jsonl --recipe r.yaml -o rows"
        )
    show(result, as_json, _describe)
    raise typer.Exit(1 if result.get("problems") else 0)


def _describe(result: Json) -> Iterator[str]:
    hours = f", {result['hours']:,.2f} hours" if result["hours"] else ""
    yield f"{result['manifest']}: {counted(result['shards'], 'shard')}, {counted(result['rows'], 'row')}{hours}"
    if "ok" in result:
        yield from result["problems"] or ["Every shard is as it was."]
        return
    if result["longest"]:
        yield f"The longest row needs a training.max_length of {result['longest']:,}."
    yield from (f"note: {note}" for note in result["notes"])
