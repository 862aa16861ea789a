"""Generates a completion for each row, greedily, and scores it."""

from sealrun.data.rows import Row
from sealrun.errors import InputError
from sealrun.models.generation import Completion, generate
from sealrun.models.loading import context_length
from sealrun.models.network import Network
from sealrun.models.rendering import Renderer
from sealrun.scoring.scorers import Scorer
from sealrun.storage import Json


def score_rows(
    network: Network, renderer: Renderer, rows: list[Row], scorer: Scorer, max_new_tokens: int
) -> list[Json]:
    """A row's score is None where the scorer leaves it unscored."""
    if not rows:
        return []
    completions = complete(network, renderer, rows, max_new_tokens)
    texts = [renderer.decode(completion.ids) for completion in completions]
    scores = scorer(rows, texts, [completion.ids for completion in completions])
    return [
        {
            "place": row.place,
            "completion": text,
            "score": score.value,
            "unparseable": score.unparseable,
            "finished": completion.finished,
            "completion_tokens": len(completion.ids),
        }
        for row, text, score, completion in zip(rows, texts, scores, completions, strict=True)
    ]


def complete(
    network: Network,
    renderer: Renderer,
    rows: list[Row],
    max_new_tokens: int,
    *,
    temperature: float = 0.0,
    seeds: list[int] | None = None,
) -> list[Completion]:
    """A completion is cut off after `max_new_tokens`, or where the model's context ends."""
    context = context_length(network.model.config)
    prompts = [renderer.prompt(row) for row in rows]
    by_room: dict[int, list[int]] = {}
    for index, (row, prompt) in enumerate(zip(rows, prompts, strict=True)):
        if context is not None and len(prompt) >= context:
            raise InputError(
                f"{row.place}: the prompt is {len(prompt):,} tokens long, and the model's context is {context:,}. "
                "Shorten it."
            )
        room = max_new_tokens if context is None else min(max_new_tokens, context - len(prompt))
        by_room.setdefault(room, []).append(index)
    found: dict[int, Completion] = {}
    for room, indexes in by_room.items():
        batch, batch_seeds = [prompts[index] for index in indexes], seeds and [seeds[index] for index in indexes]
        completions = generate(network, batch, renderer.stop_ids, room, temperature=temperature, seeds=batch_seeds)
        found.update(zip(indexes, completions, strict=True))
    return [found[index] for index in range(len(rows))]
