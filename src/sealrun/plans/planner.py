"""Turns a recipe into a plan."""

import math
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from sealrun.data.dataset import Dataset
from sealrun.data.mixture import Mixture, labelled
from sealrun.errors import InputError
from sealrun.plans.continuation import continued
from sealrun.plans.engines import require_engine
from sealrun.plans.environment import current_environment
from sealrun.plans.given import GIVEN_ROWS
from sealrun.plans.inputs import Inputs, open_inputs, pinned_code, read_anew
from sealrun.plans.methods.base import Method
from sealrun.plans.methods.table import spec_of
from sealrun.plans.mixtures import notes_on_held_out_prompts, notes_on_sources, planned_sources
from sealrun.plans.pins import ModelPin, pin_model
from sealrun.plans.plan import DataPin, Plan, SourcePlan, StagePlan, read_plan
from sealrun.plans.recipe import Recipe
from sealrun.plans.templates import check_settings
from sealrun.storage import timestamp
from sealrun.usercode import UserFunction


def make_plan(
    recipe: Recipe, *, path: Path | None = None, workers: int | None = None, earlier: Plan | None = None
) -> Plan:
    """`path` is the recipe's own file, and `workers` the count that the command line asks for.

    What the recipe leaves open, such as a Hub commit or the length, stays as `earlier` settled it. By default that is
    the plan of the run in output_dir.
    """
    require_engine(recipe)
    if earlier is None and Path(recipe.output_dir, "plan.json").is_file():
        with suppress(InputError):  # the start repairs it, or says whose it is
            earlier = read_plan(Path(recipe.output_dir))
    method = spec_of(recipe, earlier)
    batch = _global_batch(recipe, earlier, workers)
    method.check(batch)
    rows_per_update = batch // method.sequences_per_row
    same_model = earlier and earlier.recipe.model.revision == recipe.model.revision
    model = pin_model(recipe.model, earlier.model if earlier and same_model else None)
    check_settings(recipe.chat_template_kwargs.model_dump(), [model.tokenizer])
    _require_experts(recipe, model)
    imports = earlier.code_has_imports if earlier else True
    code = {name: digest for name in method.code if (digest := pinned_code(name, imports=imports))}
    inputs = open_inputs(recipe, earlier)
    pins = _data_pins(recipe, inputs, earlier)
    _keep_inputs_outside(recipe, path, model, code, inputs)

    stages: list[StagePlan] = []
    notes = [note for rows in inputs.all for note in rows.notes]
    for stage, rows, pin in zip(recipe.ladder, inputs.stages, pins, strict=False):
        presentations = method.presentations(stage, rows, rows_per_update, model)
        if earlier and _has_no_length(recipe) and _has_no_length(earlier.recipe):
            presentations = earlier.stages[0].presentations
        notes += method.notes(stage, rows, presentations)
        stages.append(
            StagePlan(
                name=stage.name,
                tier=stage.tier,
                presentations=presentations,
                updates=math.ceil(presentations / rows_per_update),
                audio_hours=method.audio_hours(rows),
                **pin.model_dump(),
            )
        )
    total_updates = sum(stage.updates for stage in stages)
    if recipe.training.warmup_steps >= total_updates:
        notes.append(f"The run ends after {total_updates:,} updates, still inside training.warmup_steps.")
    notes += notes_on_held_out_prompts(recipe)
    notes += [
        f"{stage.name} is only some rows of a manifest, so every start picks them out and reads them all, as it does "
        "plain files. For a quick start, make a manifest of just those rows, and give evaluation.dataset."
        for stage, rows in zip(stages, inputs.stages, strict=True)
        if any(part.manifest and not part.sealed for part in rows.parts)
    ]
    shared, shared_notes = _shared_prompts(method, inputs, stages)
    new_order = earlier.details.new_order if earlier and earlier.lineage == model.lineage else bool(model.lineage)
    plan = Plan(
        plan_id="",
        definition={},
        rows=sum(stage.rows for stage in stages),
        total_updates=total_updates,
        global_batch_size=batch,
        rows_per_update=rows_per_update,
        stages=stages,
        evaluation=None if inputs.evaluation is None else pins[-1],
        split_by=earlier.split_by if earlier else "question",
        row_switches=earlier.row_switches if earlier else True,
        shared_prompts=shared,
        model=model,
        lineage=model.lineage,
        code=code,
        code_has_imports=imports,
        details=method.details(model).model_copy(update={"new_order": new_order or None}),
        recipe=recipe,
        environment=current_environment(recipe.runtime.engine),
        notes=list(dict.fromkeys(notes + shared_notes)),
        created=timestamp(),
    )
    plan = _with_sources(plan, method, inputs).identified()
    return continued(plan, earlier) if earlier else plan


def _with_sources(plan: Plan, method: Method, inputs: Inputs) -> Plan:
    stages, notes = list(plan.stages), list(plan.notes)
    for number, (stage, rows) in enumerate(zip(plan.stages, inputs.stages, strict=True)):
        if isinstance(rows, Mixture):
            sizes = method.epoch_lengths(rows, plan.model)
            sources = planned_sources(stage.sources, rows.sources, sizes, stage.presentations)
            stages[number] = stage.model_copy(update={"sources": sources})
            notes += notes_on_sources(stage.name, sources)
    return plan.model_copy(update={"stages": stages, "notes": notes})


