"""What a step is given, and what it is made of."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from sealrun.learner.history import History
from sealrun.learner.records import Round, Step, get_snapshot
from sealrun.learner.settings import Settings, Snapshot
from sealrun.learner.store import Db, Store
from sealrun.storage import Json


@dataclass(frozen=True)
class Task:
    store: Store
    history: History
    round: Round
    step: Step
    snapshot: Snapshot
    folder: Path
    """This attempt's own. A worker that has been replaced can still write files, so no two attempts share one."""

    @classmethod
    def read(cls, db: Db, store: Store, sequence: int, step: str, folder: Path) -> Self:
        history = History.read(db)
        round = history.round(sequence)
        return cls(store, history, round, round.step(step), get_snapshot(db, round.snapshot), folder)

    @property
    def settings(self) -> Settings:
        return self.snapshot.settings

    @property
    def champion(self) -> Round:
        """The round that made the model which was the champion when this round began."""
        assert self.round.champion is not None
        return self.history.round(self.round.champion)

    @property
    def through_batch(self) -> int:
        """The last batch that this round trains on: the same for every strategy, whatever arrives meanwhile."""
        fetched = [self.round.outputs(step.name) for step in self.round.steps if step.name.startswith("fetch-")]
        return max([self.round.through_batch, *(batch["batch"] for batch in fetched if batch)])

    def path(self, relative: str) -> Path:
        return self.store.home.folder / relative

    def relative(self, path: Path) -> str:
        return self.store.home.relative(path)


@dataclass(frozen=True)
class Action:
    """Both parts return fields of the receipt: `outputs`, and where they apply `model` and `tokens`."""

    work: Callable[[Task], Json] | None = None
    """Runs in a child process. It may read the records, and writes only into the task's folder."""
    commit: Callable[[Db, Task, Json], Json] | None = None
    """Takes what `work` returned, and runs in the transaction that writes the receipt."""
    needed: Callable[[Round], bool] = lambda round: True


class Paused(BaseException):
    """The step is left unfinished, for the next worker. No Exception, since those are recorded as failures."""
