"""Top-k, top-p and min-p, in that order, as transformers applies them. Sampling and the loss share them."""

from typing import NamedTuple

import torch
from torch import Tensor


class Cutoff(NamedTuple):
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    def __bool__(self) -> bool:
        return self != Cutoff()

    @torch.no_grad()
    def excluded(self, logits: Tensor) -> Tensor:
        """Of [..., vocabulary] logits, after the temperature. Tokens that tie with the last one kept are kept too."""
        best, vocabulary = logits.amax(-1, keepdim=True), logits.shape[-1]
        floor = torch.full_like(best, -torch.inf)
        if self.top_k or self.top_p < 1:
            ranked = logits.topk(min(self.top_k or vocabulary, vocabulary)).values
            shares = ranked.softmax(-1)
            needed = (shares.cumsum(-1, dtype=torch.float64) - shares < self.top_p) | (self.top_p == 1)
            floor = ranked.masked_fill(~needed, torch.inf).amin(-1, keepdim=True)
        return (logits < floor) | ((logits - best).exp() < self.min_p)
