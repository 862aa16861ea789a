"""Writes a recipe for people to read: with comments, and with paths that can move with it."""

import io
import os
import sys
from itertools import count
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from sealrun.errors import InputError
from sealrun.operations.planning import plan
from sealrun.plans.pins import ModelPin
from sealrun.plans.plan import Plan
from sealrun.plans.recipe import ModelSettings
from sealrun.settings import absolute
from sealrun.storage import Json, read_json, staged

HEADING = "# Paths are relative to this file. `sealrun inspect` shows what it trains on; `sealrun train` runs it.\n"


def require_new(recipe: Path) -> None:
    if recipe.suffix.lower() not in (".yaml", ".yml"):
        raise InputError(f"{recipe}: init writes YAML. Give a name that ends in .yaml.")
    if os.path.lexists(recipe):
        raise InputError(f"{recipe} exists, and is never overwritten. Give another name, as in `sealrun init b.yaml`.")


def write_planned(recipe: Path, text: str) -> Plan:
    """The file appears only if it plans."""
    with staged(recipe) as partial:
        trial = partial.with_name(partial.name + ".yaml")
        try:
            trial.write_text(text, encoding="utf-8")
            planned = plan(trial)
            trial.rename(partial)
        except InputError as error:
            raise InputError(str(error).replace(str(trial), str(recipe))) from error
        finally:
            trial.unlink(missing_ok=True)
    return planned


def summary(recipe: Path, planned: Plan | None) -> Json:
    return {
        "recipe": str(recipe),
        "plan_id": planned and planned.plan_id,
        "rows": planned and planned.rows,
        "held_out_rows": planned and (planned.evaluation.rows if planned.evaluation else 0),
        "total_updates": planned and planned.total_updates,
        "columns": planned and planned.recipe.data.columns,
        "notes": planned.notes if planned else [],
    }


def as_yaml(document: Json, comments: dict[str, str]) -> str:
    """`comments` are by dotted key."""
    text, yaml = io.StringIO(), YAML()
    yaml.width = sys.maxsize
    yaml.dump(_commented(document, comments), text)
    return text.getvalue()


def one_line(text: str) -> str:
    """Safe in a comment."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


def _commented(section: Json, comments: dict[str, str], prefix: str = "") -> CommentedMap:
    result = CommentedMap()
    for key, value in section.items():
        if isinstance(value, dict):
            value = _commented(value, comments, f"{prefix}{key}.")
        elif isinstance(value, str) and not value.isprintable():
            value = DoubleQuotedScalarString(value)  # the one style that escapes
        result[key] = value
        if (comment := comments.get(f"{prefix}{key}")) and value not in ([], {}):
            result.yaml_add_eol_comment(one_line(comment), key, column=34)
    return result


def model_section(model: ModelSettings, folder: Path) -> Json:
    assert model.name is not None
    is_local = Path(model.name).is_absolute()
    section: Json = {"name": relative(Path(model.name), folder) if is_local else model.name}
    section |= {"revision": model.revision} if model.revision else {}
    return section | ({"allow_download": model.allow_download} if model.allow_download or not is_local else {})


def has_template(pin: ModelPin) -> bool:
    with pin.tokenizer.opened() as folder:
        config = folder / "tokenizer_config.json"
        return any(folder.glob("chat_template.*")) or (config.exists() and bool(read_json(config).get("chat_template")))


def free_output(folder: Path, name: str) -> str:
    """Never a folder that holds an earlier run."""
    names = (f"runs/{name}-{number}" if number > 1 else f"runs/{name}" for number in count(1))
    return next(name for name in names if not (folder / name).exists())


def relative(path: Path, folder: Path) -> str:
    """Relative if it lies near the recipe, so that both can move together."""
    path = absolute(path.expanduser())
    if not path.is_relative_to(folder.parent) or folder.parent == folder.parent.parent:
        return str(path)
    name = os.path.relpath(path, folder)
    return name if name.startswith(".") or (not path.is_dir() and name[0] != "~") else f"./{name}"
