"""The log-probabilities of answers under the model that a run began with, and with no second model in memory."""

import json
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from itertools import count

import numpy as np

from sealrun.compute.answers import answer_logprobs
from sealrun.compute.network import Network
from sealrun.data.order import Order
from sealrun.errors import SealrunError, counted
from sealrun.runs.logs import read_lines
from sealrun.storage import Json
from sealrun.tokens.sequences import Answer
from sealrun.training.executor import each
from sealrun.training.objective import Setting

LOG = "reference.jsonl"
_HELD_OUT_BLOCK = 256
_MOST_ANSWERS = 4
Answers = Callable[[int, int], list[Answer]]
"""Takes a part and the number of a row in it. The parts are the stages, and then the held-out rows."""


class Reference:
    """Under LoRA, it is the model with its adapter switched off. Every worker makes every call."""

    def __init__(self, setting: Setting, network: Network, answers: Answers) -> None:
        self.plan, self.workers, self.network, self.answers = setting.plan, setting.workers, network, answers

    def logprobs(self, part: int, rows: Sequence[int]) -> list[list[float]]:
        with self.network.model.disable_adapter():
            return self._computed(part, rows)

    def logs(self, step: int) -> dict[str, list[Json]]:
        """What update `step` must log. Ask before `logprobs`."""
        return {}

    def _computed(self, part: int, rows: Sequence[int]) -> list[list[float]]:
        network = self.network.eval()
        return each(self.workers, rows, lambda share: answer_logprobs(network, [self.answers(part, n) for n in share]))


class KeptReference(Reference):
    """With all weights trained, the network is the reference only until a checkpoint is loaded or an update is made.

    So each start first computes what the plan needs and the run's log lacks, which is everything at the first start,
    and the new rows after an extension. The next update logs it, and the seals cover it from then on.

    A number's last bits depend on the rows that share its pass. Those are a block: the rows that first appear in one
    update's stretch of the order. It is the same for any count of workers, and any length of the run.
    """

    def __init__(self, setting: Setting, network: Network, answers: Answers, orders: list[Order]) -> None:
        super().__init__(setting, network, answers)
        self._tables = [np.full((len(rows), _MOST_ANSWERS), np.nan) for rows in setting.inputs.all]
        self._known = [np.zeros(len(rows), bool) for rows in setting.inputs.all]
        self._logged: dict[int, list[Json]] = {}
        """The blocks of the log, by the update that logged them. A replay makes that update again."""
        for line in self.workers.gather(self._read() if self.workers.rank == 0 else None)[0] or ():
            self._logged.setdefault(line["step"], []).append(self._keep(line, line.pop("logprobs")))
        self._new = list(self._missing(orders))
        if self._new:
            rows = counted(sum(len(block["rows"]) for block in self._new), "row")
            setting.notify("reference", f"Computing the starting model's log-probabilities of {rows}, for {LOG}.")
        self._compute(self._new)

    def logprobs(self, part: int, rows: Sequence[int]) -> list[list[float]]:
        return [[number for number in row if not math.isnan(number)] for row in self._tables[part][[*rows]].tolist()]

    def logs(self, step: int) -> dict[str, list[Json]]:
        blocks = self._logged.get(step, [])
        if step == 1:  # the network is still the reference, so a replay need not take the log's word
            self._compute(blocks)
        if step > max((earlier.step for earlier in self.plan.extends), default=0):
            blocks, self._new = [*blocks, *self._new], []
        lines = [
            {"step": step, "part": part, "block": number, "rows": rows, "logprobs": self.logprobs(part, rows)}
            for part, number, rows in sorted((block["part"], block["block"], block["rows"]) for block in blocks)
        ]
        return {LOG: [line | {"check": _checksum(line)} for line in lines]} if lines else {}

    def _read(self) -> list[Json]:
        """The repair of a damaged log keeps what can be parsed. A line that has changed is computed again."""
        return [line for line in read_lines(self.plan.folder / LOG) if line.pop("check", None) == _checksum(line)]

    def _missing(self, orders: list[Order]) -> Iterator[Json]:
        logged = {(block["part"], block["block"]) for blocks in self._logged.values() for block in blocks}
        for part, known in enumerate(self._known):
            is_stage, left = part < len(orders), int((~known).sum())
            size = self.plan.rows_per_update if is_stage else _HELD_OUT_BLOCK
            end = self.plan.stages[part].presentations if is_stage else len(known)
            for number, start in zip(count(), range(0, end, size)):
                if left and (part, number) not in logged:
                    places = range(start, start + size)
                    shown = orders[part].update(places) if is_stage else places[: end - start]
                    if rows := [row for row in dict.fromkeys(shown) if not known[row]]:
                        known[rows], left = True, left - len(rows)
                        yield {"part": part, "block": number, "rows": rows}

    def _compute(self, blocks: list[Json]) -> None:
        for block in blocks:
            found = self._computed(block["part"], block["rows"])
            if not all(math.isfinite(number) for row in found for number in row):
                raise SealrunError(
                    "The starting model gives an answer a log-probability that is not finite. Check its weights, "
                    "and use training.bf16 if the recipe has training.fp16."
                )
            self._keep(block, found)

    def _keep(self, block: Json, logprobs: list[list[float]]) -> Json:
        for row, numbers in zip(block["rows"], logprobs, strict=True):
            self._tables[block["part"]][row, : len(numbers)] = numbers
        self._known[block["part"]][block["rows"]] = True
        return block


def _checksum(line: Json) -> int:
    return zlib.crc32(json.dumps(line).encode())
