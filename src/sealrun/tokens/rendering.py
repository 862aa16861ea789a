"""The one way from a row to tokens, for training, evaluation and generation."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import pairwise
from typing import Any

from sealrun.data.rows import Row
from sealrun.errors import InputError
from sealrun.plans.inputs import Inputs
from sealrun.plans.pins import TOKENIZER_FILES, ModelPin
from sealrun.plans.plan import Plan
from sealrun.storage import Json, hash_value, read_json
from sealrun.tokens.fields import FieldCheck
from sealrun.tokens.sequences import Sequence
from sealrun.tokens.templates import MARK, TemplateRefusal, adapt, find_endings, render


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
        ending = added.get(self.stop_ids[0])
        self._turns_encode_alone = ending and not (ending.lstrip or ending.normalized or ending.single_word)
        self._encode_piece = lru_cache(maxsize=256)(self._encode_whole)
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

    def prompt(self, row: Row) -> list[int]:
        """What the model is shown to generate the row's last target."""
        with _naming(row):
            self._refuse_stop_tokens(row.prompt, row.tools)
            self._check_targets(row, row.trained[:-1])
            start = row.trained[-2] + 1 if len(row.trained) > 1 else 0
            self._fields.check(row.prompt, row.tools, self._prompt_text, start=start)
            return self._prompt_ids(self._prompt_text(row.prompt, row.tools))

    def sequences(self, row: Row) -> list[Sequence]:
        """Each target behind the very prompt from which it would be generated.

        Turns share a sequence until the template rewrites an earlier one.
        """
        found: list[Sequence] = []
        with _naming(row):
            self._refuse_stop_tokens(row.messages, row.tools)
            self._check_targets(row, row.trained)
            for place in row.trained:
                ids, trained = self._turn(row.messages[: place + 1], row.tools)
                if found and ids[: min(len(found[-1].ids), trained[0])] == found[-1].ids:
                    trained = found.pop().trained + trained
                found.append(Sequence(ids, trained))
        return found

    def decode(self, ids: list[int]) -> str:
        """A completion's text, without its stop token. Other special tokens stay, as calls are marked by them."""
        return self.text(ids[:-1] if ids and ids[-1] in self.stop_ids else ids)

    def text(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def _check_targets(self, row: Row, places: tuple[int, ...]) -> None:
        """A message must show with the first target that follows it. A template may rewrite it after that."""
        for earlier, place in pairwise((-1, *places)):
            self._fields.check(row.messages[: place + 1], row.tools, self._turn_text, start=earlier + 1)

    def _turn(self, messages: list[Json], tools: list[Json] | None) -> Sequence:
        prompt, target = self._prompt_and_target(messages, tools)
        prompt_ids, ids = self._prompt_ids(prompt), self._encode(prompt + target)
        if ids[: len(prompt_ids)] != prompt_ids:
            # A token spans the boundary, which generation cannot do. Behind a special token, the
            # target does not get the space that some tokenizers put at the start of a text.
            ids = prompt_ids + self._encode(self._endings.answer + target)[1:]
        return Sequence(ids, list(range(len(prompt_ids), len(ids))))

    def _prompt_text(self, messages: list[Json], tools: list[Json] | None) -> str:
        return render(self.tokenizer, messages, tools, prompt=True)

    def _turn_text(self, messages: list[Json], tools: list[Json] | None) -> str:
        return "".join(self._prompt_and_target(messages, tools))

    def _prompt_and_target(self, messages: list[Json], tools: list[Json] | None) -> tuple[str, str]:
        prompt, whole = self._prompt_text(messages[:-1], tools), render(self.tokenizer, messages, tools)
        follows = whole.startswith(prompt)
        target = whole[len(prompt) :] if follows else self._target_apart(messages, tools, prompt, whole)
        ending = self._endings.call if messages[-1].get("tool_calls") else self._endings.answer
        return prompt, target.partition(ending)[0] + ending

    def _target_apart(self, messages: list[Json], tools: list[Json] | None, prompt: str, whole: str) -> str:
        """For a template that lays out the context in one way before a turn is written, and another after."""
        *context, turn = messages
        if prompt.rstrip().endswith("<think>"):
            if "</think>" not in turn["content"] or turn.get("tool_calls"):
                raise TemplateRefusal(
                    "the chat template opens a <think> block, and the target does not close it. Give the target a "
                    "thought, or set chat_template_kwargs.enable_thinking to false if the model allows that."
                )
            return str(turn["content"].lstrip().removeprefix("<think>").lstrip("\n"))
        opening = render(self.tokenizer, [*context, {"role": "assistant", "content": f"{MARK}Turn"}], tools)
        opening = opening.partition(f"{MARK}Turn")[0]
        for start in (opening, opening.rstrip()):
            if whole.startswith(start):
                gap = "" if prompt[-1:].isspace() else start[len(start.rstrip()) :]
                return gap + whole[len(start) :]
        raise TemplateRefusal(
            "the chat template does not write the target behind its own prompt, so the tokens to train cannot be "
            "told apart. Change the row, or use another model."
        )

    def _prompt_ids(self, prompt: str) -> list[int]:
        if not (ids := self._encode(prompt)):
            raise TemplateRefusal("the prompt has no tokens, so nothing predicts the target. Give the row a prompt.")
        return ids

    def _encode(self, text: str) -> list[int]:
        """Tokenizers cut at special tokens anyway, so a turn that many prompts hold is encoded once."""
        if not self._turns_encode_alone:
            return self._encode_whole(text)
        first, *rest = text.split(self._endings.answer)
        pieces = [first, *(self._endings.answer + piece for piece in rest)]
        return [token for piece in pieces for token in self._encode_piece(piece)]

    def _encode_whole(self, text: str) -> list[int]:
        # The template writes the special tokens. Added again here, BOS would be doubled.
        return list(self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=False, verbose=False))

    def _refuse_stop_tokens(self, messages: list[Json], tools: list[Json] | None) -> None:
        for number, part in enumerate([tools, *messages]):
            text = json.dumps(part, ensure_ascii=False)
            if held := [token for token in self._stop_texts if token in text]:
                raise TemplateRefusal(
                    f"{f'message {number}' if number else 'a tool'} holds {held[0]}, which the model would read as "
                    "the end of a turn. Remove it: the chat template adds what is needed."
                )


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

    with model.tokenizer.opened(TOKENIZER_FILES) as folder:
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
    with model.tokenizer.opened(["generation_config.json"]) as folder:
        file = folder / "generation_config.json"
        stops = read_json(file).get("eos_token_id") if file.exists() else None
    return Renderer(
        load_tokenizer(model),
        template_kwargs=template_kwargs,
        plain_text=plain_text,
        uses_tools=uses_tools,
        other_stop_ids=stops if isinstance(stops, list) else [] if stops is None else [stops],
    )


def plan_renderer(plan: Plan, inputs: Inputs) -> Renderer:
    return load_renderer(
        plan.model,
        template_kwargs=plan.recipe.chat_template_kwargs.model_dump(exclude_none=True),
        plain_text=plan.recipe.data.plain_text,
        uses_tools=any(rows.uses_tools for rows in inputs.all),
    )
