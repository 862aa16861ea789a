"""A conversation with a saved model: what it remembers, and its answers as they come."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from sealrun.compute.generation import generate
from sealrun.data.rows import Row
from sealrun.errors import InputError
from sealrun.evaluation.candidate import Candidate
from sealrun.scoring.replies import THINK, Reply
from sealrun.storage import Json, derive_seed

_UNFINISHED_CHARACTER = "\ufffd"
_PLACE = "Your message"


@dataclass(frozen=True)
class Listeners:
    write: Callable[[str], None]
    """Takes each new piece of an answer."""
    note: Callable[[str], None]
    should_stop: Callable[[], bool]


class Conversation:
    def __init__(self, candidate: Candidate, opening: Row, max_new_tokens: int, temperature: float, seed: int) -> None:
        """`opening` has the system prompt and the tools."""
        self.candidate, self._opening = candidate, opening
        self._most, self._temperature, self._seed = max_new_tokens, temperature, seed
        tokenizer = candidate.renderer.tokenizer
        added = (token.content for token in tokenizer.added_tokens_decoder.values())
        marks = [mark for mark in added if mark[:1] in "<[" and mark in tokenizer.chat_template and mark not in THINK]
        self._mark = re.compile("|".join(map(re.escape, marks)) or "(?!)")
        self.reset()

    def reset(self) -> None:
        self._exchanges: list[list[Json]] = []
        """Each begins with a message of the user's, and is forgotten whole."""
        self._unanswered: list[Json] = []
        self._turns = 0

    def ask(self, text: str, to: Listeners) -> Json:
        """After an InputError, the conversation is as it was."""
        exchange = [{"role": "user", "content": text}]
        self.candidate.overlong_rows([self._row([exchange])], loss=False, policy=None)
        return {"prompt": text, **self._answer([*self._exchanges, exchange], to)}

    def give_result(self, text: str, to: Listeners) -> Json | None:
        """Of the first call that has none yet. The model answers when all have theirs."""
        if not self._unanswered:
            raise InputError("No tool call is waiting for a result. Ask the model something first.")
        self.candidate.overlong_rows([self._row([[{"role": "user", "content": text}]])], loss=False, policy=None)
        call, *others = self._unanswered
        result = {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"], "content": text}
        exchanges = [*self._exchanges[:-1], [*self._exchanges[-1], result]]
        if not others:
            return {"prompt": text, **self._answer(exchanges, to)}
        self._exchanges, self._unanswered = exchanges, others
        to.note(f"The call of {others[0]['function']['name']} is waiting for its result.")
        return None

    def _row(self, exchanges: list[list[Json]]) -> Row:
        messages = [*self._opening.messages, *(message for exchange in exchanges for message in exchange)]
        return Row(messages, tools=self._opening.tools, place=_PLACE)

    def _prompt(self, exchanges: list[list[Json]]) -> list[int]:
        """The user's texts were screened as they came, and what the model wrote must not end the conversation."""
        self.candidate.renderer.screens = False
        try:
            return self.candidate.renderer.prompt(self._row(exchanges))
        finally:
            self.candidate.renderer.screens = True

    def _fitting(self, exchanges: list[list[Json]], to: Listeners) -> tuple[list[list[Json]], list[int]]:
        """The newest that leave room for an answer."""
        context, first = self.candidate.context, 0
        prompt = self._prompt(exchanges)
        while context and len(prompt) + min(self._most, context // 2) > context and first < len(exchanges) - 1:
            first += 1
            prompt = self._prompt(exchanges[first:])
        if context and len(prompt) >= context:
            raise InputError(
                f"With the results of its calls, the last exchange is {len(prompt):,} tokens long, and the model's "
                f"context is {context:,}. Give a shorter result, or ask something new."
            )
        if first:
            oldest = "exchange is" if first == 1 else f"{first} exchanges are"
            to.note(f"The conversation has outgrown the context of {context:,} tokens. Its oldest {oldest} forgotten.")
        return exchanges[first:], prompt

    def _answer(self, exchanges: list[list[Json]], to: Listeners) -> Json:
        exchanges, prompt = self._fitting(exchanges, to)
        row, reader, shown = self._row(exchanges), self.candidate.reader, ""

        def goes_on(ids: list[int]) -> bool:
            # A mark of the template's may yet turn out to be framing, and the last bytes to be part of a character.
            nonlocal shown
            sure = self._mark.split(reader.read(row, prompt, ids).unframed, 1)[0].rstrip(_UNFINISHED_CHARACTER)
            if sure.startswith(shown):
                to.write(sure[len(shown) :])
                shown = sure
            return not to.should_stop()

        seeds, stops = [derive_seed(self._seed, "generate", self._turns)], self.candidate.renderer.stop_ids
        (done,) = generate(
            self.candidate.network,
            [prompt],
            stops,
            self._most,
            temperature=self._temperature,
            seeds=seeds,
            watch=goes_on,
        )
        reply = reader.read(row, prompt, done.ids)
        cut = "" if done.finished else _UNFINISHED_CHARACTER
        text = reply.unframed.rstrip(cut)
        to.write(text[len(shown) :] if text.startswith(shown) else f"\n{text}")
        turn = self._remembered(exchanges, reply, reply.text.rstrip(cut))
        self._exchanges = [*exchanges[:-1], [*exchanges[-1], turn]] if turn else exchanges[:-1]
        self._unanswered, self._turns = turn.get("tool_calls", []), self._turns + 1
        return {"completion": text, "finished": done.finished, "tool_calls": reply.calls}

    def _remembered(self, exchanges: list[list[Json]], reply: Reply, text: str) -> Json:
        """The fullest form of an answer that the template will show again. As is usual, a thought is not kept."""
        calls = [
            # Mistral's templates insist on ids of nine characters.
            {"id": f"c{self._turns % 10**5:05}{number:03}", "type": "function", "function": call}
            for number, call in enumerate(reply.calls or ())
        ]
        prose, *rest = self._mark.split(text, 1)
        forms: list[Json] = [{"content": said, "tool_calls": calls} for said in (prose.strip() if rest else "", "")]
        for form in [*(forms if calls else []), {"content": text}, {"content": prose}]:
            turn = {"role": "assistant", **form}
            with suppress(InputError):
                self._prompt([[*exchanges[-1], turn], [{"role": "user", "content": "?"}]])
                return turn
        return {}
