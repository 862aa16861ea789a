"""What a step is given, and what it is made of."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from sealrun.data.settings import DataSettings
from sealrun.learner.history import History
from sealrun.learner.outputs import Intake, Lines, Record, Scored
from sealrun.learner.records import Result, Round, Step, get_snapshot
from sealrun.learner.settings import Settings, Snapshot
from sealrun.learner.store import Db, Store
from sealrun.plans.recipe import ModelSettings
from sealrun.storage import Json, hash_file, write_json, write_text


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
        fetched = [self.round.find(f"fetch-{source}", Intake) for source in ("generator", "teacher")]
        return max([self.round.through_batch, *(intake.batch for intake in fetched if intake)])

    @property
    def home(self) -> Path:
        return self.store.home.folder

    def model_in(self, folder: str) -> ModelSettings:
        """An export or a run, by its folder in the home."""
        return ModelSettings(name=str(self.home / folder), allow_download=self.snapshot.recipe.model.allow_download)

    def scores(self, scored: Scored) -> dict[int, float | None]:
        return {line["row"]: line["score"] for line in scored.results.read(self.home)}

    def relative(self, path: Path) -> str:
        """Records name files from the home, so that it can be moved."""
        return path.relative_to(self.home).as_posix()

    def write_lines(self, name: str, values: Iterable[Any]) -> Lines:
        path = self.folder / name
        write_text(path, "".join(json.dumps(value) + "\n" for value in values))
        return Lines(file=self.relative(path), sha256=hash_file(path))

    def data_settings(self) -> DataSettings:
        """How stored rows are read: with the snapshot's tools, and with the repeats that weight a row.

        Nobody is there to shorten an overlong row, so one is dropped or cut, or it would fail every round.
        """
        own: Json = {"columns": {}, "encoding": "utf-8", "duplicates": "keep", "tools": None}
        own["overlong"] = "truncate" if self.snapshot.recipe.data.overlong == "truncate" else "drop"
        if self.snapshot.tools:
            write_json(self.folder / "tools.json", self.snapshot.tools)
            own["tools"] = str(self.folder / "tools.json")
        return self.snapshot.recipe.data.model_copy(update=own)


@dataclass(frozen=True)
class Action:
    work: Callable[[Task], Result] | None = None
    """Runs in a child process. It may read the records, and writes only into the task's folder."""
    commit: Callable[[Db, Task, Result], Record | Json] | None = None
    """Takes what `work` returned, and adds to its outputs, in the transaction that writes the receipt."""
    needed: Callable[[Round], bool] = lambda round: True


class Paused(BaseException):
    """The step is left unfinished, for the next worker. No Exception, since those are recorded as failures."""
