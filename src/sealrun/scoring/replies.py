"""What a model wrote, taken apart into its thought, its text and its calls."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from sealrun.scoring.calls import Tools, as_calls, composed, same_calls, typed
from sealrun.scoring.common_forms import common_calls
from sealrun.storage import Json

CallReader = Callable[[str], list[Json]]
"""Gives the calls in a text, and raises ValueError if one is begun and cannot be read."""
_NOTHING = re.compile("(?!)")
_LONGEST_MARK = 200


class Marks(NamedTuple):
    """The patterns around a thought."""

    opening: str
    closing: str


THINK = Marks("<think>", "</think>")


@dataclass(frozen=True)
class Reply:
    written: str
    """As it was generated, but for the stop token."""
    ids: list[int]
    thought: str
    text: str
    """What follows the thought, with no framing or outer white space. Calls stay in it as they were written."""
    unframed: str
    """The thought, between <think> and </think>, and then the text."""
    found: list[Json] | None
    """Its calls, whose arguments may be `Untyped`. None if one is begun and cannot be read."""
    tools: Tools
    form: "Form"
    messages: list[Json] | None = None
    """If it is the last turn of an episode: all its turns and results. `ids` are then those of the whole episode."""
    environment: Any = None
    reward: float | None = None
    """The environment's own."""

    def message(self) -> Json:
        calls = [{"type": "function", "function": call} for call in self.calls or ()]
        parts = {"reasoning_content": self.thought, "tool_calls": calls}
        return {"role": "assistant", "content": self.unframed} | {key: part for key, part in parts.items() if part}

    @property
    def calls(self) -> list[Json] | None:
        return self.found and typed(self.found, self.tools)

    def parts(self) -> Json:
        """As `eval`'s rows hold them."""
        return {"completion": self.written, "thought": self.thought, "answer": self.text, "tool_calls": self.calls}

    def says(self, reference: str) -> bool:
        form, said = self.form, self.form.fold(self.text)
        if said == form.fold(form.read(reference).text):
            return True
        return bool(self.text) and said == form.fold(form.read(form.writes(reference)).text)

    def makes(self, calls: Sequence[Json]) -> bool:
        return self.found is not None and same_calls(self.found, calls, self.tools, self.form.fold)


@dataclass(frozen=True)
class Form:
    """How a template lays a reply out. The defaults are those of text that no template wrote."""

    thoughts: tuple[Marks, ...] = (THINK,)
    opening: re.Pattern[str] = _NOTHING
    """What the template puts before the text, and between a thought and the text."""
    closing: re.Pattern[str] = _NOTHING
    own_calls: CallReader = common_calls
    fold: Callable[[str], str] = composed
    """Gives one spelling to texts that the model cannot tell apart."""
    writes: Callable[[str], str] = str
    """The reply that a model is taught for an answer. Some templates escape a text, or join its lines."""

    def read(self, written: str, tools: Tools = None, *, prompt: str = "", ids: Sequence[int] = ()) -> Reply:
        """`prompt` may have opened a thought. One that is never closed leaves no text."""
        thought, shown, rest = "", "", self._opened(written)
        parts = self._thought(rest, prompt[-_LONGEST_MARK:])
        while parts:  # some templates write an empty thought in front of the target's own
            thought, shown, rest = thought + parts[0], shown + parts[1], self._opened(parts[2])
            parts = self._thought(rest, None)
        rest = self.closing.sub("", rest)
        text = rest.strip()
        return Reply(written, list(ids), thought.strip(), text, shown + rest, self._calls(text, tools), tools, self)

    def _opened(self, text: str) -> str:
        return text[framing.end() :] if (framing := self.opening.match(text)) else text

    def _thought(self, text: str, prompt: str | None) -> tuple[str, str, str] | None:
        """The one that opens the text, the same between <think> tags, and the rest. Only the first has a prompt."""
        for marks in self.thoughts:
            begun, end = re.match(rf"\s*{marks.opening}", text), re.search(marks.closing, text)
            thought = text[begun.end() if begun else 0 : end.start() if end else None]
            # Servers and datasets leave out a <think> that was the prompt's.
            implied = prompt is not None and marks == THINK and end and THINK.opening not in thought
            if begun or implied or re.search(rf"{marks.opening}\s*\Z", prompt or ""):
                rest = text[end.end() :] if end else ""
                if marks == THINK:
                    return thought, text.removesuffix(rest), rest
                return thought, f"<think>{thought}{'</think>' if end else ''}" if thought.strip() else "", rest
        return None

    def _calls(self, text: str, tools: Tools) -> list[Json] | None:
        readers, readable = dict.fromkeys([self.own_calls, common_calls]), 0
        for reader in readers:
            with suppress(ValueError, RecursionError):
                if calls := reader(text):
                    as_calls(typed(calls, tools))
                    return calls
                readable += 1
        return [] if readable == len(readers) else None


PLAIN = Form()
