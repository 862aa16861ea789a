"""Ports a configuration: writes the recipe, and accounts for every key of the file."""

from copy import deepcopy
from pathlib import Path

from pydantic import ValidationError

from sealrun.errors import InputError, near_miss
from sealrun.operations import recipe_file
from sealrun.operations.porting.intervals import set_intervals
from sealrun.operations.porting.ledger import Ledger, Setting
from sealrun.operations.porting.model import settle_model
from sealrun.operations.porting.rows import Datasets
from sealrun.operations.porting.settings import UNKNOWN, add_defaults, choose_method, translate
from sealrun.operations.saved_models import prompting
from sealrun.operations.starter import split_overrides
from sealrun.plans.documents import override, read_document, validate
from sealrun.plans.faults import dotted_keys, explain, show_value
from sealrun.plans.foreign_keys import entry_for
from sealrun.plans.methods.table import METHODS, spec_of
from sealrun.plans.recipe import Recipe
from sealrun.storage import Json, write_text

_REQUIRED = ("method", "model.name", "dataset", "output_dir", "evaluation.split", "evaluation.dataset", "lora")
_IN_A_STAGE = {
    "dataset": "stages.0.dataset",
    "training.num_train_epochs": "stages.0.epochs",
    "training.max_steps": "stages.0.max_steps",
}


def port(
    file: Path,
    recipe: Path,
    *,
    model: str | None = None,
    data: Path | None = None,
    overrides: Json | None = None,
    allow_download: bool = False,
) -> Json:
    """`overrides` are a recipe's dotted keys. The recipe is written even if its model or rows are not here."""
    recipe_file.require_new(recipe)
    ledger = Ledger(file, _read_configuration(file), recipe.resolve().parent)
    of_data, changes = split_overrides(overrides or {})
    reading = prompting([], of_data).data
    datasets = Datasets(ledger, data, reading, allow_download)
    if (method := choose_method(ledger, datasets.method, changes.get("method"))) not in METHODS:
        raise InputError(f"--set method={method}: there is no such method. {near_miss(method, METHODS)}")
    datasets.settle(method)
    add_defaults(ledger, method)
    translate(ledger, changes)
    absences = settle_model(ledger, model, allow_download) + datasets.absences()
    if "output_dir" not in ledger.settings:
        ledger.set("output_dir", recipe_file.free_output(ledger.folder, recipe.stem))
    if reading.tools:
        of_data["data.tools"] = recipe_file.relative(Path(reading.tools), ledger.folder)
    changes |= {key: value for key, value in of_data.items() if not key.startswith("data.columns")}

    # The intervals are counted on a draft, since some keys are allowed only beside one of them.
    _keep_what_recipes_allow(draft := deepcopy(ledger), changes, recipe)
    set_intervals(ledger, settled := validate(Recipe, _document(draft, changes), recipe))
    _keep_what_recipes_allow(ledger, changes, recipe)
    if spec_of(settled).rewards and not settled.rewards:
        ledger.leave(["reward_funcs"], "differs", 'the file names no reward, so "exact" is used. Set rewards')
    for key in changes:
        ledger.withdraw(key, "the command line takes its place")
    document = _document(ledger, changes)
    validate(Recipe, document, recipe)

    report = _report(ledger)
    text = _heading(ledger, report) + recipe_file.as_yaml(document, _comments(ledger))
    planned, steps = None, list(dict.fromkeys(ledger.steps + absences))
    if not absences:
        try:
            planned = recipe_file.write_planned(recipe, text)
        except InputError as error:
            steps.append(str(error))
    if planned is None:
        write_text(recipe, text)
    return recipe_file.summary(recipe, planned) | {"from": str(file), "tool": ledger.tool, **report, "to_do": steps}


def _read_configuration(file: Path) -> Json:
    document = read_document(file)
    if "model" in document and document.keys() <= Recipe.model_fields.keys():
        raise InputError(f"{file} is a recipe already. Give it to `sealrun plan` or `sealrun train`.")
    if not any(entry_for(str(key)) for key in document):
        raise InputError(
            f"{file} has no key of TRL, Axolotl or LLaMA-Factory. Give the file that their training command takes."
        )
    return document


