"""The log-probabilities of answers under the model that a run began with, and with no second model in memory."""

import json
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress

import numpy as np

from sealrun.compute.answers import answer_logprobs
from sealrun.compute.network import Network
from sealrun.data.order import Order
from sealrun.errors import SealrunError, counted
from sealrun.plans.environment import current_environment
from sealrun.runs.layout import DRAFT
from sealrun.runs.lock import Hold, is_live
from sealrun.runs.logs import encode, read_lines
from sealrun.storage import Json, hash_value
from sealrun.tokens.sequences import Answer
from sealrun.training.executor import each
from sealrun.training.machine import machine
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

    def tidy(self) -> None:
        """For a run that has made its last update."""

    def _computed(self, part: int, rows: Sequence[int]) -> list[list[float]]:
        network = self.network.eval()
        return each(self.workers, rows, lambda share: answer_logprobs(network, [self.answers(part, n) for n in share]))


class KeptReference(Reference):
    """With all weights trained, the network is the reference only until a checkpoint is loaded or an update is made.

    So each start first computes what the plan needs and the run's log lacks, which is everything at the first start,
    and the new rows after an extension. The next update logs it, and the seals cover it from then on. Until then
    it is in the run's draft, from which a later start takes whatever it would compute in the very same way.

    A number's last bits depend on the rows that share its pass. Those are a block: the rows that first appear in one
    update's stretch of the order. It is the same for any count of workers, and any length of the run.
    """

    def __init__(self, setting: Setting, network: Network, answers: Answers, orders: list[Order]) -> None:
        super().__init__(setting, network, answers)
        self._tables = [np.full((len(rows), _MOST_ANSWERS), np.nan) for rows in setting.inputs.all]
        self._known = [np.zeros(len(rows), bool) for rows in setting.inputs.all]
        self._logged: dict[int, list[Json]] = {}
        """The blocks of the log, by the update that logged them. A replay makes that update again."""
        for line in self._read(LOG):
            self._logged.setdefault(line["step"], []).append(self._keep(line, line.pop("logprobs")))
        self._new = list(self._missing(orders))
        if self._new:
            self._compute_new(setting)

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

    def tidy(self) -> None:
        if self.workers.rank == 0:
            with suppress(OSError):
                (self.plan.folder / DRAFT).unlink()

    def _read(self, name: str) -> list[Json]:
        """The repair of a damaged log keeps what can be parsed. A line that has changed is computed again."""
        lines = read_lines(self.plan.folder / name) if self.workers.rank == 0 else ()
        return self.workers.gather([line for line in lines if line.pop("check", None) == _checksum(line)])[0]

    def _compute_new(self, setting: Setting) -> None:
        workers, runtime = self.workers, self.plan.recipe.runtime
        passes = [workers.shares, runtime.max_examples_per_pass, runtime.parallelism, runtime.deterministic]
        how = hash_value([self.plan.plan_id, machine(workers.device, setting.choices), passes, current_environment()])
        drafted = {line["of"]: line["logprobs"] for line in self._read(DRAFT)}
        left: dict[str, Json] = {}
        for block in self._new:
            if (key := hash_value([how, block])) in drafted:
                self._keep(block, drafted[key])
            else:
                left[key] = block
        if not left:
            return
        rows, total = (sum(len(block["rows"]) for block in blocks) for blocks in (left.values(), self._new))
        message = f"Computing the starting model's log-probabilities of {counted(rows, 'row')}, for {LOG}."
        setting.notify("reference", message + (f" An earlier start did {total - rows:,}." if rows < total else ""))
        hold = Hold(self.plan.folder)
        writes = workers.rank == 0 and is_live(hold.run)  # a replay leaves the run as it is
        with ExitStack() as files:
            if writes:
                hold.watch()
                files.callback(hold.release)
                file = files.enter_context(hold.appending(hold.run / DRAFT))
            for key, block in left.items():
                self._compute([block])
                if writes:
                    line = {"of": key, "logprobs": self.logprobs(block["part"], block["rows"])}
                    file.write(b"\n" + encode([line | {"check": _checksum(line)}]))  # a kill may have torn the last
                    file.flush()

    def _missing(self, orders: list[Order]) -> Iterator[Json]:
        logged = {(block["part"], block["block"]) for blocks in self._logged.values() for block in blocks}
        for part, known in enumerate(self._known):
            is_stage, left = part < len(orders), int((~known).sum())
            size = self.plan.rows_per_update if is_stage else _HELD_OUT_BLOCK
            end = self.plan.stages[part].presentations if is_stage else len(known)
            for number, start in enumerate(range(0, end, size)):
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
