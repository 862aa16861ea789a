"""Runs a transformers Trainer's own loop inside a session. SealCallback and the TRL engine both stand on this."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import TrainerCallback

from sealrun.integrations.restoring import require_restored, saving_under_own_names, skip_epochs, write_samples
from sealrun.runs.interfaces import NotBegun, Stepper
from sealrun.runs.results import Result
from sealrun.runs.session import Session
from sealrun.training.rules import require_finite


class _Leave(BaseException):
    """Leaves the Trainer's loop at once. Asked to stop, it would go on to act as if training had ended."""


UNSEALED = ".unsealed"
"""Marks a checkpoint's folder as one that the Trainer is writing for us, and so as ours to move."""


@contextmanager
def _replaced(trainer: Any, name: str, method: Callable[..., object]) -> Iterator[None]:
    earlier = vars(trainer).get(name)
    setattr(trainer, name, method)
    try:
        yield
    finally:
        setattr(trainer, name, earlier) if earlier else delattr(trainer, name)


def _state(trainer: Any) -> dict[str, Tensor]:
    """The trained weights, and what the optimizer keeps for each."""
    weights = {name: value for name, value in trainer.model.named_parameters() if value.requires_grad}
    names = {id(value): name for name, value in weights.items()}
    for number, (weight, kept) in enumerate(getattr(trainer.optimizer, "state", {}).items()):
        for key, value in kept.items() if isinstance(kept, dict) else ():
            if isinstance(value, Tensor):
                weights[f"the optimizer's {key} of {names.get(id(weight), f'tensor {number}')}"] = value
    return weights


class Sealing(TrainerCallback):  # type: ignore[misc]
    """The Trainer does the updates, saves and loads. `stepper.advance` reports an update that is already done."""

    def __init__(self, trainer: Any, session: Session, stepper: Stepper) -> None:
        self.trainer, self.session, self.stepper = trainer, session, stepper
        self._sealed = session.step
        self._due = self._epoch_is_over = False
        self._pause: str | None = None
        self._cleanup = ExitStack()

    def run(self, train: Callable[[str | None], object]) -> Result:
        """`train` takes the checkpoint to resume from. Returns the content of result.json, completed or paused."""
        session, save = self.session, partial(self._save, self.trainer._save_checkpoint)
        with (
            saving_under_own_names(self.trainer.model),
            _replaced(self.trainer, "_save_checkpoint", save),
            self._cleanup,
        ):
            self.trainer.add_callback(self)
            try:
                train(str(session.checkpoint) if session.checkpoint else None)
            except _Leave:
                self.trainer.is_in_train = False
                if self._pause:
                    return session.pause(self._pause)
            except NotBegun:
                if session.step > self._sealed:
                    save(self.trainer.model_wrapped, None)
                    session.rescue(self._take_checkpoint)
                raise
            finally:
                self.trainer.remove_callback(self)
            return session.finish(self.stepper.finish)

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any, **_: Any) -> None:
        # We go last, to see what every other callback asks for. Restoring their states has just reordered them.
        handler = self.trainer.callback_handler
        handler.callbacks = [*(callback for callback in handler.callbacks if callback is not self), self]
        if self.session.checkpoint:
            require_restored(self.trainer, self.session.checkpoint)
            skip_epochs(train_dataloader, int(state.epoch))
        self._pause = self.session.begin(self.stepper.choices, self.stepper.execution)
        if self._pause:
            raise _Leave
        # Resumed from its last checkpoint, a Trainer would train one update too many.
        if state.stateful_callbacks["TrainerControl"]["args"]["should_training_stop"] and self._sealed:
            self._end(state)
            raise _Leave

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._epoch_is_over = False

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.session.log(state.global_step, self.stepper.advance(state.global_step))
        self.steer(state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._epoch_is_over = True
        self.steer(state, control)
        if control.should_training_stop and self._sealed == state.global_step:
            self._end(state)

    def steer(self, state: Any, control: Any) -> None:
        """Has the Trainer save when it or the session wants to, and only once for an update."""
        if self._sealed == state.global_step:
            control.should_save = False
            return
        decision = self.session.decide()
        if self.session.job.patience and self.session.step == self.session.job.total:
            control.should_training_stop = True
        self._pause = self._pause or decision.pause
        self._due = self._due or decision.seal or control.should_save or control.should_training_stop
        # An epoch's last save waits for its end: a resume would skip the evaluation there, and its random draws.
        ends_epoch = control.should_training_stop or control.should_epoch_stop or state.epoch % 1 == 0
        control.should_save = self._due and (self._epoch_is_over or not ends_epoch)

    def _save(self, save: Callable[..., None], *arguments: Any, **options: Any) -> None:
        """The Trainer saves through a random name, which leads nowhere in a folder that takes this one's place."""
        session = self.session
        require_finite(_state(self.trainer), session.step, session.team)
        place = session.job.folder / session.lead(self.place_for_saving)
        self._written = place / f"checkpoint-{session.step}"
        session.hold.require()
        with session.grace.storing(), _replaced(self.trainer, "_get_output_dir", lambda *_, **__: str(place)):
            save(*arguments, **options)
        session.hold.require()

    def place_for_saving(self) -> str:
        """The folder in which the Trainer is to make its checkpoint, as a path from the run's."""
        return self.private_folder.name

    @cached_property
    def private_folder(self) -> Path:
        return self._cleanup.enter_context(self.session.hold.scratch(self.session.job.folder / "trainer"))

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.session.seal(self._take_checkpoint)
        self._sealed, self._due = state.global_step, False
        if control.should_training_stop:
            self._end(state)
        elif self._pause:
            raise _Leave

    def _take_checkpoint(self, folder: Path) -> None:
        # Each rank has written files of its own by the time that all have entered the seal.
        if self.session.team.rank == 0:
            for path in list(self._written.iterdir()):
                if path.name != UNSEALED:
                    path.rename(folder / path.name)
            (self._written / UNSEALED).unlink(missing_ok=True)
            self._written.rmdir()
            write_samples(self.trainer, folder)
        self.stepper.save(folder)

    def _end(self, state: Any) -> None:
        self._pause = None
        self.session.stop_early()
        if self.trainer.args.load_best_model_at_end:
            best = self.session.best_checkpoint()
            state.best_model_checkpoint = str(best) if best else None
