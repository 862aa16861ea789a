"""GRPO on TRL's GRPOTrainer, which samples too."""

from typing import Any

from sealrun.compute.generation import Completion
from sealrun.integrations.executor import OnTrl
from sealrun.integrations.trainers import PlannedGrpo
from sealrun.storage import Json
from sealrun.training.executor import Work
from sealrun.training.objectives.grpo import Grpo
from sealrun.training.objectives.rollouts import Rollout

_IDLE: dict[str, Any] = {"prompt_ids": [0], "completion_ids": [0], "env_mask": [0], "reward": None}


class GrpoOnTrl(OnTrl):
    trainer: PlannedGrpo

    def __init__(self, objective: Grpo) -> None:
        super().__init__(objective.model)
        self.counts, self.training = objective.counts, objective.training
        self.trainer = PlannedGrpo(objective.model)
        objective.rollouts.sampler, objective.rollouts.turn_sampler = self.trainer.complete, lambda: self._turn

    def own_terms(self, work: Work) -> dict[str, float]:
        workers, entries = self.workers, list(map(self._entry, work.items))
        while not entries or len(entries) % workers.size:  # TRL needs whole groups, and equal shares
            entries += [_IDLE] * self.training.num_generations
        longest = sum(max(len(entry[key]) for entry in entries) for key in ("prompt_ids", "completion_ids"))
        own = {key: [entry[key] for entry in workers.own_part(entries)] for key in _IDLE}
        batches = self.trainer.prepare(own, self.network.rows_per_pass(longest))
        counted = max(1, sum(self.counts(rollout) for rollout in work.items))
        for batch in batches:
            # But for dapo, TRL takes the mean over a batch's completions, and ours is over those of the update.
            share = len(batch["advantages"]) * workers.size / counted
            batch["weight"] = 1.0 if self.training.loss_type == "dapo" else share
        loss = self.trainer.accumulate(batches)
        tokens = [int((batch["completion_mask"] * batch["tool_mask"]).sum()) for batch in batches]
        kl = sum(mean * count for mean, count in zip(self.trainer.divergences(), tokens, strict=False))
        return {"loss": loss, "kl": kl}

    def _turn(self, contexts: list[list[int]], seeds: list[int], rooms: list[int]) -> list[Completion]:
        """TRL has one limit for all rows, so each is cut to its own afterwards."""
        pairs = zip(self.trainer.complete(contexts, seeds), rooms, strict=True)
        return [made if len(made.ids) <= room else Completion(made.ids[:room], False) for made, room in pairs]

    def _entry(self, rollout: Rollout) -> Json:
        ids, trained = rollout.completion_ids, set(rollout.sampled if self.counts(rollout) else ())
        mask = [int(place in trained) for place in range(len(ids))]
        return {"prompt_ids": rollout.prompt, "completion_ids": ids, "env_mask": mask, "reward": rollout.reward}
