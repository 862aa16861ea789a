"""`sealrun plan` and `sealrun train`."""

import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sealrun.cli.output import JsonFlag, Place, SetOption, say_notes, show, table
from sealrun.cli.rehearsals import describe_verdict
from sealrun.errors import InputError, exit_status
from sealrun.runs.layout import checkpoint_path
from sealrun.storage import Json

if TYPE_CHECKING:
    from sealrun.plans.plan import Plan
    from sealrun.plans.rehearsal import Kind

commands = typer.Typer()
RecipePath = Annotated[Path, typer.Argument(metavar="RECIPE", help="A recipe, a saved plan, or a run's folder.")]
WorkersOption = Annotated[int | None, typer.Option("--workers", min=1, help="Worker processes on this machine.")]


@commands.command()
def plan(
    recipe: RecipePath,
    out: Annotated[Path | None, typer.Option(help="Also write the plan to this file, once.")] = None,
    workers: WorkersOption = None,
    overrides: SetOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Check a recipe and every row, and show the plan."""
    from sealrun.operations import planning

    planned = planning.plan(recipe, overrides, workers=workers)
    if out:
        planned.save(out)
    show(planned.to_json(), as_json, _describe_plan)


@commands.command()
def train(
    recipe: RecipePath,
    workers: WorkersOption = None,
    on: Annotated[Place, typer.Option(help="Train here, or submit a job.")] = "local",
    print_script: Annotated[bool, typer.Option("--print-script", help="Print the job, and do not submit it.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show the plan.")] = False,
    smoke: Annotated[
        bool, typer.Option("--smoke", help="Rehearse: 2 updates a stage on a sample, and a resume.")
    ] = False,
    canary: Annotated[bool, typer.Option("--canary", help="Rehearse: 1 update a stage on the real datasets.")] = False,
    go: Annotated[str | None, typer.Option(metavar="PLAN_ID", help="Start only if the plan has this id.")] = None,
    extend: Annotated[
        bool, typer.Option("--extend", help="Go on from the run in output_dir, at the recipe's greater length.")
    ] = False,
    restart: Annotated[bool, typer.Option("--restart", help="Start again if no checkpoint verifies.")] = False,
    allow_environment_change: Annotated[
        bool, typer.Option("--allow-environment-change", help="Go on with other code or libraries, on the record.")
    ] = False,
    overrides: SetOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Start a run, or resume it."""
    invoked = time.time()  # the imports and the planning count towards the budgets
    from sealrun.cli.progress import console_progress
    from sealrun.hosts.rendezvous import find_rendezvous
    from sealrun.operations import extension, planning, rehearsal, training
    from sealrun.runs.signals import catch_signals

    if on == "slurm" and workers:
        raise InputError("--workers is for this machine. With --on slurm, set the recipe's slurm section instead.")
    if print_script and on != "slurm":
        raise InputError("--print-script prints a Slurm job. Add --on slurm.")
    if smoke and canary:
        raise InputError("--smoke and --canary are two runs. Give one, and then the other.")
    if extend and (smoke or canary):
        raise InputError("A rehearsal is a run of its own, and extends none. Leave out --extend.")
    trial = None
    if smoke or canary:
        kind: Kind = "smoke" if smoke else "canary"
        trial = rehearsal.prepare(recipe, overrides, kind, workers=workers, on_slurm=on == "slurm", go=go)
    planned = trial.plan if trial else planning.plan(recipe, overrides, workers=workers, ask_stores=True)
    planned = extension.extended(planned) if extend else planned
    if dry_run:
        return show(planned.to_json(), as_json, _describe_plan)
    rendezvous = find_rendezvous()
    leads = rendezvous is None or rendezvous.rank == 0
    say_notes(planned.notes if leads else [])
    flags = {"restart": restart, "allow_environment_change": allow_environment_change}
    if on == "slurm":
        arguments = [str(recipe.absolute()), *(f"--set={override}" for override in overrides or [])]
        arguments += [f"--{trial.kind}"] if trial else ["--extend"] if extend else []
        # With the id, a recipe or a dataset that changes while the job waits is refused, and not trained on.
        arguments += [f"--go={(trial.production if trial else planned).plan_id}"]
        return show(
            _on_slurm(planned, arguments, flags, None if trial else go, print_script), as_json, _describe_result
        )
    with catch_signals():
        if trial:
            result = rehearsal.rehearse(trial, console_progress(), workers=workers, invoked=invoked, **flags)
        else:
            result = training.train(
                planned, workers=workers, go=go, progress=console_progress(), invoked=invoked, **flags
            )
        if leads:
            show(result, as_json, lambda result: _describe_result(result, planned.folder))
    raise typer.Exit(exit_status(result))


def _on_slurm(planned: "Plan", arguments: list[str], flags: dict[str, bool], go: str | None, only_print: bool) -> Json:
    from sealrun.hosts import slurm
    from sealrun.operations.training import job_of
    from sealrun.plans.cluster import SlurmSettings

    job, settings = job_of(planned, go=go, **flags), planned.recipe.slurm or SlurmSettings()
    command = [sys.executable, "-m", "sealrun", "train", *arguments]
    command += ["--" + name.replace("_", "-") for name, given in flags.items() if given]
    if only_print:
        return {"plan_id": planned.plan_id, "script": slurm.batch_script(job, settings, command)}
    return slurm.submit(job, settings, command)


def _describe_plan(plan: Json) -> Iterator[str]:
    recipe, weights = plan["recipe"], plan["model"]["adapter"] or plan["model"]["weights"]
    model = weights["name"] + (f" at {weights['commit']}" if weights["commit"] else "") if weights else "fresh weights"
    facts = {
        "plan": plan["plan_id"],
        "rehearses": plan["details"].get("rehearsal", {}).get("of"),
        "method": f"{recipe['method']}, " + (f"LoRA r={recipe['lora']['r']}" if recipe["lora"] else "all weights"),
        "model": model,
        "goes on from": ", ".join(run["plan_id"][:12] for run in plan["lineage"]),
        "extends": ", ".join(f"{run['plan_id'][:12]} after step {run['step']:,}" for run in plan["extends"]),
        "rows": f"{plan['rows']:,}" + (f", and {plan['evaluation']['rows']:,} held out" if plan["evaluation"] else ""),
        "updates": f"{plan['total_updates']:,}, with a global batch of {plan['global_batch_size']:,}",
        "output": recipe["output_dir"],
    }
    yield from (f"{name:<14}{value}" for name, value in facts.items() if value)
    if len(plan["stages"]) > 1:
        columns = ["name", "tier", "rows", "audio_hours", "presentations", "updates"]
        columns = [column for column in columns if any(stage[column] is not None for stage in plan["stages"])]
        rows = [[_cell(stage[column]) for column in columns] for stage in plan["stages"]]
        yield from ["", *table([column.replace("_", " ") for column in columns], rows)]
    for stage in filter(lambda stage: stage["sources"], plan["stages"]):
        rows = [
            [source["name"], f"{source['share']:.1%}" if source["share"] is not None else ""]
            + [_cell(source[column]) for column in ("rows", "presentations", "epochs")]
            for source in stage["sources"]
        ]
        title = f"source of {stage['name']}" if recipe["stages"] else "source"
        yield from ["", *table([title, "share", "rows", "presentations", "epochs"], rows)]
    yield from (f"note: {note}" for note in plan["notes"])


def _cell(value: object) -> str:
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:,.2f}"
    return str(value or "")


