"""Tells when two prompts are the same, whatever their case and spacing."""

import hashlib
import json
import unicodedata

from sealrun.data.rows import Row
from sealrun.storage import Json

_PLAIN_ASCII = bytes(32 if chr(code).isspace() and code < 128 else code for code in range(256)).lower()


def prompt_key(row: Row) -> str:
    """Equal for rows that ask the same. A system prompt or a tool list does not make a question new."""
    asked, setting = _spelled(row.prompt)
    return hashlib.sha256(asked or setting).hexdigest()


def prompt_keys(prompt: list[Json], own_tools: list[Json] | None) -> tuple[int, int]:
    """64 bits of all that the model is shown, to find repeats, and 64 bits of `prompt_key`."""
    asked, setting = _spelled(prompt)
    key = short_hash(asked or setting)
    if setting or own_tools:
        return short_hash(b"%d %b %a" % (key, setting, own_tools)), key
    return key, key


def short_hash(data: bytes) -> int:
    """A key for `Parsed`."""
    return int.from_bytes(hashlib.sha256(data).digest()[:8])


def _spelled(prompt: list[Json]) -> tuple[bytes, bytes]:
    """The conversation, and its system prompts."""
    asked, setting = [], []
    for message in prompt:
        if message["role"] == "system":
            setting.append(_plain(message["content"]))
            continue
        asked += [message["role"].encode(), _plain(message["content"])]
        for call in message.get("tool_calls", ()):
            asked.append(_plain(json.dumps(call["function"], sort_keys=True, ensure_ascii=False)))
    return b"\0".join(asked), b"\0".join(setting)


def _plain(text: str) -> bytes:
    """In lower case, with single spaces. It runs on every row, and bytes are several times quicker than `split`."""
    if not text.isascii():
        text = " ".join(unicodedata.normalize("NFC", text.casefold()).split())
    data = text.encode(errors="surrogatepass").translate(_PLAIN_ASCII)
    return b" ".join(data.split()) if b"  " in data else data.strip()
