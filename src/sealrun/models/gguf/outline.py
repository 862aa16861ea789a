"""Reduces a chat template to the texts that it writes between a conversation's parts, where that is all it does.

Marked conversations are rendered and cut at the marks. Each border is met in several of them, and must be the same.
"""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from sealrun.models.gguf.conversations import says
from sealrun.storage import Json
from sealrun.tokens.templates import MARK, PROBE_TOOL, TemplateRefusal, render

SYSTEM, TOOLS = f"{MARK}System", f"{MARK}Tools"
_CALL = {"name": f"{MARK}Called", "arguments": {"key": f"{MARK}Argument", "more": [1, "é"]}}
_RESULT = f'{{"key": "{MARK}Result"}}'
_MESSAGES = {
    "user": says("user", f"{MARK}Question"),
    "answer": says("assistant", f"{MARK}Answer"),
    "system": says("system", f"{MARK}Later"),
    "call": says("assistant", "", _CALL),
    "call+call": says("assistant", "", _CALL, _CALL),
    "remark+call": says("assistant", f"{MARK}Remark", _CALL),
    "result": says("tool", _RESULT),
}
_PARTS = {
    **{_MESSAGES[kind]["content"]: kind for kind in ("user", "answer", "system")},
    f"{MARK}Remark": "remark",
    f"{MARK}Called": "call",
    json.dumps(_CALL["arguments"], ensure_ascii=False): "arguments",
    _RESULT: "result",
    json.dumps(_RESULT): "result",
}
_CHATS = ["user", "user answer user answer user"], ["answer user", "user answer system user"]
_CALLS = (
    ["user", "user answer user call result call result", "user call result answer user"],
    [
        "user call+call result result",
        "user remark+call result remark+call result",
        "user call result user",
        "user call user",
        "answer user",
    ],
)
"""Conversations that must fit, and those that are refused in Ollama too if they do not."""
_OTHER_TOOL = {"type": "function", "function": {"name": "b", "description": "c", "parameters": {"type": "object"}}}
_STYLES = {
    "json": json.dumps(PROBE_TOOL),
    "compact": f"{MARK}Tool(key? (A key.)): {MARK}Description",
}


class Unfit(Exception):
    """Why a template has no outline."""


@dataclass
class Outline:
    borders: dict[tuple[str, str], str] = field(default_factory=dict)
    """By the kinds of part before and after. The border after an `opening` may hold SYSTEM and TOOLS."""
    tools: list[tuple[Json, str]] = field(default_factory=list)
    """Each tool that the model was trained with, and its text."""
    between_tools: str = ""
    style: str | None = None
    """How any other tool is written, if that is one of `_STYLES`."""
    quotes_results: bool = False
    no_tools: str | None = None
    """Why tools cannot be carried."""


def opening(*, system: bool, tools: bool) -> str:
    return f"start{'+system' * system}{'+tools' * tools}"


def find_outline(tokenizer: Any, tools: list[Json]) -> Outline:
    chats = _borders(tokenizer, {}, _CHATS, [], "")
    try:
        outline, block = _with_tools(tokenizer, tools)
        outline.borders = _borders(tokenizer, chats, _CALLS, [PROBE_TOOL, _OTHER_TOOL, PROBE_TOOL], block)
        helped = _text(tokenizer, [_MESSAGES[kind] for kind in ("user", "call", "result")], [PROBE_TOOL])
    except Unfit as error:
        return Outline(chats, no_tools=str(error))
    outline.quotes_results = _RESULT not in helped
    if not re.search(r'\{\s*"name":\s*"$', outline.borders["user", "call"]):
        return Outline(chats, no_tools="its calls are not JSON that opens with the tool's name")
    return outline


def _with_tools(tokenizer: Any, tools: list[Json]) -> tuple[Outline, str]:
    """Also the text of the three tools with which the borders are found."""

    def shown(*some: Json) -> str:
        return _text(tokenizer, [_MESSAGES["user"]], list(some))

    texts = [shown(tool) for tool in (PROBE_TOOL, _OTHER_TOOL, *tools)]
    if f"{MARK}Description" not in texts[0]:
        raise Unfit("it does not show tools")
    if style := next((name for name, text in _STYLES.items() if text in texts[0]), None):
        before, _, after = texts[0].partition(_STYLES[style])
    else:
        before = os.path.commonprefix(texts)  # noqa: RUF071 (they are texts, not paths)
        after = os.path.commonprefix([text.removeprefix(before)[::-1] for text in texts])[::-1]  # noqa: RUF071
    probe, other, *known = (text.removeprefix(before).removesuffix(after) for text in texts)
    between = shown(PROBE_TOOL, _OTHER_TOOL).removeprefix(before + probe).removesuffix(other + after)
    if shown(_OTHER_TOOL, *tools, PROBE_TOOL) != before + between.join([other, *known, probe]) + after:
        raise Unfit("it does not list tools one after another")
    return Outline({}, list(zip(tools, known, strict=True)), between, style), between.join([probe, other, probe])


def _borders(
    tokenizer: Any,
    known: dict[tuple[str, str], str],
    shapes: tuple[list[str], list[str]],
    tools: list[Json],
    block: str,
) -> dict[tuple[str, str], str]:
    def add(shape: str, system: bool) -> None:
        messages = [says("system", SYSTEM)] * system + [_MESSAGES[kind] for kind in shape.split()]
        text = _text(tokenizer, messages, tools)
        pieces = re.split(f"({'|'.join(map(re.escape, _PARTS))})", text.replace(block, TOOLS) if block else text)
        kinds = shape.replace("+", " ").replace("call", "call arguments").split()
        if [_PARTS[part] for part in pieces[1::2]] != kinds:
            raise Unfit("it leaves out, moves or respells a part of a conversation")
        if (SYSTEM in pieces[0], TOOLS in pieces[0]) != (system, bool(tools)) or MARK in "".join(pieces[2::2]):
            raise Unfit("it does not put the system prompt and the tools before the first message")
        pairs, found = zip([opening(system=system, tools=bool(tools)), *kinds], [*kinds, "end"], strict=True), {**known}
        for pair, border in zip(pairs, pieces[::2], strict=True):
            if found.setdefault(pair, border) != border:
                raise Unfit("it writes a turn otherwise according to its place")
        known.update(found)

    known = dict(known)
    for shape, system in product(shapes[0], (False, True)):
        add(shape, system)
    for shape, system in product(shapes[1], (False, True)):
        with suppress(Unfit):
            add(shape, system)
    return known


def _text(tokenizer: Any, messages: list[Json], tools: list[Json]) -> str:
    try:
        return render(tokenizer, messages, tools, prompt=True)
    except TemplateRefusal as error:
        raise Unfit(f"it refuses an ordinary conversation ({error.__cause__})") from error


def rewritten(tokenizer: Any) -> list[str]:
    """What the template does to a message's own text. An outline passes that on as it is."""
    question, answer = _MESSAGES["user"], _MESSAGES["answer"]["content"]
    padded, thought = f" {question['content']}\n", f"<think>\n{MARK}Thought\n</think>\n\n{answer}"
    cases = {
        "trims the space around a message": (padded, [says("user", padded)]),
        "drops the thought from an earlier answer": (thought, [question, says("assistant", thought), question]),
    }
    return [name for name, (text, messages) in cases.items() if text not in _text(tokenizer, messages, [])]
