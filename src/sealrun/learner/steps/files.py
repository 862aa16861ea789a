"""The files that steps hand to each other, and to training and evaluation."""

import json
from collections.abc import Iterable
from typing import Any

from sealrun.data.settings import DataSettings
from sealrun.learner.outputs import Lines
from sealrun.learner.steps.task import Task
from sealrun.storage import Json, hash_file, write_json, write_text


def write_lines(task: Task, name: str, values: Iterable[Any]) -> Lines:
    path = task.folder / name
    write_text(path, "".join(json.dumps(value) + "\n" for value in values))
    return Lines(file=task.relative(path), sha256=hash_file(path))


def data_settings(task: Task) -> DataSettings:
    """How stored rows are read: with the snapshot's tools, and with the repeats that weight a row.

    Nobody is there to shorten an overlong row, so one is dropped, where it would otherwise fail every round.
    """
    own: Json = {"columns": {}, "encoding": "utf-8", "duplicates": "keep", "overlong": "drop", "tools": None}
    if task.snapshot.tools:
        write_json(task.folder / "tools.json", task.snapshot.tools)
        own["tools"] = str(task.folder / "tools.json")
    return task.snapshot.recipe.data.model_copy(update=own)
