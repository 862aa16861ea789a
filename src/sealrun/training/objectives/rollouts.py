"""The rollouts of a GRPO update: sampled and scored share by share, then compared within their groups."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from sealrun.compute.generation import Completion, generate
from sealrun.compute.network import Network
from sealrun.episodes.agent import episode_seed
from sealrun.episodes.playing import Player, Turns, TurnSampler
from sealrun.episodes.records import Episode, sampled_places
from sealrun.errors import SealrunError
from sealrun.runs.interfaces import Diverged, NotBegun
from sealrun.runs.layout import ROLLOUTS
from sealrun.scoring.rewards import Rewards
from sealrun.scoring.scores import Score
from sealrun.storage import Json, derive_seed
from sealrun.training.executor import each
from sealrun.training.objectives.agency import Agency
from sealrun.training.objectives.conversations import Conversations
from sealrun.training.prefills import Prefills

Sampler = Callable[[list[list[int]], list[int]], list[Completion]]
"""Takes prompts, and a seed for each."""
Key = tuple[int, int]
"""A row, and a sample of it."""
_OPTIONAL = {"extra", "episode", "attempt", "discarded"}


@dataclass
class Rollout:
    row: int
    sample: int
    """Counted over all of the row's rollouts in the update, since two epochs can meet in one."""
    completion: str
    completion_ids: list[int]
    finished: bool
    reward: float | None
    rewards: list[float | None]
    advantage: float = 0.0
    place: str = ""
    extra: Json = field(default_factory=dict)
    attempt: int = 0
    discarded: bool = False
    """Its group had no signal, and was drawn again."""
    episode: Json = field(default_factory=dict)
    logged: dict[str, float] = field(default_factory=dict)
    prompt: list[int] = field(default_factory=list)

    @property
    def sampled(self) -> Sequence[int]:
        """The places in `completion_ids` that the model chose. The others are tools' results."""
        return sampled_places(self.episode) if self.episode else range(len(self.completion_ids))

    def line(self) -> Json:
        fields = vars(self).items()
        return {
            key: value for key, value in fields if key not in ("logged", "prompt") and (value or key not in _OPTIONAL)
        }


