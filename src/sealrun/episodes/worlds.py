"""What answers a model's calls: the user's code, or in a replay the log of what that code once gave."""

import copy
import json
import math
import numbers
import reprlib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from sealrun.episodes.lanes import Lane, side_by_side
from sealrun.episodes.records import Call, Episode
from sealrun.episodes.toolkit import Toolkit, takes_seed
from sealrun.errors import SealrunError
from sealrun.plans.recipe import TrainingSettings
from sealrun.scoring.scores import Score
from sealrun.storage import Json
from sealrun.usercode import LoadedFunction, running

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
        self._toolkit, self._limits, self._at_once = toolkit, limits, at_once
        self._lanes: dict[tuple[int, ...], Lane] = defaultdict(Lane)
        self._environments: dict[tuple[int, ...], Any] = {}

    def begin(self, episodes: list[Episode]) -> None:
        def reset(episode: Episode) -> Any:
            self._environments[episode.key] = environment = self._toolkit.environment()
            row = episode.row
            given = {
                "seed": episode.seed,
                **row.columns,
                "prompt": row.prompt[-1]["content"] if row.as_text else row.prompt,
            }
            return environment.reset(**copy.deepcopy(LoadedFunction(environment.reset, "").accepted(given)))

        if self._toolkit.environment:
            for episode, observation in zip(episodes, self._each(episodes, "reset", reset), strict=True):
                if not isinstance(observation, str | None):
                    problem = f"returned {reprlib.repr(observation)}, which is neither a string nor None"
                    raise self._failure(episode, "reset", problem)
                episode.observation = observation

    def answer(self, episodes: list[Episode]) -> None:
        open_calls = [[call for call in episode.turns[-1].calls if call.result is None] for episode in episodes]
        work = [
            (self._lanes[episode.key], [partial(self._call, episode, call) for call in calls])
            for episode, calls in zip(episodes, open_calls, strict=True)
        ]
        seconds, longest = self._limits.tool_timeout_seconds, self._limits.max_tool_result_characters
        with running(lambda _: None):
            outcomes = side_by_side(work, seconds, self._at_once)
        for calls, futures in zip(open_calls, outcomes, strict=True):
            for call, future in zip(calls, futures, strict=True):
                if future is None:
                    call.fail("timed_out", f"The tool gave no answer in {seconds:g} seconds.")
                elif (error := future.exception()) is not None:
                    call.fail("raised", f"{type(error).__name__}: {error}")
                elif len(text := future.result()) > longest:
                    call.fail("too_long", f"The result has {len(text):,} characters, and the limit is {longest:,}.")
                else:
                    call.result = text

    def score(self, episodes: list[Episode], judge: Judge) -> list[list[Score]]:
        rewards = [None] * len(episodes)
        if self._toolkit.has_reward:
            rewards = self._each(episodes, "get_reward", lambda each: self._environments[each.key].get_reward())
        for episode, reward in zip(episodes, rewards, strict=True):
            value: Any = getattr(reward, "tolist", lambda reward=reward: reward)()
            if value is not None and not (isinstance(value, numbers.Real) and math.isfinite(value)):
                problem = f"returned {reprlib.repr(value)}, which is neither a finite number nor None"
                raise self._failure(episode, "get_reward", problem)
            environment, value = self._environments.get(episode.key), None if value is None else float(value)
            episode.reply = replace(episode.reply, environment=environment, reward=value)
        return judge(episodes)

    def close(self) -> None:
        for lane in self._lanes.values():
            lane.leave()

    def _call(self, episode: Episode, call: Call) -> str:
        lane = self._lanes[episode.key]
        tool = self._toolkit.functions.get(call.name) or getattr(self._environments[episode.key], call.name)
        seed = {"seed": episode.seed} if takes_seed(tool) else {}
        return _as_text(lane.result_of(tool(**copy.deepcopy(call.arguments), **seed)))

    def _each(self, episodes: list[Episode], method: str, ask: Callable[[Episode], Any]) -> list[Any]:
        """A failure here is none of the model's doing, and so stops the run, as a reward's does."""

        def job(episode: Episode) -> Any:
            return self._lanes[episode.key].result_of(ask(episode))

        source, work = self._toolkit.source, [(self._lanes[each.key], [partial(job, each)]) for each in episodes]
        assert source is not None
        with source.in_time(method):
            outcomes = side_by_side(work, math.inf, self._at_once)
        values = []
        for episode, (future,) in zip(episodes, outcomes, strict=True):
            assert future is not None
            if (error := future.exception()) is not None:
                raise self._failure(episode, method, f"raised {source.describe(error)}") from error
            values.append(future.result())
        return values

    def _failure(self, episode: Episode, method: str, problem: str) -> SealrunError:
        return SealrunError(
            f"{episode.row.place}: {method} of the environment {self._toolkit.source} {problem}.\n"
            "After a passing fault, run the same command again: a training run resumes. Otherwise correct the class "
            "or the row. For a training run, that makes another plan, which needs a new output_dir."
        )


def _as_text(result: Any) -> str:
    """Objects and lists are JSON, as a server would show them."""
    if isinstance(result, dict | list | tuple):
        try:
            return json.dumps(result, ensure_ascii=False, default=str)
        except (TypeError, ValueError):  # a key that is no text, or a circle
            pass
    return str(result)


class Recorded(World):
    """A replay that strays from the log gets errors, and so ends as a mismatch."""

    def __init__(self, records: Mapping[tuple[int, ...], Json]) -> None:
        self._records = records

    def begin(self, episodes: list[Episode]) -> None:
        for episode in episodes:
            episode.observation = self._records.get(episode.key, {}).get("observation")

    def answer(self, episodes: list[Episode]) -> None:
        for episode in episodes:
            turns, number = self._records.get(episode.key, {}).get("turns", []), len(episode.turns) - 1
            logged = dict(enumerate(turns[number]["calls"] if number < len(turns) else ()))
            for place, call in enumerate(episode.turns[-1].calls):
                then = logged.get(place, {})
                if call.result is not None:
                    continue
                if (then.get("name"), then.get("arguments")) == (call.name, call.arguments) and then[
                    "result"
                ] is not None:
                    call.result, call.failure = then["result"], then["failure"]
                else:
                    call.fail("raised", "The run did not make this call.")

    def score(self, episodes: list[Episode], judge: Judge) -> list[list[Score]]:
        stored = [record["scores"] for record in self._records.values() if "scores" in record]
        if not stored:
            return judge(episodes)
        found = (self._records.get(episode.key, {}).get("scores", stored[0]) for episode in episodes)
        return [[Score(**score) for score in scores] for scores in found]
