"""Finds the checkpoint to go on from, and takes the folder back to it."""

import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sealrun.runs import layout
from sealrun.runs.interfaces import Notify
from sealrun.runs.layout import CHECKPOINTS, SEALS, Quarantine
from sealrun.runs.logs import cut_logs
from sealrun.runs.seals import CheckpointSeal, Damaged, read_checkpoint, read_stamped


@dataclass(frozen=True)
class Survey:
    seal: CheckpointSeal | None
    """That of the newest checkpoint that verifies."""
    damage: dict[int, str]
    """What is wrong with each newer one."""

    @property
    def step(self) -> int:
        return self.seal.step if self.seal else 0


def survey(run: Path, plan_id: str) -> Survey:
    """Changes nothing."""
    present, damage = layout.steps_in(run / CHECKPOINTS), {}
    if (newest := max(layout.steps_in(run / SEALS), default=0)) > max(present, default=0):
        damage[newest] = f"{CHECKPOINTS}/{layout.step_name(newest)}: missing"
    for step in reversed(present):
        try:
            return Survey(read_checkpoint(run, layout.checkpoint_path(run, step), plan_id, step), damage)
        except Damaged as error:
            damage[step] = str(error)
    return Survey(None, damage)


def sealed_chain(run: Path, plan_id: str, steps: Iterable[int] | None = None) -> dict[int, CheckpointSeal]:
    """The readable seals, by step, including those of pruned checkpoints."""
    chain = {}
    for step in layout.steps_in(run / SEALS) if steps is None else steps:
        with suppress(Damaged):
            seal = read_stamped(CheckpointSeal, run, layout.seal_copy_path(run, step))
            if (seal.plan_id, seal.step) == (plan_id, step):
                chain[step] = seal
    return chain


def roll_back(run: Path, found: Survey, notify: Notify) -> None:
    """Moves whatever came after the checkpoint to quarantine. A kill in here is put right by the next call."""
    quarantine = Quarantine(run)
    where = f"step {found.step:,}" if found.seal else "the beginning"
    for step, problem in found.damage.items():
        message = (
            f"The checkpoint of step {step:,} is damaged ({problem}). It goes to quarantine; resuming from {where}."
        )
        notify("fallback", message, damaged=step)
    for path in [*run.glob(".*"), *(run / CHECKPOINTS).glob(".*"), *(run / SEALS).glob(".*")]:
        if layout.is_unfinished(path.name):
            _clear_unfinished(path, quarantine, notify)
    for folder in (SEALS, CHECKPOINTS):
        for path in sorted((run / folder).glob("step-*"), reverse=True):
            if (layout.step_of(path.name) or 0) > found.step:
                quarantine.take(path)
    quarantine.take(run / layout.SEAL)
    quarantine.take(run / layout.MODEL)
    if found.seal:
        _copy_seal(run, found.seal, quarantine)
    for name in cut_logs(run, found.seal.logs if found.seal else {}, found.step, quarantine):
        message = f"{name} does not match its seal. The weights are whole, so the run goes on, but it will not verify."
        notify("log_damaged", message, log=name)


def _clear_unfinished(path: Path, quarantine: Quarantine, notify: Notify) -> None:
    if path.name.endswith(".pruned"):
        shutil.rmtree(path)
        return
    if path.parent.name == CHECKPOINTS:
        notify("torn_checkpoint", f"A checkpoint was cut off while being written ({path.name}). It goes to quarantine.")
    quarantine.take(path)


def _copy_seal(run: Path, seal: CheckpointSeal, quarantine: Quarantine) -> None:
    path = layout.seal_copy_path(run, seal.step)
    with suppress(Damaged):
        if read_stamped(CheckpointSeal, run, path) == seal:
            return
    quarantine.take(path)
    seal.write(path)
