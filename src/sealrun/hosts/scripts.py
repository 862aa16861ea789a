"""Somebody's own script, with SealCallback in it, as a Slurm job that requeues itself."""

import os
import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from pydantic import Field

from sealrun.errors import InputError
from sealrun.hosts import slurm
from sealrun.plans.cluster import SlurmSettings
from sealrun.plans.documents import override, validate
from sealrun.runs import layout
from sealrun.settings import Section
from sealrun.storage import Json

_SUBMITTED = "SEALRUN_OUTPUT_DIR"
_LAUNCHER = re.compile(r"torchrun|accelerate|deepspeed|srun|mpirun|(torch\.distributed|accelerate\.commands)\.\w+")


class _Settings(Section):
    slurm: SlurmSettings = Field(default_factory=SlurmSettings)


def batch_script(output_dir: Path, command: Sequence[str], overrides: Sequence[str]) -> str:
    settings, output_dir = validate(_Settings, override({}, overrides), Path("--set")).slurm, output_dir.resolve()
    if settings.is_range:
        raise InputError(
            f"slurm.nodes is {settings.nodes}, and a Trainer's batch grows with its workers, so it could not resume on "
            "another count of nodes.\nGive one count. A recipe can take a range."
        )
    if output_dir.name == layout.BELOW_TRAINER:
        raise InputError(f"{output_dir} is the run inside a Trainer's output_dir. Submit {output_dir.parent}.")
    if layout.is_run(output_dir):
        raise InputError(f"{output_dir} is a recipe's run. Submit it with: sealrun train RECIPE --on slurm")
    if output_dir.is_file():
        raise InputError(f"{output_dir} is a file. Give the Trainer's output_dir first, then --, then the script.")
    # The first worker may go on for long after the others, to save or to upload the model.
    return slurm.requeuing_script(
        settings,
        _one_worker(command),
        name=f"sealrun-{output_dir.name}",
        logs=output_dir / layout.BELOW_TRAINER / layout.SLURM,
        seals=[output_dir],
        straggler_seconds=0,
        exports={_SUBMITTED: str(output_dir), "LOCAL_WORLD_SIZE": str(settings.workers_per_node)},
    )


def _one_worker(command: Sequence[str]) -> list[str]:
    program, *arguments = command
    # Only what comes before the script can start it. Its own arguments may say anything.
    script = next((place for place, word in enumerate(command) if word.endswith(".py")), None)
    starters = command[: 3 if arguments[:1] == ["-m"] else 1] if script is None else command[:script]
    if launcher := next(filter(_LAUNCHER.fullmatch, (Path(word).name for word in starters)), None):
        raise InputError(
            f"The job starts the command once for each worker, so {launcher} would start too many.\n"
            "Give the script alone, and count its workers with slurm.nodes and slurm.gpus_per_node."
        )
    if program.endswith(".py") and Path(program).is_file():
        return [sys.executable, *command]
    if not shutil.which(program):
        raise InputError(f"{program} is neither a Python script nor a program here. Check its path.")
    return list(command)


def submit(output_dir: Path, script: str) -> Json:
    """The script's plan is known only once it runs."""
    run = output_dir.resolve() / layout.BELOW_TRAINER
    return {"run": str(run)} | slurm.submit_once(run, script, {"plan_id": "", "total_updates": 0, "stages": []})


def require_submitted(output_dir: Path) -> None:
    """A job that looks for its seals elsewhere would see no progress, and end at its first pause."""
    if (submitted := os.environ.get(_SUBMITTED)) and Path(submitted) not in (own := output_dir.resolve(), own.parent):
        raise InputError(
            f"This job was submitted for {submitted}, and the Trainer's output_dir is {own}.\n"
            "Submit it again with that folder."
        )
