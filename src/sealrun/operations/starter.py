"""Writes a first recipe for a model and a data file."""

from contextlib import suppress
from pathlib import Path

from sealrun.data.preferences import may_have_verdicts, shape_in
from sealrun.data.settings import DataSettings, Source
from sealrun.data.shapes import TRAINING
from sealrun.data.suggest import Suggestion, suggest_settings, training_columns
from sealrun.errors import InputError, counted
from sealrun.operations import recipe_file
from sealrun.operations.saved_models import named_model, pin_saved, prompting
from sealrun.plans.documents import override
from sealrun.plans.methods.table import METHODS, spec_named
from sealrun.settings import absolute
from sealrun.storage import Json

FEWEST_PROMPTS_TO_SPLIT = 10
_MOST_HELD_OUT_ROWS = 500
_COMMENTS = {
    "output_dir": "the same command resumes it",
    "data.columns": "Sealrun's names, and the file's",
    "data.plain_text": "no chat template: prompt and completion are joined as they are",
    "lora": "remove it to train all weights, at a tenth of the learning rate",
    "training.num_train_epochs": "or max_steps",
    "training.global_batch_size": "rows in an update, on any number of workers",
    "training.learning_rate": "suits LoRA; small models take up to 2e-3",
    "evaluation.split": "this share of the rows is held out, for eval_loss",
}
_FOR_PREFERENCES = {"training.learning_rate": 1e-4}
_PREFERENCE_COMMENTS = {
    "method": "the rows say which answers are better",
    "lora": "remove it to train all weights, at a rate near 1e-6",
    "training.learning_rate": "suits LoRA; lower it if logp_chosen keeps falling",
    "evaluation.split": "this share of the rows is held out, for eval_accuracy",
}


def init(model: str, data: Path, recipe: Path, *, overrides: Json | None = None, allow_download: bool = False) -> Json:
    """`overrides` are a recipe's dotted keys. The recipe appears only if it plans."""
    recipe_file.require_new(recipe)
    folder, settings = recipe.resolve().parent, named_model(model, allow_download)
    of_data, others = split_overrides(overrides or {})
    given = prompting([], {"data.duplicates": "error"} | of_data).data
    source = str(absolute(data.expanduser()))
    labelled = _with_answer_named(source, given)
    stated = others.get("method") or method_for(source, labelled)
    if not stated and may_have_verdicts(source, labelled):
        raise InputError(
            f"{data}: label is 0 or 1, which may be a verdict on the answer, or a class.\n"
            "If 0 marks a bad answer, add --set method=kto. To learn from every answer, add --set method=sft."
        )
    method = str(stated or "sft")
    shape = spec_named(method).conversations if method in METHODS else None
    judged = shape if shape and shape.has_verdicts else None
    found = suggest_settings(source, labelled if judged else given, judged or TRAINING)
    section = given.model_dump(exclude_defaults=True) | found.data
    if given.duplicates != "error":
        section["duplicates"] = given.duplicates
    if given.tools:
        section["tools"] = recipe_file.relative(Path(given.tools), folder)
    if not recipe_file.has_template(pin_saved(settings)):
        section["plain_text"] = True
    document = {
        "schema_version": 1,
        **({"method": method} if judged else {}),
        "model": recipe_file.model_section(settings, folder),
        "dataset": recipe_file.relative(data, folder),
        "output_dir": recipe_file.free_output(folder, recipe.stem),
        **({"data": section} if section else {}),
        **_training(found),
    }
    if judged:
        document = override(document, _FOR_PREFERENCES)
    text = _recipe_text(override(document, others), found, has_verdicts=bool(judged))
    return recipe_file.summary(recipe, recipe_file.write_planned(recipe, text))


def method_for(source: Source, settings: DataSettings) -> str | None:
    """The one whose rows these are, if they judge answers."""
    shape = shape_in(source, settings)
    return next((name for name in METHODS if shape and spec_named(name).conversations is shape), None)


def _with_answer_named(source: Source, settings: DataSettings) -> DataSettings:
    """Rows with a verdict may call their prompt and their answer whatever rows for SFT do."""
    with suppress(InputError):
        if not shape_in(source, settings, expected=True):
            return settings.model_copy(update={"columns": training_columns(source, settings)})
    return settings


def split_overrides(overrides: Json) -> tuple[Json, Json]:
    """Those that say how the rows are read, and the others."""
    of_data = {key: value for key, value in overrides.items() if key.partition(".")[0] == "data"}
    return of_data, {key: value for key, value in overrides.items() if key not in of_data}


def held_out_share(rows: int) -> float:
    return float(f"{min(0.1 if rows < 1000 else 0.05, _MOST_HELD_OUT_ROWS / rows):.1g}")


def _training(found: Suggestion) -> Json:
    can_split = found.prompts >= FEWEST_PROMPTS_TO_SPLIT
    return {
        "lora": {"r": 16, "alpha": 32},
        "training": {
            "num_train_epochs": 1 if found.rows >= 5000 else 2 if found.rows >= 1000 else 3,
            "global_batch_size": 16 if found.rows >= 1000 else 8 if found.rows >= 100 else min(4, found.rows),
            "learning_rate": 3e-4,
        },
        **({"evaluation": {"split": held_out_share(found.rows)}} if can_split else {}),
    }


def _recipe_text(document: Json, found: Suggestion, *, has_verdicts: bool) -> str:
    repeated = "another" if has_verdicts else "a prompt"
    comments = _COMMENTS | {
        **(_PREFERENCE_COMMENTS if has_verdicts else {}),
        "dataset": counted(found.rows, "row"),
        "data.duplicates": f"rows that repeat {repeated}: {found.repeats:,}; drop keeps the first of each",
    }
    last = {"evaluation": document.pop("evaluation")} if "evaluation" in document else {}
    text = recipe_file.HEADING + recipe_file.as_yaml(document | last, comments)
    if not last:
        text += f"{'# evaluation: {split: 0.1}':<32}  # there are too few rows to hold any out\n"
    elif last["evaluation"] and "scorer" not in last["evaluation"] and not has_verdicts:
        scorer = "tool_call" if found.uses_tools else "exact"
        text += f"  # scorer: {scorer:<20}  # also generates, and scores the completions\n"
    if found.uses_tools and "tools" not in document.get("data", {}):
        text += "# To show the model the tools, for rows that list none, set data.tools to a JSON file of them.\n"
    return text
