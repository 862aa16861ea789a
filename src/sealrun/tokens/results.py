"""The tokens that lead from a model's call, through the tools' results, to its next turn."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

from sealrun.data.rows import Row
from sealrun.errors import InputError
from sealrun.plans.templates import settings_read
from sealrun.storage import Json
from sealrun.tokens.alphabet import Alphabet
from sealrun.tokens.encoding import Encoder
from sealrun.tokens.marks import TurnMarks
from sealrun.tokens.rendering import Renderer
from sealrun.tokens.templates import MARK, PROBE_TOOL, TemplateRefusal, find_endings, render

_UNSHOWN = "(This text cannot be shown.)"
_ROUNDS = 16


class ResultWriter:
    """It renders results behind a stand-in for the call, so what the model sampled is never tokenised again."""

    def __init__(self, renderer: Renderer) -> None:
        self._tokenizer = tokenizer = renderer.tokenizer
        self._endings = lru_cache(maxsize=64)(lambda settings: find_endings(tokenizer, json.loads(settings)))
        endings = self._endings("{}")
        self._encode, self._normalized = Encoder(tokenizer, endings.answer), Alphabet(tokenizer).normalized
        self._marks = TurnMarks(tokenizer, endings, tokenizer.convert_ids_to_tokens(renderer.stop_ids))
        reserved = {
            number: token.content
            for number, token in tokenizer.added_tokens_decoder.items()
            if token.special or (token.content in tokenizer.chat_template and re.search(r"[<\[]\S", token.content))
        }
        # Any text may hold a character that becomes the unknown token.
        self._reserved = {n for n in reserved if n != tokenizer.unk_token_id or n in renderer.stop_ids}
        spellings = [text for text in reserved.values() if text.strip()]
        self._spellings = re.compile("|".join(["</?tool_(?:response|result|output)>", *map(re.escape, spellings)]))

    def harmless(self, text: str) -> str:
        """A space breaks each special token and each mark of a turn, so that the text stays text."""
        text = text.encode(errors="replace").decode()
        if self._found(normalized := self._normalized(text)) and not self._found(text):
            text = normalized
        for _ in range(_ROUNDS):
            text = self._spellings.sub(lambda found: _broken(found[0]), text)
            if not (mark := self._found(text)):
                break
            text = text.replace(mark, _broken(mark))
        with suppress(TemplateRefusal):
            if not self._found(self._normalized(text)) and self._reserved.isdisjoint(self._encode(text)):
                return text
        return _UNSHOWN

    def ids(self, row: Row, results: Sequence[tuple[str, str]]) -> list[int]:
        """All that follows the token which ended the call. Each result is a tool's name and a harmless text."""
        read = settings_read(self._tokenizer.chat_template)
        settings = {name: value for name, value in row.template_kwargs.items() if name in read and value is not None}
        # Mistral's templates insist on ids of nine characters.
        answers = [
            {"role": "tool", "name": self.harmless(name), "tool_call_id": f"call{number:05}", "content": text}
            for number, (name, text) in enumerate(results)
        ]
        called = {"name": answers[0]["name"], "arguments": {"key": f"{MARK}Argument"}}
        call = {"id": "call00000", "type": "function", "function": called}
        messages: list[Json] = [
            {"role": "user", "content": "?"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
        ending = self._endings(json.dumps(settings, sort_keys=True)).call
        try:
            text = render(self._tokenizer, [*messages, *answers], [PROBE_TOOL], prompt=True, settings=settings)
            after = text.partition(f"{MARK}Argument")[2]
            if ending not in after:  # OLMo's templates end only the last turn with it, and the others with another
                ending = next(iter(self._spellings.findall(after.removeprefix(self._call_tail(messages, ending)))), "")
            if not ending or not (rest := after.partition(ending)[2]):
                raise TemplateRefusal("the chat template does not mark the end of a call. Use another model.")
            return self._encode(ending + rest)[1:]
        except TemplateRefusal as refusal:
            raise InputError(f"{row.place}: a tool's result cannot be shown, since {refusal}") from refusal

    def _call_tail(self, messages: list[Json], ending: str) -> str:
        """What a call has after its argument, up to the end of its turn."""
        return render(self._tokenizer, messages, [PROBE_TOOL]).partition(f"{MARK}Argument")[2].partition(ending)[0]

    def _found(self, text: str) -> str | None:
        """The template may have begun a new line before the text."""
        return found[0] if (found := self._spellings.search(text)) else self._marks.find(f"\n{text}")


def _broken(mark: str) -> str:
    return f"{mark[0]} {mark[1:]}" if len(mark) > 1 else "\N{REPLACEMENT CHARACTER}"
