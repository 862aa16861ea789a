"""Reads a recipe, sweep or learner file strictly: YAML 1.2, JSON or TOML, with overrides."""

import copy
import json
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML, YAMLError, events

from sealrun.errors import InputError, near_miss
from sealrun.storage import Json

MAX_BYTES = 1 << 20
MAX_VALUES = 50_000
MAX_DEPTH = 32

Overrides = Iterable[str] | Mapping[str, Any]
"""Texts like "a.b=value", or dotted keys with their values."""
S = TypeVar("S", bound=BaseModel)


def read_document(path: Path, overrides: Overrides | None = None) -> Json:
    parsers = {".yaml": _parse_yaml, ".yml": _parse_yaml, ".json": _parse_json, ".toml": tomllib.loads}
    if not path.is_file():
        raise InputError(f"{path} is not a file. Check the path.")
    if (parse := parsers.get(path.suffix.lower())) is None:
        raise InputError(f"{path}: its format is not known. Name it .yaml, .json or .toml.")
    if (size := path.stat().st_size) > MAX_BYTES:
        raise InputError(f"{path} has {size:,} bytes, and the limit is {MAX_BYTES:,}. Keep rows in a data file.")
    try:
        document = parse(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: the text is not UTF-8. Save the file as UTF-8.") from error
    except (ValueError, YAMLError, RecursionError) as error:
        raise InputError(f"{path}{_syntax_problem(error)}. Correct the file.") from error
    if not isinstance(document, dict):
        raise InputError(f"{path} must hold keys with values, such as `dataset: train.jsonl`.")
    return override(document, overrides or ())


def override(document: Json, overrides: Overrides) -> Json:
    """A copy with dotted keys set. A number in a key is a place in a list."""
    document = copy.deepcopy(document)
    pairs = overrides.items() if isinstance(overrides, Mapping) else map(parse_override, overrides)
    for key, value in pairs:
        node: Any = document
        *parents, last = key.split(".")
        for part in parents:
            slot = _slot(node, part, key)
            # A copy, since a YAML alias may stand for the same object elsewhere.
            child = copy.copy(node[slot] if isinstance(node, list) else node.get(slot))
            if slot == "model" and isinstance(child, str):
                child = {"name": child}
            node[slot] = {} if child is None else child
            node = node[slot]
        node[_slot(node, last, key)] = value
    return document


def validate(schema: type[S], document: Json, path: Path) -> S:
    """Checks a document, and reports all of its faults at once. Paths in it are relative to `path`."""
    try:
        return schema.model_validate(document, context={"base": path.absolute().parent})
    except ValidationError as error:
        raise InputError("\n".join(f"{path}: {line}" for line in _explain(error, schema))) from error


def _slot(node: Any, part: str, key: str) -> str | int:
    if isinstance(node, dict):
        return part
    if isinstance(node, list) and part.isdecimal() and int(part) < len(node):
        return int(part)
    raise InputError(f'{key} cannot be set: there is no "{part}" inside {_show(node)}. Check the key.')


def parse_override(text: str) -> tuple[str, Any]:
    key, separator, value = text.partition("=")
    if not separator or not key.strip():
        raise InputError(f"--set {text}: write it as key=value, such as training.max_steps=40.")
    try:
        return key.strip(), _parse_yaml(value)
    except (ValueError, YAMLError) as error:
        raise InputError(f"--set {text}{_syntax_problem(error)}. Values are YAML: quote this one.") from error


def _parse_json(text: str) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> Json:
        found: Json = {}
        for key, value in pairs:
            if key in found:
                raise ValueError(f'the key "{key}" is repeated')
            found[key] = value
        return found

    return json.loads(text, object_pairs_hook=without_repeats)


def _parse_yaml(text: str) -> Any:
    _check_expansion(YAML(typ="safe", pure=True).parse(text))
    return YAML(typ="safe", pure=True).load(text)


def _check_expansion(stream: Iterable[Any]) -> None:
    """Counts the values that aliases stand for before anything is built from them."""
    total = 0
    sizes: dict[str, int] = {}
    unfinished: list[tuple[str, int]] = []
    for event in stream:
        if isinstance(event, events.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in unfinished):
                raise ValueError(f"the alias *{event.anchor} stands inside itself")
            total += sizes.get(event.anchor, 1)
        elif isinstance(event, events.CollectionStartEvent):
            unfinished.append((event.anchor, total))
            total += 1
        elif isinstance(event, events.CollectionEndEvent):
            anchor, start = unfinished.pop()
            sizes[anchor] = total - start
        else:
            total += 1
        if total > MAX_VALUES:
            raise ValueError(f"with its aliases written out, it passes the limit of {MAX_VALUES:,} values")
        if len(unfinished) > MAX_DEPTH:
            raise ValueError(f"it is nested past the limit of {MAX_DEPTH} levels")


def _syntax_problem(error: Exception) -> str:
    if mark := getattr(error, "problem_mark", None):
        problem = str(getattr(error, "problem", "")).replace("found duplicate key", "repeated key")
        return f", line {mark.line + 1}: {problem.split(' with value')[0]}"
    return ": it is nested too deeply" if isinstance(error, RecursionError) else f": {error}"


def _explain(error: ValidationError, schema: type[BaseModel]) -> Iterator[str]:
    found = [(*_locate(fault["loc"], schema), fault) for fault in error.errors()]
    seen = set()
    for key, known, fault in found:
        # Each branch of a union complains. The one that got furthest is the one that the user meant.
        if key and (key in seen or any(other.startswith(key + ".") for other, _, _ in found)):
            continue
        seen.add(key)
        yield _sentence(key, known, fault, schema)


def _locate(location: tuple[str | int, ...], schema: type[BaseModel]) -> tuple[str, list[str]]:
    """The dotted key of a fault, and the keys that are allowed beside it."""
    parts: list[str] = []
    annotation: Any = schema
    known: list[str] = []
    for place, part in enumerate(location, 1):
        sections = list(_sections(annotation))
        is_branch_name = isinstance(part, str) and (
            "[" in part or part in {"str", "int", "float", "bool", "constrained-str", "constrained-int"}
        )
        if is_branch_name or (place < len(location) and part in [section.__name__ for section in sections]):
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


def _sentence(key: str, known: list[str], fault: ErrorDetails, schema: type[BaseModel]) -> str:
    if fault["type"] == "extra_forbidden":
        name = key.rpartition(".")[2]
        elsewhere = [
            f"{parent}.{name}"
            for parent, field in schema.model_fields.items()
            if parent != "stages" and any(name in section.model_fields for section in _sections(field.annotation))
        ] + [name] * (name in schema.model_fields)
        hint = f'Did you mean "{elsewhere[0]}"?' if elsewhere else near_miss(name, known)
        return f"{key} is not a known key. {hint}"
    if fault["type"] == "missing":
        return f"{key} is missing. Add it."
    if fault["type"] == "value_error":
        return f"{key + ': ' if key else ''}{fault['ctx']['error']}"
    wanted = "hold keys with values" if fault["type"] == "model_type" else fault["msg"].partition(" should ")[2]
    return f"{key} is {_show(fault['input'])}. " + (f"It must {wanted}." if wanted else f"{fault['msg']}.")


def _show(value: Any) -> str:
    text = json.dumps(value, default=str, ensure_ascii=False, skipkeys=True)
    return text if len(text) <= 60 else text[:59] + "…"
