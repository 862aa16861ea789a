"""Takes in rows from the generator or the teacher."""

from dataclasses import asdict

from sealrun.learner import pool
from sealrun.learner.curation import Arrival
from sealrun.learner.intake import take_in
from sealrun.learner.outputs import read_lines
from sealrun.learner.sources import fetch_rows
from sealrun.learner.steps.files import write_lines
from sealrun.learner.steps.task import Task
from sealrun.learner.store import Db
from sealrun.storage import Json


def fetch(task: Task) -> Json:
    with task.store.reading() as db:
        batch = pool.last_batch(db) + 1
    fetched = fetch_rows(task.snapshot, task.step.arguments["source"], task.step.arguments["rows"], batch)
    outputs = {"source": fetched.source, "arrivals": write_lines(task, "rows.jsonl", map(asdict, fetched.arrivals))}
    return {"outputs": outputs, "model": fetched.model, "tokens": fetched.tokens}


def take_in_fetched(db: Db, task: Task, result: Json) -> Json:
    outputs, share = result["outputs"], task.settings.holdouts.reserve_share
    arrivals = [Arrival(**line) for line in read_lines(task.store.home.folder, outputs["arrivals"])]
    return {"outputs": outputs | take_in(db, arrivals, task.step.arguments["source"], outputs["source"], share)}
