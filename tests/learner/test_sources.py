import itertools
import json
import re
import signal
import threading
from collections import Counter

import pytest
from support.learners import TOOLS, Learner, calls
from support.processes import Command

from sealrun.errors import InputError, SealrunError
from sealrun.learner import commands, pool

GENERATOR = """
import itertools
def rows(batch):
    print("chatter")
    row = {}
    yield "not a row"
    for n in itertools.count(batch * 100):
        row.update(prompt=f"{n} {'<>'[n % 2]}", completion="LR"[n % 2])
        yield row
"""


def taught(tmp_path, url, **teacher):
    keys = {"teacher": {"url": url, "model": "sage", "rows": 6} | teacher}
    return Learner(tmp_path, keys, rows=calls(60), tools=TOOLS)


def examples():
    numbers = itertools.count()

    def answer(body):
        count, name = re.search(r'Write (\d+) .* the tool "(\w+)"', body["messages"][0]["content"]).groups()
        found = [{"request": f"{{go}} {next(numbers)}", "name": name, "arguments": {}} for _ in range(int(count))]
        return {"content": f"Sure {{as asked}}:\n```json\n{json.dumps(found, indent=1)}\n```"}

    return answer


def test_a_round_gets_the_rows_that_a_strategy_needs_and_takes_in_more_at_its_end(established):
    (established.folder / "more.py").write_text(GENERATOR)
    strategy = {"kind": "all", "needs": {"generator": 41}, "origins": ["generator"]}
    established.set({"generator": {"function": "more.py:rows", "rows": 9}, "strategies": [strategy]})
    established.run("training")
    receipts = established.receipts()
    first, last = (receipts[step]["outputs"] for step in ("fetch-generator", "take-in-generator"))
    assert (first["accepted"], first["refused"], last["accepted"]) == (40, 1, 8)
    assert receipts["build-all"]["outputs"]["rows"] == 40 - first["reserved"]
    assert f"on: {8 - last['reserved']} new rows" in established.run("no_op")["reason"]


SPLITTING = """
def rows(count, batch, split):
    for n in range(count):
        yield {"prompt": f"{split} {batch} {n}", "completion": "L"}
"""


def test_a_generator_that_asks_for_its_split_fills_each_one_with_rows_made_for_it(tmp_path):
    (tmp_path / "more.py").write_text(SPLITTING)
    learner = Learner(tmp_path, {"generator": {"function": "more.py:rows", "rows": 8}})
    assert commands.add(learner.file, None, "generator")["accepted"] == 4 + 12 + 8
    assert commands.add(learner.file, None, "generator")["accepted"] == 8
    learner.run("baseline")
    with learner.store() as store, store.reading() as db:
        parts = {part: pool.in_use(db, part).values() for part in ("train", "reserve", "dev", "test")}
    made = {part: Counter(re.findall(r"(train|reserve|dev|test) \d", str(list(rows)))) for part, rows in parts.items()}
    assert made == {"train": {"train": 18}, "reserve": {"reserve": 6}, "dev": {"dev": 4}, "test": {"test": 12}}


def test_a_row_that_was_made_to_be_held_out_is_refused_if_a_model_may_have_met_it(established):
    (established.folder / "more.py").write_text("def rows(split):\n    return [{'prompt': 'same', 'completion': 'L'}]")
    established.set({"generator": {"function": "more.py:rows", "rows": 1}})
    commands.withdraw(established.file, commands.add(established.file, None, "generator")["batch"])
    established.set({"generator.rows": 4})
    [refusal] = commands.add(established.file, None, "generator")["refusals"]
    assert refusal["place"] == "generator (reserve), row 1" and "on the training side" in refusal["reason"]


def test_a_generator_that_raises_adds_nothing(established):
    (established.folder / "more.py").write_text("def rows():\n    yield {}\n    raise KeyError('gone')")
    established.set({"generator": {"function": "more.py:rows"}})
    with pytest.raises(SealrunError, match=r"more\.py:rows raised KeyError"):
        commands.add(established.file, None, "generator")
    assert len(established.status()["batches"]) == 1


def test_a_generator_whose_file_raises_is_a_failure_and_no_wrong_input(established):
    (established.folder / "more.py").write_text("def rows(): ...\nraise KeyError('gone')")
    established.set({"generator": {"function": "more.py:rows"}})
    with pytest.raises(SealrunError, match=r"more\.py:rows raised KeyError at .*line 2") as caught:
        commands.add(established.file, None, "generator")
    assert caught.value.exit_status == 1


