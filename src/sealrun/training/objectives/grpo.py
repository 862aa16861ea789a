"""GRPO with one update for each batch of rollouts, so the ratio to the sampling policy is 1 and is never clipped."""

from collections.abc import Iterator
from collections.abc import Sequence as Items
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from sealrun.compute.cutoff import Cutoff
from sealrun.compute.layout import Trunk
from sealrun.compute.passes import Group
from sealrun.episodes.records import tool_metrics
from sealrun.models.transfer import send
from sealrun.plans.inputs import planned_scorer
from sealrun.plans.methods.grpo import tool_code
from sealrun.plans.methods.table import spec_of
from sealrun.runs.layout import ROLLOUTS
from sealrun.scoring.rewards import Rewards
from sealrun.storage import Json
from sealrun.tokens.cache import unchecked_prompts
from sealrun.tokens.sequences import Sequence
from sealrun.training.executor import Outcome, Sums, Work
from sealrun.training.language import LanguageModel
from sealrun.training.objective import Objective, Setting
from sealrun.training.objectives.agency import HELD_OUT, Agency
from sealrun.training.objectives.conversations import Conversations, users_metrics
from sealrun.training.objectives.rollouts import Rollout, Rollouts

_QUIET_UPDATES = 10
_ENOUGH_TO_JUDGE = 16


class Grpo(Objective):
    def __init__(self, setting: Setting) -> None:
        plan, self.training = setting.plan, setting.plan.recipe.training
        self.agency = Agency(setting) if tool_code(plan.recipe) else None
        super().__init__(setting)
        weighted = [(planned_scorer(plan, reward.name), reward.weight) for reward in spec_of(plan.recipe).rewards]
        self.rewards = Rewards(weighted, plan.recipe.environment)
        self.rows = rows = Conversations(setting, reserve=self.training.max_completion_length)
        for stage, kept in zip(self.inputs.stages, rows.stages, strict=True):
            rows.require_readable(unchecked_prompts(stage, rows.renderer, kept), self.rewards)
        if (held_out := self.inputs.evaluation) is not None and not rows.scorer:
            rows.require_readable((held_out[n] for n in rows.kept), self.rewards)
        self.model = LanguageModel(setting, rows.source, rows.demand, generates=True, reference=self.training.beta > 0)
        self.module = self.network = self.model.network
        self.orders = rows.orders
        self.totals = {"updates_with_signal": 0}
        for network in filter(None, (self.network, self.model.frozen)):
            network.head.cutoff = Cutoff(self.training.top_k, self.training.top_p, self.training.min_p)
        if self.agency:
            setting.choices = setting.choices.model_copy(update={"tools": self.agency.tools})
        self.rollouts = Rollouts(rows, self.network, self.rewards, self.agency)
        self._ended: list[bool] | None = []
        """For each early completion, whether it ended by itself. None once the user has been told."""
        self._trunk: Trunk | None = None
        """The prompts of the share whose passes come next."""

    def prepare(self, step: int, stage: int, rows: list[int]) -> Work:
        groups, drawn = self.rollouts.of_update(step, stage, rows)
        rollouts = [rollout for group in groups for rollout in group]
        counted = [rollout for rollout in rollouts if self.counts(rollout)]
        self._watch_signal(step, counted)
        self._watch_cuts(step, rollouts)
        if self.agency:
            self.agency.watch([rollout.episode for rollout in drawn])
        targets = sum(len(rollout.sampled) for rollout in counted)

        def outcome(sums: Sums) -> Outcome:
            first = [rollout for rollout in drawn if not rollout.attempt]  # later draws would bias every mean
            metrics = _describe(first, groups) | ({"kl": sums["kl"] / max(targets, 1)} if self.training.beta else {})
            metrics |= self.rewards.means([rollout.rewards for rollout in first])
            metrics |= users_metrics(rollout.logged for rollout in first)
            if self.training.max_resamples:
                metrics["resampled_groups"] = (len(drawn) - len(first)) // self.training.num_generations
            metrics |= tool_metrics([rollout.episode for rollout in drawn if rollout.episode])
            tokens = sum(len(rollout.prompt) + len(rollout.completion_ids) for rollout in rollouts)
            lines = [{"step": step, "stage": self.plan.stages[stage].name} | rollout.line() for rollout in drawn]
            return Outcome(sums["loss"], tokens, metrics, {ROLLOUTS: lines})

        work = Work(rollouts, self._groups, self._passes, partial(self._loss, len(counted), targets), outcome)
        return self.model.balanced(work, len(counted))

    def evaluate(self) -> dict[str, float]:
        rows, evaluation, agency = self.rows, self.plan.recipe.evaluation, self.agency
        assert evaluation is not None
        # The default of max_new_tokens is meant for one turn, and would cut an agent's episodes short.
        has_own_room = rows.scorer and (not agency or "max_new_tokens" in evaluation.model_dump(exclude_defaults=True))
        room = evaluation.max_new_tokens if has_own_room else self.training.max_completion_length
        scorer = rows.scorer or self.rewards
        metrics = rows.score(self.network, agency.judge(scorer) if agency else scorer, room) | rows.held_out_counts()
        if agency:
            self.evaluation_logs[HELD_OUT] = lines = agency.judged()
            found = tool_metrics([line["episode"] for line in lines])
            metrics |= {f"eval_{name}": value for name, value in found.items() if name.startswith("tools/")}
        return metrics

    def replay_from(self, run: Path) -> None:
        if self.agency:
            self.agency.replay_from(run)

    def export(self, folder: Path, weights_sha256: str) -> None:
        self.model.export(folder, weights_sha256)

    def summary(self) -> Json:
        return self.rows.summary(self.network)

    def counts(self, rollout: Rollout) -> bool:
        """The one mask, for the loss and for its denominator."""
        return rollout.reward is not None and (rollout.finished or not self.training.mask_truncated_completions)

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

    def _groups(self, share: Items[Rollout]) -> list[Group]:
        """A rollout's facts are its advantage, and its reference log-probabilities if there is a KL term."""
        beta, self._trunk = self.training.beta, self.rollouts.prefills.for_training([each.prompt for each in share])
        always = beta or self.training.router_aux_loss_coef  # these terms need no advantage
        own = [rollout for rollout in share if self.counts(rollout) and (rollout.advantage or always)]
        sequences = list(map(_sequence, own))
        references = self.model.reference_logprobs(sequences, self.training.temperature) if beta else None
        return [
            Group([sequences[place]], (rollout.advantage, references and references[place]))
            for place, rollout in enumerate(own)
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
        penalty = training.beta * kl
        costs = ratio * (penalty - advantage) if training.use_bias_correction_kl else penalty - ratio * advantage
        return {"loss": (costs / divisor).sum(), "kl": kl.sum()}


def _sequence(rollout: Rollout) -> Sequence:
    start = len(rollout.prompt)
    return Sequence(rollout.prompt + rollout.completion_ids, [start + place for place in rollout.sampled])


def _describe(rollouts: list[Rollout], groups: list[list[Rollout]]) -> Json:
    if not rollouts:
        return {}
    rewards = [rollout.reward for rollout in rollouts if rollout.reward is not None]
    return {
        "reward": fmean(rewards) if rewards else None,
        "unscored_share": 1 - len(rewards) / len(rollouts),
        "no_signal_share": fmean(not any(rollout.advantage for rollout in group) for group in groups),
        "cut_off_share": fmean(not rollout.finished for rollout in rollouts),
        "completion_length": fmean(len(rollout.sampled) for rollout in rollouts),
    }