def _keep_what_recipes_allow(ledger: Ledger, changes: Json, recipe: Path) -> None:
    """The schema is the one judge of values, so a value that it comes to accept is ported with no change here."""
    kept = {key: ledger.value(key) for key in _REQUIRED if key in ledger.settings}
    kept |= {key: changes[key] for key in _REQUIRED if changes.get(key) is not None}
    validate(Recipe, override({}, kept), ledger.path)
    for key in [key for key, _ in _in_order(ledger) if key not in kept and not key.startswith("stages.")]:
        if key.startswith("evaluation.") and not kept.keys() & {"evaluation.split", "evaluation.dataset"}:
            ledger.withdraw(key, "no rows are held out")
            continue
        try:
            Recipe.model_validate(override({}, kept | {key: ledger.value(key)}), context={"base": recipe.parent})
            kept[key] = ledger.value(key)
        except ValidationError as error:
            why = next(explain(error, Recipe)).removesuffix(".")
            if "belongs to method" in why and key != "training.loss_type":
                ledger.withdraw(key, why.partition(". ")[0])
            else:
                ledger.withdraw(key, f"{why}. The recipe leaves it out", "differs")


def _placed(ledger: Ledger, key: str) -> str:
    """Only a stage can take some of its rows, and then it holds the length too."""
    return _IN_A_STAGE.get(key, key) if "stages.0.max_rows" in ledger.settings else key


def _in_order(ledger: Ledger) -> list[tuple[str, Setting]]:
    """As the schema lists them, and a section before its keys."""
    sections, keys = list(Recipe.model_fields), dotted_keys(Recipe)
    places = {key: (sections.index(key.partition(".")[0]), place) for place, key in enumerate(keys)}
    return sorted(ledger.settings.items(), key=lambda item: places.get(item[0], places["stages"]))


def _document(ledger: Ledger, changes: Json) -> Json:
    values: Json = {"schema_version": 1}
    for key, value in [*((key, setting.value) for key, setting in _in_order(ledger)), *changes.items()]:
        if _placed(ledger, key).startswith("stages."):
            values.setdefault("stages", [{"name": "train"}])
        values[_placed(ledger, key)] = value
    return override({}, values)


def _report(ledger: Ledger) -> Json:
    """A value is shown only if it bears on training, since others may be secrets."""
    report: Json = {"mapped": [], "defaults": [], "not_needed": [], "no_equivalent": []}
    mapped = set()
    for ours, setting in _in_order(ledger):
        keys = [key for key in dict.fromkeys(setting.keys) if key in ledger.given]
        line = {"to": _placed(ledger, ours), "value": setting.value, "note": setting.note}
        if keys:
            report["mapped"].append({"keys": keys, **line})
        elif setting.keys or setting.note:
            report["defaults"].append(line)
        mapped.update(keys)
    for key, (fate, why) in ledger.left_out.items():
        if key in mapped:
            continue
        if fate == "unneeded":
            report["not_needed"].append({"key": key, "why": why})
        else:
            is_shown = fate == "differs" and isinstance(ledger.given.get(key), str | int | float) and why != UNKNOWN
            label = f"{key}: {show_value(ledger.given[key])}" if is_shown else key
            label += "" if key in ledger.given else " (not in the file)"
            line = {"key": key, "setting": label, "why": why, "changes_training": fate == "differs"}
            report["no_equivalent"].append(line)
    return report


def _comments(ledger: Ledger) -> dict[str, str]:
    def comment(ours: str, setting: Setting) -> str:
        given = [key for key in setting.keys if key in ledger.given]
        renamed = [key for key in given[:1] if key != ours.rpartition(".")[2]]
        default = [f"{ledger.tool}'s default"] if setting.keys and not given else []
        return "; ".join(filter(None, [*renamed, *default, setting.note]))

    return {ours: comment(ours, setting) for ours, setting in ledger.settings.items()}


def _heading(ledger: Ledger, report: Json) -> str:
    """What must not be forgotten stays with the recipe."""
    lines = [f"Ported from {ledger.path.name} ({ledger.tool})."]
    if differences := [line for line in report["no_equivalent"] if line["changes_training"]]:
        lines.append("These have no equivalent, and may change what the model learns:")
        lines += [f"  {line['setting']}: {line['why']}." for line in differences]
    lines += [f"To do: {step}" for step in ledger.steps]
    return "".join(f"# {recipe_file.one_line(line)}\n" for line in lines) + recipe_file.HEADING