def _require_experts(recipe: Recipe, model: ModelPin) -> None:
    """As far as the configuration shows. The run looks for the routers themselves."""
    if recipe.training.router_aux_loss_coef and model.weights:
        with model.weights.opened(["config.json"]) as folder:
            if not re.search(r'experts\w*":\s*\[?\s*[1-9]', (folder / "config.json").read_text(encoding="utf-8")):
                raise InputError(
                    f"training.router_aux_loss_coef asks for a load-balancing loss, and {model.weights.name} has no "
                    "router.\nRemove the key."
                )


def _global_batch(recipe: Recipe, earlier: Plan | None, workers: int | None) -> int:
    def per_worker(recipe: Recipe) -> int | None:
        training = recipe.training
        share = training.per_device_train_batch_size * training.gradient_accumulation_steps
        return None if training.global_batch_size else share

    if (share := per_worker(recipe)) is None:
        return recipe.training.global_batch_size or 1
    if earlier and per_worker(earlier.recipe) == share:
        return earlier.global_batch_size
    return share * (workers or (recipe.slurm.workers if recipe.slurm else _launched_workers()))


def _launched_workers() -> int:
    for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS"):
        if count := os.environ.get(name, "").strip():
            if not count.isdecimal() or int(count) < 1:
                raise InputError(f'{name} is "{count}", which is no count of workers. Correct it, or unset it.')
            return int(count)
    return 1


def _has_no_length(recipe: Recipe) -> bool:
    training = recipe.training
    return not (recipe.stages or training.max_steps or training.num_train_epochs or training.max_tokens)


def _data_pins(recipe: Recipe, inputs: Inputs, earlier: Plan | None) -> list[DataPin]:
    """Files that `earlier` pinned with the same settings keep its hash, whichever release reads them."""
    hashes = [rows.sha256 for rows in inputs.all]
    if earlier and _how_rows_are_read(earlier.recipe) == _how_rows_are_read(recipe):
        anew = read_anew(earlier, inputs)
        hashes = [
            (pin if rows in anew else rows).sha256 for pin, rows in zip(earlier.data_pins, inputs.all, strict=True)
        ]
    return [
        DataPin(**_pinned(rows, sha256), sources=_source_pins(rows))
        for rows, sha256 in zip(inputs.all, hashes, strict=True)
    ]


def _pinned(rows: Dataset[Any], sha256: str) -> dict[str, Any]:
    revision = getattr(getattr(rows, "source", None), "revision", None)
    return {"rows": len(rows), "sha256": sha256, "files": rows.files, "revision": revision}


def _source_pins(rows: Dataset[Any]) -> list[SourcePlan]:
    names = labelled(rows.sources) if isinstance(rows, Mixture) else []
    return [
        SourcePlan(name=name, **_pinned(part, part.sha256)) for (name, _), part in zip(names, rows.parts, strict=False)
    ]


def _how_rows_are_read(recipe: Recipe) -> list[Any]:
    held_out = recipe.evaluation and recipe.evaluation.model_dump(include={"split", "max_rows"})
    scored = recipe.evaluation and bool(recipe.evaluation.scorer)
    settings = [recipe.data, *(source.over(recipe.data) for source in recipe.mixed_sources.values())]
    reading = [data.model_dump(exclude={"tools", "overlong", "plain_text"}) for data in settings]
    return [recipe.method, recipe.seed, reading, [stage.max_rows for stage in recipe.ladder], held_out, scored]


def _shared_prompts(method: Method, inputs: Inputs, stages: list[StagePlan]) -> tuple[int, list[str]]:
    total, notes = 0, []
    for stage, rows in zip(stages, inputs.stages, strict=True):
        count, examples = (0, []) if inputs.evaluation is None else method.shared_prompts(rows, inputs.evaluation)
        if count:
            total += count
            summary = f"Prompts in both the evaluation data and {stage.name}, which flatter the score: {count:,}."
            notes.append("\n  ".join([summary, *examples]))
    return total, notes


def _keep_inputs_outside(
    recipe: Recipe, path: Path | None, model: ModelPin, code: dict[str, str], inputs: Inputs
) -> None:
    folder = Path(recipe.output_dir)
    if file := next((path for path in [folder, *folder.parents] if path.is_file()), None):
        raise InputError(f"output_dir cannot be {folder}, since {file} is a file. Name a folder for the run.")
    paths = [file for rows in inputs.all for file in rows.files]
    paths += [pin.name for pin in model.pins if not pin.commit] + [str(UserFunction.named(name).file) for name in code]
    for held in map(Path, paths + ([str(path)] if path else [])):
        if held.resolve().is_relative_to(folder) and held.parent != folder / GIVEN_ROWS:
            raise InputError(f"output_dir {folder} holds the input {held}. Give the run a folder of its own.")
