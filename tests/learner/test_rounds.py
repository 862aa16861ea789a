import json
import sqlite3
import time
from contextlib import closing

import pytest
from support.learners import Learner, sides
from support.recipes import write_rows

from sealrun.errors import SealrunError
from sealrun.learner import commands
from sealrun.storage import hash_value

SCORER = """
import os
def score(completions, solution):
    {first}
    return [float(text == wanted) for text, wanted in zip(completions, solution)]
"""


def use_scorer(learner, first="pass"):
    (learner.folder / "scorer.py").write_text(SCORER.format(first=first))
    learner.set({"scorer": "scorer.py:score"})


def outcomes(learner, round=-1):
    return {step: receipt["outcome"] for step, receipt in learner.receipts(round).items()}


def test_each_step_leaves_one_hashed_receipt(promoted):
    receipts = promoted.receipts()
    assert " ".join(receipts) == (
        "build-all train-all dev-all select draw evaluate-candidate evaluate-champion decide export conclude"
    )
    for receipt in receipts.values():
        assert receipt["hash"] == hash_value({key: value for key, value in receipt.items() if key != "hash"})
        assert all(receipts[name]["hash"] == digest for name, digest in receipt["inputs"]["steps"].items())
        assert {"sealrun_source", "torch"} <= receipt["environment"].keys() and receipt["outcome"] == "done"
    for step in ("train-all", "evaluate-candidate"):
        assert receipts[step]["tokens"] > 0 and receipts[step]["seconds"] > 0 and receipts[step]["model"]
    assert [each["set"] for each in receipts["evaluate-champion"]["outputs"]["scored"]] == ["fresh"]


def test_a_changed_record_is_noticed(promoted):
    with closing(sqlite3.connect(promoted.home / "records.sqlite")) as db, db:
        db.execute("UPDATE receipts SET body = replace(body, '\"promoted\"', '\"rejected\"')")
    with pytest.raises(SealrunError, match="was changed"):
        promoted.status()


def test_ticks_are_only_added_and_name_their_settings_by_content(promoted):
    before = promoted.status()["ticks"]
    promoted.run("no_op")
    promoted.set({"promotion.alpha": 0.01})
    promoted.run("no_op")
    promoted.run("no_op")
    *kept, first, second, third = promoted.status()["ticks"]
    assert kept == before and second["snapshot"] == third["snapshot"]
    assert [name for name in first["snapshot"] if first["snapshot"][name] != second["snapshot"][name]] == ["settings"]


def test_a_capped_tick_leaves_the_round_open_and_the_round_keeps_its_settings(established):
    first = established.run("training", max_steps=2)
    assert (first["status"], first["steps"], list(established.receipts())) == ("open", 2, ["build-all", "train-all"])
    established.set({"promotion.min_gain": 2.0})
    established.add(sides(60, 200))
    second = established.run("training")
    assert (second["round"], second["steps"], second["promoted"]) == (1, 8, True)
    assert established.tick(max_steps=0)["round"] == 2  # the rows that came during the round are still new


def test_a_failed_step_skips_its_dependants_and_the_next_tick_makes_a_fresh_attempt(established):
    use_scorer(established, "open('%s', 'a').write('x'); raise ValueError('no judge')" % (established.folder / "calls"))
    result = established.tick()
    assert result["status"] == "failed" and "ValueError" in result["failures"][0]["problem"]
    assert list(outcomes(established).values()) == ["done", "done", "failed", *["skipped"] * 7]
    assert len(list(established.home.glob("rounds/*/dev-all/*"))) == 1
    failed = established.receipts()
    assert "fresh attempt" in failed["dev-all"]["next"] and established.status()["rows"]["fresh"] == 0

    use_scorer(established)
    assert established.run("training")["promoted"]
    status = established.status()
    assert [(round["round"], round["attempt"]) for round in status["rounds"]] == [(0, 1), (1, 1), (1, 2)]
    assert established.receipts(1) == failed and status["risk"]["decisions"] == 1
    assert established.receipts()["train-all"]["outputs"]["restored"]["step"] == 40
    # Under another scorer, the champion's stored test score no longer stands.
    assert [each["set"] for each in established.receipts()["evaluate-champion"]["outputs"]["scored"]] == [
        "fresh",
        "test",
    ]


def test_a_step_whose_process_is_killed_fails_with_a_receipt(promoted):
    use_scorer(promoted, "os.kill(os.getpid(), 9)")
    promoted.set({"trigger.monitor_hours": 0})
    assert "ended with signal 9" in promoted.tick()["failures"][0]["problem"]


def test_strategies_and_searched_values_compete_on_dev(established):
    search = {"training.learning_rate": [1e-9, 1e-2], "training.max_steps": [25]}
    established.set({"strategies": ["hard", {"kind": "random", "last_round": 1}, {"kind": "all", "first_round": 2}]})
    established.set({"search": search, "mining": {"max_rows": 5, "scan_rows": 8}})
    established.run("training", max_steps=12)
    receipts = established.receipts()
    selected = receipts["select"]["outputs"]
    assert [each["candidate"] for each in selected["candidates"]] == ["hard.1", "hard.2", "random.1", "random.2"]
    assert selected["search"]["training.learning_rate"] == 1e-2 and selected["dev"] > selected["candidates"][0]["dev"]
    for name in ("hard", "random"):
        built = receipts[f"build-{name}"]["outputs"]
        assert built["rows"] - built["distinct_rows"] == 2 * len(receipts["mine-first"]["outputs"]["hard"]) == 10
    assert "draw" not in receipts and established.status()["rows"]["fresh"] == 0


