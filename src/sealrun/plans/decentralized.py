"""The recipe's `decentralized` section."""

from typing import Literal

from sealrun.errors import InputError
from sealrun.settings import Count, Fraction, NonNegative, Section


class AdaptiveConsensus(Section):
    start_frac: Fraction
    p: NonNegative


class DecentralizedSettings(Section):
    num_models: Count
    topology: Literal["complete", "one_peer_ring", "one_peer_exponential"] = "one_peer_exponential"
    scheme: Literal["awc", "atc"] = "awc"
    adaptive_consensus: AdaptiveConsensus | None = None

    def models_per_rank(self, ranks: int) -> int:
        if self.num_models % ranks:
            raise InputError(
                f"decentralized.num_models is {self.num_models}, which {ranks} processes cannot share equally.\n"
                f"Start one process to pack the models, {self.num_models} for one each, or another divisor."
            )
        return self.num_models // ranks
