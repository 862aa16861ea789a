"""Prompts that are computed once, to sample from and then to train on."""

from sealrun.compute.generation import prefill
from sealrun.compute.layout import Trunk
from sealrun.compute.network import Network


class Prefills:
    """Only the latest batch's graph is kept. Any other is computed again, so the bits do not depend on which it was."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self._sampled: list[list[list[int]]] = []
        """The batches of prompts that have not been trained on yet."""
        self._latest: Trunk | None = None

    def for_sampling(self, prompts: list[list[int]]) -> Trunk | None:
        self._latest = None  # to make room
        self._latest = prefill(self.network, prompts)
        self._sampled.append(prompts)
        return self._latest

    def for_training(self, prompts: list[list[int]]) -> Trunk | None:
        """Once for each time that they were sampled from. A second attempt at an update goes without."""
        if prompts not in self._sampled:
            return None
        trunk, self._latest = self._latest if prompts == self._sampled[-1] else None, None
        self._sampled.remove(prompts)
        return trunk or prefill(self.network, prompts)
