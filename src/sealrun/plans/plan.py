"""The immutable plan, as it is stored in plan.json."""

import math
from pathlib import Path
from typing import Any, Literal

from pydantic import SerializerFunctionWrapHandler, ValidationError, model_serializer

from sealrun.data.mixture import shares_of
from sealrun.data.order import SplitBy
from sealrun.data.settings import mixed_sources
from sealrun.errors import InputError
from sealrun.plans.difference import differences
from sealrun.plans.methods.table import spec_of
from sealrun.plans.origin import Ancestor
from sealrun.plans.pins import ModelPin, moved
from sealrun.plans.recipe import Recipe
from sealrun.plans.speech import PromptField
from sealrun.settings import Count, Section
from sealrun.storage import Json, derive_seed, hash_value, read_json, write_json
from sealrun.usercode import UserFunction, bare_name

FORMAT = 1


class RowsPin(Section):
    rows: int
    sha256: str
    """Of the rows as parsed."""
    files: dict[str, str]
    """The hash of each file's bytes, which is recorded but is no part of the id."""
    revision: str | None = None


class SourcePlan(RowsPin):
    """One source of a mixture. Held-out rows are not shown, and so lack the last three."""

    name: str
    share: float | None = None
    presentations: int | None = None
    epochs: float | None = None


class DataPin(RowsPin):
    sources: list[SourcePlan] = []
    """Of a mixture."""

    @property
    def parts(self) -> list[RowsPin]:
        return [*self.sources] or [self]


class StagePlan(DataPin):
    name: str
    tier: str | None = None
    presentations: int
    updates: int
    audio_hours: float | None = None

    @property
    def source_names(self) -> list[str]:
        return [source.name for source in self.sources] or [self.name]


class SpokenPrompt(Section):
    format: int
    fields: list[PromptField]


class Rehearses(Section):
    kind: Literal["smoke", "canary"]
    of: str
    """The id of the production plan."""


class Stretch(Section):
    """The updates up to `step`, which a shorter plan made in its own way before its run was extended."""

    step: int
    total_updates: int
    """Of that plan, whose rates they had."""
    stage: int
    unfilled: int
    """The rows that the last of them lacked, at what was then the end of its stage."""


class Predecessor(Section):
    """The plan that a run had until `step`. If it had finished, its model was that of `model_step`."""

    plan_id: str
    definition: Json
    total_updates: int
    step: int
    model_step: int | None
    weights_sha256: str | None


class Details(Section, extra="allow"):
    """What was settled when planning. A spec may add keys that only its own objective reads."""

    tokens_per_row: int | None = None
    document_start: list[str] | None = None
    """The tokens before each document of a corpus, such as BOS."""
    codec: Json | None = None
    """Its identity."""
    prompt: SpokenPrompt | None = None
    talker: Json | None = None
    """The sizes that the recipe gives."""
    rehearsal: Rehearses | None = None
    new_order: Literal[True] | None = None
    """The order of the rows also follows from the run that made the starting model, and so is not that run's."""
    stretches: list[Stretch] | None = None

    def unfilled(self, stage: int, step: float = math.inf) -> int:
        """The rows that a stage's updates have lacked up to that step of the run, other than at the stage's end."""
        return sum(each.unfilled for each in self.stretches or () if each.stage == stage and each.step <= step)

    @model_serializer(mode="wrap")
    def _only_what_was_settled(self, serialize: SerializerFunctionWrapHandler) -> Json:
        return {key: value for key, value in serialize(self).items() if value is not None}


