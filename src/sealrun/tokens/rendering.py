"""The one way from a row to tokens, for training, evaluation and generation."""

import difflib
import json
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from typing import Any

from sealrun.data.rows import Row
from sealrun.data.spellings import THOUGHT_KEYS
from sealrun.errors import InputError
from sealrun.plans.inputs import Inputs
from sealrun.plans.pins import ModelPin, stated_stop_ids
from sealrun.plans.plan import Plan
from sealrun.plans.templates import RESERVED, settings_read, unwanted_thought
from sealrun.storage import Json, hash_value
from sealrun.tokens.alphabet import Alphabet
from sealrun.tokens.chains import chained
from sealrun.tokens.chat import Chat
from sealrun.tokens.encoding import Encoder
from sealrun.tokens.fields import FieldCheck
from sealrun.tokens.marks import TurnMarks, texts_of
from sealrun.tokens.sequences import Sequence
from sealrun.tokens.templates import (
    Endings,
    TemplateRefusal,
    adapt,
    encodes_results,
    find_endings,
    needs_descriptions,
    thought_keys,
)

_WRITTEN = ("content", "tool_calls", *THOUGHT_KEYS)


class Renderer:
    """Takes over `tokenizer`, whose chat template becomes the one that is trained with and exported."""

    def __init__(
        self,
        tokenizer: Any,
        *,
        template_kwargs: Json | None = None,
        plain_text: bool = False,
        uses_tools: bool = False,
        other_stop_ids: Iterable[int] = (),
    ) -> None:
        self.tokenizer = tokenizer
        settings = {name: value for name, value in (template_kwargs or {}).items() if value is not None}
        self._added = adapt(tokenizer, template_kwargs=settings, plain_text=plain_text, uses_tools=uses_tools)
        self.row_notes: list[str] = []
        self._endings = find_endings(tokenizer)
        added = tokenizer.added_tokens_decoder
        stops = tokenizer.convert_tokens_to_ids([self._endings.answer, self._endings.call])
        stops += [token for token in (tokenizer.eos_token_id, *other_stop_ids) if token in added]
        self.stop_ids: list[int] = list(dict.fromkeys(stops))
        self._stop_texts: list[str] = tokenizer.convert_ids_to_tokens(self.stop_ids)
        self.screens = True
        """Whether a row that can be rendered is refused all the same, as when it forges a turn."""
        self._encode, self._alphabet = Encoder(tokenizer, self._endings.answer), Alphabet(tokenizer)
        self._endings_under = lru_cache(maxsize=64)(lambda settings: find_endings(tokenizer, json.loads(settings)))
        self._fields = FieldCheck(self.row_notes)

    @property
    def notes(self) -> list[str]:
        """What the user should be told, about the template and about the rows rendered so far."""
        return self._added + self.row_notes

    @property
    def sha256(self) -> str:
        """Of all that decides a row's tokens."""
        rules = tokenizer_rules(self.tokenizer)
        return hash_value([rules, self.tokenizer.chat_template, self.tokenizer.special_tokens_map, self.stop_ids])

    def prompt(self, row: Row, room: float = math.inf) -> list[int]:
        """What the model is shown to generate the row's last target. If that is far past `room`, it raises Overlong."""
        with _naming(row):
            chat, end = self._chat(row, room), len(row.prompt)
            with self._screening(chat, end):
                ids = chat.prompt(end)
            chat.check_fields(self._fields, row.trained[:-1], prompt=end)
            return ids

    def sequences(self, row: Row, room: float = math.inf) -> list[Sequence]:
        """Each target behind the very prompt from which it would be generated. `room` is as for `prompt`.

        Turns share a sequence until the template rewrites an earlier one. A pair's rejected answer comes last.
        """
        return [sequence for answer in row.answers for sequence in self._sequences(answer, room)]

    def _sequences(self, row: Row, room: float) -> list[Sequence]:
        with _naming(row):
            chat = self._chat(row, room)
            if self.screens and chat.settings.get("enable_thinking") is False and (problem := unwanted_thought(row)):
                raise TemplateRefusal(problem)
            with self._screening(chat, len(row.messages)):
                found = chained(row.trained, chat.turn)
            chat.check_fields(self._fields, row.trained)
            return found

    def decode(self, ids: list[int]) -> str:
        """A completion's text, without its stop token. Other special tokens stay, as calls are marked by them."""
        return self.text(ids[:-1] if ids and ids[-1] in self.stop_ids else ids)

    def text(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    @cached_property
    def _marks(self) -> TurnMarks:
        return TurnMarks(self.tokenizer, self._endings, self._stop_texts)

    @cached_property
    def _encodes_results(self) -> bool:
        return encodes_results(self.tokenizer)

    @cached_property
    def _thought_keys(self) -> list[str]:
        return thought_keys(self.tokenizer)

    @cached_property
    def _needs_descriptions(self) -> bool:
        return needs_descriptions(self.tokenizer)

    def _with_thought_shown(self, message: Json) -> Json:
        """Each maker has its own name for a thought, and some servers write one under two."""
        thoughts = {key: message[key] for key in THOUGHT_KEYS if isinstance(message.get(key), str) and message[key]}
        if len(set(thoughts.values())) != 1 or message["role"] != "assistant" or not self._thought_keys:
            return message
        shown = next((key for key in thoughts if key in self._thought_keys), self._thought_keys[0])
        rest = {key: value for key, value in message.items() if key not in thoughts}
        return rest | {shown: next(iter(thoughts.values()))}

    def _chat(self, row: Row, room: float) -> Chat:
        messages = list(map(self._with_thought_shown, row.messages))
        for place in row.json_results if row.json_results and self._encodes_results else ():
            messages[place] = messages[place] | {"content": json.loads(messages[place]["content"])}
        if (tools := row.tools) and self._needs_descriptions:
            tools = [tool | {"function": {"description": ""} | tool["function"]} for tool in tools]
        given = row.template_kwargs.items()
        settings = {name: value for name, value in given if value is not None and self._is_read(name)}
        encode, endings = self._encode.for_one_row(), self._endings_for(settings)
        return Chat(self.tokenizer, encode, messages, tools, settings, endings, room)

    def _is_read(self, name: str) -> bool:
        """Rows are often made for several models, so a setting that this one lacks is only noted."""
        if name in (read := settings_read(self.tokenizer.chat_template)):
            return True
        if self.screens and RESERVED.fullmatch(name):
            raise TemplateRefusal(f"{name} is among the row's template settings, and is no such setting. Remove it.")
        if self.screens and (meant := difflib.get_close_matches(name.lower(), read, n=1, cutoff=0.85)):
            raise TemplateRefusal(f'the chat template does not read the setting {name}. Did you mean "{meant[0]}"?')
        note = f"The chat template does not read {name}, which rows set, so it changes nothing."
        if note not in self.row_notes:
            self.row_notes.append(note)
        return False

    def _endings_for(self, settings: Json) -> Endings:
        endings = self._endings_under(json.dumps(settings)) if settings else self._endings
        for ending in {endings.answer, endings.call}.difference(self._stop_texts):
            raise TemplateRefusal(
                f"with the row's template settings a turn ends in {ending}, at which generation would not stop. "
                "Give those settings in the recipe's chat_template_kwargs too."
            )
        return endings

    @contextmanager
    def _screening(self, chat: Chat, end: int) -> Iterator[None]:
        """After the tokens, so that an overlong row is not searched. Its finding best explains a failure too."""
        try:
            yield
        except TemplateRefusal:
            self._screen(chat, end)
            raise
        self._screen(chat, end)

    def _screen(self, chat: Chat, end: int) -> None:
        parts: list[tuple[str, Any, Any]] = [("a tool", chat.tools, chat.tools)]
        parts.append(("a template setting", chat.settings, list(chat.settings.values())))
        for number, message in enumerate(chat.messages[:end], 1):
            parts.append((f"message {number}", message, [message.get(key) for key in _WRITTEN]))
        for name, whole, written in parts if self.screens else ():
            text = "\0".join(texts_of(whole))
            if mark := self._marks.find(text) or self._marks.find(self._alphabet.normalized(text)):
                raise TemplateRefusal(
                    f"{name} holds {mark}, which the model would read as the start or the end of a turn. "
                    "Remove it: the chat template adds what is needed."
                )
            for problem in filter(None, map(self._alphabet.problem, dict.fromkeys(texts_of(written)))):
                raise TemplateRefusal(f"{name} holds {problem}")


@contextmanager
def _naming(row: Row) -> Iterator[None]:
    try:
        yield
    except TemplateRefusal as refusal:
        raise InputError(f"{row.place or 'the row'}: {refusal}") from refusal


def tokenizer_rules(tokenizer: Any) -> Any:
    """JSON that decides how the tokenizer cuts a text."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return backend.to_str() if backend else [type(tokenizer).__name__, tokenizer.get_vocab()]


def load_tokenizer(model: ModelPin) -> Any:
    from transformers import AutoTokenizer

    with model.tokenizer.opened() as folder:
        try:
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
            # With a config.json and no vocabulary, transformers makes an empty tokenizer and does not say so.
            if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
                raise ValueError("it has no vocabulary")
        except Exception as error:  # the tokenizers library raises the base class
            cause = str(error).strip().partition("\n")[0]
            raise InputError(
                f"model: the tokenizer of {model.tokenizer.name} cannot be loaded: {cause}\n"
                "Save a tokenizer there with save_pretrained, or name one in model.tokenizer."
            ) from error
    return tokenizer


def load_renderer(model: ModelPin, *, template_kwargs: Json, plain_text: bool, uses_tools: bool) -> Renderer:
    return Renderer(
        load_tokenizer(model),
        template_kwargs=template_kwargs,
        plain_text=plain_text,
        uses_tools=uses_tools,
        other_stop_ids=stated_stop_ids(model),
    )


def plan_renderer(plan: Plan, inputs: Inputs) -> Renderer:
    return load_renderer(
        plan.model,
        template_kwargs=plan.recipe.chat_template_kwargs.model_dump(exclude_none=True),
        plain_text=plan.recipe.data.plain_text,
        uses_tools=any(rows.uses_tools for rows in inputs.all),
    )
