"""Serves a GGUF for a moment, and compares llama-server's prompts and stop tokens with those of training."""

import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

from sealrun.models.gguf.conversations import Conversation, conversations
from sealrun.storage import Json
from sealrun.tokens.rendering import Renderer

_PATIENCE_SECONDS = 600
_OPTIONS = ["--jinja", "--offline", "--no-warmup", "--ctx-size", "256", "--parallel", "1", "--gpu-layers", "0"]

Ask = Callable[[str, Json | None], Json]


class _Refusal(Exception):
    """What the server said, in place of an answer."""


def try_served(program: str, gguf: Path, renderer: Renderer, system: str | None, tools: list[Json]) -> list[str]:
    """A note for each difference."""
    try:
        with _serving(program, gguf) as ask:
            found: dict[str, list[str]] = {}
            for each in conversations(renderer.tokenizer, system, tools):
                if difference := _difference(ask, renderer, each):
                    found.setdefault(difference, []).append(each.name)
            endless = [renderer.text([token]) for token in renderer.stop_ids if not _stops_at(ask, token)]
    except (_Refusal, OSError, HTTPException) as error:
        return [f"llama-server could not serve the GGUF: {error}\nUpdate llama.cpp, or serve the safetensors."]
    notes = [
        f"llama-server does not prompt the model as it was trained, given {' or '.join(names)}: {difference}. "
        "Send it token ids at /completion, or serve the safetensors."
        for difference, names in found.items()
    ]
    return notes + [
        f"llama-server does not stop at {token}. Run it with --special, and send that as `stop`." for token in endless
    ]


def _difference(ask: Ask, renderer: Renderer, conversation: Conversation) -> str | None:
    tools = {"tools": conversation.tools} if conversation.tools else {}
    try:
        text = ask("/apply-template", {"messages": conversation.messages, **tools})["prompt"]
    except _Refusal as error:
        return f"it refuses the request ({error})"
    theirs = ask("/tokenize", {"content": text, "add_special": True})["tokens"]
    ours = renderer.tokenizer.encode(conversation.prompt, add_special_tokens=False)
    if theirs == ours:
        return None
    place = max(len(os.path.commonprefix([ours, theirs])) - 2, 0)  # noqa: RUF071 (they are ids, not paths)
    meant, shown = (renderer.text(ids[place : place + 10]) for ids in (ours, theirs))
    same_text = renderer.text(ours) == renderer.text(theirs)
    return f"it cuts {meant!r} into other tokens" if same_text else f"it shows {shown!r} for {meant!r}"


def _stops_at(ask: Ask, token: int) -> bool:
    forced = {"prompt": "A", "n_predict": 2, "temperature": 0, "logit_bias": [[token, 1e4]]}
    return ask("/completion", forced).get("stop_type") == "eos"


@contextmanager
def _serving(program: str, gguf: Path) -> Iterator[Ask]:
    """On a socket in a folder that only its owner can enter, and deaf to the user's own settings for llama.cpp."""
    short = None if len(tempfile.gettempdir().encode()) < 64 else "/tmp"  # a socket's path has about 100 bytes
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    with tempfile.TemporaryDirectory(dir=short) as folder, Path(folder, "log").open("w+", errors="replace") as log:
        address = f"{folder}/llama.sock"

        def ask(path: str, body: Json | None) -> Any:
            with closing(HTTPConnection("localhost")) as connection:
                connection.sock = socket.socket(socket.AF_UNIX)
                connection.sock.settimeout(_PATIENCE_SECONDS)
                connection.sock.connect(address)
                connection.request("POST" if body else "GET", path, body and json.dumps(body))  # type: ignore[arg-type]
                answer = json.load(connection.getresponse())
            if "error" in answer:
                raise _Refusal(" ".join(answer["error"]["message"].split())[-300:])
            return answer

        command = [program, "--model", str(gguf), "--host", address, *_OPTIONS]
        with subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as server:
            try:
                deadline = time.monotonic() + _PATIENCE_SECONDS
                while not _is_up(ask):
                    if server.poll() is not None or time.monotonic() > deadline:
                        log.seek(0)
                        lines = log.read().splitlines()
                        errors = [line for line in lines if "error" in line.lower()] or lines[-1:]
                        raise _Refusal("".join(f"\n  {line[:200]}" for line in errors[:3]))
                    time.sleep(0.1)
                yield ask
            finally:
                server.kill()


def _is_up(ask: Ask) -> bool:
    with suppress(OSError, HTTPException, _Refusal):
        return bool(ask("/health", None))
    return False
