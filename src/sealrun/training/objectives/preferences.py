"""DPO and KTO. Each loss is a mean over the whole update, so passes and workers do not change it."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable
from collections.abc import Sequence as Items
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from sealrun.compute.answers import answer_logprobs, as_group, length, summed
from sealrun.compute.passes import Group
from sealrun.data.order import shuffled
from sealrun.errors import InputError
from sealrun.evaluation.ranking import told_apart
from sealrun.models.transfer import send
from sealrun.plans.methods.table import spec_of
from sealrun.plans.recipe import TrainingSettings
from sealrun.storage import Json
from sealrun.tokens.sequences import Answer, Sequence
from sealrun.training.executor import Outcome, Sums, Work, each, measure
from sealrun.training.language import LanguageModel
from sealrun.training.objective import Objective, Setting
from sealrun.training.objectives.conversations import Conversations
from sealrun.training.references import KeptReference, Reference

T = TypeVar("T")
_AT_ONCE = 256
_EQUAL = "a cut or the template leaves both answers with the same tokens"
Terms = dict[str, Tensor | float]


class Judged(NamedTuple):
    """A row."""

    answers: list[Answer]
    good: list[bool]
    reference: list[float]
    """The reference's log-probability of each answer, or 0 where the loss has no reference."""


class Side(NamedTuple):
    """Some answers, as [answers]."""

    logprob: Tensor
    reference: Tensor
    length: Tensor
    good: Tensor

    @property
    def gain(self) -> Tensor:
        return self.logprob - self.reference

    @property
    def mean_gain(self) -> Tensor:
        return self.gain / self.length


class Preferring(Objective):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self.training = self.plan.recipe.training
        self.rows = rows = Conversations(setting)
        self.orders = rows.orders
        self.parts = [*rows.stages, *([] if self.inputs.evaluation is None else [rows.held_out])]
        for part, tokens in enumerate(self.parts if setting.earlier is None else ()):
            if not any(self.answers(part, row) for row in range(len(tokens))):
                raise InputError(
                    f"{self.inputs.all[part][0].place}: {_EQUAL}, and no other row of that set is left.\n"
                    "Raise training.max_length, or see with `sealrun inspect` what the template shows."
                )
        self.model = LanguageModel(setting, rows.source, rows.demand, generates=bool(rows.scorer))
        self.module = self.network = self.model.network
        self.reference: Reference | None = None
        if spec_of(self.plan.recipe).has_reference:
            own = (setting, self.network, self.scored)
            self.reference = Reference(*own) if self.plan.recipe.lora else KeptReference(*own, self.orders)
        self._held_out_reference: dict[tuple[int, ...], list[list[float]]] = {}

    def answers(self, part: int, row: int) -> list[Answer]:
        """None for a row that was dropped, or that says nothing."""
        return told_apart(self.parts[part][row])

    def scored(self, part: int, row: int) -> list[Answer]:
        """All that the reference is asked about a row: first its answers."""
        return self.answers(part, row)

    def prepare(self, step: int, stage: int, rows: list[int]) -> Work:
        logs = self.reference.logs(step) if self.reference else {}
        work = self.work(stage, rows, self._reference(stage, rows))
        if len(work.items) < len(rows):
            self._count_equal(stage, rows)
        # The model's own dropout would add noise that the reference lacks. An adapter's was asked for.
        for name, module in self.network.eval().named_modules():
            if name.endswith(".lora_dropout"):
                module.train()
        logged = replace(work, outcome=lambda sums: replace(work.outcome(sums), logs=logs, seals=bool(logs)))
        return self.model.balanced(logged, sum(len(answer) for row in work.items for answer in row.answers))

    def evaluate(self) -> dict[str, float]:
        rows, evaluation, part = self.rows, self.plan.recipe.evaluation, len(self.parts) - 1
        assert evaluation is not None
        if (kept := tuple(rows.kept)) not in self._held_out_reference:
            self._held_out_reference[kept] = [row for some in _chunks(kept) for row in self._reference(part, some)]
        if not (work := self.work(part, list(kept), self._held_out_reference[kept])).items:
            raise InputError("No held-out pair has two different answers after the cut. Raise training.max_length.")
        outcome = work.outcome(measure(self.workers, work))
        metrics = {f"eval_{name}": value for name, value in ({"loss": outcome.loss} | outcome.metrics).items()}
        if rows.scorer:
            metrics |= rows.score(self.network, rows.scorer, evaluation.max_new_tokens)
        return metrics | rows.held_out_counts() | {"eval_rows": len(work.items)}

    def export(self, folder: Path, weights_sha256: str) -> None:
        self.model.export(folder, weights_sha256)

    def summary(self) -> Json:
        if self.reference:
            self.reference.tidy()
        return self.rows.summary(self.network)

    @abstractmethod
    def work(self, part: int, rows: list[int], reference: list[list[float]]) -> Work:
        """`reference` has, for each row, a number for each of `scored`."""

    def _count_equal(self, stage: int, rows: list[int]) -> None:
        for row in (row for row in rows if self.parts[stage][row] and not self.answers(stage, row)):
            if "equal_pairs" not in self.totals:
                place = self.inputs.stages[stage][row].place
                self.setting.notify("equal_pair", f"{place}: {_EQUAL}. Such pairs are left out.")
            self.totals["equal_pairs"] = self.totals.get("equal_pairs", 0) + 1

    def _reference(self, part: int, rows: Items[int]) -> list[list[float]]:
        return self.reference.logprobs(part, rows) if self.reference else [[0.0, 0.0] for _ in rows]

    def _work(self, rows: list[Judged], loss: Callable[[Side], Terms], metrics: Callable[[Sums], Json]) -> Work:
        def terms(groups: list[Group], logprobs: Tensor) -> Terms:
            held: list[Judged] = [group.facts for group in groups]
            facts = [
                each for row in held for each in zip(row.reference, map(length, row.answers), row.good, strict=True)
            ]
            sums = summed(logprobs, [size for _, size, _ in facts])
            tokens = sum(len(ids) for group in groups for ids, _ in group.sequences)
            return loss(Side(sums, *send(np.array(facts, np.float64).T.copy(), sums.device))) | {"tokens": tokens}

        def outcome(sums: Sums) -> Outcome:
            return Outcome(sums["loss"], int(sums["tokens"]), metrics(sums) if rows else {})

        return Work(
            rows, lambda share: [as_group(row.answers, row) for row in share], self.network.passes, terms, outcome
        )


