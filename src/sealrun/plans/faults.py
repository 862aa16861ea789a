"""Turns pydantic's account of a bad document into one line for each cause."""

import difflib
import json
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from sealrun.addresses import scrubbed
from sealrun.errors import near_miss
from sealrun.plans.foreign_keys import entry_for, tool_of

_KEY_FAULTS = ("extra_forbidden", "invalid_key")
_PLAIN_TYPES = {"str", "int", "float", "bool", "constrained-str", "constrained-int", "constrained-float"}
_THEIR_PREFIXES = {"evaluation": "eval_", "lora": "lora_", "checkpoint": "save_"}
"""Other tools have no sections, and begin a key's name with these."""
_A_SLIP = 0.92
"""A name this like one of its section's is misspelt, whatever it means elsewhere."""
_MOST_CHOICES = 14
_MOST_NAMED = 20
_MANY_FOREIGN_KEYS = 5
_REMEDIES = {
    "model_type": "It must hold keys with values.",
    "dict_type": "It must hold keys with values.",
    "bool_type": "It must be true or false.",
    "int_type": "It must be a whole number.",
    "float_type": "It must be a number.",
    "list_type": "It must be a list, as in [a, b].",
    "string_type": "It must be text; put it in quotes if it is meant as written.",
    "too_short": "It must not be empty.",
    "string_too_short": "It must not be empty.",
}


class _Fault(NamedTuple):
    kind: str
    """One of unknown, missing, value and other. For the last, the remedy says it all."""
    key: str
    remedy: str
    value: str = ""
    meant: str = ""
    """Our key, for an unknown one."""


def explain(error: ValidationError, schema: type[BaseModel], path: Path | None = None) -> Iterator[str]:
    """`path` is the document's file."""
    faults = list(_faults(error, schema))
    foreign = [fault.key for fault in faults if fault.kind == "unknown" and "." not in fault.key]
    foreign = [key for key in foreign if _is_recipe(schema) and entry_for(key)]
    port = f"sealrun init --from {shlex.quote(str(path)) if path else 'FILE'}"
    without_model = [
        fault["input"] for fault in error.errors() if fault["type"] == "missing" and fault["loc"] == ("model",)
    ]
    if len(foreign) > 1 and without_model and not without_model[0].keys() & {"training", "lora"}:
        tool = tool_of(without_model[0])
        yield f"this is a configuration for {tool}, and not a recipe. To write a recipe from it, run: {port}"
        return
    misspelt = {fault.meant.partition(".")[0] for fault in faults if fault.meant}
    groups: dict[tuple[str, str], list[_Fault]] = {}
    for fault in faults:
        if fault.kind != "missing" or fault.key not in misspelt:
            groups.setdefault((fault.kind, fault.remedy), []).append(fault)
    yield from map(_line, groups.values())
    if len(foreign) >= _MANY_FOREIGN_KEYS:
        yield f"to port a whole configuration of TRL, Axolotl or LLaMA-Factory, run: {port}"


def _faults(error: ValidationError, schema: type[BaseModel]) -> Iterator[_Fault]:
    found = [(*_locate(fault, schema), fault) for fault in error.errors()]
    parents = {key[:place] for key, _, _ in found for place, letter in enumerate(key) if letter == "."}
    # Each branch of a union complains. The one that got furthest is the one that the user meant.
    meant = {key for key, _, fault in found if not fault["type"].endswith("_type")}
    seen, keys = set(), dotted_keys(schema)
    for key, known, fault in found:
        if key and (key in seen or key in parents or (key in meant and fault["type"].endswith("_type"))):
            continue
        seen.add(key)
        if fault["type"] in _KEY_FAULTS:
            ours, remedy = _hint(key, str(fault["loc"][-1]), known, keys, _is_recipe(schema))
            yield _Fault("unknown", key, remedy, meant=ours)
        elif fault["type"] == "missing":
            yield _Fault("missing", key, "")
        elif fault["type"] == "value_error":
            yield _Fault("other", key, str(fault["ctx"]["error"]))
        else:
            wanted = fault["msg"].partition(" should ")[2]
            remedy = _REMEDIES.get(fault["type"]) or (f"It must {wanted}." if wanted else f"{fault['msg']}.")
            yield _Fault("value", key, remedy, show_value(fault["input"]))


