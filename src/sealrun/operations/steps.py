"""RUN@STEP, RUN@best and RUN@last: a sealed checkpoint, as a model's folder. The run's own folder is only read."""

import json
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from sealrun.cache import open_or_build
from sealrun.errors import InputError, SealrunError
from sealrun.plans.codecs import SPEECH_FILE, planned_codec
from sealrun.plans.environment import current_environment
from sealrun.plans.methods.table import spec_of
from sealrun.plans.origin import ORIGIN_FILE
from sealrun.plans.plan import Plan
from sealrun.runs import layout
from sealrun.runs.chain import each_seal, final_seal, own_checkpoint
from sealrun.runs.checkpoints import ranked
from sealrun.runs.interfaces import Choices
from sealrun.runs.originals import known_plan, plan_of
from sealrun.runs.results import read_result
from sealrun.runs.seals import CheckpointSeal, Damaged, Seal, entries
from sealrun.runs.verify import is_pruned, require_model
from sealrun.settings import STEP_CHOICE, split_step
from sealrun.storage import Json, hash_file, read_json, staged, write_json

_ADAPTER = "adapter_config.json"
_TRIES = 10
_DAYS_CACHED = 2


@dataclass(frozen=True)
class StepModel:
    run: Path
    step: int
    folder: Path
    """The run's model/ if that is of this step, and else a folder in the cache."""
    plan: Plan | None
    """The run's, with the id and the length that it had up to this step. None for a Trainer's run."""

    @property
    def files(self) -> list[str]:
        if final := self.folder == self.run / layout.MODEL and final_seal(self.run):
            return model_files(final)
        return entries(self.folder)


class _Pruned(Exception):
    """The run removed the checkpoint while it was being read."""


def step_model(name: str | Path, *, apart: bool = False) -> StepModel | None:
    """None unless `name` has the form RUN@…. With `apart` it is never model/, which an extension would replace."""
    if not (named := split_step(str(name))):
        return None
    run, choice = named[0].resolve(), named[1]
    run = run / layout.BELOW_TRAINER if layout.is_run(run / layout.BELOW_TRAINER) else run
    if not layout.is_run(run):
        raise InputError(
            f"{name} names a checkpoint, and {run} is not a run. Give the output_dir of a recipe that was trained.\n"
            "The revision of a Hub model goes in model.revision."
        )
    if not STEP_CHOICE.fullmatch(choice):
        raise InputError(f'{name}: "{choice}" names no checkpoint. {_on_offer(run)}')
    for _ in range(_TRIES):
        with suppress(_Pruned):
            return _model_of(run, choice, apart)
    raise SealrunError(f"{run} prunes its checkpoints sooner than they can be read. Pause it, and try again.")


def model_files(final: Seal) -> list[str]:
    """What a run's last seal lists in model/, by the names that they have there."""
    return [name.partition("/")[2] for name in final.files if name.startswith(f"{layout.MODEL}/")]


def refuse_checkpoint(folder: Path) -> None:
    """A checkpoint's folder holds training's state, which is no model."""
    inner, step = folder.resolve(), layout.step_of(folder.resolve().name)
    holder = inner if step is None else inner.parent
    if (
        holder.name == layout.CHECKPOINTS
        and layout.is_run(run := holder.parent)
        and not any(inner.glob("*config.json"))
    ):
        raise InputError(f"{folder} holds training's state, and no model. Give {run}@{step or 'last'} instead.")


def keep_copy(model: StepModel, target: Path) -> None:
    """For whatever must outlast both the cache and the checkpoint. A copy that is there already stays."""
    if model.plan is None and model.folder != model.run / layout.MODEL:
        raise InputError(
            f"{model.run} was trained by a Trainer, which may prune step {model.step:,} while it is still needed.\n"
            f"Copy {model.folder} to a folder of its own, and name that as the model."
        )
    if run := layout.enclosing_run(target):
        raise InputError(f"{target.parent} lies inside the run {run}, which is sealed. Name a folder outside it.")
    try:
        if not target.exists():
            with staged(target) as copy:
                shutil.copytree(model.folder, copy, copy_function=shutil.copyfile)
                base = model.plan and model.plan.model.weights
                if base and not base.commit and (copy / _ADAPTER).exists():
                    _amend(copy / ORIGIN_FILE, path_to_base=os.path.relpath(base.name, target))
    except OSError as error:
        if not target.exists():  # or else another worker was quicker
            raise InputError(
                f"Step {model.step:,} of {model.run} cannot be copied to {target} ({error}).\n"
                "Free some space, or `sealrun export` it to another place and name that as the model."
            ) from error


def _model_of(run: Path, choice: str, apart: bool) -> StepModel:
    stored = known_plan(run)
    plan = None if stored and "recipe" not in stored else plan_of(run)
    seals = {seal.step: seal for seal in each_seal(run)}
    step = _step(run, choice, plan, seals)
    is_kept = step in _kept(run)
    if step == _final_step(run) and not (apart and plan and is_kept):
        final = require_model(run)
        model = StepModel(run, step, run / layout.MODEL, plan and plan.model_copy(update={"total_updates": step}))
        return _cached(model, final, partial(_copy, model)) if apart and plan else model
    if not is_kept:
        if not choice.isdecimal() and seals.keys() != {seal.step for seal in each_seal(run)}:
            raise _Pruned
        what = f"step {step:,}" + ("" if choice.isdecimal() else f", its {choice},")
        raise InputError(f"{run}: {what} is not kept. {_on_offer(run)}")
    seal = _checked(run, step, plan.plan_id if plan else stored["plan_id"])
    if plan is None:
        return StepModel(run, step, layout.checkpoint_path(run, step), None)
    plan = _as_it_was(plan, seal)
    return _cached(StepModel(run, step, run, plan), seal, partial(_write, run, plan, seal))


