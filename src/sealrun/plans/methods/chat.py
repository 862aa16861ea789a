"""SFT and GRPO: the methods whose rows are conversations."""

import re

from sealrun.data.dataset import Dataset, open_dataset
from sealrun.data.overlap import shared_prompts
from sealrun.data.problems import check_rows
from sealrun.data.rows import Row
from sealrun.data.settings import Source
from sealrun.data.shapes import PROMPTS, TARGETS
from sealrun.errors import InputError
from sealrun.plans.methods.base import Method
from sealrun.scoring.scorers import code_hash, load_scorer

_EMPTY_THOUGHT = re.compile(r"\A\s*<think>\s*</think>")


class Sft(Method):
    def open(self, source: Source) -> Dataset[Row]:
        rows = open_dataset(source, self.recipe.data, TARGETS)
        if self.recipe.chat_template_kwargs.enable_thinking is False:
            check_rows(rows, _thought)
        return rows

    def open_evaluation(self, source: Source) -> Dataset[Row]:
        scored = self.recipe.evaluation and self.recipe.evaluation.scorer
        # Repeats cannot skew the training from here, so they are no reason to refuse.
        duplicates = "drop" if self.recipe.data.duplicates == "drop" else "keep"
        settings = self.recipe.data.model_copy(update={"duplicates": duplicates})
        return open_dataset(source, settings, PROMPTS if scored or self.recipe.method == "grpo" else TARGETS)

    def check_evaluation(self, rows: Dataset[Row]) -> None:
        if self.recipe.evaluation and self.recipe.evaluation.scorer:
            _check_scorable(rows, self.recipe.evaluation.scorer)

    def shared_prompts(self, rows: Dataset[Row], evaluation: Dataset[Row]) -> tuple[int, list[str]]:
        return shared_prompts(rows, evaluation)


class Grpo(Sft):
    def open(self, source: Source) -> Dataset[Row]:
        rows = open_dataset(source, self.recipe.data, PROMPTS)
        for reward in self.recipe.weighted_rewards:
            _check_scorable(rows, reward.name)
        return rows

    def check_evaluation(self, rows: Dataset[Row]) -> None:
        scorer = self.recipe.evaluation and self.recipe.evaluation.scorer
        for name in [scorer] if scorer else [reward.name for reward in self.recipe.weighted_rewards]:
            _check_scorable(rows, name)

    def rows_per_update(self, global_batch_size: int) -> int:
        generations = self.recipe.training.num_generations
        if global_batch_size % generations:
            raise InputError(
                f"training.num_generations is {generations}, which does not divide the global batch of "
                f"{global_batch_size} completions.\nSet training.global_batch_size to a multiple of {generations}."
            )
        return global_batch_size // generations


def _check_scorable(rows: Dataset[Row], scorer: str) -> None:
    if code_hash(scorer) is None:  # planning never runs the user's code, which may import torch
        load_scorer(scorer).require_scorable(rows)


def _thought(row: Row) -> str | None:
    for place in row.trained:
        message = row.messages[place]
        rest = _EMPTY_THOUGHT.sub("", message["content"])
        if re.search(r"</?think\b", rest) or str(message.get("reasoning_content") or "").strip():
            return (
                "the target holds a <think> block that is not empty or is malformed, and "
                "chat_template_kwargs.enable_thinking is false. Remove the block, or turn thinking on."
            )
    return None
