import subprocess
import sys

from support.learners import Learner, sides

from sealrun.learner import commands


def decided(learner):
    """The decision alone: the round that it may open is left as it is."""
    result = learner.tick(max_steps=0)
    return result["kind"], result["reason"]


def test_the_baseline_waits_for_enough_rows_and_says_how_many(tmp_path):
    learner = Learner(tmp_path, rows=sides(10))
    kind, reason = decided(learner)
    assert kind == "no_op" and "need 16 rows" in reason and "Add about" in reason
    learner.add(sides(30, 10))
    assert decided(learner)[0] == "baseline"


def test_training_starts_at_exactly_the_minimum_of_new_rows(promoted):
    batch = promoted.add(sides(40, 200))
    new = batch["accepted"] - batch["reserved"]
    promoted.set({"trigger.min_new_rows": new + 1})
    assert f"Too little to train on: {new} new rows" in decided(promoted)[1]
    promoted.set({"trigger.min_new_rows": new})
    assert decided(promoted)[0] == "training"


def test_only_the_origins_that_the_trigger_names_count(promoted):
    promoted.set({"trigger.origins": ["desk"]})
    promoted.add(sides(60, 200))
    assert "on: 0 new rows from desk" in decided(promoted)[1]
    commands.withdraw(promoted.file, promoted.add(sides(60, 300), "desk")["batch"])
    assert decided(promoted)[0] == "no_op"
    promoted.add(sides(60, 400), "desk")
    assert decided(promoted)[0] == "training"


def test_no_round_is_trained_past_the_limit_but_the_monitor_goes_on(promoted):
    promoted.add(sides(60, 200))
    promoted.set({"trigger.max_rounds": 1})
    assert "All 1 rounds of trigger.max_rounds are used. The monitor is due in 2" in decided(promoted)[1]
    promoted.set({"trigger.monitor_hours": 1e-6})
    assert decided(promoted)[0] == "monitor"


def test_a_small_reserve_makes_the_learner_wait_before_training(established):
    reserve = established.status()["rows"]["reserve"]
    established.set({"holdouts.fresh": reserve + 1, "trigger.monitor_hours": 0})
    kind, reason = decided(established)
    assert kind == "no_op" and f"training waits: the reserve holds {reserve} rows" in reason
    established.set({"trigger.max_rounds": 0})
    assert "The monitor is due, but waits" in decided(established)[1]
    established.set({"holdouts.fresh": reserve, "trigger.max_rounds": 1})
    assert decided(established)[0] == "training"


def test_a_no_op_imports_no_torch_and_needs_no_dataset(promoted):
    (promoted.folder / "train.jsonl").unlink()
    command = [sys.executable, "-X", "importtime", "-m", "sealrun", "learner", "tick", promoted.file]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.stdout.startswith("no_op") and "sqlalchemy" in imported
    assert imported.isdisjoint({"torch", "transformers", "dbos", "scipy"})