class Plan(Section):
    """A new plan states every field. A default here is what held for the stored plans that lack the field."""

    format: int = FORMAT
    plan_id: str
    definition: Json
    """Exactly what the id is the hash of."""
    rows: int
    total_updates: int
    global_batch_size: Count
    rows_per_update: int
    """The global batch, unless a row makes several sequences."""
    stages: list[StagePlan]
    evaluation: DataPin | None
    split_by: SplitBy = "prompt"
    row_switches: bool = False
    """Whether a column such as `weight` can leave a row out of training."""
    shared_prompts: int
    model: ModelPin
    lineage: list[Ancestor]
    code: dict[str, str]
    """The hash of each of the user's scorers, rewards and tools, by its name in the recipe."""
    code_has_imports: bool = False
    """Whether those hashes cover the modules that the files import from beside them."""
    first_values: Json = {}
    """By key, the values that the id holds and that the recipe of its run has changed since."""
    extends: list[Predecessor] = []
    """Oldest first. They are no part of the id."""
    details: Details
    recipe: Recipe
    environment: dict[str, str]
    notes: list[str]
    created: str

    @property
    def folder(self) -> Path:
        return Path(self.recipe.output_dir)

    @property
    def order_seed(self) -> int:
        seed = self.recipe.seed
        return derive_seed(seed, "after", self.lineage[-1].plan_id) if self.details.new_order else seed

    @property
    def data_pins(self) -> list[DataPin]:
        return [*self.stages, self.evaluation] if self.evaluation else list(self.stages)

    @property
    def data_files(self) -> dict[str, str]:
        return {file: digest for pin in self.data_pins for file, digest in pin.files.items()}

    def to_json(self) -> Json:
        return self.model_dump(mode="json")

    def identified(self, **changes: Any) -> "Plan":
        """A copy with `changes`, and with the definition and the id that follow from all the rest."""
        plan = self.model_copy(update=changes)
        definition = _define(plan)
        return plan.model_copy(update={"definition": definition, "plan_id": hash_value(definition)})

    def after(self, stretches: list[Stretch] | None, **changes: Any) -> "Plan":
        """As `identified`, for a run whose first updates are those `stretches`."""
        plan = self.model_copy(update={"details": self.details.model_copy(update={"stretches": stretches or None})})
        updates = _updates(plan)
        stages = [stage.model_copy(update={"updates": n}) for stage, n in zip(self.stages, updates, strict=True)]
        return plan.identified(stages=stages, total_updates=sum(updates), **changes)

    def save(self, path: Path) -> None:
        """Writes the plan once. The same plan again changes nothing, and another one is refused."""
        if not path.exists():
            write_json(path, self.to_json())
        elif changes := differences(read_plan(path).definition, self.definition):
            raise InputError(
                "\n  ".join([f"{path} holds another plan, and is never overwritten:", *changes])
                + "\nChoose another file, or put the recipe back."
            )


