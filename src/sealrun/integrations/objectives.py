"""Our objectives with TRL's forward passes, losses and sampling. Rows, rewards and evaluation stay ours."""

from pathlib import Path
from typing import Any

from peft.tuners.lora import Linear

from sealrun.compute.generation import Completion
from sealrun.integrations.restoring import require_restored
from sealrun.integrations.trainers import IGNORED, Planned, PlannedGrpo, PlannedSft
from sealrun.storage import Json
from sealrun.tokens.sequences import Sequence
from sealrun.training.groups import parameter_groups
from sealrun.training.objectives.base import Setting
from sealrun.training.objectives.chat import ChatObjective
from sealrun.training.objectives.grpo import Grpo, Rollout
from sealrun.training.objectives.sft import Sft
from sealrun.training.rules import SynchronousAdamW


class _TrainersRule(SynchronousAdamW):
    """Stands for the Trainer's optimizer, which holds the moments and saves them."""

    def __init__(self, objective: "OnTrl") -> None:
        self.objective = objective
        self.parameters = {name: value for name, value in objective.module.named_parameters() if value.requires_grad}
        self.groups = parameter_groups(self.parameters, objective.recipe.training)

    def save(self, folder: Path) -> None:
        pass

    def load(self, folder: Path) -> None:
        """Only the weights: the Trainer restores the rest when it resumes."""
        self.objective.trainer._load_from_checkpoint(str(folder))
        require_restored(self.objective.trainer, folder)


class OnTrl(ChatObjective):
    trainer: Planned

    def load_network(self) -> None:
        super().load_network()
        for layer in self.network.modules():
            if isinstance(layer, Linear):
                vars(layer).pop("forward", None)  # PEFT's own, in place of our fused one

    def update_rule(self) -> SynchronousAdamW:
        return _TrainersRule(self)

    def model_is_altered(self) -> bool:
        return True  # the trainer has edited its configuration

    def summary(self) -> Json:
        return super().summary() | {"path": "plain"}


class SftOnTrl(OnTrl, Sft):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self.trainer = PlannedSft(self)

    def descend_on(self, sequences: list[Sequence]) -> tuple[float, int, int]:
        batches, waiting = [], sorted(sequences, key=lambda sequence: -len(sequence.ids))
        while waiting:
            size = self.network.rows_per_pass(len(waiting[0].ids))
            batches.append(waiting[:size])
            del waiting[:size]
        counts = sum(len(ids) for ids, _ in sequences), sum(len(trained) for _, trained in sequences), len(batches)
        tokens, targets, passes = zip(*self.workers.gather(counts), strict=True)
        # TRL gathers metrics in every pass, so a worker with fewer makes up the count with passes that train nothing.
        batches += [[Sequence([0, 0], [])]] * (max(1, *passes) - len(batches))
        collated = [self.trainer.data_collator([_labelled(sequence) for sequence in batch]) for batch in batches]
        return sum(self.workers.gather(self.trainer.accumulate(collated, sum(targets)))), sum(tokens), sum(targets)


class GrpoOnTrl(OnTrl, Grpo):
    trainer: PlannedGrpo

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self.trainer = PlannedGrpo(self, None if self.frozen is None else self.frozen.model)

    def complete(self, prompts: list[list[int]], seeds: list[int]) -> list[Completion]:
        """transformers draws from one generator, which is seeded for each update and worker."""
        return self.trainer.complete(prompts)

    def descend(self, rollouts: list[Rollout], prompts: dict[int, list[int]]) -> tuple[float, float]:
        workers, entries = self.workers, [self._entry(rollout, prompts[rollout.row]) for rollout in rollouts]
        while not entries or len(entries) % workers.size:  # TRL needs whole groups, and equal shares
            entries += [_IDLE] * self.training.num_generations
        longest = sum(max(len(entry[key]) for entry in entries) for key in ("prompt_ids", "completion_ids"))
        own = {key: [entry[key] for entry in workers.share(entries)] for key in _IDLE}
        batches = self.trainer.prepare(own, self.network.rows_per_pass(longest))
        counted = max(1, sum(map(self.counts, rollouts)))
        for batch in batches:
            # But for dapo, TRL takes the mean over a batch's completions, and ours is over those of the update.
            share = len(batch["advantages"]) * workers.size / counted
            batch["weight"] = 1.0 if self.training.loss_type == "dapo" else share
        loss = self.trainer.accumulate(batches)
        own_tokens = [int((batch["completion_mask"] * batch["tool_mask"]).sum()) for batch in batches]
        tokens = list(map(sum, zip(*workers.gather(own_tokens), strict=True)))
        kl = sum(mean * count for mean, count in zip(self.trainer.divergences(), tokens, strict=False))
        return sum(workers.gather(loss)), kl / max(1, sum(tokens))

    def _entry(self, rollout: Rollout, prompt: list[int]) -> Json:
        ids, mask = rollout.completion_ids, [int(self.counts(rollout))] * len(rollout.completion_ids)
        return {"prompt_ids": prompt, "completion_ids": ids, "env_mask": mask, "reward": rollout.reward}


_IDLE: dict[str, Any] = {"prompt_ids": [0], "completion_ids": [0], "env_mask": [0], "reward": 0.0}


def _labelled(sequence: Sequence) -> Json:
    labels = [IGNORED] * len(sequence.ids)
    for place in sequence.trained:
        labels[place] = sequence.ids[place]
    return {"input_ids": sequence.ids, "labels": labels}