class Rollouts:
    def __init__(self, rows: Conversations, network: Network, rewards: Rewards, agency: Agency | None) -> None:
        self._rows, self._network, self._rewards, self._agency = rows, network, rewards, agency
        self._setting, self._training = rows.setting, rows.setting.plan.recipe.training
        self._player = agency and Player(rows.reader, agency.tools, agency.rounds, rows.limit)
        self.sampler: Sampler = self._sample
        self.turn_sampler: Callable[[], TurnSampler] = self._turns
        self.prefills = Prefills(network)

    def of_update(self, step: int, stage: int, rows: list[int]) -> tuple[list[list[Rollout]], list[Rollout]]:
        """The groups to train on, with their advantages, and every rollout that was drawn for them."""
        size, self.prefills = self._training.num_generations, Prefills(self._network)
        prompts = {row: sequence.ids for row in rows for sequence in self._rows.stages[stage][row]}
        rows = [row for row in rows if row in prompts]
        keys = [[(row, rows[:n].count(row) * size + k) for k in range(size)] for n, row in enumerate(rows)]
        groups: list[list[Rollout]] = [[] for _ in keys]
        drawn: list[Rollout] = []
        for attempt in range(self._training.max_resamples + 1):
            wanted = [number for number, group in enumerate(groups) if not _differ([each.reward for each in group])]
            if attempt and not wanted:
                break
            draw = partial(self._play if self._agency else self._complete, step, stage, attempt, prompts)
            drawn += (made := self._shared_out([key for number in wanted for key in keys[number]], draw))
            for place, number in enumerate(wanted):
                for rollout in groups[number]:
                    rollout.discarded = True
                groups[number] = made[place * size : (place + 1) * size]
            if attempt:  # which prompts a worker still holds would now depend on the count of workers
                self.prefills = Prefills(self._network)
        found = advantages([[each.reward for each in group] for group in groups], self._training.scale_rewards)
        for group, own in zip(groups, found, strict=True):
            for rollout, advantage in zip(group, own, strict=True):
                rollout.advantage = advantage
        return groups, drawn

    def _shared_out(self, keys: list[Key], draw: Callable[[Sequence[Key]], list[Rollout]]) -> list[Rollout]:
        try:
            return each(self._setting.workers, keys, draw)
        except Diverged:
            raise
        except SealrunError as error:
            raise NotBegun(str(error)) from error

    def _complete(
        self, step: int, stage: int, attempt: int, prompts: dict[int, list[int]], share: Sequence[Key]
    ) -> list[Rollout]:
        asked, shown = [self._setting.inputs.stages[stage][row] for row, _ in share], [prompts[row] for row, _ in share]
        completions = self.sampler(shown, [self._draws(step, key, attempt) for key in share])
        replies = list(map(self._rows.reader.read, asked, shown, (made.ids for made in completions)))
        scores = self._rewards.each(asked, replies, self._rows.trainer_state(step - 1))
        return [
            self._rollout(key, reply.written, made, own, place=row.place, attempt=attempt, prompt=prompts[key[0]])
            for key, row, reply, made, own in zip(share, asked, replies, completions, scores, strict=True)
        ]

    def _play(self, step: int, stage: int, attempt: int, _: object, share: Sequence[Key]) -> list[Rollout]:
        def judge(played: list[Episode]) -> list[list[Score]]:
            state = self._rows.trainer_state(step - 1)
            return self._rewards.each([each.row for each in played], [each.reply for each in played], state)

        def episode(row: int, sample: int) -> Episode:
            seed = episode_seed(self._setting.plan.recipe.seed, step, row, sample // size, attempt)
            return Episode(rows[row], (row, sample, attempt), seed, self._draws(step, (row, sample), attempt))

        assert self._agency and self._player
        rows, size = self._setting.inputs.stages[stage], self._training.num_generations
        episodes, world = [episode(*key) for key in share], self._agency.world(ROLLOUTS, step)
        self._player.play(episodes, self._training.max_completion_length, self.turn_sampler(), world, judge)
        rollouts = []
        for key, played in zip(share, episodes, strict=True):
            made, record = Completion(played.ids, played.ended != "token_limit"), self._agency.record(played)
            about: Json = {"place": played.row.place, "attempt": attempt, "prompt": played.prompt, "episode": record}
            scores = [Score(None) for _ in played.scores] if played.strayed else played.scores
            rollouts.append(self._rollout(key, played.reply.written, made, scores, **about))
        return rollouts

    def _rollout(self, key: Key, text: str, made: Completion, scores: list[Score], **about: Any) -> Rollout:
        total, values = self._rewards.total(scores), [score.value for score in scores]
        about |= {"extra": total.extra, "logged": total.logged}
        return Rollout(*key, text, made.ids, made.finished, total.value, values, **about)

    def _draws(self, step: int, key: Key, attempt: int) -> int:
        return derive_seed(self._setting.plan.recipe.seed, "rollout", step, *key, *filter(None, [attempt]))

    def _sample(self, prompts: list[list[int]], seeds: list[int]) -> list[Completion]:
        trunk, stops = self.prefills.for_sampling(prompts), self._rows.source.stop_ids
        room, temperature = self._training.max_completion_length, self._training.temperature
        return generate(self._network, prompts, stops, room, temperature=temperature, seeds=seeds, trunk=trunk)

    def _turns(self) -> TurnSampler:
        return Turns(self._network, self._rows.source.stop_ids, self._training.temperature, self.prefills.for_sampling)


def advantages(groups: list[list[float | None]], scale: str) -> list[list[float]]:
    """An unscored completion has none, and is no part of a baseline or a spread."""
    scored = [[reward for reward in group if reward is not None] for group in groups]
    batch = [reward for own in scored for reward in own]
    of_batch = statistics.stdev(batch) + 1e-4 if scale == "batch" and len(batch) > 1 else 1.0

    def within(group: list[float | None], own: list[float]) -> list[float]:
        if not _differ(group):
            return [0.0] * len(group)
        mean, spread = statistics.fmean(own), statistics.stdev(own) + 1e-4 if scale == "group" else of_batch
        return [0.0 if reward is None else (reward - mean) / spread for reward in group]

    return list(map(within, groups, scored))


def _differ(rewards: list[float | None]) -> bool:
    return len(set(rewards) - {None}) > 1