def _updates(plan: Plan) -> list[int]:
    places = (stage.presentations + plan.details.unfilled(number) for number, stage in enumerate(plan.stages))
    return [-(-count // plan.rows_per_update) for count in places]


def _define(plan: Plan) -> Json:
    """What defines the training. Defaults are left out, so a key added later changes no id."""
    recipe, code = plan.recipe.with_values(plan.first_values), plan.code

    def changed(section: Section, *without: str) -> Json:
        return section.model_dump(mode="json", exclude_defaults=True, exclude=set(without))

    def function(name: str) -> Json:
        return {"function": bare_name(name), "sha256": code[name]} if name in code else {"function": name}

    def mixture(dataset: object) -> Json:
        """A source's other keys act on its rows, and so are in their hash."""
        sources = mixed_sources(dataset)
        own: list[Json] = [{"weight": float(share)} for share in shares_of(sources) or ()] or [{} for _ in sources]
        for keys, source in zip(own, sources, strict=True):
            if (overlong := source.over(recipe.data).overlong) != recipe.data.overlong:
                keys["overlong"] = overlong
        return {"dataset": own} if any(own) else {}

    batch_keys = ("global_batch_size", "per_device_train_batch_size", "gradient_accumulation_steps")
    definition = {
        "method": recipe.method,
        "engine": recipe.runtime.engine,
        "seed": recipe.seed,
        "model": plan.model.identity,
        "stages": [
            {"name": s.name, "dataset_rows": s.rows, "dataset_sha256": s.sha256, "presentations": s.presentations}
            | mixture(stage.dataset)
            for s, stage in zip(plan.stages, recipe.ladder, strict=False)
        ],
        "training": changed(recipe.training, *batch_keys)
        | {"global_batch_size": plan.global_batch_size, "lr_scheduler_type": recipe.scheduler},
        "lora": recipe.lora and changed(recipe.lora) | {"r": recipe.lora.r},
        # The other data keys act on the rows, and so are in their hash.
        "data": {key: value for key, value in changed(recipe.data).items() if key in {"overlong", "plain_text"}},
        "chat_template_kwargs": changed(recipe.chat_template_kwargs),
        "rewards": [function(reward.name) | {"weight": reward.weight} for reward in spec_of(recipe).rewards],
        "tools": [function(name) for name in recipe.tools or ()],
        "environment": recipe.environment and function(recipe.environment),
        "decentralized": recipe.decentralized and changed(recipe.decentralized),
        "details": plan.details.model_dump(mode="json"),
    }
    if recipe.evaluation and plan.evaluation:
        definition["evaluation"] = changed(recipe.evaluation, "dataset", "scorer") | {
            "dataset_sha256": plan.evaluation.sha256,
            "scorer": recipe.evaluation.scorer and function(recipe.evaluation.scorer),
            **mixture(recipe.evaluation.dataset),
        }
    return {key: value for key, value in definition.items() if value not in (None, {}, [])}


def read_plan(path: Path, document: Json | None = None) -> Plan:
    """Reads a saved plan, or a run's, unless it is given as `document`. A run's paths follow it when it has moved."""
    file = path / "plan.json" if path.is_dir() else path
    document = document or read_json(file, newest_format=FORMAT)
    if "recipe" not in document and isinstance(defined := document.get("definition"), dict) and "trainer" in defined:
        raise InputError(
            f"{file.parent} was trained by a script with SealCallback, and this needs a recipe's run.\n"
            f"To train on, run the script again. Its finished model is {file.parent / 'model'}, as the Trainer saved "
            "it: copy that folder, or load it with from_pretrained."
        )
    try:
        then, now = Path(document["recipe"]["output_dir"]), file.resolve().parent
        if then != now and _holds_its_run(now, str(document["plan_id"])):
            document = follow(document, then, now)
            document["recipe"]["output_dir"] = str(now)
        plan = Plan.model_validate(document)
    except (KeyError, TypeError, ValidationError) as error:
        raise InputError(f"{file} is not a plan for training. Give a recipe, or a plan that Sealrun wrote.") from error
    changes = differences(plan.definition, _define(plan))
    per_row = spec_of(plan.recipe).sequences_per_row
    totals_hold = (
        plan.rows_per_update * per_row == plan.global_batch_size
        and _updates(plan) == [stage.updates for stage in plan.stages]
        and sum(_updates(plan)) == plan.total_updates
        and len(plan.stages) == len(plan.recipe.ladder)
        and sum(stage.rows for stage in plan.stages) == plan.rows
    )
    if changes or not totals_hold or hash_value(plan.definition) != plan.plan_id:
        raise InputError(
            "\n  ".join([f"{file} was edited, and no longer matches its id.", *changes])
            + "\nRestore it, or plan again from the recipe."
        )
    return plan


def _holds_its_run(folder: Path, plan_id: str) -> bool:
    """A saved plan may lie beside files of the user's that have these names."""
    records = (file for name in ("result.json", "run.json") if (file := folder / name).is_file())
    return (folder / "seals").is_dir() or any(plan_id.encode() in file.read_bytes() for file in records)


def follow(value: Any, then: Path, now: Path) -> Any:
    if isinstance(value, list):
        return [follow(item, then, now) for item in value]
    if isinstance(value, dict):
        fixed = {"definition", "details", "origin", "config", "system", "notes"}
        return {follow(k, then, now): v if k in fixed else follow(v, then, now) for k, v in value.items()}
    if isinstance(value, str) and value.startswith("/"):
        if function := UserFunction.parse(value):
            return str(UserFunction(moved(function.file, then, now), function.name))
        return str(moved(Path(value), then, now))
    return value
