"""GRPO with one update for each batch of rollouts, so the ratio to the sampling policy is 1 and is never clipped."""

from collections.abc import Callable, Iterator
from collections.abc import Sequence as Items
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from sealrun.compute.generation import Completion, generate
from sealrun.compute.layout import Trunk
from sealrun.compute.passes import Group
from sealrun.errors import SealrunError
from sealrun.models.transfer import send
from sealrun.runs.interfaces import Diverged, NotBegun
from sealrun.storage import Json, derive_seed
from sealrun.tokens.sequences import Sequence
from sealrun.training.executor import Outcome, Sums, Work, each
from sealrun.training.language import LanguageModel
from sealrun.training.objective import Objective, Setting
from sealrun.training.objectives.conversations import Conversations, users_metrics
from sealrun.training.objectives.rewards import Rewards, advantages
from sealrun.training.prefills import Prefills

_QUIET_UPDATES = 10
_ENOUGH_TO_JUDGE = 16
Sampler = Callable[[list[list[int]], list[int]], list[Completion]]
"""Takes prompts, and a seed for each."""


@dataclass
class Rollout:
    row: int
    sample: int
    """Counted over all of the row's rollouts in the update, since two epochs can meet in one."""
    completion: str
    completion_ids: list[int]
    finished: bool
    reward: float | None
    rewards: list[float | None]
    advantage: float = 0.0
    place: str = ""
    extra: Json = field(default_factory=dict)
    logged: dict[str, float] = field(default_factory=dict)

    def line(self) -> Json:
        return {key: value for key, value in asdict(self).items() if key != "logged" and value != {}}


