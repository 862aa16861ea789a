"""`sealrun export`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from sealrun.cli.output import JsonFlag, show
from sealrun.storage import Json

commands = typer.Typer()


@commands.command()
def export(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A finished run.")],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new folder.")],
    merge: Annotated[bool, typer.Option("--merge", help="Add the LoRA adapter into its base.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Write a run's model to a folder, reload it with plain transformers, and compare."""
    from sealrun.operations.export import export

    show(export(run, out, merge=merge), as_json, _describe_export)


def _describe_export(result: Json) -> Iterator[str]:
    what = {"adapter": "the LoRA adapter", "merged": "the merged model", "whole": "the model"}[result["kind"]]
    yield f"Exported {what} to {result['folder']}."
    yield f"Reloaded, its log-probabilities are within {result['largest_difference']:.1g} of the trained model's."
