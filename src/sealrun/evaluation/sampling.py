"""Samples several answers to each prompt, scores them, and writes each as a turn that can be trained on."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from transformers import TrainerState

from sealrun.compute.generation import generate
from sealrun.data.preferences import JUDGED
from sealrun.data.records import RowError
from sealrun.data.rows import Row
from sealrun.data.shapes import to_row
from sealrun.errors import InputError
from sealrun.evaluation.candidate import Candidate
from sealrun.scoring.replies import Reply
from sealrun.scoring.scorers import Scorer
from sealrun.storage import Json


class Sample(NamedTuple):
    score: float | None
    finished: bool
    turn: Json | None
    """None if no row could hold it, as when it is blank or has the mark of another turn in it."""


def sample(
    candidate: Candidate, rows: list[Row], scorer: Scorer, seeds: list[int], max_new_tokens: int, temperature: float
) -> list[Sample]:
    """One for each row. Rows that are the same share their prompt's work."""
    renderer = candidate.renderer
    prompts = [renderer.prompt(row) for row in rows]
    made = generate(candidate.network, prompts, renderer.stop_ids, max_new_tokens, temperature=temperature, seeds=seeds)
    replies = list(map(candidate.reader.read, rows, prompts, (completion.ids for completion in made)))
    scores = scorer(rows, replies, TrainerState(global_step=1, max_steps=1, epoch=1, num_train_epochs=1))
    return [
        Sample(score.value, completion.finished, _as_turn(candidate, row, reply))
        for row, completion, reply, score in zip(rows, made, replies, scores, strict=True)
    ]


def _as_turn(candidate: Candidate, row: Row, reply: Reply) -> Json | None:
    """As calls, if the template writes those just as the model did. Otherwise as text."""
    calls = [{"role": "assistant", "content": "", "tool_calls": reply.calls}] if reply.calls else []
    found = None
    for written in [*calls, {"role": "assistant", "content": reply.unframed}]:
        with suppress(RowError, InputError):
            record = {"prompt": "?", "completion": [written], "label": False}
            turn = to_row(record, shape=JUDGED).messages[-1]
            whole = replace(row, messages=[*row.prompt, turn], trained=(len(row.prompt),))
            [(ids, trained)] = candidate.renderer.sequences(whole)
            found = turn
            if ids[trained[0] :] == reply.ids:
                break
    return found