def _smoothed(margin: Tensor, doubt: float) -> Tensor:
    return -(1 - doubt) * logsigmoid(margin) - doubt * logsigmoid(-margin)


def _sigmoid(chosen: Side, rejected: Side, training: TrainingSettings) -> Tensor:
    """With label smoothing, it is the robust loss: unbiased if that share of the pairs is the wrong way round."""
    margin, doubt = training.beta * (chosen.gain - rejected.gain), training.label_smoothing
    return (doubt * logsigmoid(-margin) - (1 - doubt) * logsigmoid(margin)) / (1 - 2 * doubt)


def _ipo(chosen: Side, rejected: Side, training: TrainingSettings) -> Tensor:
    return (chosen.mean_gain - rejected.mean_gain - 1 / (2 * training.beta)) ** 2


def _orpo(chosen: Side, rejected: Side, training: TrainingSettings) -> Tensor:
    def log_odds(mean: Tensor) -> Tensor:
        return mean - (-mean.clamp(max=-1e-9).expm1()).log()  # an answer that is certain has no finite odds

    return -training.beta * logsigmoid(log_odds(chosen.mean_gain) - log_odds(rejected.mean_gain))


def _simpo(chosen: Side, rejected: Side, training: TrainingSettings) -> Tensor:
    margin = training.beta * (chosen.mean_gain - rejected.mean_gain) - training.simpo_gamma
    return _smoothed(margin, training.label_smoothing)


PAIR_LOSSES = {"sigmoid": _sigmoid, "robust": _sigmoid, "ipo": _ipo, "orpo": _orpo, "simpo": _simpo}


class Dpo(Preferring):
    def answers(self, part: int, row: int) -> list[Answer]:
        answers = super().answers(part, row)
        return answers if len(answers) == 2 else []

    def work(self, part: int, rows: list[int], reference: list[list[float]]) -> Work:
        found = zip(map(partial(self.answers, part), rows), reference, strict=True)
        pairs = [Judged(answers, [True, False], numbers) for answers, numbers in found if answers]
        targets, training = sum(length(pair.answers[0]) for pair in pairs), self.training

        def loss(both: Side) -> Terms:
            chosen, rejected = (Side(*(values[first::2] for values in both)) for first in (0, 1))
            sft_loss = -chosen.logprob.sum() / targets
            own = PAIR_LOSSES[training.loss_type](chosen, rejected, training).sum() / len(pairs)
            rewards = training.beta * (both.gain if self.reference else both.mean_gain)
            return _side_sums(both, rewards) | {
                "loss": own + training.sft_weight * sft_loss,
                "sft_loss": sft_loss,
                "right": (rewards[::2] > rewards[1::2]).sum(),
            }

        def metrics(sums: Sums) -> Json:
            sft_loss = {"sft_loss": sums["sft_loss"]} if training.sft_weight else {}
            return _side_means(sums, pairs, sums["right"] / len(pairs)) | sft_loss

        return self._work(pairs, loss, metrics)