def test_forgetting_the_sanity_set_blocks_a_promotion_and_its_prompts_leave_training(tmp_path):
    """The base model's answers, whatever they are, pass this scorer. The candidate answers L or R to anything."""
    (tmp_path / "sane.py").write_text("def sane(completions): return [float(c not in 'LR') for c in completions]")
    write_rows(tmp_path / "sanity.jsonl", [{"prompt": row["prompt"].replace(" ", "  ")} for row in sides(5)])
    keys = {"holdouts.sanity": "sanity.jsonl", "holdouts.sanity_scorer": "sane.py:sane"}
    learner = Learner(tmp_path, keys, lora={"r": 8}, evaluation={"dataset": "train.jsonl"})
    learner.run("baseline")
    result = learner.run("training")
    assert result["outcome"] == "rejected" and "the sanity score of 0.000" in result["verdict"]
    assert [each["reason"] for each in learner.status()["refusals"]] == ["its prompt is in the sanity set"] * 5
    plan = json.loads((learner.home / learner.receipts()["train-all"]["outputs"]["run"] / "plan.json").read_text())
    assert (plan["evaluation"]["rows"], plan["shared_prompts"]) == (4, 0)
    warnings = []
    learner.set({"holdouts.test": 20})
    learner.run("no_op", say=warnings.append)
    assert "holdouts.test has changed, but that set is frozen" in warnings[0]


def test_a_freeze_that_failed_after_it_read_the_sanity_set_is_tried_again(tmp_path):
    """The sanity set takes so many prompts from training that too few are left for the dev and test sets."""
    write_rows(tmp_path / "sanity.jsonl", sides(30))
    learner = Learner(tmp_path, {"holdouts.sanity": "sanity.jsonl"}, rows=sides(40))
    assert "can be held out" in learner.tick()["failures"][0]["problem"]
    learner.add(sides(40, 100))
    learner.run("baseline", max_steps=1)
    assert [learner.status()["rows"][part] for part in ("dev", "test", "sanity")] == [4, 12, 30]


@pytest.mark.slow
def test_a_grpo_learner_trains_on_prompts_with_solutions(tmp_path):
    rows = [{"prompt": row["prompt"], "solution": row["completion"]} for row in sides(100)]
    learner = Learner(tmp_path, rows=rows, method="grpo", training={"max_steps": 2, "max_completion_length": 2})
    learner.run("baseline")
    assert learner.run("training")["outcome"] == "rejected"
    assert learner.receipts()["train-all"]["outputs"]["steps"] == 2


def test_a_fresh_attempt_with_the_same_candidate_takes_over_the_drawn_rows(established, chat_server):
    established.set({"holdouts.fresh": established.status()["rows"]["reserve"]})
    with chat_server(lambda body: (400, "no such model")) as server:
        established.set({"serve": {"url": server.url}})
        assert [failure["step"] for failure in established.tick()["failures"]] == ["serve"]
    drawn = established.receipts()["draw"]["outputs"]
    established.set({"serve": None})
    assert established.run("training")["promoted"]
    assert established.receipts()["draw"]["outputs"] == drawn | {"taken_from": "0002-training"}
    assert established.status()["risk"]["decisions"] == 1


def test_a_withdrawn_batch_is_not_taken_over(promoted):
    batch = promoted.add(sides(80, 700))["batch"]
    use_scorer(promoted, "raise ValueError('a bad batch')")
    promoted.set({"trigger": {"max_rounds": 1, "monitor_hours": 0}})
    assert promoted.tick()["status"] == "failed"
    assert promoted.receipts()["draw"]["outputs"]["origins"] == {"added": 10}
    commands.withdraw(promoted.file, batch)
    use_scorer(promoted)
    promoted.run("monitor")
    assert promoted.receipts()["draw"]["outputs"]["origins"] == {"recipe": 10}


def test_after_a_failed_attempt_new_rows_wait_for_the_reserve(established, chat_server):
    established.set({"holdouts.fresh": established.status()["rows"]["reserve"]})
    with chat_server(lambda body: (400, "no such model")) as server:
        established.set({"serve": {"url": server.url}})
        assert established.tick()["status"] == "failed"
    established.add(sides(4, 700))
    assert "training waits" in established.run("no_op")["reason"]


def test_another_candidate_never_meets_the_rows_of_a_failed_attempt(established, chat_server):
    with chat_server(lambda body: (400, "no such model")) as server:
        established.set({"serve": {"url": server.url}})
        assert established.tick()["status"] == "failed"
    established.set({"serve": None, "search": {"seed": [7]}})
    established.run("training")
    assert established.status()["rows"]["fresh"] == 20


def test_a_diverged_candidate_and_an_overlong_row_do_not_hold_the_round_up(established):
    established.add([{"prompt": f"{n} " + "far too long " * 300, "completion": "L"} for n in range(3)])
    established.set({"search": {"training.learning_rate": [1e30, 1e-2]}})
    assert established.run("training")["promoted"]
    receipts = established.receipts()
    assert "not finite" in receipts["train-all.1"]["outputs"]["diverged"]
    assert [each["dev"] is None for each in receipts["select"]["outputs"]["candidates"]] == [True, False]
    assert receipts["train-all.2"]["outputs"]["dropped_rows"] > 0


def test_a_step_ends_when_its_supervisor_is_killed(promoted):
    survived = promoted.folder / "survived"
    use_scorer(promoted, f"import time; os.kill(os.getppid(), 9); time.sleep(2); open('{survived}', 'w')")
    promoted.set({"trigger.monitor_hours": 0})
    assert promoted.tick()["status"] == "paused"
    time.sleep(3)
    assert not survived.exists()
