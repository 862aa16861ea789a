"""DPO and KTO: the methods whose rows say which answers are better."""

from typing import ClassVar, Literal

from sealrun.data.dataset import Dataset
from sealrun.data.preferences import JUDGED, PAIRED, Preferences
from sealrun.data.rows import Row
from sealrun.data.settings import Source
from sealrun.errors import InputError
from sealrun.plans.methods.base import Method
from sealrun.plans.methods.chat import Sft
from sealrun.storage import Json

_KEYS = Sft.keys | {"training.beta", "training.loss_type"}


class _Preferring(Sft):
    trl_executor = None
    conversations: ClassVar[Preferences]

    @classmethod
    def defaults(cls, training: Json, *, lora: bool) -> Json:
        """At the schema's rate, which suits an adapter, all weights would soon forget how to write."""
        return {"loss_type": next(iter(cls.losses)), "beta": 0.1} | ({} if lora else {"learning_rate": 1e-6})

    @property
    def has_reference(self) -> bool:
        return True

    @property
    def metrics(self) -> list[str]:
        return [*super().metrics, "eval_accuracy"]

    @property
    def goal(self) -> tuple[str, Literal["min", "max"]]:
        return ("eval_score" if "eval_score" in self.metrics else "eval_accuracy", "max")

    def check(self, global_batch_size: int) -> None:
        if not self.recipe.training.beta:
            raise InputError("training.beta is 0, which makes the loss blind to every preference. Try 0.1.")

    def open_evaluation(self, source: Source) -> Dataset[Row]:
        return self._held_out(source, self.conversations.without_switches())


class Dpo(_Preferring):
    objective = "sealrun.training.objectives.preferences:Dpo"
    keys = _KEYS | {"training.label_smoothing", "training.sft_weight", "training.simpo_gamma"}
    losses: ClassVar = {
        "sigmoid": (),
        "ipo": (),
        "robust": ("label_smoothing",),
        "orpo": (),
        "simpo": ("label_smoothing", "simpo_gamma"),
    }
    conversations = PAIRED

    @classmethod
    def defaults(cls, training: Json, *, lora: bool) -> Json:
        """ORPO is an SFT loss with a penalty. SimPO's rewards are means over tokens, and so far smaller than sums."""
        own: dict[str, Json] = {"orpo": {"sft_weight": 1.0}, "simpo": {"beta": 2.0}}
        return super().defaults(training, lora=lora) | own.get(str(training.get("loss_type")), {})

    @property
    def has_reference(self) -> bool:
        return self.recipe.training.loss_type not in ("orpo", "simpo")


class Kto(_Preferring):
    objective = "sealrun.training.objectives.preferences:Kto"
    keys = _KEYS | {"training.desirable_weight", "training.undesirable_weight"}
    losses: ClassVar = {"kto": (), "apo_zero_unpaired": ()}
    conversations = JUDGED

    def check_evaluation(self, rows: Dataset[Row]) -> None:
        """A scorer would take a bad answer for the right one."""
        Method.check_evaluation(self, rows)
