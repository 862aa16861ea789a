"""The terminal's side of `chat`."""

import json
import re
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import TYPE_CHECKING

from sealrun.cli.output import printable, say, say_notes
from sealrun.errors import InputError
from sealrun.storage import Json

if TYPE_CHECKING:
    from sealrun.evaluation.conversation import Conversation

_HELP = (
    "/new starts afresh. /tool RESULT answers a tool call. A \\ at the end of a line goes on in the next.\n"
    "Ctrl-C stops an answer. Ctrl-D or /exit ends."
)
_COMMAND = re.compile(r"/(tool(?=\s)|[a-z?]+\s*\Z)")


def converse(conversation: "Conversation", *, quiet: bool) -> Json:
    """Until the input ends. With `quiet`, the answers are only returned."""
    from sealrun.evaluation.conversation import Listeners

    typed, stop = sys.stdin.isatty(), threading.Event()
    notes, answers = list(conversation.candidate.notes), list[Json]()
    say_notes(notes)
    if typed:
        say(_HELP)

    def write(text: str) -> None:
        if not quiet:
            print(printable(text), end="", flush=True)

    def note(text: str) -> None:
        notes.append(text)
        say_notes([text])

    to = Listeners(write, note, stop.is_set)
    for line, text in _messages(typed, edited=typed and not quiet and sys.stdout.isatty()):
        command = found[1].strip() if (found := _COMMAND.match(text)) else None
        if command in ("exit", "quit", "bye"):
            break
        if command == "new":
            conversation.reset()
            say("A new conversation begins.")
            continue
        try:
            if command not in (None, "tool") or text.strip() == "/tool":
                if command not in ("help", "?"):
                    raise InputError(f"{text.strip()} is no whole command. {_HELP}")
                say(_HELP)
                continue
            if re.search("[\ud800-\udfff]", text):
                raise InputError("The message holds bytes that are not UTF-8. Send it as UTF-8.")
            with _stopping(stop, typed):
                answer = conversation.give_result(text[5:].strip(), to) if command else conversation.ask(text, to)
        except InputError as error:
            if not typed:  # what follows would be answered as if this had been said
                raise InputError(f"Standard input, line {line}: {error}") from error
            say(f"error: {error}")
            continue
        if answer:
            answers.append(answer)
            write("\n")
            for call in answer["tool_calls"] or ():
                write(f"tool call: {call['name']}({json.dumps(call['arguments'], ensure_ascii=False)})\n")
            if not answer["finished"]:
                cause = "stopped" if stop.is_set() else "cut off, by --max-new-tokens or by the model's context"
                note(f"The answer was {cause}.")
            elif answer["tool_calls"] is None:
                note("The answer begins a tool call that cannot be read.")
            write("\n")
    return {"completions": answers, "notes": notes}


def _messages(typed: bool, *, edited: bool) -> Iterator[tuple[int, str]]:
    """Each with the number of its last line."""
    if edited:
        with suppress(ImportError):
            import_module("readline")  # gives `input` its keys for editing, and a history
    parts, number = list[str](), 0
    while True:
        prompt = "... " if parts else ">>> "
        try:
            if typed and not edited:
                print(prompt, end="", file=sys.stderr, flush=True)
            line = input(prompt) if edited else _next_line()
        except EOFError:
            if typed:
                say("")
            elif "".join(parts).strip():
                yield number, "\n".join(parts)
            return
        except (KeyboardInterrupt, UnicodeDecodeError) as error:
            if not typed:
                raise
            say("\nCtrl-D ends." if isinstance(error, KeyboardInterrupt) else "error: Set the terminal to UTF-8.")
            parts = []
            continue
        number += 1
        parts.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            text, parts = "\n".join(parts), []
            if text.strip():
                yield number, text


def _next_line() -> str:
    if not (line := sys.stdin.buffer.readline()):
        raise EOFError
    return line.decode("utf-8-sig", "surrogateescape").rstrip("\r\n")


@contextmanager
def _stopping(stop: threading.Event, typed: bool) -> Iterator[None]:
    """Ctrl-C stops an answer between two tokens, so that the model is left whole. A second one ends the command."""

    def interrupted(*_: object) -> None:
        if stop.is_set():
            raise KeyboardInterrupt
        stop.set()

    stop.clear()
    before = signal.signal(signal.SIGINT, interrupted) if typed else None
    try:
        yield
    finally:
        if typed:
            signal.signal(signal.SIGINT, before)
