"""`pairs`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from sealrun.cli.data_options import ColumnOption, DownloadFlag, SystemOption, ToolsOption, data_overrides, one_file
from sealrun.cli.models import ModelArgument, NewTokensOption
from sealrun.cli.output import JsonFlag, SetOption, say, say_notes, show
from sealrun.errors import counted
from sealrun.storage import Json

commands = typer.Typer()

_WITHOUT_A_PAIR = {
    "tied": "no two answers had different scores",
    "cut_off": "answers were cut off by --max-new-tokens",
    "repeated": "an earlier row gave the same pair",
    "dropped": "the prompt is too long",
}


@commands.command()
def pairs(
    model: ModelArgument,
    files: Annotated[list[str], typer.Option("--data", metavar="FILE", help="The prompts: a file or a glob.")],
    scorer: Annotated[str, typer.Option(metavar="NAME", help="exact, tool_call, number or file.py:function.")],
    out: Annotated[Path, typer.Option(help="The file to write, which must not exist.")] = Path("pairs.jsonl"),
    samples: Annotated[int, typer.Option(min=2, help="How many answers to draw for each prompt.")] = 8,
    temperature: Annotated[float, typer.Option(help="Higher gives more varied answers.")] = 1.0,
    seed: Annotated[int, typer.Option(help="Decides the draws.")] = 0,
    max_rows: Annotated[int | None, typer.Option(min=1, help="Take a fixed sample of this many prompts.")] = None,
    max_new_tokens: NewTokensOption = 256,
    keep_cut_off: Annotated[bool, typer.Option("--keep-cut-off", help="Take a cut answer as if it had ended.")] = False,
    tools: ToolsOption = None,
    system: SystemOption = None,
    column: ColumnOption = None,
    overrides: SetOption = None,
    allow_download: DownloadFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Sample answers to each prompt, and write the best and the worst as a pair for DPO."""
    from sealrun.operations.pairs import make_pairs

    arguments = {"data": one_file(files), "scorer": scorer, "max_rows": max_rows, "max_new_tokens": max_new_tokens}
    result = make_pairs(
        model,
        arguments | {"samples": samples, "temperature": temperature, "seed": seed, "keep_cut_off": keep_cut_off},
        out,
        overrides=data_overrides(tools, system, column, overrides),
        allow_download=allow_download,
        progress=lambda done, total: say(f"{done:,} of {total:,} prompts answered") if done < total else None,
    )
    say_notes(result["notes"])
    show(result, as_json, _describe)


def _describe(result: Json) -> Iterator[str]:
    written = counted(result["pairs"], "model-labelled pair")
    yield f"Wrote {written} to {result['file']}, from {counted(result['rows'], 'prompt')}."
    yield from (f"  {result[key]:,} gave none: {why}." for key, why in _WITHOUT_A_PAIR.items() if result[key])
