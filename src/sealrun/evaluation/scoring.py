"""Generates a completion for each row, greedily, and scores it."""

from sealrun.compute.generation import generate
from sealrun.compute.network import Network
from sealrun.data.rows import Row
from sealrun.evaluation.results import RowResult
from sealrun.scoring.scorers import Scorer
from sealrun.tokens.rendering import Renderer


def score_rows(
    network: Network, renderer: Renderer, rows: list[Row], scorer: Scorer, max_new_tokens: int
) -> list[RowResult]:
    """A row's score is None where the scorer leaves it unscored."""
    if not rows:
        return []
    prompts = [renderer.prompt(row) for row in rows]
    completions = generate(network, prompts, renderer.stop_ids, max_new_tokens)
    texts = [renderer.decode(completion.ids) for completion in completions]
    scores = scorer(rows, texts, [completion.ids for completion in completions])
    return [
        RowResult(
            place=row.place,
            completion=text,
            score=score.value,
            unparseable=score.unparseable,
            finished=completion.finished,
            prompt_tokens=len(prompt),
            completion_tokens=len(completion.ids),
        )
        for row, prompt, completion, text, score in zip(rows, prompts, completions, texts, scores, strict=True)
    ]
