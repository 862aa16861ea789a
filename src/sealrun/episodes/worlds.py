"""What answers a model's calls: the user's code, or in a replay the log of what that code once gave."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from sealrun.episodes.process import Request
from sealrun.episodes.records import Call, Episode
from sealrun.episodes.references import Reference
from sealrun.episodes.serving import Answer, Key
from sealrun.episodes.toolkit import Toolkit
from sealrun.errors import SealrunError
from sealrun.plans.recipe import TrainingSettings
from sealrun.scoring.scores import Score
from sealrun.storage import Json
from sealrun.usercode import function_seconds, running

Judge = Callable[[list[Episode]], list[list[Score]]]
"""Gives each episode's scores."""


class World(ABC):
    """It serves one batch of episodes."""

    @abstractmethod
    def begin(self, episodes: list[Episode]) -> None:
        """Gives each its observation, if it has one."""

    @abstractmethod
    def answer(self, episodes: list[Episode]) -> None:
        """Gives a result to each call of their last turns that has none."""

    @abstractmethod
    def score(self, episodes: list[Episode], judge: Judge) -> list[list[Score]]: ...

    def close(self) -> None:  # noqa: B027
        pass


class Live(World):
    def __init__(self, toolkit: Toolkit, limits: TrainingSettings, at_once: int) -> None:
        self._toolkit, self._process, self._limits, self._at_once = toolkit, toolkit.process, limits, at_once
        self._reaching = threading.Lock()  # a reward may have threads

    def begin(self, episodes: list[Episode]) -> None:
        def given(episode: Episode) -> tuple[Json, int]:
            row = episode.row
            prompt = row.prompt[-1]["content"] if row.as_text else row.prompt
            return ({"seed": episode.seed, **row.columns, "prompt": prompt}, episode.seed)

        if self._toolkit.environment:
            for episode, observation in zip(episodes, self._each(episodes, "reset", given), strict=True):
                episode.observation = observation

    def answer(self, episodes: list[Episode]) -> None:
        def request(episode: Episode, call: Call) -> Request:
            arguments = call.name, call.arguments, episode.seed, self._limits.max_tool_result_characters
            return Request(
                "call", arguments, self._limits.tool_timeout_seconds, call.name not in self._toolkit.functions
            )

        open_calls = {each.key: [call for call in each.turns[-1].calls if call.result is None] for each in episodes}
        answers = self._run({each.key: [request(each, call) for call in open_calls[each.key]] for each in episodes})
        for key, calls in open_calls.items():
            for call, (text, failure) in zip(calls, answers[key], strict=True):
                if failure:
                    call.fail(failure, text)
                else:
                    call.result = text

    def score(self, episodes: list[Episode], judge: Judge) -> list[list[Score]]:
        if not self._toolkit.environment:
            return judge(episodes)
        self._run({episode.key: [] for episode in episodes})  # rebuilds those that a lost process held
        has_reward = self._toolkit.has_reward
        rewards = self._each(episodes, "get_reward", lambda _: ()) if has_reward else [None] * len(episodes)
        for episode, reward in zip(episodes, rewards, strict=True):
            environment = Reference(partial(self._reach, episode.key), episode.key)
            episode.reply = replace(episode.reply, environment=environment, reward=reward)
            episode.strayed = episode.key in self._process.strayed
        return judge(episodes)

    def close(self) -> None:
        self._process.forget()

    def _run(self, work: Mapping[Key, Sequence[Request]]) -> dict[Key, list[Answer]]:
        with running(lambda _: None):
            return self._process.run(work, self._at_once)

    def _reach(self, key: Key, request: bytes) -> bytes:
        with self._reaching:
            (answer,) = self._process.run({key: [Request("reach", (request,), math.inf)]}, 1)[key]
        if answer.failure:
            raise RuntimeError(answer.value)
        return bytes(answer.value)

    def _each(self, episodes: list[Episode], method: str, given: Callable[[Episode], tuple[Any, ...]]) -> list[Any]:
        """A failure here is none of the model's doing, and so stops the run, as a reward's does."""
        source, seconds = self._toolkit.source, 2 * function_seconds()  # `in_time` comes first, but not in a rebuilding
        assert source is not None
        work = {each.key: [Request(method, given(each), seconds, builds=True)] for each in episodes}
        with source.in_time(method):
            answers = self._process.run(work, self._at_once)
        for episode in episodes:
            value, failure = answers[episode.key][0]
            if failure and episode.key not in self._process.strayed:
                raise self._failure(episode, method, value.removeprefix("The tool ").rstrip("."))
        return [None if answer.failure else answer.value for (answer,) in answers.values()]

    def _failure(self, episode: Episode, method: str, problem: str) -> SealrunError:
        return SealrunError(
            f"{episode.row.place}: {method} of the environment {self._toolkit.source} {problem}.\n"
            "After a passing fault, run the same command again: a training run resumes. Otherwise correct the class "
            "or the row. For a training run, that makes another plan, which needs a new output_dir."
        )


class Recorded(World):
    """A replay that strays from the log gets errors, and so ends as a mismatch."""

    def __init__(self, records: Mapping[tuple[int, ...], Json]) -> None:
        self._records = records

    def begin(self, episodes: list[Episode]) -> None:
        for episode in episodes:
            episode.observation = self._records.get(episode.key, {}).get("observation")
            episode.strayed = "strayed" in self._records.get(episode.key, {})

    def answer(self, episodes: list[Episode]) -> None:
        for episode in episodes:
            turns, number = self._records.get(episode.key, {}).get("turns", []), len(episode.turns) - 1
            logged = dict(enumerate(turns[number]["calls"] if number < len(turns) else ()))
            for place, call in enumerate(episode.turns[-1].calls):
                then = logged.get(place, {})
                if call.result is not None:
                    continue
                is_same = (then.get("name"), then.get("arguments")) == (call.name, call.arguments)
                if is_same and then["result"] is not None:
                    call.result, call.failure = then["result"], then["failure"]
                else:
                    call.fail("raised", "The run did not make this call.")

    def score(self, episodes: list[Episode], judge: Judge) -> list[list[Score]]:
        stored = [record["scores"] for record in self._records.values() if "scores" in record]
        if not stored:
            return judge(episodes)
        found = (self._records.get(episode.key, {}).get("scores", stored[0]) for episode in episodes)
        return [[Score(**score) for score in scores] for scores in found]
