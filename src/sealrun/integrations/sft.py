"""SFT on TRL's SFTTrainer."""

from sealrun.compute.network import IDLE
from sealrun.integrations.executor import OnTrl
from sealrun.integrations.trainers import IGNORED, PlannedSft
from sealrun.storage import Json
from sealrun.tokens.sequences import Sequence
from sealrun.training.executor import Work
from sealrun.training.objectives.sft import Sft


class SftOnTrl(OnTrl):
    def __init__(self, objective: Sft) -> None:
        super().__init__(objective.model)
        self.trainer = PlannedSft(objective.model)

    def own_terms(self, work: Work) -> dict[str, float]:
        sequences = [row for group in work.groups(self.workers.own_part(work.items)) for row in group.sequences]
        batches, waiting = [], sorted(sequences, key=lambda sequence: -len(sequence.ids))
        while waiting:
            size = self.network.rows_per_pass(len(waiting[0].ids))
            batches.append(waiting[:size])
            del waiting[:size]
        counts = sum(len(trained) for _, trained in sequences), len(batches)
        targets, passes = zip(*self.workers.gather(counts), strict=True)
        # TRL gathers metrics in every pass, so a worker with fewer makes up the count with passes that train nothing.
        batches += [[IDLE._replace(trained=[])] for _ in range(max(1, *passes) - len(batches))]
        collated = [self.trainer.data_collator([_labelled(sequence) for sequence in batch]) for batch in batches]
        return {
            "loss": self.trainer.accumulate(collated, sum(targets)),
            "tokens": sum(len(ids) for ids, _ in sequences),
        }


def _labelled(sequence: Sequence) -> Json:
    labels = [IGNORED] * len(sequence.ids)
    for place in sequence.trained:
        labels[place] = sequence.ids[place]
    return {"input_ids": sequence.ids, "labels": labels}
