"""Writes a first recipe for a model and a data file."""

import json
import os
import re
from itertools import count
from pathlib import Path

from sealrun.data.suggest import Suggestion, suggest_settings
from sealrun.errors import InputError
from sealrun.operations.planning import plan
from sealrun.operations.saved_models import named_model, pin_saved, prompting
from sealrun.plans.documents import Overrides
from sealrun.plans.pins import ModelPin
from sealrun.plans.recipe import ModelSettings
from sealrun.settings import absolute
from sealrun.storage import Json, read_json, staged

_FEWEST_PROMPTS_TO_SPLIT = 10
_MOST_HELD_OUT_ROWS = 500


def init(
    model: str, data: Path, recipe: Path, *, overrides: Overrides | None = None, allow_download: bool = False
) -> Json:
    """`overrides` sets keys of the `data` section. The recipe appears only if it plans."""
    if recipe.suffix.lower() not in (".yaml", ".yml"):
        raise InputError(f"{recipe}: init writes YAML. Give a name that ends in .yaml.")
    if os.path.lexists(recipe):
        raise InputError(f"{recipe} exists, and is never overwritten. Give another name, as in `sealrun init b.yaml`.")
    settings = named_model(model, allow_download)
    given = prompting([], overrides).data.model_copy(update={"duplicates": "error"})
    suggestion = suggest_settings(str(absolute(data.expanduser())), given)
    section = suggestion.data | given.model_dump(exclude_defaults=True)
    if not _has_template(pin_saved(settings)):
        section["plain_text"] = True
    text = _recipe_text(settings, data, recipe, section, suggestion)
    with staged(recipe) as partial:
        trial = partial.with_name(partial.name + ".yaml")
        try:
            trial.write_text(text, encoding="utf-8")
            planned = plan(trial)
            trial.rename(partial)
        finally:
            trial.unlink(missing_ok=True)
    return {
        "recipe": str(recipe),
        "plan_id": planned.plan_id,
        "rows": planned.rows,
        "held_out_rows": planned.evaluation.rows if planned.evaluation else 0,
        "total_updates": planned.total_updates,
        "notes": planned.notes,
    }


def _has_template(pin: ModelPin) -> bool:
    with pin.tokenizer.opened() as folder:
        config = folder / "tokenizer_config.json"
        return any(folder.glob("chat_template.*")) or (config.exists() and bool(read_json(config).get("chat_template")))


def _recipe_text(model: ModelSettings, data: Path, recipe: Path, section: Json, found: Suggestion) -> str:
    folder = recipe.resolve().parent
    assert model.name is not None
    is_local = Path(model.name).is_absolute()
    if "tools" in section:
        section = section | {"tools": _relative(Path(section["tools"]), folder)}
    lines = [
        ("# Paths are relative to this file. `sealrun inspect` shows what it trains on; `sealrun train` runs it.", ""),
        ("schema_version: 1", ""),
        ("model:", ""),
        (f"  name: {_yaml(_relative(Path(model.name), folder) if is_local else model.name)}", ""),
    ]
    if model.revision:
        lines.append((f"  revision: {_yaml(model.revision)}", ""))
    if model.allow_download or not is_local:
        lines.append((f"  allow_download: {_yaml(model.allow_download)}", ""))
    lines += [
        (f"dataset: {_yaml(_relative(data, folder))}", f"{found.rows:,} rows"),
        (f"output_dir: {_yaml(_free_output(folder, recipe.stem))}", "the same command resumes it"),
        *_data_lines(section, found),
        *_training_lines(found),
    ]
    return "".join(f"{line:<32}  # {comment}\n" if comment else f"{line}\n" for line, comment in lines)


def _data_lines(section: Json, found: Suggestion) -> list[tuple[str, str]]:
    comments = {
        "columns": "Sealrun's names, and the file's",
        "duplicates": f"rows that repeat a prompt: {found.repeats:,}; drop keeps the first of each",
        "plain_text": "no chat template: prompt and completion are joined as they are",
    }
    lines = [(f"  {key}: {_yaml(value)}", comments.get(key, "")) for key, value in section.items()]
    if found.uses_tools and "tools" not in section:
        lines.append(("  # tools: tools.json", "shows the model the tools, for rows that list none"))
    return [("data:" if section else "# data:", ""), *lines] if lines else []


def _training_lines(found: Suggestion) -> list[tuple[str, str]]:
    batch = 16 if found.rows >= 1000 else 8 if found.rows >= 100 else min(4, found.rows)
    epochs = 1 if found.rows >= 5000 else 2 if found.rows >= 1000 else 3
    lines = [
        ("lora: {r: 16, alpha: 32}", "remove it to train all weights, at a tenth of the learning rate"),
        ("training:", ""),
        (f"  num_train_epochs: {epochs}", "or max_steps"),
        (f"  global_batch_size: {batch}", "rows in an update, on any number of workers"),
        ("  learning_rate: 3e-4", "suits LoRA; small models take up to 2e-3"),
    ]
    if found.rows - found.repeats < _FEWEST_PROMPTS_TO_SPLIT:
        return [*lines, ("# evaluation: {split: 0.1}", "there are too few rows to hold any out")]
    share = float(f"{min(0.1 if found.rows < 1000 else 0.05, _MOST_HELD_OUT_ROWS / found.rows):.1g}")
    return [
        *lines,
        ("evaluation:", ""),
        (f"  split: {share}", "this share of the rows is held out, for eval_loss"),
        (f"  # scorer: {'tool_call' if found.uses_tools else 'exact'}", "also generates, and scores the completions"),
    ]


def _free_output(folder: Path, name: str) -> str:
    """Never a folder that holds an earlier run."""
    names = (f"runs/{name}-{number}" if number > 1 else f"runs/{name}" for number in count(1))
    return next(name for name in names if not (folder / name).exists())


def _relative(path: Path, folder: Path) -> str:
    """Relative if it lies near the recipe, so that both can move together."""
    path = absolute(path.expanduser())
    if not path.is_relative_to(folder.parent) or folder.parent == folder.parent.parent:
        return str(path)
    relative = os.path.relpath(path, folder)
    return relative if relative.startswith(".") or not (path.is_dir() or relative[0] == "~") else f"./{relative}"


def _yaml(value: object) -> str:
    """Bare where no reader could take it for anything but text, and otherwise JSON, which is YAML too."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_yaml(key)}: {_yaml(item)}" for key, item in value.items()) + "}"
    words = ("true", "false", "null")
    if isinstance(value, str) and re.fullmatch(r"(\.{0,2}/|[A-Za-z])[\w./-]*", value) and value.lower() not in words:
        return value
    # YAML joins no surrogate pairs, so only what cannot be printed is escaped, and in YAML's own way.
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in json.dumps(value, ensure_ascii=False))
