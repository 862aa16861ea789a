"""`sealrun prune`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from sealrun.cli.output import JsonFlag, show
from sealrun.errors import counted
from sealrun.storage import Json

commands = typer.Typer()


@commands.command()
def prune(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")],
    keep: Annotated[
        list[str] | None, typer.Option(metavar="STEP", help="Keep this checkpoint too: a step, best or last.")
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Also remove the best checkpoint, the ends of stages and earlier models.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would go.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Free the disk that a run's checkpoints take. The run still verifies, and a paused one still resumes."""
    from sealrun.operations import pruning

    result = pruning.prune(run, keep=keep or (), everything=everything, dry_run=dry_run)
    show(result, as_json, lambda result: _describe(result, dry_run))


def _describe(result: Json, dry_run: bool) -> Iterator[str]:
    removed, size = result["removed"], decimal(result["freed_bytes"])
    what = counted(len(removed), "checkpoint") + (f" (of step {', '.join(map(str, removed))})" if removed else "")
    if not result["freed_bytes"]:
        yield f"{result['run']} holds nothing to remove."
    else:
        yield (
            f"{result['run']}: "
            + (f"would remove {what}, and free" if dry_run else f"removed {what}, and freed")
            + f" {size}."
        )
    yield from (f"  step {each['step']:,} stays: {each['reason']}" for each in result["kept"])
    if removed and not result["extensible"]:
        yield "The run can then no longer be extended." + (" --keep last keeps what that needs." if dry_run else "")
