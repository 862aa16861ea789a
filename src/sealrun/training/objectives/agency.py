"""A GRPO run's tools: their schemas, where their results come from, and what the logs keep of them."""

from collections.abc import Iterator
from functools import cached_property
from itertools import groupby
from pathlib import Path

from sealrun.episodes.agent import AsAgent
from sealrun.episodes.records import Episode, answered_calls
from sealrun.episodes.rows import with_tasks
from sealrun.episodes.toolkit import Toolkit
from sealrun.episodes.worlds import Live, Recorded, World
from sealrun.errors import InputError
from sealrun.runs.layout import ROLLOUTS
from sealrun.runs.logs import read_lines
from sealrun.scoring.scores import Scorer
from sealrun.storage import Json
from sealrun.training.objective import Setting

HELD_OUT = "eval_episodes.jsonl"
_ADVICE = {
    "raised": "If that is no fault of the call, correct the tool.",
    "timed_out": "If it needs longer, raise training.tool_timeout_seconds.",
    "too_long": "To show it, raise training.max_tool_result_characters or training.max_completion_length.",
}


class Agency:
    def __init__(self, setting: Setting) -> None:
        """Gives the rows of `setting` their tools. Only a run's first start needs the user's code for that."""
        self.setting, self.recipe = setting, setting.plan.recipe
        stored = setting.earlier.tools if setting.earlier else None
        self.tools = self._toolkit.schemas if stored is None else stored
        if stored is None and not self.recipe.rewards and self.recipe.environment and not self._toolkit.has_reward:
            raise InputError(
                f"Nothing gives a reward: {self.recipe.environment} has no method get_reward, and the recipe lists no "
                "rewards. Add one or the other."
            )
        setting.inputs = with_tasks(setting.inputs, self.tools)
        self.rounds = self.recipe.training.max_tool_calling_iterations
        self._logs: dict[str, _Log] = {}
        self._played: list[Json] = []
        self._told: set[str] = set()

    @cached_property
    def _toolkit(self) -> Toolkit:
        return Toolkit.of(self.setting.plan)

    def replay_from(self, run: Path) -> None:
        self._logs = {name: _Log(run / name) for name in (ROLLOUTS, HELD_OUT)}

    def world(self, log: str, step: int) -> World:
        if self._logs:
            return Recorded(self._logs[log].episodes(step))
        return Live(self._toolkit, self.recipe.training, self.recipe.runtime.max_concurrent_tools)

    def record(self, episode: Episode) -> Json:
        return episode.record(scores=bool(self.recipe.environment))

    def judge(self, scorer: Scorer) -> Scorer:
        """For one evaluation, whose episodes `judged` then gives."""
        step, self._played = self.setting.step, []

        def played(episode: Episode) -> None:
            line = {"step": step, "row": episode.key[0], "place": episode.row.place, "score": episode.scores[0].value}
            self._played.append(line | {"episode": self.record(episode)})

        return AsAgent(scorer, self.tools, self.rounds, lambda: self.world(HELD_OUT, step), played)

    def judged(self) -> list[Json]:
        lines = (line for own in self.setting.workers.gather(self._played) for line in own)
        return sorted(lines, key=lambda line: line["row"])

    def watch(self, records: list[Json]) -> None:
        """A broken tool looks like a hard task, so the first failure of each kind is told."""
        if "strayed" not in self._told and any("strayed" in record for record in records):
            self._told.add("strayed")
            self.setting.notify(
                "tool_failed",
                "A call jammed or ended the tools' process, and some environments gave other answers when they were "
                "rebuilt. Their episodes are not trained on. To keep them, draw all chance from the seed of reset.",
            )
        for call in answered_calls(records):
            if (failure := call["failure"]) in _ADVICE.keys() - self._told:
                self._told.add(failure)
                self.setting.notify(
                    "tool_failed",
                    f"A call of {call['name']} gave the model {call['result']}. {_ADVICE[failure]} "
                    f"metrics.jsonl counts such calls as tool_failures/{failure}.",
                )


class _Log:
    """It is read once, from the front, and holds one step's episodes."""

    def __init__(self, path: Path) -> None:
        self._steps: Iterator[tuple[int, Iterator[Json]]] = groupby(read_lines(path), lambda line: line["step"])
        self._step: float = 0
        self._episodes: dict[tuple[int, ...], Json] = {}

    def episodes(self, step: int) -> dict[tuple[int, ...], Json]:
        while self._step < step:
            self._step, lines = next(self._steps, (float("inf"), ()))
            self._episodes = {_key(line): line["episode"] for line in lines}
        return self._episodes if self._step == step else {}


def _key(line: Json) -> tuple[int, ...]:
    return (line["row"], line["sample"], line.get("attempt", 0)) if "sample" in line else (line["row"],)