def _line(group: list[_Fault]) -> str:
    """Of faults that have one remedy."""
    kind, remedy, is_one = group[0].kind, group[0].remedy, len(group) == 1
    keys = _listed([fault.key for fault in group])
    if kind == "missing":
        return f"{keys} is missing. Add it." if is_one else f"{keys} are missing. Add them."
    if kind == "other":
        return f"{keys}: {remedy}" if keys else remedy
    if kind == "value":
        values = _listed([f"{fault.key} is {fault.value}" for fault in group])
        return f"{values}. {remedy if is_one else remedy.replace('It must', 'Each must')}"
    meant = list(dict.fromkeys(f'"{fault.meant}"' for fault in group if fault.meant))
    question = f"Did you mean {_listed(meant)}?" if meant else ""
    return f"{keys} {'is not a known key' if is_one else 'are not known keys'}. {f'{question} {remedy}'.strip()}"


def _listed(items: list[str]) -> str:
    *others, last = items if len(items) <= _MOST_NAMED else [*items[:_MOST_NAMED], f"{len(items) - _MOST_NAMED:,} more"]
    return f"{', '.join(others)} and {last}" if others else last


def _is_recipe(schema: type[BaseModel]) -> bool:
    return {"model", "training"} <= schema.model_fields.keys()


def show_value(value: Any) -> str:
    text = json.dumps(scrubbed(value), default=str, ensure_ascii=False, skipkeys=True)
    return text if len(text) <= 60 else text[:57] + "..."


def _locate(fault: ErrorDetails, schema: type[BaseModel]) -> tuple[str, list[str]]:
    """The dotted key of a fault, and the keys that are allowed beside it."""
    parts: list[str] = []
    annotation: Any = schema
    known: list[str] = []
    for place, part in enumerate(fault["loc"], 1):
        sections = list(_sections(annotation))
        is_users_key = place == len(fault["loc"]) and fault["type"] in _KEY_FAULTS
        branches = _PLAIN_TYPES | {section.__name__ for section in sections}
        if not is_users_key and isinstance(part, str) and ("[" in part or part in branches):
            continue
        parts.append(str(part))
        fields = {name: field for section in sections for name, field in section.model_fields.items()}
        known = list(fields)
        if part in fields:
            annotation = fields[part].annotation
    return ".".join(parts), known


def _sections(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _sections(argument)


def dotted_keys(schema: type[BaseModel]) -> list[str]:
    """The keys of a document, and those of its sections."""
    return list(schema.model_fields) + [
        f"{parent}.{child}"
        for parent, field in schema.model_fields.items()
        if parent != "stages"
        for section in _sections(field.annotation)
        for child in section.model_fields
    ]


def _hint(key: str, name: str, known: list[str], keys: list[str], is_recipe: bool) -> tuple[str, str]:
    """The key that was meant, and a remedy. It may be in the wrong section, or another tool's, or misspelt."""
    section = key.removesuffix(name).removesuffix(".")
    if "." in name and name in keys:
        return "", "In a file, write it as a key inside its section."
    if "." not in section and not difflib.get_close_matches(name, known, cutoff=_A_SLIP):
        prefixed = entry_for(_THEIR_PREFIXES[section] + name) if section in _THEIR_PREFIXES else None
        if not prefixed and (same := [each for each in keys if each.rpartition(".")[2] == name]):
            return next((each for each in same if each.startswith("training.")), same[0]), ""
        if entry := prefixed or entry_for(name):
            if entry.ours in keys or (is_recipe and entry.ours):
                return entry.ours, entry.why
            if is_recipe and entry.fate == "unneeded":
                return "", f"Sealrun has no need of that: {entry.why}."
            if is_recipe:
                return "", f"Sealrun has no equivalent: {entry.why}."
    if close := difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.7):
        return close[0], ""
    if len(known) > _MOST_CHOICES and is_recipe:
        return "", "docs/recipe.md lists a recipe's keys."
    return "", near_miss(name, known)
