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
    as_json: JsonFlag = False,
) -> None:
    """Check a run against its seals, and name any changed, missing or extra file."""
    from sealrun.operations import verification

    result = verification.verify(run, replay=replay)
    show(result, as_json, _describe_verification)
    if not result["ok"]:
        raise typer.Exit(1)


def _describe_verification(result: Json) -> Iterator[str]:
    counts = f"{counted(result['seals'], 'seal')} and {counted(len(result['checkpoints']), 'checkpoint')}"
    verdict = "FAILED" if not result["ok"] else "verified but for what was lost" if result["losses"] else "verified"
    yield f"{result['run']}: {verdict} ({counts}, up to step {result['steps']:,})"
    replay = result.get("replay") or {}
    problems = result["problems"] + [item for item in replay.get("problems", []) if item not in result["problems"]]
    for problem in problems:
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
    if replay:
        outcome = "the same bytes" if replay["ok"] else "other bytes"
        yield f"Training again from step {replay['from_step']:,} to {replay['to_step']:,} gave {outcome}."
        if not replay["ok"]:
            if not replay["deterministic"]:
                yield "  That stretch ran with runtime.deterministic: false, so its bytes need not repeat."
            yield from (f"  This replay differs from the run in {change}" for change in replay["execution_changes"])