def _describe_result(result: Json, folder: Path | None = None) -> Iterator[str]:
    if "script" in result:
        yield result["script"].rstrip("\n")
    elif "rehearsal" in result:
        yield from describe_verdict(result)
    elif result["status"] == "submitted":
        yield f"Submitted as job {result['job_id']}. Its log will be {result['log']}."
    elif result["status"] == "paused":
        yield f"paused ({result['reason']})"
    else:
        early = f" of {result['total_updates']:,}: evaluation.patience ran out" if result.get("reason") else ""
        yield f"completed {result['steps']:,} updates{early}"
        facts = {name: f"{value:.6g}" for name, value in result["metrics"].items()}
        if result.get("best") and (step := result.get("model_step")):
            facts["model of step"] = f"{step:,}" + (", the best" if step == result["best"]["step"] else ", the last")
            if folder and step != result["best"]["step"]:
                facts["best"] = f"step {result['best']['step']:,}"
                if checkpoint_path(folder, result["best"]["step"]).is_dir():
                    facts["best"] += f", which is the model {folder}@best"
        facts["weights moved"] = f"{result['weight_change']['l2']:.4g} (L2)"
        facts["weights"] = result["weights_sha256"]
        if folder and (folder / "model").is_dir():
            facts["model"] = str(folder / "model")
        yield from (f"  {name:<18} {value}" for name, value in facts.items())
