"""A scorer that lets the model play an episode for each row, greedily, and scores that."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from sealrun.compute.network import Network
from sealrun.data.rows import Row
from sealrun.episodes.playing import Player, Turns
from sealrun.episodes.records import Episode
from sealrun.episodes.rows import Task
from sealrun.episodes.worlds import World
from sealrun.models.loading import context_length
from sealrun.scoring.replies import Reply
from sealrun.scoring.scores import Score, Scorer
from sealrun.storage import Json, derive_seed
from sealrun.tokens.replies import ReplyReader


@dataclass
class AsAgent(Scorer):
    scorer: Scorer
    tools: list[Json]
    rounds: int
    world: Callable[[], World]
    played: Callable[[Episode], None] = lambda _: None
    name: str = field(init=False)

    def __post_init__(self) -> None:
        self.name = self.scorer.name

    def __call__(self, rows: list[Row], replies: list[Reply], trainer_state: Any) -> list[Score]:
        return self.scorer(rows, replies, trainer_state)

    def play(self, network: Network, reader: ReplyReader, rows: list[Row], room: int, state: Any) -> list[Episode]:
        """A row's seed follows from its number alone, so every model and every step meets the same tasks."""

        def judge(played: list[Episode]) -> list[list[Score]]:
            return [[score] for score in self([each.row for each in played], [each.reply for each in played], state)]

        numbers = [row.number for row in rows if isinstance(row, Task)]
        episodes = [Episode(row, (n,), episode_seed("held out", n)) for row, n in zip(rows, numbers, strict=True)]
        player = Player(reader, self.tools, self.rounds, context_length(network.causal_lm.config))
        player.play(episodes, room, Turns(network, reader.renderer.stop_ids), self.world(), judge)
        for episode in episodes:
            self.played(episode)
        return episodes


def episode_seed(*key: int | str) -> int:
    """It has 32 bits, which is all that NumPy's older generators take."""
    return derive_seed("episode", *key) % 2**32
