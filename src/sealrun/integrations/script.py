"""A script's Trainer as a run's stepper: what it logs, saves and loads, and the links to its checkpoints."""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerState

from sealrun.errors import InputError
from sealrun.integrations.appended import Appended
from sealrun.integrations.restoring import base_sample, require_restored, trained_weights, write_samples
from sealrun.integrations.script_state import ScriptState
from sealrun.integrations.sealing import UNSEALED, Sealing
from sealrun.runs import layout
from sealrun.runs.interfaces import Choices, Update
from sealrun.runs.results import Result
from sealrun.runs.session import Session
from sealrun.storage import Json, scratch
from sealrun.training.machine import hardware
from sealrun.training.weights import hash_weights

_STATE = "trainer_state.json"
_TIMES = ("_runtime", "_per_second", "_time")


class Script(Sealing):
    """It is its own stepper, which knows of the training only what the Trainer logs."""

    def __init__(self, trainer: Any, session: Session, appended: Appended, state: ScriptState) -> None:
        super().__init__(trainer, session, self)
        args, self._leads = trainer.args, session.team.rank == 0
        base = session.lead(lambda: base_sample(trainer))
        self.choices = session.choices or Choices(initial_weights_sha256=self._weights_sha256(), base_sha256=base)
        if self.choices.base_sha256 not in (None, base):
            raise InputError(
                f"The model under the adapter has other weights than when {session.job.folder} began.\n"
                "Load the earlier model again, or give the Trainer a new output_dir."
            )
        self.execution = hardware(args.device) | {"per_device_train_batch_size": args.per_device_train_batch_size}
        self._output: Any = None
        self._appended, self._state = appended, state
        self._output_dir = session.job.folder.parent

    def run(self, train: Callable[[str | None], object]) -> Result:
        def keep_output(checkpoint: str | None) -> None:
            self._output = train(checkpoint)

        for path in unsealed(self._output_dir) if self._leads else []:
            if (path / UNSEALED).exists():
                self.session.notify("torn_checkpoint", f"{path.name} was never sealed. It goes to quarantine.")
                path.rename(self.session.hold.quarantine().place_for(path.name))
        self._drop_stale_links()
        link_checkpoints(self.session)
        if checkpoint := self.session.checkpoint:
            self.load(checkpoint)
        self.choices = self.choices.model_copy(update={"appended": self._appended.bring_back(self.session)})
        try:
            return super().run(keep_output)
        finally:
            self._drop_stale_links()

    def place_for_saving(self) -> str:
        """Other callbacks expect the checkpoint in output_dir, but the Trainer must overwrite nothing there."""
        way = self._way_to_output_dir
        written = self.session.job.folder / way / f"checkpoint-{self.session.step}"
        if os.path.lexists(written):
            message = f"{written.name} in {self._output_dir} is not this run's, and stays. The checkpoint gets no link."
            self.session.notify("name_taken", message)
            return super().place_for_saving()
        written.mkdir()
        (written / UNSEALED).touch()
        return way

    @cached_property
    def _way_to_output_dir(self) -> str:
        self.session.hold.require()
        link = self._cleanup.enter_context(scratch(self.session.job.folder / "output_dir"))
        with suppress(OSError):  # not every file system has links
            link.symlink_to("..")
        self.session.hold.require()
        return link.name if link.is_symlink() else ".."

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any, **_: Any) -> None:
        if checkpoint := self.session.checkpoint:
            self.load(checkpoint)  # again, since the script's callbacks may have set it to its first values just now
        super().on_train_begin(args, state, control, train_dataloader)

    def on_log(self, args: Any, state: Any, control: Any, logs: Json, **_: Any) -> None:
        if "train_runtime" not in logs:  # the closing summary, which is of this start alone
            line = {key: value for key, value in _numbers(logs).items() if not key.endswith(_TIMES)}
            self.session.log(state.global_step, Update({layout.METRICS: [line | {"step": state.global_step}]}))

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Json, **_: Any) -> None:
        scores = {key: value for key, value in _numbers(metrics).items() if value is not None}
        scores = {key: value for key, value in scores.items() if key != "epoch" and not key.endswith(_TIMES)}
        self.session.log(state.global_step, Update({}, evaluation=scores))
        self.steer(state, control)

    def advance(self, step: int) -> Update:
        return Update({})

    def save(self, folder: Path) -> None:
        """Scripts expect a checkpoint, and the best one, where the Trainer would have put them."""
        state, step = self.trainer.state, self.session.step
        self._save_own(folder)
        if best := state.best_model_checkpoint:
            state.best_model_checkpoint = str(Path(self.trainer.args.output_dir, Path(best).name))
        if self._leads:
            state.save_to_json(str(folder / _STATE))
            self._drop_stale_links()
            link = self.session.job.folder / self._way_to_output_dir / f"checkpoint-{step}"
            with suppress(OSError):  # the name is taken, or the file system has no links
                link.symlink_to(layout.checkpoint_path(Path(layout.BELOW_TRAINER), step))

    def load(self, folder: Path) -> None:
        """The Trainer loads the rest."""
        self._state.load(folder)

    def _save_own(self, folder: Path) -> None:
        self._state.save(folder)
        self._appended.take_in(self.session)

    def finish(self, model_folder: Path | None, best: Path | None) -> Json:
        assert model_folder
        trainer = self.trainer
        if best and self._output is None:  # its loop was left before it got that far
            trainer._load_best_model()
            require_restored(trainer, best)
        trainer.save_model(str(model_folder), _internal_call=True)
        self._save_own(model_folder)
        if self._leads:
            trainer.state.save_to_json(str(model_folder / _STATE))
            write_samples(trainer, model_folder)
        step = layout.step_of(best.name) if best else self.session.step
        lines = [line for line in trainer.state.log_history if line["step"] == step]
        scores = {key: value for line in lines for key, value in _numbers(line).items() if key.startswith("eval_")}
        return {
            "initial_weights_sha256": self.choices.initial_weights_sha256,
            "weights_sha256": self._weights_sha256(),
            "model_step": step,
            "metrics": {key: value for key, value in scores.items() if not key.endswith(_TIMES)},
            "trainer_metrics": _numbers(self._output.metrics) if self._output else {},
        }

    def _weights_sha256(self) -> str | None:
        return hash_weights(weights) if (weights := trained_weights(self.trainer)) else None

    def _drop_stale_links(self) -> None:
        for path in self._output_dir.glob("checkpoint-*") if self._leads and self.session.hold.is_held else []:
            is_ours = path.is_symlink() and path.readlink().parent == Path(layout.BELOW_TRAINER, layout.CHECKPOINTS)
            if is_ours and not (path / layout.SEAL).exists():
                path.unlink()


