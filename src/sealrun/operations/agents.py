"""`eval --agent` and `inspect`: a recipe's tools, outside of its run."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import Field

from sealrun.data.dataset import Dataset
from sealrun.data.rows import Row
from sealrun.episodes.records import tool_metrics
from sealrun.errors import InputError
from sealrun.evaluation.results import RowResult
from sealrun.operations.saved_models import ARGUMENTS
from sealrun.plans.documents import Overrides, override, parse_override, read_document, validate
from sealrun.plans.inputs import Inputs
from sealrun.plans.methods.grpo import TOOL_KEYS, tool_code
from sealrun.plans.methods.table import spec_of
from sealrun.plans.plan import Plan, read_plan
from sealrun.plans.recipe import Recipe, Reward, RuntimeSettings, TrainingSettings
from sealrun.scoring.rewards import Rewards
from sealrun.scoring.scorers import Scorer, load_scorer
from sealrun.settings import CodeName, Section
from sealrun.storage import Json

if TYPE_CHECKING:
    from sealrun.episodes.toolkit import Toolkit

_OWN_KEYS = {"tools", "environment", "runtime.max_concurrent_tools", *(f"training.{key}" for key in TOOL_KEYS)}


class _Settings(Section):
    tools: Annotated[list[CodeName], Field(min_length=1)] | None = None
    environment: CodeName | None = None
    rewards: list[Reward] = []
    training: TrainingSettings = Field(default_factory=TrainingSettings)
    runtime: RuntimeSettings = Field(default_factory=RuntimeSettings)


class Playing:
    """How `eval` lets a model play. Only what the user names is run: never code that a model's files name."""

    def __init__(self, settings: _Settings, room: int | None, overrides: Json) -> None:
        self._settings = settings
        self.room = room
        """The recipe's limit on an episode's tokens."""
        self.overrides = overrides
        """Those that are left, which say how rows are put to the model."""

    @classmethod
    def asked_for(cls, agent: str | Path | None, overrides: Overrides) -> Self | None:
        """`agent` is a recipe or a run. Overrides of its keys change it, or stand for one."""
        given = dict(overrides) if isinstance(overrides, dict) else dict(map(parse_override, overrides))
        own = {key: given.pop(key) for key in list(given) if key in _OWN_KEYS}
        if agent is None and not own:
            return None
        document, room = {}, None
        if agent is not None:
            path = Path(agent).expanduser()
            recipe = read_plan(path).recipe if path.is_dir() else validate(Recipe, read_document(path), path)
            document = recipe.model_dump(include=set(_Settings.model_fields))
            document["rewards"] = [reward.model_dump() for reward in spec_of(recipe).rewards]
            prompting = recipe.model_dump(include={"data": {"system"}, "chat_template_kwargs": True}, exclude_none=True)
            given = {f"{name}.{key}": value for name, keys in prompting.items() for key, value in keys.items()} | given
            room = recipe.training.max_completion_length
        settings = validate(_Settings, override(document, own), ARGUMENTS)
        if not (settings.tools or settings.environment):
            raise InputError(
                f"{agent or 'The command'} names no tools and no environment, so the model has nothing to call.\n"
                "Give --agent a GRPO recipe or run that has some, or add --set 'tools=[file.py:function]'."
            )
        return cls(settings, room, given)

    @cached_property
    def _toolkit(self) -> "Toolkit":
        from sealrun.episodes.toolkit import Toolkit

        return Toolkit(self._settings.tools or (), self._settings.environment)

    def rewards(self) -> Scorer:
        """What scores an episode where no scorer is named."""
        settings = self._settings
        if not (settings.rewards or self._toolkit.has_reward):
            raise InputError("Nothing scores the episodes. Add --scorer, or give --agent a recipe with rewards.")
        return Rewards([(load_scorer(each.name), each.weight) for each in settings.rewards], settings.environment)

    def prepared(self, rows: Dataset[Row], scorer: Scorer) -> tuple[Dataset[Row], Scorer]:
        from sealrun.episodes.agent import AsAgent
        from sealrun.episodes.rows import as_tasks
        from sealrun.episodes.worlds import Live

        toolkit, limits, at_once = self._toolkit, self._settings.training, self._settings.runtime.max_concurrent_tools
        rounds = limits.max_tool_calling_iterations
        agent = AsAgent(scorer, toolkit.schemas, rounds, lambda: Live(toolkit, limits, at_once))
        return as_tasks(rows, toolkit.schemas), agent


def tool_figures(results: Sequence[RowResult]) -> Json:
    metrics = tool_metrics([episode for result in results if (episode := getattr(result, "episode", None))])
    return {"tools": {name.partition("/")[2]: value for name, value in metrics.items()}} if metrics else {}


def unanswered_calls(rows: Dataset[Row], results: Sequence[RowResult], scorer: Scorer | None) -> list[str]:
    """A note, if an agent seems to have been scored on its first turn alone: it made calls where none was expected."""
    calling = (row for row, result in zip(rows, results, strict=True) if result.tool_calls and row.tools)
    if not (scorer and any(not row.target and scorer.expected_calls(row) is None for row in calling)):
        return []
    return ["The model called tools, and none was run. To score whole episodes, add --agent with its recipe or run."]


def as_trained(plan: Plan, inputs: Inputs) -> Inputs:
    """With the schemas of the plan's tools, if it has any. That loads their files."""
    from sealrun.episodes.rows import with_tasks
    from sealrun.episodes.toolkit import Toolkit

    return with_tasks(inputs, Toolkit.of(plan).schemas) if tool_code(plan.recipe) else inputs
