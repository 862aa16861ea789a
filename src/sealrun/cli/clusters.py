"""`sealrun submit` and `sealrun drill`."""

import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import typer

from sealrun.cli.output import JsonFlag, SetOption, say, show, table
from sealrun.errors import InputError, exit_status
from sealrun.storage import Json

commands = typer.Typer()


@commands.command()
def submit(
    output_dir: Annotated[Path, typer.Argument(help="The output_dir of the script's Trainer.")],
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="Such as: -- train.py --epochs 3")],
    overrides: SetOption = None,
    print_script: Annotated[bool, typer.Option("--print-script", help="Print the job, and do not submit it.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Submit a script that uses SealCallback to Slurm, as a job that requeues itself.

    --set takes a recipe's slurm keys, as in --set slurm.nodes=2.
    """
    from sealrun.hosts import scripts

    script = scripts.batch_script(output_dir, command, overrides or [])
    if print_script:
        return show({"script": script}, as_json, lambda _: [script.rstrip("\n")])
    result = scripts.submit(output_dir, script)
    show(result, as_json, lambda _: [f"Submitted as job {result['job_id']}. Its log will be {result['log']}."])


@commands.command()
def drill(
    folder: Annotated[Path | None, typer.Argument(help="A new folder, on the disk that your runs will use.")] = None,
    on: Annotated[
        Literal["local", "slurm", "determined"] | None,
        typer.Option(help="Where to run. Inside a Determined trial, that is the default."),
    ] = None,
    seconds: Annotated[int, typer.Option(min=1, max=86400, help="The length of the work, without its pauses.")] = 6,
    overrides: SetOption = None,
    print_script: Annotated[bool, typer.Option("--print-script", help="Print the Slurm script instead.")] = False,
    allocation: Annotated[Literal["plain", "budgeted", "halting"] | None, typer.Option(hidden=True)] = None,
    token: Annotated[str, typer.Option(hidden=True)] = "",
    as_json: JsonFlag = False,
) -> None:
    """Check that pause and resume work here.

    --set takes a recipe's slurm keys and checkpoint.remote, as in --set slurm.partition=gpu.
    """
    from sealrun.hosts import drill as drills
    from sealrun.hosts.trials import in_trial

    on = on or ("determined" if in_trial() else "slurm" if print_script else "local")
    name = "sealrun-drill" if on == "determined" else time.strftime("sealrun-drill-%Y%m%d-%H%M%S")
    settings = drills.read_settings(overrides or [])
    if on != "slurm" and (print_script or "slurm" in settings.model_fields_set):
        raise InputError(f"The slurm settings and --print-script do nothing with --on {on}. Give --on slurm.")
    planned = drills.Drill((folder or Path(name)).resolve(), seconds, settings.checkpoint.remote)
    if print_script:
        show({"script": drills.slurm_script(planned, settings.slurm)}, as_json, lambda result: [result["script"]])
        return
    if allocation:
        raise typer.Exit(exit_status(drills.run_allocation(replace(planned, token=token), allocation)))
    if on == "slurm":
        result = drills.drill_on_slurm(planned, settings.slurm, say)
    else:
        result = drills.drill_in_trial(planned) if on == "determined" else drills.drill_locally(planned, say)
    show(result, as_json, _describe)
    raise typer.Exit(1 if result["status"] == "failed" else exit_status(result))


def _describe(result: Json) -> Iterator[str]:
    if result["status"] == "paused":
        yield f"Paused ({result['reason']}). Determined starts the next allocation."
        return
    rows = [(item["name"], item["machine"], item["from_step"], item["ended"]) for item in result["allocations"]]
    yield from table(["allocation", "machine", "from step", "ended"], rows)
    yield f"\nend state  {result['state'] or 'none'}\nunbroken   {result['unbroken_state']}\n"
    yield from result["problems"]
    yield "Passed: pause and resume work here." if result["status"] == "passed" else "FAILED."
    yield f"{result['limits']} Its files are in {result['folder']}."
