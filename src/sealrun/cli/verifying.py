"""`sealrun verify`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from sealrun.cli.output import JsonFlag, show
from sealrun.errors import counted
from sealrun.storage import Json

commands = typer.Typer()
_MOST_STRAYS = 10


@commands.command()
def verify(
    run: Annotated[Path, typer.Argument(help="A run's folder.")],
    replay: Annotated[bool, typer.Option("--replay", help="Also train again from a checkpoint to the next.")] = False,
    workers: Annotated[
        int | None, typer.Option(min=1, help="Replay on so many processes. By default, on as many as trained.")
    ] = None,
    from_step: Annotated[
        int | None, typer.Option("--from", min=0, metavar="STEP", help="Replay from this kept checkpoint, or from 0.")
    ] = None,
    to_step: Annotated[int | None, typer.Option("--to", min=1, metavar="STEP", help="Replay up to this seal.")] = None,
    sample: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Replay N random stretches between kept checkpoints.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check a run against its seals, and name any changed, missing or extra file."""
    from sealrun.operations import verification

    result = verification.verify(
        run, replay=replay, workers=workers, from_step=from_step, to_step=to_step, sample=sample
    )
    show(result, as_json, _describe_verification)
    if not result["ok"]:
        raise typer.Exit(1)


def _describe_verification(result: Json) -> Iterator[str]:
    counts = f"{counted(result['seals'], 'seal')} and {counted(len(result['checkpoints']), 'checkpoint')}"
    verdict = "FAILED" if not result["ok"] else "verified but for what was lost" if result["losses"] else "verified"
    yield f"{result['run']}: {verdict} ({counts}, up to step {result['steps']:,})"
    stretches = result["replay"]["stretches"] if "replay" in result else []
    for problem in result["problems"] + [problem for replay in stretches for problem in replay["problems"]]:
        yield f"  {problem['kind']:<8} {problem['path']}" + (f" ({problem['detail']})" if problem["detail"] else "")
    yield from (
        f"  {'lost':<8} {loss['path']} ({loss['detail']}; recorded {loss['time']})" for loss in result["losses"]
    )
    if pruned := result["pruned"]:
        yield f"Removed by `sealrun prune`: step {', '.join(map(str, pruned))}."
    if strays := result["strays"]:
        more = f" and {len(strays) - _MOST_STRAYS:,} more" if len(strays) > _MOST_STRAYS else ""
        yield f"Not Sealrun's, and in no seal: {', '.join(strays[:_MOST_STRAYS])}{more}."
    yield from result.get("remedies", [])
    for replay in stretches:
        outcome = "the same bytes" if replay["ok"] else "other bytes"
        yield f"Training again from step {replay['from_step']:,} to {replay['to_step']:,} gave {outcome}."
        if not replay["ok"]:
            if not replay["deterministic"]:
                yield "  That stretch ran with runtime.deterministic: false, so its bytes need not repeat."
            yield from (f"  This replay differs from the run in {change}" for change in replay["execution_changes"])
