"""What `eval` says of each row."""

import csv
import json
from pathlib import Path

import pytest
from support.families import WEATHER, calls, says
from support.in_process import command
from support.recipes import read_lines, write_rows
from support.tiny import shared_tiny_model

import sealrun
from sealrun.data.settings import DataSettings
from sealrun.operations.evaluation import evaluate_rows
from sealrun.plans.recipe import ModelSettings

RELEASED_KEYS = {
    *("place", "completion", "score", "unparseable", "finished", "prompt_tokens", "completion_tokens", "loss"),
    *("target_tokens", "dropped", "thought", "answer", "tool_calls", "extra"),
}
OWN = {"Ticket ID": "007", "Score": 5, "completion": "an old answer", "columns.Score": "x", "=note": "a;@SUM(1)"}
MAPPED = ["--column", "prompt=question", "--column", "completion=answer"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(Path("test.jsonl"), [{"question": "=1+1\nså", "answer": "-2", **OWN}, {"question": "b", "answer": "c"}])


def measure(*arguments, data="test.jsonl", **options):
    return command("eval", shared_tiny_model(), "--data", data, "--max-new-tokens", 2, *arguments, **options)


def test_a_row_holds_its_prompt_its_reference_and_its_own_columns_as_they_were_named():
    measure(*MAPPED, "--scorer", "exact", "--system", "S", "--out", "out.jsonl")
    first, second = read_lines(Path("out.jsonl"))
    assert first.keys() == RELEASED_KEYS | {"format", "prompt", "reference", "columns"}
    assert [first[key] for key in ("prompt", "reference", "columns", "score")] == ["=1+1\nså", "-2", OWN, 0]
    assert second["columns"] == {}


@pytest.mark.parametrize(("name", "delimiter"), [("out.csv", ","), ("out.TSV", "\t")])
def test_a_table_keeps_clashing_columns_apart_and_text_as_text(name, delimiter):
    for _ in range(2):  # it replaces its own file
        measure(*MAPPED, "--scorer", "exact", "--against", shared_tiny_model(), "--out", name)
    with Path(name).open(encoding="utf-8-sig", newline="") as file:
        first, second = csv.DictReader(file, delimiter=delimiter)
    assert [first[key] for key in ("prompt", "reference", "score", "against.score")] == [
        "'=1+1\nså",
        "'-2",
        "0.0",
        "0.0",
    ]
    theirs = ("Ticket ID", "columns.Score", "columns.completion", "columns.columns.Score", "'=note")
    assert [first[key] for key in theirs] == list(map(str, OWN.values()))
    assert second["Ticket ID"] == "" and '"a;@SUM(1)"' in Path(name).read_text()


def test_a_table_of_the_users_is_never_replaced():
    Path("mine.csv").write_text("format,place\n1,2\n")
    assert "is kept" in measure(*MAPPED, "--out", "mine.csv", status=2).stderr


def test_a_conversation_is_given_as_messages_and_its_reference_as_calls():
    row = {"messages": [says("system", "Own"), says("user", "A"), calls("A")], "tools": [WEATHER]}
    (found,) = sealrun.evaluate(shared_tiny_model(), [row])["results"]
    assert found["prompt"] == row["messages"][:2] and found["columns"] == {}
    assert found["reference"][0]["function"] == calls("A")["tool_calls"][0]["function"]


def test_columns_stay_with_their_rows_in_a_sample_of_a_one_line_file_with_repeats_dropped():
    Path("one.json").write_text(
        json.dumps([{"prompt": f"p{n // 2}", "completion": "c", "n": n // 2} for n in range(20)])
    )
    result = sealrun.evaluate(shared_tiny_model(), "one.json", max_rows=4, overrides={"data.duplicates": "drop"})
    assert [f"p{row['columns']['n']}" for row in result["results"]] == [row["prompt"] for row in result["results"]]


def test_the_worst_rows_are_printed_worst_first_and_cannot_steer_the_terminal():
    Path("judge.py").write_text("def worth(worth):\n    return worth\n")
    write_rows(Path("w.jsonl"), [{"prompt": f"\x1b[2Jp{n}", "worth": n} for n in (4, 2, 5, 1, 3)])
    shown = measure("--scorer", "judge.py:worth", data="w.jsonl").stdout.partition("The worst rows")[2]
    assert [line.split()[-1] for line in shown.splitlines() if "prompt" in line] == [rf"\x1b[2Jp{n}" for n in (1, 2, 3)]
    write_rows(Path("w.jsonl"), [{"prompt": "right", "worth": 1}])
    assert "The worst rows" not in measure("--scorer", "judge.py:worth", data="w.jsonl").stdout


def test_without_a_scorer_the_worst_row_has_the_highest_loss():
    shown = measure(*MAPPED, "--out", "out.jsonl").stdout.partition("The worst rows\n")[2]
    assert shown.strip().startswith(max(read_lines(Path("out.jsonl")), key=lambda row: row["loss"])["place"])


def test_what_a_learner_stores_holds_no_held_out_text():
    rows = write_rows(Path("private.jsonl"), [{"prompt": "secret", "completion": "secret", "note": "secret"}])
    model = ModelSettings(name=str(shared_tiny_model()))
    (found,) = evaluate_rows(model, str(rows.resolve()), DataSettings(), scorer="exact", max_new_tokens=2)
    assert found.keys() == RELEASED_KEYS and "secret" not in json.dumps(found)
