"""Real processes that are run together, killed and frozen, on SQLite and on PostgreSQL."""

import json
import os
import signal
import sqlite3
import time
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from support.learners import Learner
from support.processes import Command, sealrun

from sealrun.learner import commands, engine, pointer
from sealrun.learner.pointer import hash_export
from sealrun.runs.verify import require_finished

pytestmark = pytest.mark.slow
STEPS = 250


@pytest.fixture
def learner(tmp_path, database):
    """Its training lasts long enough to be caught in the middle."""
    learner = Learner(tmp_path, {"database": database}, training={"max_steps": STEPS}, checkpoint={"every_steps": 10})
    learner.run("baseline")
    return learner


@pytest.fixture
def start():
    started = []

    def start(command, learner, *arguments):
        started.append(Command("learner", command, learner.file, "--json", *arguments))
        return started[-1]

    yield start
    for command in started:
        command.send(signal.SIGKILL)


def runs(learner):
    return sorted(learner.home.glob("rounds/*/train-all/*/run"))


def in_training(learner, command):
    command.wait_until(lambda: any(learner.home.glob("rounds/*/train-all/*/run/seals/step-00000020.json")))
    assert command.status is None, command.stderr
    return command


def trainer_of(run):
    return [event for line in (run / "events.jsonl").read_text().splitlines() if "pid" in (event := json.loads(line))][
        -1
    ]["pid"]


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def test_two_ticks_at_once_make_one_round(tmp_path, database, start):
    learner = Learner(tmp_path, {"database": database, "trigger.max_rounds": 0})
    for kind in ("baseline", "training"):  # the first pair also races to make the home and the tables
        ticks = [command.wait() for command in [start("tick", learner), start("tick", learner)]]
        assert [(tick.status, tick.json["kind"]) for tick in ticks] == [(0, kind)] * 2, (
            ticks[0].stderr + ticks[1].stderr
        )
        assert sum(tick.json["steps"] for tick in ticks) == len(learner.receipts())
        learner.set({"trigger.max_rounds": 5})
    status = learner.status()
    assert [round["outcome"] for round in status["rounds"]] == ["established", "promoted"]
    assert (len(status["batches"]), len(status["pointer"]), len(runs(learner)), status["rows"]["fresh"]) == (
        1,
        2,
        1,
        10,
    )


def test_a_worker_killed_in_training_is_replaced_from_the_newest_seal_in_a_new_folder(learner, start):
    worker = in_training(learner, start("tick", learner))
    os.killpg(worker.pid, signal.SIGKILL)
    (first,) = runs(learner)
    wait_for(lambda: not Path(f"/proc/{trainer_of(first)}").exists())
    newest = max(int(path.name.removeprefix("step-")) for path in first.glob("checkpoints/step-*"))
    left = hash_export(first)

    assert learner.run("training")["promoted"]
    outputs = learner.receipts()["train-all"]["outputs"]
    assert outputs["restored"] == {"from": str(first.relative_to(learner.home)), "step": newest} and newest < STEPS
    assert learner.home / outputs["run"] != first and hash_export(first) == left
    assert sealrun("verify", learner.home / outputs["run"]).status == 0
    assert len(learner.status()["rounds"]) == 2


def test_a_worker_that_is_frozen_replaced_and_woken_changes_nothing(learner, start):
    zombie = in_training(learner, start("tick", learner, "--set", "lease_seconds=2"))
    trainer = trainer_of(runs(learner)[0])
    os.kill(trainer, signal.SIGSTOP)
    with ExitStack() as locks:  # frozen inside a write, it would block SQLite for all, as the docs say
        for file in learner.home.glob("*.sqlite"):
            locks.enter_context(closing(sqlite3.connect(file, timeout=60))).execute("BEGIN IMMEDIATE")
        zombie.send(signal.SIGSTOP)
        time.sleep(0.2)

    assert learner.run("training")["promoted"]
    commands.rollback(learner.file)  # so that a second promotion would show
    before, winner = learner.status(), learner.home / learner.receipts()["train-all"]["folder"]
    files = [hash_export(folder) for folder in (winner, learner.home / "rounds" / "0002-training" / "export")]

    os.kill(trainer, signal.SIGCONT)
    wait_for(lambda: not Path(f"/proc/{trainer}").exists())  # it trains to its end, and hands in a result
    zombie.send(signal.SIGCONT)
    assert zombie.wait().status == 0 and "has taken over train-all" in zombie.stderr
    assert all(require_finished(run) for run in runs(learner)) and len(runs(learner)) == 2
    assert len({require_finished(run).weights_sha256 for run in runs(learner)}) == 1
    assert learner.status() == before and (learner.home / "champion").readlink().parts[1] == "0001-baseline"
    assert [hash_export(folder) for folder in (winner, learner.home / "rounds" / "0002-training" / "export")] == files