class Kto(Preferring):
    def scored(self, part: int, row: int) -> list[Answer]:
        """For the baseline, each prompt also gets the answers of another row: always the same one."""
        own, size = self.answers(part, row), len(self.parts[part])
        if not own or self.training.loss_type != "kto":
            return own
        partner = (row + 1 + shuffled(row, size, 0, "kto") % max(size - 1, 1)) % size
        prompt, others = own[0][0].ids[: own[0][0].trained[0]], self.answers(part, partner)
        borrowed = [[answer[-1].ids[place] for place in answer[-1].trained] for answer in others]
        made = (Sequence(prompt + ids, list(range(len(prompt), len(prompt) + len(ids)))) for ids in borrowed)
        return own + [[sequence.cut(self.rows.limit or math.inf)] for sequence in made]

    def work(self, part: int, rows: list[int], reference: list[list[float]]) -> Work:
        judged: list[Judged] = []
        mismatched: list[tuple[list[Answer], list[float]]] = []
        for row, numbers in zip(rows, reference, strict=True):
            if own := self.answers(part, row):
                good = [bool(answer.good) for answer in self.inputs.all[part][row].answers][: len(own)]
                judged.append(Judged(own, good, numbers[: len(own)]))
                mismatched.append((self.scored(part, row)[len(own) :], numbers[len(own) :]))
        count, training, baseline = sum(len(row.answers) for row in judged), self.training, self._baseline(mismatched)

        def loss(answers: Side) -> Terms:
            sign = 2 * answers.good - 1
            weights = answers.good * training.desirable_weight + (1 - answers.good) * training.undesirable_weight
            own = weights * torch.sigmoid(-sign * training.beta * (answers.gain - baseline))
            right = (sign * answers.gain > 0).sum()
            return _side_sums(answers, training.beta * answers.gain) | {"loss": own.sum() / count, "right": right}

        def metrics(sums: Sums) -> Json:
            kl = {"kl": baseline} if training.loss_type == "kto" else {}
            return _side_means(sums, judged, sums["right"] / count) | kl

        return self._work(judged, loss, metrics)

    def _baseline(self, rows: list[tuple[list[Answer], list[float]]]) -> float:
        """z: how much likelier the model has made answers to other prompts, over all of `rows`, and at least 0."""
        if not (reference := [number for _, numbers in rows for number in numbers]):
            return 0.0
        score = partial(answer_logprobs, self.network.eval())
        found = (row for some in _chunks([answers for answers, _ in rows]) for row in each(self.workers, some, score))
        return max((math.fsum(number for row in found for number in row) - math.fsum(reference)) / len(reference), 0.0)


def _chunks(items: Items[T]) -> Iterable[Items[T]]:
    return (items[start : start + _AT_ONCE] for start in range(0, len(items), _AT_ONCE))


def _side_sums(answers: Side, rewards: Tensor) -> Terms:
    sides, figures = (
        {"chosen": answers.good, "rejected": 1 - answers.good},
        {"reward": rewards, "logp": answers.logprob},
    )
    return {f"{name}_{side}": (values * own).sum() for name, values in figures.items() for side, own in sides.items()}


def _side_means(sums: Sums, rows: list[Judged], accuracy: float) -> Json:
    """An update of single answers may have none of one side."""
    verdicts = [good for row in rows for good in row.good]
    counts = {"chosen": verdicts.count(True), "rejected": verdicts.count(False)}
    names = [(f"{name}_{side}", count) for name in ("reward", "logp") for side, count in counts.items() if count]
    means = {name: sums[name] / count for name, count in names}
    margin = {"margin": means["reward_chosen"] - means["reward_rejected"]} if all(counts.values()) else {}
    return {"accuracy": accuracy} | margin | means
