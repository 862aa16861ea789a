import json
import shutil
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from sealrun.errors import SealrunError
from sealrun.learner import outputs
from sealrun.learner.home import find_home
from sealrun.learner.records import Result, get_snapshot, read_rounds
from sealrun.learner.status import learner_status
from sealrun.learner.store import RECORDS, open_store

KINDS = {
    "export": outputs.Export,
    "evaluate": outputs.Evaluation,
    "dev": outputs.Evaluation,
    "build": outputs.Built,
    "train": outputs.Trained,
    "select": outputs.Selection,
    "draw": outputs.Holdout,
    "decide": outputs.Judgement,
    "conclude": outputs.Conclusion,
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """As the first release left it."""
    folder = tmp_path_factory.mktemp("stored")
    with tarfile.open(Path(__file__).parents[1] / "fixtures" / "format-1.tar.xz") as archive:
        archive.extractall(folder, [each for each in archive if "stores/learner/" in each.name], filter="tar")
    return folder / "stores/learner/home"


def test_the_status_shows_stored_records_as_they_are_stored(home):
    status = learner_status(home)
    receipts = [receipt for round in status["rounds"] for receipt in round["receipts"]]
    with closing(sqlite3.connect(home / "records.sqlite")) as db:
        for table, shown in (("receipts", receipts), ("ticks", status["ticks"]), ("pointer", status["pointer"])):
            rows = db.execute(f"SELECT hash, body FROM {table}")
            stored = {digest: json.loads(body) | {"hash": digest} for digest, body in rows}
            assert stored and {record["hash"]: record for record in shown} == stored


def test_stored_outputs_lose_nothing_to_their_types(home):
    with open_store(find_home(home)) as store, store.reading() as db:
        steps = [(round, step, step.partition("-")[0]) for round in read_rounds(db) for step in round.receipts]
    assert {kind for _, _, kind in steps} == {"freeze", *KINDS}
    for round, step, kind in steps:
        stored = round.receipts[step].outputs
        if kind == "freeze":
            assert stored and {part: outputs.Holdout(**each).to_json() for part, each in stored.items()} == stored
        else:
            assert Result(outputs=round.get(step, KINDS[kind])).outputs == stored


def test_a_snapshot_that_has_lost_a_part_is_refused(home, tmp_path):
    copy = shutil.copytree(home, tmp_path / "home", symlinks=True)
    with open_store(find_home(copy)) as store, store.writing() as db:
        hashes = read_rounds(db)[0].snapshot
        assert get_snapshot(db, hashes).recipe.method == "sft"
        db.execute(RECORDS.delete().where(RECORDS.c.hash == hashes["tools"]))
        with pytest.raises(SealrunError, match=f"record {hashes['tools']} is missing"):
            get_snapshot(db, hashes)


@pytest.mark.parametrize(
    "kept",
    [
        {},
        {"outcome": "not_needed"},
        {"outcome": "failed", "problem": "It broke.", "next": "Mend it.", "seconds": 1.5, "folder": "rounds/a"},
        {"outputs": {"source": "caf\udce9.py:rows"}, "model": None, "tokens": 3, "seconds": 1.5, "folder": "rounds/a"},
    ],
)
def test_work_that_dbos_has_kept_is_committed_as_it_was(kept):
    assert Result(**kept).to_json() == kept and Result(**kept).outcome == kept.get("outcome", "done")
