"""Conversations on which a server's prompts are compared with those of training."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from sealrun.storage import Json
from sealrun.tokens.templates import TemplateRefusal, render


class Conversation(NamedTuple):
    name: str
    messages: list[Json]
    tools: list[Json]
    prompt: str


def says(role: str, content: str, *calls: Json) -> Json:
    message: Json = {"role": role, "content": content} | ({"tool_call_id": "call00001"} if role == "tool" else {})
    made = [{"id": f"call{n:05}", "type": "function", "function": call} for n, call in enumerate(calls, 1)]
    return message | {"tool_calls": made} if made else message


def conversations(tokenizer: Any, system: str | None, tools: list[Json]) -> Iterator[Conversation]:
    """Those that the template renders. Tools are tried only for a model that was trained with some."""
    question, told = says("user", ' Is the café "Zoë" <open> at 19:30?\n'), says("system", system or "Be brief.")
    cases: dict[str, tuple[list[Json], list[Json]]] = {
        "a question": ([question], []),
        "a system prompt": ([told, question], []),
        "earlier turns": ([question, says("assistant", "Yes, until 23:00."), says("user", "Thanks!")], []),
    }
    if tools:
        arguments = {"text": "Zoë & <co>", "count": 2, "list": [1.5, True]}
        call = says("assistant", "", {"name": tools[0]["function"]["name"], "arguments": arguments})
        cases["its tools"] = ([question], tools)
        cases["its tools and a system prompt"] = ([told, question], tools)
        cases["a tool's result"] = ([question, call, says("tool", '{"open": true}')], tools[:1])
    for name, (messages, shown) in cases.items():
        with suppress(TemplateRefusal):
            yield Conversation(name, messages, shown, render(tokenizer, messages, shown, prompt=True))
