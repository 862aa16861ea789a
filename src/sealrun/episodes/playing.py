"""The loop of an episode: the model writes a turn, its calls are answered, and it goes on.

A batch moves in rounds, and a round waits for all its calls. So nothing depends on which tool was first.
"""

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Any

from sealrun.compute.generation import Completion, generate, remembered
from sealrun.compute.layout import Trunk
from sealrun.compute.network import Network
from sealrun.data.tools import Toolbox
from sealrun.episodes.records import Call, Episode, Turn
from sealrun.episodes.worlds import Judge, World
from sealrun.errors import SealrunError
from sealrun.scoring.replies import Reply
from sealrun.storage import Json, derive_seed
from sealrun.tokens.replies import ReplyReader
from sealrun.tokens.results import ResultWriter

TurnSampler = Callable[[list[list[int]], list[int], list[int]], list[Completion]]
"""Takes what each episode holds so far, a seed for each, and the tokens that each may add."""


class Turns:
    """A `TurnSampler` for one batch. It keeps the keys and values of each round for the next."""

    def __init__(
        self,
        network: Network,
        stop_ids: list[int],
        temperature: float = 0.0,
        first: Callable[[list[list[int]]], Trunk | None] | None = None,
    ) -> None:
        """`first` may give a trunk of the prompts."""
        self._network, self._stop_ids, self._temperature, self._first = network, stop_ids, temperature, first
        self._trunk: Trunk | None = None

    def __call__(self, contexts: list[list[int]], seeds: list[int], rooms: list[int]) -> list[Completion]:
        if self._first:
            self._trunk, self._first = self._first(contexts), None
        self._trunk = trunk = remembered(self._network, self._trunk, contexts)
        temperature = self._temperature
        return generate(
            self._network, contexts, self._stop_ids, rooms, temperature=temperature, seeds=seeds, trunk=trunk
        )


class Player:
    def __init__(self, reader: ReplyReader, tools: list[Json], rounds: int, longest: float | None) -> None:
        """An episode has at most so many `rounds` of calls, and `longest` bounds its tokens, with its prompt."""
        self._reader, self._rounds, self._longest = reader, rounds, longest or math.inf
        self._writer, self._toolbox = ResultWriter(reader.renderer), Toolbox(_with_nulls(tools))
        self._names = {tool["function"]["name"] for tool in tools}

    def play(self, episodes: list[Episode], room: int, sample: TurnSampler, world: World, judge: Judge) -> None:
        """Plays each to its end, in `room` tokens for all its turns and results, and scores it."""
        with closing(world):
            world.begin(episodes)
            going = [self._opened(episode, room) for episode in episodes]
            while going:
                seeds = [derive_seed(episode.draws, len(episode.turns)) for episode in going]
                rooms = [episode.room - len(episode.ids) for episode in going]
                made = sample([episode.prompt + episode.ids for episode in going], seeds, rooms)
                going = [episode for episode, turn in zip(going, made, strict=True) if self._calls(episode, turn)]
                world.answer(going)
                going = [episode for episode in going if self._shows_results(episode)]
            for episode in episodes:
                # A number in a call is no answer.
                text = "" if episode.turns[-1].calls else episode.reply.text
                episode.reply = replace(episode.reply, ids=episode.ids, text=text, messages=episode.messages)
            for episode, scores in zip(episodes, world.score(episodes, judge), strict=True):
                episode.scores = scores

    def _opened(self, episode: Episode, room: int) -> Episode:
        row = episode.row
        if episode.observation:
            last, messages = len(row.prompt) - 1, list(row.messages)
            episode.observation = self._writer.harmless(episode.observation)
            messages[last] = messages[last] | {"content": messages[last]["content"] + episode.observation}
            episode.row = replace(row, messages=messages)
        episode.prompt = self._reader.renderer.prompt(episode.row)
        episode.room = int(min(room, self._longest - len(episode.prompt)))
        if episode.room < 1:
            raise SealrunError(
                f"{row.place}: with what the environment's reset returned, the prompt has {len(episode.prompt):,} "
                f"tokens, and a whole episode may have {self._longest:,}.\n"
                "Have reset return less, or raise training.max_length if the model's context allows."
            )
        return episode

    def _calls(self, episode: Episode, made: Completion) -> bool:
        """Takes a turn, and says whether it has calls to be answered."""
        episode.reply = reply = self._reader.read(episode.row, episode.prompt + episode.ids, made.ids)
        episode.ids += made.ids
        calls = self._read_calls(reply) if made.finished else []
        episode.turns.append(Turn(reply.written, len(made.ids), calls))
        episode.messages.append(self._reader.message(episode.row, reply))
        if not calls:
            episode.ended = "answer" if made.finished else "token_limit"
        elif len(episode.turns) > self._rounds:
            episode.ended, episode.turns[-1].calls = "turn_limit", [Call(call.name, call.arguments) for call in calls]
        return episode.ended is None

    def _read_calls(self, reply: Reply) -> list[Call]:
        """One that no tool could take has its error already."""
        if (found := reply.calls) is None:
            return [Call("unknown", {}).fail("malformed", "The call cannot be read. Check its syntax.")]
        calls = [Call(call["name"], call["arguments"]) for call in found]
        for call in calls:
            if problem := self._toolbox.unknown({"name": call.name, "arguments": call.arguments}):
                call.fail("bad_arguments" if call.name in self._names else "unknown_tool", problem)
            elif problem := self._toolbox.misfit({"name": call.name, "arguments": call.arguments}):
                call.fail("bad_arguments", problem)
        return calls

    def _shows_results(self, episode: Episode) -> bool:
        """If they leave no room for another turn, the longest give way to an error. If that fails too, it ends."""
        turn, room = episode.turns[-1], episode.room - len(episode.ids)
        for call in turn.calls:
            call.result = self._writer.harmless(call.result or "")
        calls = [replace(call) for call in turn.calls]
        while len(ids := self._writer.ids(episode.row, [(call.name, call.result or "") for call in calls])) >= room:
            if not (results := [call for call in calls if not call.failure]):
                episode.ended = "token_limit"
                return False
            max(results, key=lambda call: len(call.result or "")).fail("too_long", "The result is too long.")
        turn.calls, turn.result_tokens = calls, len(ids)
        episode.ids += ids
        episode.messages += [{"role": "tool", "name": call.name, "content": call.result} for call in calls]
        return True


def _with_nulls(schema: Any) -> Any:
    """The word "nullable" is how transformers writes an optional type, and JSON Schema does not know it."""
    if not isinstance(schema, dict):
        return list(map(_with_nulls, schema)) if isinstance(schema, list) else schema
    rule = {key: _with_nulls(part) for key, part in schema.items()}
    return {"if": {"type": "null"}, "else": rule} if schema.get("nullable") is True else rule
