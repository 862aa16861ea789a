"""Reads a recipe, sweep or learner file strictly: YAML 1.2, JSON or TOML, with overrides."""

import copy
import json
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML, events
from ruamel.yaml.error import YAMLError

from sealrun.addresses import scrubbed
from sealrun.errors import InputError
from sealrun.plans.faults import explain, show_value
from sealrun.storage import Json, read_json

MAX_BYTES = 250_000
MAX_VALUES = 20_000
MAX_DEPTH = 32
_CHARACTERS_PER_VALUE = 100
_YAML_VALUE = re.compile(r"""(?ais)[\[{"'].*||~|null|true|false|[-+]?(\.inf|\.nan|\.?\d[\d_.]*(e[-+]?\d+)?)""")
_FALSE_BLANK = re.compile(r"(?m)^ *+([\t\xa0]|[\w.-]++:\xa0)")
_TOO_DEEP = f"it is nested past the limit of {MAX_DEPTH} levels"

Overrides = Iterable[str] | Mapping[str, Any]
"""Texts like "a.b=value", or dotted keys with their values."""
S = TypeVar("S", bound=BaseModel)


def read_document(path: Path, overrides: Overrides | None = None) -> Json:
    parsers: dict[str, Callable[[str], Any]]
    parsers = {".yaml": _parse_yaml, ".yml": _parse_yaml, ".json": _parse_json, ".toml": tomllib.loads}
    if not path.is_file():
        raise InputError(f"{path} is not a file. Check the path.")
    if (parse := parsers.get(path.suffix.lower())) is None:
        raise InputError(f"{path}: its format is not known. Name it .yaml, .json or .toml.")
    if (size := path.stat().st_size) > MAX_BYTES:
        raise InputError(f"{path} has {size:,} bytes, and the limit is {MAX_BYTES:,}. Keep rows in a data file.")
    try:
        text = path.read_text(encoding="utf-8-sig")
        document = _shallow(parse(text))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: the text is not UTF-8. Save the file as UTF-8.") from error
    except (ValueError, YAMLError, RecursionError) as error:
        raise InputError(f"{path}{scrubbed(_syntax_problem(error, text))}. Correct the file.") from None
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
        if len(parents) >= MAX_DEPTH or not all([*parents, last]):
            raise InputError(f"{show_value(key)} is not a key. Write one such as training.max_steps.")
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
        raise InputError("\n".join(f"{path}: {line}" for line in explain(error, schema, path))) from error


def read_stored(schema: type[S], path: Path, newest_format: int) -> S:
    """Reads a record that Sealrun wrote."""
    try:
        return schema.model_validate(read_json(path, newest_format=newest_format))
    except ValidationError as error:
        raise InputError(f"{path} is not as Sealrun wrote it. Restore it from a copy.") from error


def _slot(node: Any, part: str, key: str) -> Any:
    if isinstance(node, dict):
        return part
    if isinstance(node, list) and part.isdecimal() and int(part) < len(node):
        return int(part)
    raise InputError(f'{key} cannot be set: there is no "{part}" inside {show_value(node)}. Check the key.')


def parse_override(text: str) -> tuple[str, Any]:
    key, separator, value = text.partition("=")
    if not separator or not key.strip() or "://" in key:
        raise InputError(f"--set {scrubbed(text)}: write it as key=value, such as training.max_steps=40.")
    key, value = key.strip(), value.strip()
    try:
        # Other text stays as typed, though YAML would find a comment, an alias or a key in it.
        return key, _parse_yaml(value) if _YAML_VALUE.fullmatch(value) else value
    except (ValueError, YAMLError) as error:
        problem = scrubbed(f"--set {text}{_syntax_problem(error, value)}")
        raise InputError(f"{problem}. Write valid YAML, or quote it.") from None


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
    try:
        _check_expansion(YAML(typ="safe", pure=True).parse(text))
        return YAML(typ="safe", pure=True).load(text)
    except (AssertionError, AttributeError, LookupError, TypeError) as error:  # from a tag or a %YAML line
        raise ValueError(f"it is not valid YAML ({error})") from error


def _shallow(value: Any, depth: int = 1) -> Any:
    if isinstance(value, dict | list):
        if depth > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        for item in value.values() if isinstance(value, dict) else value:
            _shallow(item, depth + 1)
    return value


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
        elif isinstance(event, events.ScalarEvent):
            sizes[event.anchor] = 1 + len(event.value) // _CHARACTERS_PER_VALUE
            total += sizes[event.anchor]
        if total > MAX_VALUES:
            raise ValueError(f"with its aliases written out, it passes the limit of {MAX_VALUES:,} values")
        if len(unfinished) > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)


def _syntax_problem(error: Exception, text: str) -> str:
    if mark := getattr(error, "problem_mark", None):
        problem = str(getattr(error, "problem", "")).replace("found duplicate key", "repeated key")
        problem = problem.split(" with value")[0].replace("but found another", "found a second")
        if blank := _FALSE_BLANK.search(text):
            line = text.count("\n", 0, blank.end()) + 1
            problem += f" (line {line} has a tab or a no-break space where YAML needs a plain space)"
        return f", line {mark.line + 1}: {problem}"
    if str(error).startswith("Cannot overwrite a value"):  # tomllib names the place, and not the key
        found = re.search(r"at line (\d+)", str(error))
        lines = text.split("\n")[: int(found[1]) if found else None]
        return f', line {len(lines)}: repeated key "{lines[-1].partition("=")[0].strip()}"'
    return f": {_TOO_DEEP if isinstance(error, RecursionError) else error}"
