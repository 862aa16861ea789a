"""GRPO with one update for each batch of rollouts, so the ratio to the sampling policy is 1 and is never clipped."""

from dataclasses import asdict, dataclass
from statistics import fmean

import torch
from torch import Tensor

from sealrun.compute.generation import Completion, generate
from sealrun.data.dataset import Dataset
from sealrun.data.rows import Row
from sealrun.errors import SealrunError
from sealrun.runs.interfaces import Diverged, NotBegun
from sealrun.storage import Json, derive_seed
from sealrun.tokens.cache import TokenizedRows, prompted
from sealrun.tokens.sequences import Sequence
from sealrun.training.objectives.base import Outcome, Setting
from sealrun.training.objectives.chat import ChatObjective
from sealrun.training.objectives.rewards import Rewards, advantages

_QUIET_UPDATES = 10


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


class Grpo(ChatObjective):
    def __init__(self, setting: Setting) -> None:
        self.rewards, self.training = Rewards(setting.plan), setting.plan.recipe.training
        super().__init__(setting)
        self.totals = {"updates_with_signal": 0}
        self.frozen = None
        if self.training.beta and not self.recipe.lora:
            self.frozen = self.network_of(self.fresh_model().requires_grad_(False)).to(self.workers.device)

    def tokenize(self, rows: Dataset[Row]) -> TokenizedRows:
        room, overlong = self.training.max_completion_length, self.recipe.data.overlong
        return prompted(
            rows, self.renderer, max_length=self.length_limit, reserve=room, overlong=overlong, context=self.context
        )

    tokenize_held_out = tokenize

    def backward(self, step: int, stage: int, rows: list[int]) -> Outcome:
        prompts = {row: sequence.ids for row in rows for sequence in self.stages[stage][row]}
        rollouts = self.roll_out(step, stage, [row for row in rows if row in prompts], prompts)
        size = self.training.num_generations
        groups = [rollouts[start : start + size] for start in range(0, len(rollouts), size)]
        for group in groups:
            for rollout, advantage in zip(group, advantages([member.reward for member in group]), strict=True):
                rollout.advantage = advantage
        loss, kl = self.descend(rollouts, prompts)
        metrics = _describe(groups) | ({"kl": kl} if self.training.beta else {})
        self.totals["updates_with_signal"] += any(rollout.advantage for rollout in rollouts if self.counts(rollout))
        if not self.totals["updates_with_signal"] and step == min(_QUIET_UPDATES, self.plan.total_updates):
            self.notify(
                "no_signal",
                f"No group of the first {step} updates had unequal rewards to learn from. Read rollouts.jsonl: "
                "a graded reward, a higher temperature, longer completions or some SFT first can give a signal.",
            )
        tokens = sum(len(prompts[rollout.row]) + len(rollout.completion_ids) for rollout in rollouts)
        lines = [{"step": step, "stage": self.plan.stages[stage].name} | asdict(rollout) for rollout in rollouts]
        return Outcome(loss, tokens, metrics, {"rollouts.jsonl": lines})

    def roll_out(self, step: int, stage: int, rows: list[int], prompts: dict[int, list[int]]) -> list[Rollout]:
        """All the rollouts of the update, group by group. Each worker makes and scores a share."""
        size = self.training.num_generations
        samples = [(row, rows[:n].count(row) * size + k) for n, row in enumerate(rows) for k in range(size)]
        own = self.workers.share(samples)

        def sample() -> list[Rollout]:
            seeds = [derive_seed(self.recipe.seed, "rollout", step, *key) for key in own]
            completions = self.complete([prompts[row] for row, _ in own], seeds)
            ids = [completion.ids for completion in completions]
            texts = [self.renderer.decode(completion) for completion in ids]
            scores = self.rewards.each([self.inputs.stages[stage][row] for row, _ in own], texts, ids)
            return [
                Rollout(*key, text, made.ids, made.finished, self.rewards.total(each).value, [s.value for s in each])
                for key, text, made, each in zip(own, texts, completions, scores, strict=True)
            ]

        try:
            return [rollout for share in self.workers.together(sample) for rollout in share]
        except Diverged:
            raise
        except SealrunError as error:
            raise NotBegun(str(error)) from error

    def complete(self, prompts: list[list[int]], seeds: list[int]) -> list[Completion]:
        room, temperature = self.training.max_completion_length, self.training.temperature
        return generate(self.network, prompts, self.stop_ids, room, temperature=temperature, seeds=seeds)

    def evaluate(self) -> dict[str, float]:
        assert self.recipe.evaluation is not None
        room = self.recipe.evaluation.max_new_tokens if self.scorer else self.training.max_completion_length
        return self.held_out_score(self.scorer or self.rewards, room) | self.held_out_counts()

    def summary(self) -> Json:
        return super().summary() | self.totals

    def counts(self, rollout: Rollout) -> bool:
        """The one mask, for the loss and for its denominator."""
        return rollout.reward is not None and (rollout.finished or not self.training.mask_truncated_completions)

    def descend(self, rollouts: list[Rollout], prompts: dict[int, list[int]]) -> tuple[float, float]:
        """Returns the loss and the mean KL of a token."""
        training = self.training
        counted = [rollout for rollout in rollouts if self.counts(rollout)]
        tokens = sum(len(rollout.completion_ids) for rollout in counted)

        def denominator(rollout: Rollout) -> int:
            if training.loss_type == "dapo":
                return tokens
            own_length = training.loss_type == "grpo"
            return len(counted) * (len(rollout.completion_ids) if own_length else training.max_completion_length)

        own = self.workers.share([rollout for rollout in counted if rollout.advantage or training.beta])
        sequences = [_sequence(prompts[rollout.row], rollout.completion_ids) for rollout in own]
        references = self._reference_logprobs(sequences) if training.beta else []
        divergences = []

        def loss(indexes: list[int], logprobs: Tensor) -> Tensor:
            factors = [(own[n].advantage, denominator(own[n])) for n in indexes for _ in own[n].completion_ids]
            advantage, divisor = logprobs.new_tensor(factors).unbind(1)
            cost = -advantage
            if training.beta:
                gap = torch.cat([references[n] for n in indexes]) - logprobs
                kl = gap.exp() - gap - 1
                divergences.append(kl.sum().item())
                cost = cost + training.beta * kl
            ratio = (logprobs - logprobs.detach()).exp()  # 1, with the gradient of the log-probability
            return (ratio * cost / divisor).sum()

        own_loss = self.network.backward(sequences, loss, training.temperature)
        total, kl = map(sum, zip(*self.workers.gather((own_loss, sum(divergences))), strict=True))
        return total, kl / max(tokens, 1)

    def _reference_logprobs(self, sequences: list[Sequence]) -> list[Tensor]:
        if self.frozen is not None:
            return self.frozen.score(sequences, self.training.temperature)
        with self.network.model.disable_adapter():
            logprobs = self.network.eval().score(sequences, self.training.temperature)
        self.network.train()
        return logprobs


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