def link_checkpoints(session: Session) -> None:
    """Those that came from a copy have no link in output_dir yet."""
    run = session.job.folder
    for step in layout.steps_in(run / layout.CHECKPOINTS) if session.team.rank == 0 else []:
        with suppress(OSError):  # it has one, the name is taken, or the file system has no links
            (run.parent / f"checkpoint-{step}").symlink_to(layout.checkpoint_path(Path(layout.BELOW_TRAINER), step))


def unsealed(output: Path) -> list[Path]:
    found = [path for path in output.glob("checkpoint-*") if path.name.removeprefix("checkpoint-").isdecimal()]
    return sorted(path for path in found if not path.is_symlink())


def _numbers(values: Json) -> Json:
    """What JSON can hold of a Trainer's log line. A number that is not finite becomes null."""
    plain = {
        key: value.item() if torch.is_tensor(value) and value.numel() == 1 else value for key, value in values.items()
    }
    numbers = {key: float(value) for key, value in plain.items() if isinstance(value, Real)}
    return {key: value if math.isfinite(value) else None for key, value in numbers.items()}


def load_finished(trainer: Any, folder: Path) -> None:
    """The script goes on to evaluate, save or upload its model, which must then be the trained one."""
    trainer._load_from_checkpoint(str(folder))
    require_restored(trainer, folder)
    state = trainer.state = TrainerState.load_from_json(str(folder / _STATE))
    state.init_training_references(trainer, state.max_steps, state.num_train_epochs, None)
