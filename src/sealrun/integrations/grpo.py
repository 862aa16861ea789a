"""GRPO on TRL's GRPOTrainer, which samples too."""

from typing import Any

from sealrun.integrations.executor import OnTrl
from sealrun.integrations.trainers import PlannedGrpo
from sealrun.storage import Json
from sealrun.training.executor import Work
from sealrun.training.objectives.grpo import Grpo, Rollout

_IDLE: dict[str, Any] = {"prompt_ids": [0], "completion_ids": [0], "env_mask": [0], "reward": 0.0}


class GrpoOnTrl(OnTrl):
    trainer: PlannedGrpo

    def __init__(self, objective: Grpo) -> None:
        super().__init__(objective.model)
        self.counts, self.training = objective.counts, objective.training
        self.trainer = PlannedGrpo(objective.model)
        objective.sampler = self.trainer.complete

    def own_terms(self, work: Work) -> dict[str, float]:
        workers, entries = self.workers, [self._entry(*item) for item in work.items]
        while not entries or len(entries) % workers.size:  # TRL needs whole groups, and equal shares
            entries += [_IDLE] * self.training.num_generations
        longest = sum(max(len(entry[key]) for entry in entries) for key in ("prompt_ids", "completion_ids"))
        own = {key: [entry[key] for entry in workers.own_part(entries)] for key in _IDLE}
        batches = self.trainer.prepare(own, self.network.rows_per_pass(longest))
        counted = max(1, sum(self.counts(rollout) for _, rollout in work.items))
        for batch in batches:
            # But for dapo, TRL takes the mean over a batch's completions, and ours is over those of the update.
            share = len(batch["advantages"]) * workers.size / counted
            batch["weight"] = 1.0 if self.training.loss_type == "dapo" else share
        loss = self.trainer.accumulate(batches)
        tokens = [int((batch["completion_mask"] * batch["tool_mask"]).sum()) for batch in batches]
        kl = sum(mean * count for mean, count in zip(self.trainer.divergences(), tokens, strict=False))
        return {"loss": loss, "kl": kl}

    def _entry(self, prompt: list[int], rollout: Rollout) -> Json:
        ids, mask = rollout.completion_ids, [int(self.counts(rollout))] * len(rollout.completion_ids)
        return {"prompt_ids": prompt, "completion_ids": ids, "env_mask": mask, "reward": rollout.reward}
