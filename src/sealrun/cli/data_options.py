"""Short forms of `--set data.KEY=VALUE`, for the commands that take rows without a recipe."""

from typing import Annotated

import typer

from sealrun.errors import InputError
from sealrun.storage import Json

ToolsOption = Annotated[str | None, typer.Option(metavar="FILE", help="Tools for rows that list none (data.tools).")]
SystemOption = Annotated[str | None, typer.Option(metavar="TEXT", help="A system prompt (data.system).")]
ColumnOption = Annotated[
    list[str] | None, typer.Option(metavar="OURS=THEIRS", help="Map a column, as in prompt=question (data.columns).")
]
DownloadFlag = Annotated[bool, typer.Option("--allow-download", help="Fetch a model from the Hub if need be.")]


def one_file(given: list[str]) -> str:
    """The parser would keep the last of several, and say nothing."""
    if given[1:]:
        raise InputError(
            "--data takes one file, or a glob in quotes. To train on files that have different columns, give one "
            "here, and then list them all in the recipe: dataset: [{path: A}, {path: B, columns: {...}}]."
        )
    return given[0]


def data_overrides(tools: str | None, system: str | None, columns: list[str] | None, texts: list[str] | None) -> Json:
    """An empty --tools or --system takes away the one that a model was trained with."""
    from sealrun.plans.documents import parse_override

    changes: Json = {f"data.{k}": v or None for k, v in {"tools": tools, "system": system}.items() if v is not None}
    for column in columns or ():
        ours, _, theirs = column.partition("=")
        if not ours or not theirs:
            raise InputError(f"--column {column}: write it as ours=theirs, such as prompt=question.")
        changes[f"data.columns.{ours}"] = theirs
    return changes | dict(map(parse_override, texts or ()))
