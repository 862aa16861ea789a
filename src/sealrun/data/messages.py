"""Reads the turns of a conversation, in OpenAI's or ShareGPT's spelling, into the form that `Row` holds."""

import json
from typing import Any

from sealrun.data.records import RowError, kind_of, parse_json, quoted, unwrapped
from sealrun.storage import Json

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "model", "function_call", "tool_call"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "ipython", "tool_response"], "tool"),
}
_SWITCHES = ("weight", "train", "training", "loss")
_TEXT_PARTS = ("text", "input_text", "output_text")


def read_messages(value: Any, field: str) -> tuple[list[Json], list[int]]:
    """The messages, and the places of the assistant turns that are not switched off."""
    value = unwrapped(value, field)
    if isinstance(value, dict):
        value = [value]
    if not isinstance(value, list) or not value:
        found = "empty" if value == [] else kind_of(value)
        raise RowError(f'{field} is {found}. Write a list of {{"role": ..., "content": ...}}.')
    messages, trained = [], []
    for place, item in enumerate(value):
        try:
            message, wanted = _message(item)
        except RowError as error:
            raise RowError(f"{field}[{place}]{error}") from None
        messages.append(message)
        if wanted:
            trained.append(place)
    return messages, trained


def read_text(value: Any, field: str) -> str:
    """Text, a number, or a list of text parts."""
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, int | float) and not isinstance(value, bool):
        if abs(value) == float("inf"):
            raise RowError(f"{field} is too large a number. Write it as a string.")
        return str(value)
    if not isinstance(value, list) or not all(isinstance(part, dict) and "type" in part for part in value):
        raise RowError(f"{field} is {kind_of(value)}. Write it as a string, spelled as the model should see it.")
    for place, part in enumerate(value):
        if part["type"] not in _TEXT_PARTS or not isinstance(part.get("text"), str):
            raise RowError(
                f"{field}[{place}] is a part of type {quoted(part['type'])} with no text, and Sealrun trains on "
                "text alone (no images, audio or files). Leave the row out."
            )
    return "".join(part["text"] for part in value)


def _message(item: Any) -> tuple[Json, bool]:
    """Its errors begin with the path inside the message."""
    if type(item) is dict and len(item) == 2:  # most turns need nothing done to them
        role, content = item.get("role"), item.get("content")
        if role in ("user", "assistant", "system") and type(content) is str and content and not content.isspace():
            return {"role": role, "content": content}, role == "assistant"
    if isinstance(item, str) and item.startswith("{"):
        item = parse_json(item, "")
    if not isinstance(item, dict):
        raise RowError(f' is {kind_of(item)}. Write {{"role": ..., "content": ...}}.')
    rest = item.copy()
    role_key, text_key = ("from", "value") if "from" in item and "role" not in item else ("role", "content")
    written, content = rest.pop(role_key, None), rest.pop(text_key, None)
    spelled = written.strip().lower() if isinstance(written, str) else ""
    role = _ROLES.get(spelled)
    if role is None:
        found = "missing" if written is None else quoted(written)
        raise RowError(f".{role_key} is {found}. Use system, user, assistant or tool.")
    if spelled in ("function_call", "tool_call") and "tool_calls" not in rest:
        rest["tool_calls"], content = read_calls(content, f".{text_key}"), ""
    if not isinstance(content, str):
        content = _tool_result(content) if role == "tool" else read_text(content, f".{text_key}")
    message, wanted = {"role": role, "content": content}, role == "assistant"
    if rest:
        wanted = _switched_on(rest) and wanted
        message |= _other_fields(rest, role)
    if (wanted or role == "user") and (not content or content.isspace()) and "tool_calls" not in message:
        raise RowError(f".{text_key} is blank. Fill it in, or leave the row out.")
    return message, wanted


def _tool_result(value: Any) -> str:
    if value is None or (value and isinstance(value, list) and all(map(_is_part, value))):
        return read_text(value, ".content")
    return json.dumps(value, ensure_ascii=False)


def _is_part(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") in (*_TEXT_PARTS, "image", "image_url", "audio")


def _switched_on(rest: Json) -> bool:
    wanted = True
    for key in _SWITCHES:
        if (switch := rest.pop(key, None)) is not None:
            if switch not in (0, 1):
                raise RowError(f".{key} is {quoted(switch)}. Use 1 to train on the turn, or 0 to leave it as context.")
            wanted = wanted and bool(switch)
    return wanted


def _other_fields(rest: Json, role: str) -> Json:
    key = "tool_calls" if rest.get("tool_calls") else "function_call"
    written = rest.pop(key, None)
    rest.pop("tool_calls", None)
    if written and (calls := read_calls(written, f".{key}")):
        if role != "assistant":
            raise RowError(f".{key} is in a {role} turn. Only the assistant calls tools.")
        rest["tool_calls"] = calls
    for key in ("images", "image", "audio"):
        if rest.get(key):
            raise RowError(f".{key} is set, and Sealrun trains on text alone. Leave the row out.")
    if rest.get("train_detail"):
        raise RowError(".train_detail trains a part of a turn, and Sealrun trains whole turns. Remove it.")
    return {key: rest[key] for key in sorted(rest) if rest[key] is not None}


def read_calls(value: Any, field: str) -> list[Json]:
    """One call or a list of them, in any common spelling, as OpenAI's `tool_calls`."""
    value = unwrapped(value, field)
    if not isinstance(value, list):
        return [_call(value, field)]
    return [_call(item, f"{field}[{place}]") for place, item in enumerate(value)]


def _call(item: Any, field: str) -> Json:
    function = item.get("function") or item if isinstance(item, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"].strip():
        raise RowError(f'{field} names no tool. Write {{"name": ..., "arguments": {{...}}}}.')
    arguments = function.get("arguments")
    if arguments is None:
        arguments = function.get("parameters", function.get("args", function.get("input")))
    for _ in range(2):  # some exporters encode a string that was JSON already
        if isinstance(arguments, str):
            arguments = parse_json(arguments, f"{field}.arguments") if arguments.strip() else None
    if arguments is not None and not isinstance(arguments, dict):
        raise RowError(f"{field}.arguments is {kind_of(arguments)}. Write an object that maps names to values.")
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments or {}}}
    return call if item.get("id") is None else {"id": item["id"]} | call
