"""Several runs side by side: finds them, and reads what `status` and their page say of them."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from sealrun.errors import InputError, SealrunError
from sealrun.hosts.slurm import recorded_status
from sealrun.plans.methods.table import spec_of
from sealrun.reports.curves import held_out_measures, last, read_curves, stride
from sealrun.reports.settings import Column, differing, parsed
from sealrun.reports.yardsticks import Measured, Yardsticks, yardsticks
from sealrun.runs import layout
from sealrun.runs.checkpoints import merit
from sealrun.runs.job import Goal
from sealrun.runs.originals import known_plan
from sealrun.runs.status import Status
from sealrun.runs.verify import verify_run
from sealrun.storage import Json
from sealrun.sweeps.frozen import RUNS, is_sweep

_DEPTH = 3
_LINES = 50_000
"""How many lines of the logs are parsed for curves, over all the runs."""


@dataclass(frozen=True)
class Entry(Measured):
    status: Status
    problems: list[str]
    """What is not as it was sealed."""
    losses: list[str]
    """What a start could not repair, and recorded."""

    @property
    def goal(self) -> Goal:
        return spec_of(self.plan.recipe).goal if self.plan else ("eval_loss", "min")

    def best(self, goal: Goal) -> tuple[int, float] | None:
        """The step and the value of its best evaluation, whether or not that checkpoint was kept."""
        name, losses = goal[0], self.curves.get("eval_loss", {})
        values = self.curves.get(name, {}).items()
        return min(
            values, key=lambda at: merit({"eval_loss": losses.get(at[0], 0), name: at[1]}, at[0], goal), default=None
        )


@dataclass(frozen=True)
class Overview:
    runs: list[Entry]
    settings: dict[str, Column]
    yardsticks: Yardsticks
    left_out: dict[str, str]
    """Each path that gave no run, and why."""

    @property
    def goals(self) -> list[Goal]:
        """Those of the runs that have been evaluated."""
        return list(dict.fromkeys(run.goal for run in self.runs if run.goal[0] in run.curves))

    @property
    def problems(self) -> list[str]:
        return [f"{run.name}: {problem}" for run in self.runs for problem in run.problems]

    def rankings(self, goal: Goal) -> list[list[int]]:
        """For each yardstick, the places of the runs that verify, from the best to the worst."""
        found: dict[str | None, list[tuple[float, int]]] = {}
        for place, run in enumerate(self.runs):
            if not run.problems and (best := run.best(goal)):
                value = best[1] if goal[1] == "min" else -best[1]
                found.setdefault(self.yardsticks.letters[place].get(goal[0]), []).append((value, place))
        return [[place for _, place in sorted(values)] for values in found.values()]

    def to_json(self) -> Json:
        return {
            "runs": [self._listed(place, run) for place, run in enumerate(self.runs)],
            "settings": list(self.settings),
            "measured_on": self.yardsticks.legend,
            "left_out": [{"path": path, "reason": reason} for path, reason in self.left_out.items()],
        }

    def _listed(self, place: int, run: Entry) -> Json:
        best, lead = run.best(run.goal), run.status.lead
        held_out = {name: last(run.curves, name) for name in held_out_measures(run.curves)}
        return run.status.to_json() | {
            "name": run.name,
            "settings": {key: column[place] for key, column in self.settings.items() if place in column},
            "last_metrics": lead | held_out,
            "best_evaluation": best and {"metric": run.goal[0], "step": best[0], "value": best[1]},
            "measured_on": self.yardsticks.letters[place],
            "problems": run.problems,
            "losses": run.losses,
        }


def is_one_run(paths: Sequence[Path]) -> bool:
    """Whether the paths are meant as a single run, even if a wrong one."""
    if paths[1:]:
        return False
    path = paths[0]
    return not path.is_dir() or layout.is_run(path / layout.BELOW_TRAINER) or list(_find(path, _DEPTH, {})) == [path]


def read_overview(paths: Sequence[Path], *, thorough: bool) -> Overview:
    """Unless it is `thorough`, weights are checked by their size alone, and only the evaluations make curves."""
    left_out: dict[str, str] = {}
    folders: dict[Path, Path] = {}
    for folder in (folder for path in paths for folder in _find(path, _DEPTH, left_out)):
        folders.setdefault(folder.resolve(), folder)
    common = os.path.commonpath([path.parent for path in folders]) if folders else ""
    runs, plans = [], []
    for real, folder in folders.items():
        try:
            status, stored = recorded_status(folder), known_plan(folder)
            verified = verify_run(folder, quick=not thorough) if layout.is_run(folder) else None
        except (SealrunError, OSError) as error:
            left_out[str(folder)] = f"cannot be read: {str(error).partition(chr(10))[0]}"
            continue
        plan, name = parsed(stored), os.path.relpath(real, common).removesuffix(f"/{layout.BELOW_TRAINER}")
        curves = read_curves(folder, stride(plan, status.steps, max(_LINES // len(folders), 300) if thorough else 1))
        problems = list(map(str, verified.problems)) if verified else []
        losses = [f"{loss.path}: {loss.detail}" for loss in verified.losses] if verified else []
        runs.append(Entry(name, plan, curves, status, problems, losses))
        plans.append(plan or stored)
    if not runs:
        reasons = [f"{path} {reason}" for path, reason in left_out.items()][:5]
        raise InputError(
            "\n  ".join([f"{paths[0]} is not a run, and no run was found in the paths given:", *reasons])
            + "\nGive the output_dir of a recipe that was trained, or a folder of those."
        )
    return Overview(runs, differing(plans), yardsticks(runs), left_out)


def _is_surely_a_run(folder: Path) -> bool:
    """A plan.json or a run.json alone may be a saved plan or a recipe. A queued run has only its Slurm script."""
    started = any((folder / name).exists() for name in (layout.SEALS, layout.EVENTS))
    return (started and layout.is_run(folder)) or (folder / layout.SLURM / "job.sh").is_file()


def _find(path: Path, depth: int, left_out: dict[str, str]) -> Iterator[Path]:
    """The runs at or below `path`. Of a tree that holds none, only the top is noted in `left_out`."""
    try:
        if _is_surely_a_run(path):
            yield path
            return
        inside = path / RUNS if is_sweep(path) else path
        children = [child for child in inside.glob("[!.]*") if child.is_dir()] if depth else []
    except OSError as error:
        left_out[str(path)] = f"cannot be read: {error.strerror}"
        return
    below: dict[str, str] = {}
    if found := [run for child in sorted(children, key=_order) for run in _find(child, depth - 1, below)]:
        left_out |= below
        yield from found
    elif layout.is_run(path):
        yield path
    else:
        left_out[str(path)] = "holds no run" if os.path.lexists(path) else "does not exist"


def _order(path: Path) -> tuple[bool, list[str | int]]:
    """run-2 comes before run-10, and a run before a link to it."""
    parts = re.split("([0-9]+)", path.name)
    return path.is_symlink(), [int(part) if place % 2 else part for place, part in enumerate(parts)]