def test_the_teacher_writes_model_labelled_rows_and_sees_the_tools_but_no_row(tmp_path, chat_server, monkeypatch):
    monkeypatch.setenv("TEACHER_KEY", "dummy-key")
    with chat_server(examples()) as server:
        learner = taught(tmp_path, server.url, api_key_env="TEACHER_KEY", instructions="Be terse.")
        learner.set({"max_new_tokens": 1})
        learner.run("baseline")
    receipt = learner.receipts()["take-in-teacher"]
    assert (receipt["outputs"]["accepted"], receipt["tokens"], receipt["model"]["name"]) == (6, 14, "sage")
    assert [batch["model_labelled"] for batch in learner.status()["batches"]] == [False, True]
    for request in server.requests:
        prompt = request.body["messages"][0]["content"]
        assert (request.path, request.headers["Authorization"]) == ("/v1/chat/completions", "Bearer dummy-key")
        assert json.dumps(TOOLS) in prompt and prompt.endswith("Be terse.") and "^^" not in prompt
    assert not any(b"dummy-key" in path.read_bytes() for path in learner.home.rglob("*") if path.is_file())


def test_the_teachers_bad_examples_are_refused_and_it_is_not_asked_for_ever(tmp_path, chat_server):
    replies = itertools.chain(['{"request": "fly", "name": "fly", "arguments": {}}'], itertools.repeat("No."))
    with chat_server(lambda body: {"content": next(replies)}) as server:
        batch = commands.add(taught(tmp_path, server.url).file, None, "teacher")
    assert len(server.requests) == batch["refused"] == 4 and batch["accepted"] == 0
    assert 'no tool "fly"' in batch["refusals"][0]["reason"] and "holds no example" in batch["refusals"][1]["reason"]


def test_the_rows_that_came_before_the_teacher_failed_are_kept(tmp_path, chat_server):
    answers = iter([examples(), lambda body: (429, "no quota", {"Retry-After": "3600"})])
    with chat_server(lambda body: next(answers)(body)) as server:
        batch = commands.add(taught(tmp_path, server.url).file, None, "teacher")
    assert batch["accepted"] == 3 and re.search(r"gave 3 of 6 rows.* 429: no quota\n.*3,600 s", batch["problem"])


def test_a_stop_ends_the_wait_for_the_teacher_and_keeps_its_rows(tmp_path, chat_server):
    over = threading.Event()
    answers = iter([examples(), lambda body: over.wait() and None])
    with chat_server(lambda body: next(answers)(body)) as server:
        learner = taught(tmp_path, server.url)
        learner.set({"max_new_tokens": 1})
        tick = Command("learner", "tick", learner.file).wait_until(lambda: len(server.requests) == 2)
        tick.send(signal.SIGTERM)
        assert "warning: The teacher gave 3 of 6 rows" in tick.wait().stderr
        over.set()
    assert learner.receipts()["take-in-teacher"]["outputs"]["accepted"] == 3


def test_a_generator_that_stops_giving_rows_is_given_up(established, monkeypatch):
    monkeypatch.setenv("SEALRUN_FUNCTION_SECONDS", "0.2")
    (established.folder / "more.py").write_text("import time\ndef rows():\n    yield {}\n    time.sleep(600)")
    established.set({"generator": {"function": "more.py:rows"}})
    with pytest.raises(SealrunError, match="gave no answer"):
        commands.add(established.file, None, "generator")


@pytest.mark.parametrize(
    ("answer", "message"),
    [((401, "dummy-key is wrong"), "answered 401: … is wrong"), ((200, "<p>"), "not answer with")],
)
def test_a_teachers_failure_is_explained_and_not_retried(tmp_path, chat_server, monkeypatch, answer, message):
    with chat_server(lambda body: answer) as server:
        learner = taught(tmp_path, server.url, api_key_env="TEACHER_KEY")
        with pytest.raises(InputError, match="TEACHER_KEY is not set"):
            commands.add(learner.file, None, "teacher")
        monkeypatch.setenv("TEACHER_KEY", "dummy-key")
        with pytest.raises(SealrunError, match=message):
            commands.add(learner.file, None, "teacher")
    assert len(server.requests) == 1
