"""Tool calls as values: the types of their arguments, and when two lists of them are the same."""

import ast
import json
import unicodedata
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from sealrun.data.messages import read_calls
from sealrun.data.records import RowError
from sealrun.storage import Json

Tools = Sequence[Json] | None
_DEEPEST_SCHEMA = 8
_DEEPEST_VALUE = 64


class Untyped(str):
    """An argument in a syntax that writes the text "7" and the number 7 alike."""

    def literal(self) -> Any:
        """Its value as JSON, or as Python, which some templates print. Failing both, it is text."""
        with suppress(ValueError, RecursionError):
            return _shallow(json.loads(self))
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of escapes that Python does not know
            if self.strip() in ("True", "False", "None") or self.lstrip().startswith(("[", "{")):
                return _shallow(json.loads(json.dumps(ast.literal_eval(self.strip()))))
        return str(self)


def _shallow(value: Any) -> Any:
    """A model that repeats a bracket can write a value which Python reads, and then can neither copy nor log."""
    level = [value]
    for _ in range(_DEEPEST_VALUE):
        inner = (each.values() if isinstance(each, dict) else _listed(each) for each in level)
        if not (level := [part for parts in inner for part in parts]):
            return value
    raise ValueError(f"it is nested more than {_DEEPEST_VALUE} deep.")


def composed(text: str) -> str:
    """One spelling for texts that Unicode holds equal, such as an accent that is one character or two."""
    return unicodedata.normalize("NFC", text)


def as_calls(value: Any) -> list[Json]:
    """One call or a list of them, read as those of a dataset are. Raises ValueError for anything else."""
    try:
        calls = [call["function"] for call in read_calls(value if isinstance(value, list) else [value], "calls")]
    except RowError as error:
        raise ValueError(str(error)) from None
    # Python reads NaN, 1e999 and lone surrogates too.
    json.dumps(_shallow(calls), allow_nan=False, ensure_ascii=False).encode()
    return calls


def typed(calls: Sequence[Json], tools: Tools) -> list[Json]:
    """Gives each `Untyped` argument the type that its tool declares, or else the one that it looks like."""
    functions = (tool.get("function", tool) for tool in tools or ())
    schemas = {function.get("name"): function.get("parameters") or {} for function in functions}

    def value(name: str, key: str, written: Any) -> Any:
        if not isinstance(written, Untyped):
            return written
        root, literal = schemas.get(name, {}), written.literal()
        kinds = set(_kinds((root.get("properties") or {}).get(key), root, _DEEPEST_SCHEMA))
        return str(written) if "string" in kinds and not kinds & _kinds_of(literal) - {"string"} else literal

    return [
        call | {"arguments": {key: value(call["name"], key, item) for key, item in call["arguments"].items()}}
        for call in calls
    ]


def same_calls(
    found: Sequence[Json], expected: Sequence[Json], tools: Tools = None, fold: Callable[[str], str] = composed
) -> bool:
    """Whether both hold the same calls, in any order: the calls of one turn run side by side.

    An `Untyped` argument also equals any value that its template would have written in the same way.
    """

    def same(value: Any, wanted: Any, written: Any) -> bool:
        if isinstance(written, Untyped) and same(
            written if isinstance(wanted, str) else written.literal(), wanted, None
        ):
            return True
        return bool(_comparable(value, fold) == _comparable(wanted, fold))

    def folded(call: Json) -> Json:
        return {fold(key): value for key, value in call["arguments"].items()}

    unmatched = [(fold(call["name"]), folded(call)) for call in expected]
    for call, raw in zip(typed(found, tools), found, strict=True):
        values, written = folded(call), folded(raw)
        for place, (name, wanted) in enumerate(unmatched):
            fits = name == fold(call["name"]) and wanted.keys() == values.keys()
            if fits and all(same(values[key], wanted[key], written[key]) for key in wanted):
                del unmatched[place]
                break
        else:
            return False
    return not unmatched


def _comparable(value: Any, fold: Callable[[str], str]) -> Any:
    """Keeps true apart from 1, which Python holds equal."""
    if isinstance(value, dict):
        return {fold(key): _comparable(item, fold) for key, item in value.items()}
    if isinstance(value, list):
        return [_comparable(item, fold) for item in value]
    return fold(value) if isinstance(value, str) else (value,) if isinstance(value, bool) else value


def _kinds(schema: Any, root: Json, depth: int) -> Iterator[str]:
    """The JSON types that a schema names, in any of its ways to name them."""
    if not isinstance(schema, dict) or not depth:
        return
    declared = schema.get("type")
    for kind in map(str, declared if isinstance(declared, list) else [declared] if declared else []):
        yield "string" if kind.partition(",")[0] == "str" else kind  # xLAM writes "str" and "str, optional"
    if schema.get("nullable"):
        yield "null"
    for choice in [*_listed(schema.get("enum")), *([schema["const"]] if "const" in schema else [])]:
        yield from _kinds_of(choice)
    linked: Any = root if "$ref" in schema else None
    for key in str(schema.get("$ref")).split("/")[1:]:
        linked = linked.get(key) if isinstance(linked, dict) else None
    for part in [linked, *(part for key in ("anyOf", "oneOf", "allOf") for part in _listed(schema.get(key)))]:
        yield from _kinds(part, root, depth - 1)


def _kinds_of(value: Any) -> set[str]:
    names = {bool: "boolean", int: "integer number", float: "number", str: "string", list: "array", dict: "object"}
    return set(names.get(type(value), "null").split())


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