def _as_it_was(plan: Plan, seal: CheckpointSeal) -> Plan:
    """So that the model's card shows the plan that made it, and no later extension."""
    changes: Json = {"plan_id": seal.plan_id, "total_updates": seal.step}
    for place, earlier in enumerate(plan.extends):
        if earlier.plan_id == seal.plan_id:
            changes |= {"definition": earlier.definition, "extends": plan.extends[:place]}
    return plan.model_copy(update=changes)


def _cached(model: StepModel, seal: Seal, write: Callable[[Path], None]) -> StepModel:
    """Its paths are absolute, since those from the run's model/ do not hold in the cache."""
    assert model.plan is not None
    base = model.plan.model.weights
    codec = planned_codec(model.plan).model_dump(mode="json") if model.plan.details.codec else None

    def build(entry: Path) -> Json:
        write(folder := entry / layout.MODEL)
        _amend(folder / ORIGIN_FILE, step=model.step, path_to_base=None, folder=None)
        if base and (folder / _ADAPTER).exists():
            _amend(folder / _ADAPTER, base_model_name_or_path=base.name)
        if codec:
            _amend(folder / SPEECH_FILE, codec=codec)
        return {}

    identity = [seal.sha256, base and base.name, codec, current_environment()]
    return replace(model, folder=open_or_build("models", identity, build, days=_DAYS_CACHED)[0] / layout.MODEL)


def _step(run: Path, choice: str, plan: Plan | None, seals: dict[int, CheckpointSeal]) -> int:
    if choice.isdecimal():
        return int(choice)
    if not (steps := {*seals, *_kept(run)}):
        raise InputError(f"{run}: {_on_offer(run)}")
    if choice == "last":
        return max(steps)
    if plan is None and (result := read_result(run)) and result.best:
        return result.best.step
    goal = spec_of(plan.recipe).goal if plan and plan.recipe.evaluation else None
    if not goal or not (order := ranked(seals.values(), goal)):
        why = "none of its checkpoints has been evaluated yet" if goal else "it has no evaluation"
        raise InputError(f"{run} has no best step, since {why}. {_on_offer(run)}")
    # Runs that were begun when the earlier step won a tie have pruned the later one.
    tied = [seal.step for seal in order if seal.evaluation[goal[0]] == order[0].evaluation[goal[0]]]
    kept = {*_kept(run), _final_step(run)}
    return next((step for step in tied if step in kept), tied[0])


def _kept(run: Path) -> list[int]:
    return [step for step in layout.steps_in(run / layout.CHECKPOINTS) if not is_pruned(run, step)]


def _final_step(run: Path) -> int | None:
    """The step of the run's model/, by its last seal. The first release's seal holds no copy of the result."""
    final, result = final_seal(run), read_result(run)
    if not (final and result and result.status == "completed" and any("/" in name for name in final.files)):
        return None
    is_sealed = hash_file(run / layout.RESULT) == final.files[layout.RESULT].sha256
    return result.model_step if is_sealed else json.loads(final.result or "{}").get("model_step")


def _on_offer(run: Path) -> str:
    if not (steps := sorted({*_kept(run), *filter(None, [_final_step(run)])})):
        return "It holds no checkpoint. Wait for its first, or train it with checkpoint.keep above 0."
    return f"The steps that it keeps: {', '.join(map(str, steps))}. Give one of them, as in {run}@{steps[-1]}."


def _checked(run: Path, step: int, plan_id: str) -> CheckpointSeal:
    try:
        return own_checkpoint(run, plan_id, step)
    except (Damaged, OSError) as damage:
        if step not in _kept(run):
            raise _Pruned from damage
        lines = [
            f"Step {step:,} of {run} no longer matches its seal:",
            *map(str, getattr(damage, "problems", [damage])),
        ]
        remedy = "Restore it from a copy, or name another step."
        if isinstance(damage, Damaged) and damage.only_extra:
            remedy = "Move the extra files out of it, since a loader could pick them up."
        raise SealrunError("\n  ".join(lines) + f"\n{remedy}") from None


def _write(run: Path, plan: Plan, seal: CheckpointSeal, folder: Path) -> None:
    from sealrun.integrations.recalling import Checkpoint, write_model

    checkpoint = layout.checkpoint_path(run, seal.step)
    try:
        with Checkpoint(checkpoint, plan) as saved:
            if not all((checkpoint / name).exists() for name in seal.files):
                raise _Pruned
            write_model(plan, seal.run.choices or Choices(), saved, folder)
    except (
        OSError,
        InputError,
    ) as error:  # a network file system does not keep a removed file for those who have it open
        if seal.step not in _kept(run):
            raise _Pruned from error
        raise


def _copy(model: StepModel, folder: Path) -> None:
    for name in model.files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(model.folder / name, folder / name)


def _amend(path: Path, **changes: object) -> None:
    """A key that it lacks is not added for None."""
    found = read_json(path)
    write_json(path, found | {key: value for key, value in changes.items() if key in found or value is not None})
