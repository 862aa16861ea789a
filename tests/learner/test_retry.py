"""Trying a round's rows again, and what the status says of rollbacks."""

import pytest
from support.learners import Learner, sides
from support.processes import sealrun

from sealrun.errors import InputError
from sealrun.learner import commands
from sealrun.learner.history import History
from sealrun.reports.learner import learner_page


def with_rate(learner, rate):
    return Learner(learner.folder, learner.document, training={"learning_rate": rate})


def test_a_retry_trains_on_the_same_rows_and_is_a_new_decision_on_new_rows(established):
    learner = with_rate(established, 1e-9)
    assert learner.run("training")["outcome"] == "rejected"
    with pytest.raises(InputError, match="Nothing that decides a candidate has changed since round 1"):
        learner.tick(retry=True)
    learner.add(sides(12, 500))
    learner = with_rate(learner, 1e-2)
    assert "`sealrun learner retry`" in learner.run("no_op")["reason"]

    assert learner.tick(retry=True, max_steps=1)["status"] == "open"
    result = sealrun("learner", "retry", learner.file, "--json").json
    assert (result["round"], result["promoted"]) == (2, True) and "learning_rate: 1e-09 -> 0.01" in result["reason"]
    first, second = (
        {step: receipt["outputs"] for step, receipt in learner.receipts(round).items()} for round in (1, 2)
    )
    assert first["build-all"]["dataset"]["sha256"] == second["build-all"]["dataset"]["sha256"]
    assert first["draw"]["sha256"] != second["draw"]["sha256"] and "taken_from" not in second["draw"]
    status = learner.status()
    assert (status["risk"]["decisions"], status["rows"]["fresh"], status["rounds"][2]["retries"]) == (2, 20, 1)
    assert f"{status['batches'][1]['parts']['train']} new rows" in learner.run("no_op")["reason"]
    assert "training, retry of 1" in sealrun("learner", "status", learner.file).stdout
    assert learner_page(learner.file)[0].count("2, retry of 1") == 2


def test_a_batch_that_a_bad_recipe_got_set_aside_is_tried_again_and_cleared(promoted):
    promoted.add(sides(80, 500))
    learner = with_rate(promoted, 1e-9)
    learner.set({"strategies": [{"kind": "all", "last_round": 2}, {"kind": "replay", "first_round": 3}]})
    assert learner.run("training")["outcome"] == "rejected" and learner.status()["batches"][1]["set_aside"]
    learner = with_rate(learner, 1e-2)
    learner.run("training", retry=True)
    rows = [learner.receipts(round)["build-all"]["outputs"]["dataset"]["sha256"] for round in (2, 3)]
    assert rows[0] == rows[1] and not learner.status()["batches"][1]["set_aside"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"trigger.max_rounds": 1}, "a retry is a round"),
        ({"holdouts.fresh": 100}, "rows that no model has been scored on"),
        ({"strategies": ["replay"]}, "replay finds no new ones"),
    ],
)
def test_a_retry_that_cannot_be_judged_opens_no_round(promoted, keys, message):
    learner = with_rate(promoted, 2e-2)
    learner.set(keys)
    with pytest.raises(InputError, match=message):
        learner.tick(retry=True)
    with learner.store() as store, store.reading() as db:
        assert len(History.read(db).rounds) == 2


def test_there_is_nothing_to_retry_before_a_verdict(established):
    with pytest.raises(InputError, match="none can be retried"):
        established.tick(retry=True)


def test_the_status_shows_a_rollback_until_it_is_undone(promoted):
    commands.rollback(promoted.file)
    status, text = promoted.status(), sealrun("learner", "status", promoted.file).stdout
    assert [round["rolled_back"] for round in status["rounds"]] == [False, True]
    assert "Rolled back from round 1 to round 0" in text and "promoted, rolled back" in text
    assert all(words in learner_page(promoted.file)[0] for words in ("promoted, rolled back", "test, rolled back"))
    commands.rollback(promoted.file, 1)
    assert "rolled back" not in learner_page(promoted.file)[0]
    status = promoted.status()
    assert [(each["from_round"], each["round"]) for each in status["rollbacks"]] == [(1, 0), (0, 1)]
    assert not any(round["rolled_back"] for round in status["rounds"])
