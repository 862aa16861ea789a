import pytest
from support.in_process import command
from support.recipes import grpo_recipe, read_lines, training_lines, write_recipe, write_rows
from support.sweeps import pretend, write_sweep

import sealrun
from sealrun.sweeps.launches import new_launch
from sealrun.sweeps.planning import prepare

ROOM = 48
FITS = {"prompt": "fits", "completion": "1"}
LONG_TARGET = {"prompt": "count", "completion": "1234567890" * 10}
LONG_PROMPT = {"prompt": "1234567890" * 10, "completion": "1"}


def conversation(*texts):
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]}


def cutting(folder, rows, name="run", **keys):
    training = {"max_length": ROOM, "max_steps": 1, "global_batch_size": len(rows)}
    return write_recipe(folder, name, rows, data={"overlong": "truncate"}, training=training, **keys)


def inspected(recipe, *changes):
    return command("inspect", recipe, "--json", *(f"--set={change}" for change in changes)).json


def test_a_cut_row_is_its_own_start_with_no_stop_token_and_all_three_places_count_it(tmp_path):
    recipe = cutting(tmp_path, [FITS, LONG_TARGET, LONG_PROMPT])
    whole, report = inspected(recipe, "training.max_length=200")["examples"], inspected(recipe)
    fits, cut = report["examples"][:2]
    assert fits == whole[0] and cut["tokens"] == ROOM and whole[1]["text"].startswith(cut["text"])
    assert cut["trained_text"].isdigit() and not whole[1]["trained_text"].isdigit()
    lost = whole[1]["tokens"] - ROOM
    assert [report["overlong"][key] for key in ("rows", "truncated_rows", "truncated_tokens")] == [2, 1, lost]
    assert f"Cut: 1, which lose {lost} tokens. Dropped: 1." in command("inspect", recipe).stdout

    output = command("train", recipe, "--json")
    assert [output.json[key] for key in ("truncated_rows", "truncated_tokens", "dropped_rows")] == [1, lost, 1]
    assert f"Rows cut to {ROOM} tokens: 1, which lose {lost} tokens." in output.stderr
    assert training_lines(tmp_path / "run")[0]["trained_tokens"] == fits["trained_tokens"] + cut["trained_tokens"]


def test_a_conversation_that_is_cut_inside_a_question_ends_with_the_answer_before_it(tmp_path):
    rows = [conversation("a", "1"), conversation("b", "1", "1234567890" * 10, "2")]
    short, cut = inspected(cutting(tmp_path, rows))["examples"]
    assert (cut["tokens"], cut["trained_text"]) == (short["tokens"], short["trained_text"])


def test_a_huge_row_is_cut_like_any_other(tmp_path):
    rows = [LONG_TARGET, {"prompt": "again", "completion": "1234567890" * 30_000}]
    report = inspected(cutting(tmp_path, rows))
    assert [example["tokens"] for example in report["examples"]] == [ROOM, ROOM]
    assert report["overlong"]["truncated_tokens"] == sum(row["tokens"] - ROOM for row in report["overlong"]["first"])


@pytest.mark.parametrize(
    ("rows", "remedy"),
    [
        ([FITS, LONG_TARGET], 'or set data.overlong to "drop" or "truncate".'),
        ([FITS, LONG_PROMPT], 'or set data.overlong to "drop".'),
        ([LONG_TARGET], 'or set data.overlong to "truncate": as it is, no row fits.'),
    ],
)
def test_the_error_offers_a_cut_where_it_leaves_something_to_train(tmp_path, rows, remedy):
    recipe = cutting(tmp_path, rows)
    assert remedy in command("train", recipe, "--set=data.overlong=error", status=2).stderr
    assert inspected(recipe, "data.overlong=error")["overlong"]["remedy"].endswith(remedy)


def test_a_dataset_that_cuts_would_leave_nothing_of_is_refused(tmp_path):
    assert "no row fits" in command("train", cutting(tmp_path, [LONG_PROMPT]), status=2).stderr


@pytest.mark.parametrize(("scorer", "counts"), [(None, [3, 2, 1]), ("exact", [2, 1, 2])])
def test_held_out_rows_are_cut_too_but_a_scored_one_never_loses_its_question(tmp_path, scorer, counts):
    late_question = conversation("b", "1", "1234567890" * 10, "2")
    write_rows(tmp_path / "dev.jsonl", [FITS, LONG_TARGET, LONG_PROMPT, late_question])
    evaluation = {"dataset": "dev.jsonl", "scorer": scorer, "max_new_tokens": 2}
    result = sealrun.train(cutting(tmp_path, [FITS], evaluation=evaluation))
    assert [result["metrics"][f"eval_rows{kind}"] for kind in ("", "_truncated", "_dropped")] == counts
    assert result["truncated_rows"] == 0


def test_eval_measures_whole_rows_and_drops_those_past_the_models_context(tmp_path):
    sealrun.train(cutting(tmp_path, [FITS]))
    file = write_rows(tmp_path / "dev.jsonl", [LONG_TARGET, {"prompt": "more", "completion": "1234567890" * 2_000}])
    report = sealrun.evaluate(tmp_path / "run", file, overrides={"data.overlong": "truncate"})
    assert report["dropped"] == 1 and report["results"][0]["target_tokens"] > 100


def test_a_prompt_of_grpo_is_dropped_and_never_cut(tmp_path):
    rows = [{"prompt": "say", "number": 0}, {"prompt": "1234567890" * 10, "number": 1}]
    training = {"max_length": ROOM, "max_steps": 1}
    result = sealrun.train(grpo_recipe(tmp_path, rows=rows, data={"overlong": "truncate"}, training=training))
    assert (result["dropped_rows"], result["truncated_rows"]) == (1, 0)
    assert {line["row"] for line in read_lines(tmp_path / "run" / "rollouts.jsonl")} == {0}


def test_the_trl_engine_trains_the_same_cut_tokens(tmp_path):
    pytest.importorskip("trl")
    for engine in ("sealrun", "trl"):
        sealrun.train(cutting(tmp_path, [FITS, LONG_TARGET], engine, runtime={"engine": engine}))
    ours, theirs = (training_lines(tmp_path / engine)[0] for engine in ("sealrun", "trl"))
    assert theirs["tokens"] == ours["tokens"] and theirs["loss"] == pytest.approx(ours["loss"], rel=1e-5)


def test_a_sweeps_audit_warns_that_validation_rows_were_cut(tmp_path):
    sweep = prepare(path := write_sweep(tmp_path))
    new_launch(sweep, sweep.cells).save(sweep)
    for cell in sweep.cells:
        pretend(sweep.plan(cell), eval_rows_truncated=1)
    assert "Up to 1 validation rows were cut" in command("sweep", "audit", path).stdout
