"""How every command prints: results on standard output, all else on standard error."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Literal

import typer

from sealrun.storage import Json

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else.")]
SetOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key, as in a.b=value.")
]

Place = Literal["local", "slurm"]
SHOWN = 20
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Spells out control characters, so that text from a file cannot steer the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def say_notes(notes: Iterable[str]) -> None:
    for note in notes:
        say(f"note: {note}")


def show(result: Json, as_json: bool, describe: Callable[[Json], Iterable[str]]) -> None:
    """Prints a command's result, as JSON or as the lines of `describe`."""
    if as_json:
        print(json.dumps(result, allow_nan=False))
    else:
        print(printable("\n".join(describe(result))))


def more(items: Sequence[object]) -> list[str]:
    """The line that ends a list of which only the first SHOWN are printed."""
    return [f"and {len(items) - SHOWN:,} more (--json lists them all)"] if len(items) > SHOWN else []


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(len(row[column]) for row in cells) for column in range(len(header))]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