class Grpo(Objective):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self.rewards, self.training = Rewards(self.plan), self.plan.recipe.training
        self.rows = rows = Conversations(setting, reserve=self.training.max_completion_length)
        for stage, kept in zip(self.inputs.stages, rows.stages, strict=True):
            dropped = set(map(int, kept.overlong))
            rows.require_readable((row for n, row in enumerate(stage) if n not in dropped), self.rewards)
        if (held_out := self.inputs.evaluation) is not None and not rows.scorer:
            rows.require_readable((held_out[n] for n in rows.kept), self.rewards)
        self.model = LanguageModel(setting, rows.source, rows.demand, generates=True, reference=self.training.beta > 0)
        self.module = self.network = self.model.network
        self.orders = rows.orders
        self.totals = {"updates_with_signal": 0}
        self.sampler: Sampler = self._sample
        self._ended: list[bool] | None = []
        """For each early completion, whether it ended by itself. None once the user has been told."""
        self._trunk: Trunk | None = None
        """The prompts of the share whose passes come next."""

    def prepare(self, step: int, stage: int, rows: list[int]) -> Work:
        self._prefills = Prefills(self.network)
        prompts = {row: sequence.ids for row in rows for sequence in self.rows.stages[stage][row]}
        rollouts = self._roll_out(step, stage, [row for row in rows if row in prompts], prompts)
        size = self.training.num_generations
        siblings = [rollouts[start : start + size] for start in range(0, len(rollouts), size)]
        for members in siblings:
            for rollout, advantage in zip(members, advantages([member.reward for member in members]), strict=True):
                rollout.advantage = advantage
        counted = [rollout for rollout in rollouts if self.counts(rollout)]
        self._watch_signal(step, counted)
        self._watch_cuts(step, rollouts)
        targets = sum(len(rollout.completion_ids) for rollout in counted)

        def outcome(sums: Sums) -> Outcome:
            metrics = _describe(siblings) | ({"kl": sums["kl"] / max(targets, 1)} if self.training.beta else {})
            metrics |= self.rewards.means([rollout.rewards for rollout in rollouts])
            metrics |= users_metrics(rollout.logged for rollout in rollouts)
            tokens = sum(len(prompts[rollout.row]) + len(rollout.completion_ids) for rollout in rollouts)
            lines = [{"step": step, "stage": self.plan.stages[stage].name} | rollout.line() for rollout in rollouts]
            return Outcome(sums["loss"], tokens, metrics, {"rollouts.jsonl": lines})

        items = [(prompts[rollout.row], rollout) for rollout in rollouts]
        work = Work(items, self._groups, self._passes, partial(self._loss, len(counted), targets), outcome)
        return self.model.balanced(work, len(counted))

    def evaluate(self) -> dict[str, float]:
        rows, evaluation = self.rows, self.plan.recipe.evaluation
        assert evaluation is not None
        room = evaluation.max_new_tokens if rows.scorer else self.training.max_completion_length
        return rows.score(self.network, rows.scorer or self.rewards, room) | rows.held_out_counts()

    def export(self, folder: Path, weights_sha256: str) -> None:
        self.model.export(folder, weights_sha256)

    def summary(self) -> Json:
        return self.rows.summary(self.network)

    def counts(self, rollout: Rollout) -> bool:
        """The one mask, for the loss and for its denominator."""
        return rollout.reward is not None and (rollout.finished or not self.training.mask_truncated_completions)

    def _roll_out(self, step: int, stage: int, rows: list[int], prompts: dict[int, list[int]]) -> list[Rollout]:
        """All the rollouts of the update, row by row. They are made and scored share by share."""
        size = self.training.num_generations
        samples = [(row, rows[:n].count(row) * size + k) for n, row in enumerate(rows) for k in range(size)]

        def sample(share: Items[tuple[int, int]]) -> list[Rollout]:
            seeds = [derive_seed(self.plan.recipe.seed, "rollout", step, *key) for key in share]
            asked, shown = [self.inputs.stages[stage][row] for row, _ in share], [prompts[row] for row, _ in share]
            completions = self.sampler(shown, seeds)
            replies = list(map(self.rows.reader.read, asked, shown, (made.ids for made in completions)))
            scores = self.rewards.each(asked, replies, self.rows.trainer_state(step - 1))
            rollouts = []
            for key, row, reply, made, own in zip(share, asked, replies, completions, scores, strict=True):
                total, values = self.rewards.total(own), [score.value for score in own]
                about: Json = {"place": row.place, "extra": total.extra, "logged": total.logged}
                rollouts.append(Rollout(*key, reply.written, made.ids, made.finished, total.value, values, **about))
            return rollouts

        try:
            return each(self.workers, samples, sample)
        except Diverged:
            raise
        except SealrunError as error:
            raise NotBegun(str(error)) from error

    def _sample(self, prompts: list[list[int]], seeds: list[int]) -> list[Completion]:
        trunk = self._prefills.for_sampling(prompts)
        room, temperature, stops = (
            self.training.max_completion_length,
            self.training.temperature,
            self.rows.source.stop_ids,
        )
        return generate(self.network, prompts, stops, room, temperature=temperature, seeds=seeds, trunk=trunk)

    def _watch_signal(self, step: int, counted: list[Rollout]) -> None:
        self.totals["updates_with_signal"] += any(rollout.advantage for rollout in counted)
        if not self.totals["updates_with_signal"] and step == min(_QUIET_UPDATES, self.plan.total_updates):
            self.setting.notify(
                "no_signal",
                f"No group of the first {step} updates had unequal rewards to learn from. Read rollouts.jsonl: "
                "a graded reward, a higher temperature, longer completions or some SFT first can give a signal.",
            )

    def _watch_cuts(self, step: int, rollouts: list[Rollout]) -> None:
        if self._ended is None or step > _QUIET_UPDATES:
            return
        self._ended += [rollout.finished for rollout in rollouts]
        cut, count = self._ended.count(False), len(self._ended)
        if 2 * cut > count and (count >= _ENOUGH_TO_JUDGE or step in (_QUIET_UPDATES, self.plan.total_updates)):
            fate = "are left out" if self.training.mask_truncated_completions else "are rewarded as they stand"
            self.setting.notify(
                "cut_off",
                f"{cut:,} of {count:,} completions so far were cut off at {self.training.max_completion_length:,} "
                f"tokens, and {fate}. Raise training.max_completion_length, or ask for shorter answers.",
            )
            self._ended = None

    def _groups(self, share: Items[tuple[list[int], Rollout]]) -> list[Group]:
        """A rollout's facts are its advantage, and its reference log-probabilities if there is a KL term."""
        beta, self._trunk = self.training.beta, self._prefills.for_training([prompt for prompt, _ in share])
        always = beta or self.training.router_aux_loss_coef  # these terms need no advantage
        own = [(prompt, rollout) for prompt, rollout in share if self.counts(rollout) and (rollout.advantage or always)]
        sequences = [_sequence(prompt, rollout.completion_ids) for prompt, rollout in own]
        references = self.model.reference_logprobs(sequences, self.training.temperature) if beta else None
        return [
            Group([sequences[place]], (rollout.advantage, references and references[place]))
            for place, (_, rollout) in enumerate(own)
        ]

    def _passes(self, groups: list[Group], *, balances: bool = False) -> Iterator[tuple[list[Group], Tensor]]:
        trunk, self._trunk = self._trunk, None  # it is used up
        return self.network.passes(groups, self.training.temperature, trunk, balances=balances)

    def _loss(self, rollouts: int, targets: int, groups: list[Group], logprobs: Tensor) -> dict[str, Tensor]:
        """`rollouts` and `targets` are those that count, in the whole update."""
        training, lengths = self.training, np.array([len(group.sequences[0].trained) for group in groups])
        own_advantages, references = zip(*(group.facts for group in groups), strict=True)
        divisors = {"dapo": targets, "grpo": rollouts * lengths, "dr_grpo": rollouts * training.max_completion_length}
        factors = np.array(np.broadcast_arrays(own_advantages, divisors[training.loss_type]), np.float32)
        advantage, divisor = send(factors.repeat(lengths, 1), logprobs.device)
        gap = torch.cat(references) - logprobs if training.beta else torch.zeros_like(logprobs)
        kl = gap.exp() - gap - 1
        ratio = (logprobs - logprobs.detach()).exp()  # 1, with the gradient of the log-probability
        return {"loss": (ratio * (training.beta * kl - advantage) / divisor).sum(), "kl": kl.sum()}


def _sequence(prompt: list[int], completion: list[int]) -> Sequence:
    return Sequence(prompt + completion, list(range(len(prompt), len(prompt) + len(completion))))


def _describe(groups: list[list[Rollout]]) -> Json:
    if not (rollouts := [rollout for group in groups for rollout in group]):
        return {}
    rewards = [rollout.reward for rollout in rollouts if rollout.reward is not None]
    return {
        "reward": fmean(rewards) if rewards else None,
        "unscored_share": 1 - len(rewards) / len(rollouts),
        "no_signal_share": fmean(not any(rollout.advantage for rollout in group) for group in groups),
        "cut_off_share": fmean(not rollout.finished for rollout in rollouts),
        "completion_length": fmean(len(rollout.completion_ids) for rollout in rollouts),
    }
