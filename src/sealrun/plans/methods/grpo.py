"""GRPO, for a model that answers at once and for one that calls tools on the way."""

from collections import Counter
from typing import ClassVar

from sealrun.data.dataset import Dataset
from sealrun.data.rows import Row
from sealrun.data.settings import Source
from sealrun.data.shapes import PROMPTS
from sealrun.errors import InputError
from sealrun.plans.methods.chat import Sft, check_scorable
from sealrun.plans.recipe import DEFAULT_REWARDS, Recipe, Reward
from sealrun.usercode import UserFunction

TOOL_KEYS = ("max_tool_calling_iterations", "tool_timeout_seconds", "max_tool_result_characters")


class Grpo(Sft):
    objective = "sealrun.training.objectives.grpo:Grpo"
    trl_executor = "sealrun.integrations.grpo:GrpoOnTrl"
    keys = Sft.keys | {
        "rewards",
        "training.num_generations",
        "training.max_completion_length",
        "training.temperature",
        "training.beta",
        "training.loss_type",
        "training.mask_truncated_completions",
        "training.top_p",
        "training.top_k",
        "training.min_p",
        "training.use_bias_correction_kl",
        "training.scale_rewards",
        "training.max_resamples",
        "tools",
        "environment",
        "runtime.max_concurrent_tools",
        *(f"training.{key}" for key in TOOL_KEYS),
    }
    losses: ClassVar = dict.fromkeys(["dapo", "grpo", "dr_grpo"], ())
    conversations = PROMPTS
    shardable = False

    @property
    def rewards(self) -> list[Reward]:
        """An environment may bring the only reward."""
        return self.recipe.rewards or ([] if self.recipe.environment else DEFAULT_REWARDS)

    @property
    def code(self) -> list[str]:
        return [*self.scorers, *tool_code(self.recipe)]

    @property
    def sequences_per_row(self) -> int:
        return self.recipe.training.num_generations

    @property
    def completion_room(self) -> int:
        return self.recipe.training.max_completion_length

    @property
    def holds_second_model(self) -> bool:
        return self.recipe.training.beta > 0 and not self.recipe.lora

    @property
    def metrics(self) -> list[str]:
        return ["eval_score", "eval_unparseable"]

    @property
    def row_checks(self) -> list[str]:
        return [f"rewards: {reward.name}" for reward in self.rewards if UserFunction.parse(reward.name) is None]

    def open(self, source: Source) -> Dataset[Row]:
        rows = self._rows(source, self.recipe.data, PROMPTS)
        for reward in [] if rows.is_checked else self.rewards:
            check_scorable(rows, reward.name, whole=not self.reads_a_shard)
        return rows

    def check(self, global_batch_size: int) -> None:
        _check_tools(self.recipe)
        generations = self.recipe.training.num_generations
        if global_batch_size % generations:
            raise InputError(
                f"training.num_generations is {generations}, which does not divide the global batch of "
                f"{global_batch_size} completions.\nSet training.global_batch_size to a multiple of {generations}."
            )


def tool_code(recipe: Recipe) -> list[str]:
    """The names of its tools, and of its environment."""
    return [*(recipe.tools or ()), *filter(None, [recipe.environment])]


def _check_tools(recipe: Recipe) -> None:
    names = Counter(UserFunction.named(name).name for name in tool_code(recipe))
    if repeated := [name for name, count in names.items() if count > 1]:
        raise InputError(f'tools: two have the name "{repeated[0]}", and a model calls a tool by its name. Rename one.')
    if names and any(data.tools for data in (recipe.data, *recipe.mixed_sources.values())):
        raise InputError(
            "data.tools lists tools for the model to see, and tools or environment gives those that it can call.\n"
            "Remove data.tools: the schemas come from the functions."
        )
    if not names and (given := recipe.training.model_dump(include=set(TOOL_KEYS), exclude_defaults=True)):
        raise InputError(
            f"training.{next(iter(given))} has no effect, since the model has no tool to call.\n"
            "Add tools, as a list of file.py:function, or remove the key."
        )
