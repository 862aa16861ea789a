"""A method's spec: all that is asked of it outside its objective. The answers here suit any that trains on rows."""

import math
from abc import ABC, abstractmethod
from copy import copy
from fractions import Fraction
from typing import Any, ClassVar, Literal, Self, TypeVar

from sealrun.data.dataset import Dataset
from sealrun.data.reading import Shape
from sealrun.data.settings import MixedSource, Source
from sealrun.data.shapes import Chat
from sealrun.errors import InputError
from sealrun.plans.pins import ModelPin
from sealrun.plans.plan import Details, Plan
from sealrun.plans.recipe import Recipe, Reward, Stage
from sealrun.storage import Json

S = TypeVar("S", bound=Shape[Any])


class Method(ABC):
    objective: ClassVar[str]
    """Its loss. Code that needs torch is named as "module:name", and imported by whoever runs it."""
    trl_executor: ClassVar[str | None] = None
    """None if the TRL engine cannot run it."""
    inspector: ClassVar[str | None] = None
    """What `sealrun inspect` calls with a plan and a count of examples."""
    measurer: ClassVar[str | None] = None
    """What `sealrun manifest` checks and tokenises rows with. Without one, each run does that at its start."""
    keys: ClassVar[frozenset[str]] = frozenset()
    """A recipe's key that any spec lists is refused by the specs that do not."""
    losses: ClassVar[dict[str, tuple[str, ...]]] = {}
    """Its values of `training.loss_type`, each with the `training` keys that the others may have no use for."""
    conversations: ClassVar[Chat | None] = None
    """The shape of its rows, if they are conversations."""
    shardable: ClassVar[bool] = False
    """Whether it runs under FSDP."""
    usage: ClassVar[str | None] = None
    """What the model card says, if the model is not used as a language model is."""

    def __init__(self, recipe: Recipe, earlier: Plan | None = None) -> None:
        self.recipe, self.earlier = recipe, earlier
        self.reads_a_shard = False
        """Whether `open` gets a part of a dataset, and so must leave out the checks that need all of it."""
        self.label = ""
        """What goes before the names of the files that it opens."""

    @classmethod
    def defaults(cls, training: Json, *, lora: bool) -> Json:
        """The `training` keys whose defaults are not the schema's. `training` is as it was written, and unchecked."""
        return {}

    @classmethod
    def takes_plain_conversations(cls) -> bool:
        """As opposed to other rows, or to conversations whose answers are judged."""
        return bool(cls.conversations and not cls.conversations.has_verdicts)

    def for_source(self, source: MixedSource, label: str) -> Self:
        """The spec that opens one source of a mixture."""
        spec = copy(self)
        spec.recipe, spec.label = self.recipe.model_copy(update={"data": source.over(self.recipe.data)}), label
        return spec

    @property
    def rewards(self) -> list[Reward]:
        return []

    @property
    def scorers(self) -> list[str]:
        """The names of its rewards, and of the evaluation's scorer."""
        scorer = self.recipe.evaluation and self.recipe.evaluation.scorer
        return [reward.name for reward in self.rewards] + ([scorer] if scorer else [])

    @property
    def code(self) -> list[str]:
        """The names of all that it runs. The source of those that are the user's is in the plan's id."""
        return self.scorers

    @property
    def sequences_per_row(self) -> int:
        """How much of the global batch a row takes."""
        return 1

    @property
    def completion_room(self) -> int:
        """The tokens that it samples after a row's prompt, at most. With none, rows bring their own targets."""
        return 0

    @property
    def has_reference(self) -> bool:
        """Whether its loss compares the model with the one that the run began with."""
        return False

    @property
    def holds_second_model(self) -> bool:
        return False

    @property
    def metrics(self) -> list[str]:
        """What an evaluation measures."""
        scored = self.recipe.evaluation and self.recipe.evaluation.scorer
        return ["eval_loss", "eval_score", "eval_unparseable"] if scored else ["eval_loss"]

    @property
    def goal(self) -> tuple[str, Literal["min", "max"]]:
        """What makes a checkpoint the best."""
        return ("eval_score", "max") if "eval_score" in self.metrics else ("eval_loss", "min")

    def check(self, global_batch_size: int) -> None:  # noqa: B027
        """Refuses settings that cannot work together, before any row is read."""

    @abstractmethod
    def open(self, source: Source) -> Dataset[Any]:
        """Reads and checks the rows of a stage."""

    @property
    def row_checks(self) -> list[str]:
        """The settings for which `open` checks each row further. A manifest must have been made with them."""
        return []

    def unfit(self, row: Any) -> str | None:
        """Why `open` or `check_evaluation` would refuse a row that can be read, for a caller that leaves it out."""
        return None

    @abstractmethod
    def open_evaluation(self, source: Source) -> Dataset[Any]:
        """Reads and checks the held-out rows."""

    def for_training(self, shape: S) -> S:
        """A run that began without the switches of whole rows goes on without them."""
        return shape.without_switches() if self.earlier and not self.earlier.row_switches else shape

    def check_evaluation(self, rows: Dataset[Any]) -> None:
        """Refuses held-out rows that cannot be measured."""
        if self.recipe.evaluation and self.recipe.evaluation.scorer:
            raise InputError(f"evaluation.scorer has no use with method {self.recipe.method}. Remove it.")

    def presentations(self, stage: Stage, rows: Dataset[Any], rows_per_update: int, model: ModelPin) -> int:
        """How many rows the stage shows: its epochs (1 by default), or its cap on updates if that is less."""
        limits = [stage.max_steps * rows_per_update] if stage.max_steps else []
        if stage.epochs or not limits:
            limits.append(math.ceil(Fraction(str(stage.epochs or 1)) * len(rows)))
        return min(limits)

    def epoch_lengths(self, rows: Dataset[Any], model: ModelPin) -> list[int] | None:
        """How many presentations make one epoch of each source, if planning can tell."""
        return [len(part) for part in rows.parts]

    def audio_hours(self, rows: Dataset[Any]) -> float | None:
        return None

    def details(self, model: ModelPin) -> Details:
        """Whatever else defines the training."""
        return Details()

    def notes(self, stage: Stage, rows: Dataset[Any], presentations: int) -> list[str]:
        if presentations >= len(rows):
            return []
        return [
            f"{stage.name} shows {presentations:,} of its {len(rows):,} rows, which is less than one epoch. "
            "Train for longer to use them all."
        ]

    def shared_prompts(self, rows: Dataset[Any], evaluation: Dataset[Any]) -> tuple[int, list[str]]:
        return 0, []
