"""Tells when two prompts are the same, whatever their case and spacing."""

import hashlib
import json
import unicodedata
from typing import TYPE_CHECKING

from sealrun.data.records import quoted
from sealrun.data.rows import Row
from sealrun.storage import Json

if TYPE_CHECKING:
    from sealrun.data.dataset import Dataset

_EXAMPLES = 5


def prompt_key(row: Row) -> str:
    """Equal for rows that ask the same. A system prompt or a tool list does not make a question new."""
    return _digest(_asked(row.prompt)).hex()


def prompt_keys(prompt: list[Json], own_tools: list[Json] | None) -> tuple[int, int]:
    """64 bits of all that the model is shown, to find repeats, and 64 bits of `prompt_key`."""
    asked = shown = _digest(_asked(prompt))
    setting = [_plain(message["content"]) for message in prompt if message["role"] == "system"]
    if own_tools:
        setting.append(repr(own_tools))
    if setting:
        shown = _digest("\0".join([asked.hex(), *setting]))
    return int.from_bytes(shown[:8]), int.from_bytes(asked[:8])


def text_key(text: str) -> int:
    """A key for `Parsed`, for shapes whose rows are no conversations."""
    return int.from_bytes(_digest(text)[:8])


def shared_prompts(train: "Dataset[Row]", evaluation: "Dataset[Row]") -> tuple[int, list[str]]:
    """How many evaluation rows have a prompt that is also trained on, and a line for each of the first few."""
    wanted = set(evaluation.prompt_keys())
    trained: dict[int, int] = {}
    for number, key in enumerate(train.prompt_keys()):
        if key in wanted:
            trained.setdefault(key, number)
    pairs = [(number, trained[key]) for number, key in enumerate(evaluation.prompt_keys()) if key in trained]
    shown = [(evaluation[held_out], train[number]) for held_out, number in pairs[:_EXAMPLES]]
    return len(pairs), [f"{row.place} and {twin.place}: {quoted(row.prompt[-1]['content'])}" for row, twin in shown]


def _asked(prompt: list[Json]) -> str:
    parts = []
    for message in [message for message in prompt if message["role"] != "system"] or prompt:
        parts += [message["role"], _plain(message["content"])]
        for call in message.get("tool_calls", ()):
            parts.append(_plain(json.dumps(call["function"], sort_keys=True, ensure_ascii=False, default=repr)))
    return "\0".join(parts)


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text.casefold()).split())


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()
