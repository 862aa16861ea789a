"""Reads the tool calls in a model's text, in the formats of the common model families."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from sealrun.data.messages import read_calls
from sealrun.data.records import RowError
from sealrun.storage import Json

_MARKER = re.compile(r"<tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>|(?=<function=)")
_BARE = re.compile(r'(?:\A|```\w*)\s*(?=(?:\[\s*)?\{\s*"(?:name|arguments|args|parameters|type|function|id)")')
_ARGUMENTS = re.compile(r'"(?:arguments|parameters)"\s*:|"(?:args|input)"\s*:\s*\{')
_NAMED = re.compile(r"([\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]\s*")
_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*?)</function>", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_GAP = re.compile(r"[\s;,]*")
_DECODER = json.JSONDecoder(strict=False)


def parse_calls(text: str, tools: Sequence[Json] | None = None) -> list[Json] | None:
    """Each call as `{"name", "arguments"}`: [] if there is none, None if one is begun and cannot be read.

    XML arguments are untyped text, so they take their types from `tools`.
    """
    try:
        return list(_marked_calls(text, tools or ()) if _MARKER.search(text) else _bare_calls(text))
    except (ValueError, RecursionError):
        return None


def as_calls(value: Any) -> list[Json]:
    """One call or a list of them, read as those of a dataset are. Raises ValueError for anything else."""
    try:
        calls = [call["function"] for call in read_calls(value if isinstance(value, list) else [value], "calls")]
    except RowError as error:
        raise ValueError(str(error)) from None
    json.dumps(calls, allow_nan=False, ensure_ascii=False).encode()  # Python reads NaN, 1e999 and lone surrogates too
    return calls


def same_calls(first: Sequence[Json], second: Sequence[Json]) -> bool:
    """Whether both hold the same calls, in any order: the calls of one turn run side by side."""
    unmatched = [_typed(call) for call in second]
    for call in map(_typed, first):
        if call not in unmatched:
            return False
        unmatched.remove(call)
    return not unmatched


def _typed(value: Any) -> Any:
    """Keeps true apart from 1, which Python holds equal."""
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item) for item in value]
    return (value,) if isinstance(value, bool) else value


def _marked_calls(text: str, tools: Sequence[Json]) -> Iterator[Json]:
    position = 0
    while marker := _MARKER.search(text, position):
        position = _after_gap(text, marker.end())
        if function := _FUNCTION.match(text, position):
            yield _xml_call(function[1], function[2], tools)
            position = function.end()
        elif named := _NAMED.match(text, position):
            arguments, position = _DECODER.raw_decode(text, named.end())
            yield from as_calls({"name": named[1], "arguments": arguments})
        else:
            values, position = _json_values(text, position)
            if marker[0] == "<tool_call>" and text[position:] and not text.startswith("</tool_call>", position):
                raise ValueError("text follows the call inside its tags")
            yield from (call for value in values for call in as_calls(value))


def _bare_calls(text: str) -> Iterator[Json]:
    """With no marker, JSON is a call only if it has arguments: `{"name": "Ada"}` is an ordinary answer."""
    position = 0
    while start := _BARE.search(text, position):
        values, position = _json_values(text, start.end())
        if _ARGUMENTS.search(text, start.end(), position):
            yield from (call for value in values for call in as_calls(value))


def _json_values(text: str, position: int) -> tuple[list[Any], int]:
    """One or more JSON values in a row, and where they end."""
    values: list[Any] = []
    while not values or text.startswith("{", position):
        value, position = _DECODER.raw_decode(text, position)
        values.append(value)
        position = _after_gap(text, position)
    return values, position


def _after_gap(text: str, position: int) -> int:
    gap = _GAP.match(text, position)
    return gap.end() if gap else position


def _xml_call(name: str, body: str, tools: Sequence[Json]) -> Json:
    if body.lstrip().startswith("{"):
        return as_calls({"name": name, "arguments": body})[0]
    if _PARAMETER.sub("", body).strip():
        raise ValueError("text lies outside the parameters")
    functions = (tool.get("function", tool) for tool in tools)
    schema = next((function.get("parameters") or {} for function in functions if function.get("name") == name), {})
    properties = schema.get("properties") or {}
    arguments = {key: _xml_value(text, properties.get(key)) for key, text in _PARAMETER.findall(body)}
    return as_calls({"name": name, "arguments": arguments})[0]


def _xml_value(text: str, schema: Any) -> Any:
    if isinstance(schema, dict) and schema.get("type") == "string":
        return text
    try:
        # Qwen3-Coder's template prints these three as Python does.
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text
