"""SFT, on which the other methods whose rows are conversations build."""

from typing import ClassVar

from sealrun.data.dataset import Dataset, open_source, require_mapped
from sealrun.data.overlap import shared_prompts
from sealrun.data.problems import check_rows
from sealrun.data.rows import Row
from sealrun.data.settings import DataSettings, Source
from sealrun.data.shapes import PROMPTS, TARGETS, TRAINING, Chat
from sealrun.errors import InputError
from sealrun.plans.methods.base import Method
from sealrun.plans.templates import unwanted_thought
from sealrun.scoring.scorers import code_hash, load_scorer
from sealrun.usercode import UserFunction


class Sft(Method):
    objective = "sealrun.training.objectives.sft:Sft"
    trl_executor: ClassVar[str | None] = "sealrun.integrations.sft:SftOnTrl"
    inspector = "sealrun.operations.inspection:inspect_conversations"
    measurer = "sealrun.tokens.measuring:Conversations"
    keys = frozenset(
        {"data.tools", "data.system", "data.plain_text", "chat_template_kwargs", "training.router_aux_loss_coef"}
    )
    conversations: ClassVar[Chat] = TRAINING
    shardable = True

    @property
    def row_checks(self) -> list[str]:
        thinks = self.recipe.chat_template_kwargs.enable_thinking is not False
        return [] if thinks else ["chat_template_kwargs.enable_thinking: false"]

    def open(self, source: Source) -> Dataset[Row]:
        rows = self._rows(source, self.recipe.data, self.for_training(self.conversations))
        if self.recipe.chat_template_kwargs.enable_thinking is False and not rows.is_checked:
            check_rows(rows, _thought)
        return rows

    def unfit(self, row: Row) -> str | None:
        checks = [load_scorer(name).check for name in self.scorers if UserFunction.parse(name) is None]
        if self.conversations.needs_target and self.recipe.chat_template_kwargs.enable_thinking is False:
            checks.append(_thought)
        return next(filter(None, (check(row) for check in checks)), None)

    def open_evaluation(self, source: Source) -> Dataset[Row]:
        return self._held_out(source, PROMPTS if "eval_score" in self.metrics else TARGETS)

    def _held_out(self, source: Source, shape: Chat) -> Dataset[Row]:
        # Repeats cannot skew the training from here, so they are no reason to refuse.
        duplicates = "drop" if self.recipe.data.duplicates == "drop" else "keep"
        settings = self.recipe.data.model_copy(update={"duplicates": duplicates})
        return self._rows(source, settings, shape)

    def check_evaluation(self, rows: Dataset[Row]) -> None:
        scorer = self.recipe.evaluation and self.recipe.evaluation.scorer
        for name in [scorer] if scorer else [reward.name for reward in self.rewards]:
            check_scorable(rows, name)

    def shared_prompts(self, rows: Dataset[Row], evaluation: Dataset[Row]) -> tuple[int, list[str]]:
        return shared_prompts(rows, evaluation)

    def _rows(self, source: Source, settings: DataSettings, shape: Chat) -> Dataset[Row]:
        rows = open_source(source, settings, shape, self.label)
        return rows.read_by_user() if any(map(UserFunction.parse, self.code)) else rows


def _thought(row: Row) -> str | None:
    return None if row.template_kwargs.get("enable_thinking") else unwanted_thought(row)


def check_scorable(rows: Dataset[Row], scorer: str, *, whole: bool = True) -> None:
    if code_hash(scorer) is None:  # planning never runs the user's code, which may import torch
        try:
            judge = load_scorer(scorer)
            judge.require_scorable(rows) if whole else check_rows(rows, judge.check)
        except InputError:
            require_mapped([rows], "solution")  # a misspelt reference explains it best
            raise