@pytest.mark.parametrize(
    ("place", "name", "pointer_at", "link_at"),
    [(engine, "add_receipt", 0, 0), (Path, "replace", 1, 0), (pointer, "sync", 1, 1)],
    ids=["in the transaction", "before the link", "after the link"],
)
def test_a_kill_during_promotion_leaves_the_old_champion_or_the_new_one(
    tmp_path, database, place, name, pointer_at, link_at
):
    learner = Learner(tmp_path, {"database": database})
    learner.run("baseline")
    learner.run("training", max_steps=9)
    if (pid := os.fork()) == 0:
        setattr(place, name, lambda *arguments: os.kill(os.getpid(), signal.SIGKILL))
        try:
            learner.tick()
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL
    exports = [learner.receipts(round)["export"]["outputs"]["files"] for round in (0, 1)]
    assert learner.status()["champion"]["round"] == pointer_at
    assert hash_export(learner.home / "champion") == exports[link_at]

    assert learner.tick()["failures"] == []
    assert [move["round"] for move in learner.status()["pointer"]] == [0, 1]
    assert hash_export(learner.home / "champion") == exports[1]


def test_a_step_that_outlives_three_workers_fails_and_is_not_tried_for_ever(established, start):
    (established.folder / "slow.py").write_text("import time\ndef score(): time.sleep(600)")
    established.set({"scorer": "slow.py:score", "trigger": {"max_rounds": 0, "monitor_hours": 0}})
    for attempts in (1, 2, 3):
        worker = start("tick", established)
        worker.wait_until(lambda count=attempts: len(list(established.home.glob("rounds/0002*/evaluate/*"))) == count)
        worker.send(signal.SIGKILL)
        worker.wait()
    assert "3 workers stopped" in sealrun("learner", "tick", established.file, status=1).stdout


def test_a_signal_pauses_training_at_a_seal_and_a_scheduled_worker_goes_on(learner, start):
    tick = in_training(learner, start("tick", learner))
    tick.send(signal.SIGTERM)
    assert (tick.wait().status, tick.json["status"]) == (75, "paused")

    workers = [start("work", learner, "--every", "1") for _ in range(2)]
    wait_for(lambda: learner.status()["champion"]["round"] == 1)
    assert learner.receipts()["train-all"]["outputs"]["restored"]["step"] >= 20
    learner.set({"trigger.monitor_hours": 0})
    wait_for(lambda: any(round["monitor"] for round in learner.status()["rounds"]))
    for worker in workers:
        worker.send(signal.SIGINT)
    assert [worker.wait().status for worker in workers] == [0, 0]
    slots = [tick["slot"] for tick in learner.status()["ticks"] if tick["slot"]]
    assert len(slots) == len(set(slots)) > 1


def test_a_worker_outlasts_the_loss_of_its_database(tmp_path, postgres, start):
    learner = Learner(tmp_path, {"database": postgres.url, "lease_seconds": 2})
    worker = start("work", learner, "--max-steps", "4")
    worker.wait_until(lambda: any(learner.home.glob("workers/*")) and "is ready" in worker.stderr)
    postgres.admin.execute(f"ALTER DATABASE {postgres.name} ALLOW_CONNECTIONS false")
    postgres.admin.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s", [postgres.name])
    worker.wait_until(lambda: "error: The learner's database" in worker.stderr)
    postgres.admin.execute(f"ALTER DATABASE {postgres.name} ALLOW_CONNECTIONS true")
    assert learner.run("baseline", max_steps=0)["status"] == "open"
    assert worker.wait().json["steps"] == 4 and learner.status()["champion"]["round"] == 0


def test_pauses_do_not_count_as_lost_workers(established, start):
    (established.folder / "slow.py").write_text("import time\ndef score(): time.sleep(600)")
    established.set({"scorer": "slow.py:score", "trigger": {"max_rounds": 0, "monitor_hours": 0}})
    for attempts in range(1, 6):
        worker = start("tick", established)
        worker.wait_until(lambda count=attempts: len(list(established.home.glob("rounds/0002*/evaluate/*"))) == count)
        worker.send(signal.SIGTERM)
        assert worker.wait().status == 75, worker.stdout
