"""Generates a completion for each row, greedily, and scores it."""

from dataclasses import dataclass, field
from typing import Any

from transformers import TrainerState

from sealrun.compute.generation import generate
from sealrun.compute.network import Network
from sealrun.data.rows import Row
from sealrun.episodes.agent import AsAgent
from sealrun.episodes.records import Episode
from sealrun.evaluation.results import RowResult
from sealrun.scoring.replies import Reply
from sealrun.scoring.scores import Score, Scorer
from sealrun.storage import Json
from sealrun.tokens.replies import ReplyReader


@dataclass(frozen=True)
class EpisodeResult(RowResult):
    """Its completion is the last turn."""

    episode: Json = field(default_factory=dict)


def score_rows(
    network: Network, reader: ReplyReader, rows: list[Row], scorer: Scorer, max_new_tokens: int, state: TrainerState
) -> list[RowResult]:
    """A row's score is None where the scorer leaves it unscored."""
    if not rows:
        return []
    if isinstance(scorer, AsAgent):
        return list(map(_played, scorer.play(network, reader, rows, max_new_tokens, state)))
    prompts = [reader.renderer.prompt(row) for row in rows]
    completions = generate(network, prompts, reader.renderer.stop_ids, max_new_tokens)
    replies = list(map(reader.read, rows, prompts, (completion.ids for completion in completions)))
    scores = scorer(rows, replies, state)
    return [
        RowResult(**_facts(row, prompt, reply, score), finished=completion.finished)
        for row, prompt, completion, reply, score in zip(rows, prompts, completions, replies, scores, strict=True)
    ]


def _played(episode: Episode) -> RowResult:
    facts = _facts(episode.row, episode.prompt, episode.reply, episode.scores[0])
    return EpisodeResult(**facts, finished=episode.ended != "token_limit", episode=episode.record(scores=False))


def _facts(row: Row, prompt: list[int], reply: Reply, score: Score) -> dict[str, Any]:
    return reply.parts() | {
        "place": row.place,
        "score": score.value,
        "unparseable": score.unparseable,
        "prompt_tokens": len(prompt),
        "completion_tokens": len(reply.ids),
        "logged": score.logged,
        "extra": score.extra,
    }
