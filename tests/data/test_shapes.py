import json
import re
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sealrun.data.reading import Refusal, read_rows
from sealrun.data.records import RowError
from sealrun.data.settings import DataSettings
from sealrun.data.shapes import PROMPTS, TARGETS, to_record, to_row


def turn(role, content=None, **fields):
    return {"role": role, "content": content, **fields}


def chat(*messages, **columns):
    return {"messages": list(messages), **columns}


ASK, ANSWER, SYSTEM = turn("user", "2+2?"), turn("assistant", "4"), turn("system", "Be brief.")
CALL = {"type": "function", "function": {"name": "add", "arguments": {"b": 2, "a": 2}}}
CALLING, RESULT = turn("assistant", "", tool_calls=[CALL]), turn("tool", '{"sum": 4}')


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "2+2?", "completion": "4"},
        {"prompt": "2+2?", "completion": 4, "system": "", "tools": None},
        {"prompt": [ASK], "completion": [ANSWER]},
        {"prompt": [ASK], "completion": "4"},
        {"prompt": "2+2?", "completion": ANSWER},
        chat(ASK, ANSWER, tools=[]),
        chat(turn("User", "2+2?", name=None), turn("assistant", 4, weight=1, tool_calls=[])),
        chat(turn("user", [{"type": "text", "text": "2+"}, {"type": "text", "text": "2?"}]), ANSWER),
        {"messages": json.dumps([ASK, ANSWER])},
        {"conversations": [{"from": "human", "value": "2+2?"}, {"from": "gpt", "value": "4"}]},
        {"instruction": "2+2?", "input": "", "output": "4"},
        {"instruction": "", "input": "2+2?", "output": 4},
    ],
)
def test_every_shape_gives_the_same_conversation(load, record):
    (row,) = load([record])
    assert (row.messages, row.trained, row.tools, row.columns) == ([ASK, ANSWER], (1,), None, {})


@pytest.mark.parametrize(
    "record",
    [
        chat(ASK, turn("assistant", None, tool_calls=[CALL]), turn("tool", {"sum": 4}), ANSWER),
        chat(ASK, {"role": "assistant", "tool_calls": [CALL["function"]]}, RESULT, ANSWER),
        chat(ASK, turn("assistant", function_call=CALL["function"]), turn("function", '{"sum": 4}'), ANSWER),
        {
            "conversations": [
                {"from": "human", "value": "2+2?"},
                {"from": "function_call", "value": json.dumps(CALL["function"])},
                {"from": "observation", "value": '{"sum": 4}'},
                {"from": "gpt", "value": "4"},
            ]
        },
    ],
)
def test_calls_and_results_load_in_every_spelling(load, record):
    rows = load([record])
    assert (rows[0].messages, rows[0].trained, rows.uses_tools) == ([ASK, CALLING, RESULT, ANSWER], (1, 3), True)


def test_alpaca_joins_its_input_and_trains_its_history(load):
    record = {"system": "Be brief.", "history": [["2+2?", "4"]], "instruction": "Double", "input": 4, "output": 8.5}
    (row,) = load([record])
    assert row.messages == [SYSTEM, ASK, ANSWER, turn("user", "Double\n\n4"), turn("assistant", "8.5")]
    assert row.trained == (2, 4)


def test_turns_with_weight_0_and_turns_of_the_prompt_are_context(load):
    weighted = chat(ASK, turn("assistant", "5", weight=0), turn("user", "No."), ANSWER)
    (row,) = load([weighted])
    assert (row.trained, row.messages[1]) == ((3,), turn("assistant", "5"))
    assert load([{"prompt": row.messages[:3], "completion": [ANSWER]}])[0].trained == (3,)
    assert load([chat(turn("assistant", "Hello."), ASK, ANSWER)])[0].trained == (2,)


def test_other_fields_and_columns_are_kept(load):
    answer = turn("assistant", "4", reasoning_content="Count.", name="Sum")
    (row,) = load([chat(ASK, answer, **{"Ground Truth": [4.0], "prompt": "2+2?", "label": 0})])
    assert (row.target, row.columns) == (answer, {"ground_truth": [4.0], "prompt": "2+2?", "label": 0})


def test_columns_are_mapped_whatever_their_case(load):
    plain = load([{"prompt": "2+2?", "completion": "4"}])
    columns = {"prompt": "The Question", "completion": "answer"}
    assert load([{"the_question": "2+2?", "Answer": 4}], columns=columns).sha256 == plain.sha256
    assert load([{"prompt": "2+2?", "completion": "4"}], columns=columns).sha256 == plain.sha256
    assert load([chat(ANSWER, the_question="2+2?", answer=4)], columns=columns)[0].messages == [ASK, ANSWER]
    pair = {"prompt": "2+2?", "chosen": "4", "rejected": "5"}
    assert load([pair], columns={"completion": "chosen"})[0].target == ANSWER


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"question": "prompt"}, "{prompt: question}"),
        ({"promt": "question"}, 'Did you mean "prompt"?'),
        ({"prompt": "query"}, 'no "query", which data.columns.prompt names; its other columns are "question"'),
        ({"prompt": "question"}, 'no completion; its other columns are "answer"'),
        ({}, "data.columns, as in {prompt: question, completion: answer}"),
    ],
)
def test_a_wrong_mapping_says_what_to_write(refusal, columns, words):
    assert words in refusal([{"question": "2+2?", "answer": "4"}], columns=columns)


def test_the_recipes_system_prompt_goes_to_rows_that_have_none(load):
    own = chat(turn("developer", "Be long."), ASK, ANSWER)
    rows = load([chat(ASK, ANSWER), own], system="Be brief.")
    assert [(row.messages[0], row.trained) for row in rows] == [(SYSTEM, (2,)), (turn("system", "Be long."), (2,))]
    assert rows.notes == [
        "Rows that keep their own system prompt in place of data.system: 1 (first at train.jsonl, line 2)."
    ]
    assert rows.sha256 == load([chat(SYSTEM, ASK, ANSWER), own]).sha256


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "preference pair"),
        ({"input": {}, "preferred_output": [], "non_preferred_output": []}, "preference pair"),
        ({"prompt": "a", "completion": "b", "label": False}, "label is false"),
        ({"prompt": "a", "completion": "b", "label": "FALSE"}, "label is false"),
        ({"prompt": "a", "completions": ["b"], "labels": [True]}, "stepwise"),
        (chat(ASK, ANSWER, images=["a.png"]), "images is set"),
        (
            chat(turn("user", [{"type": "image_url", "image_url": {}}]), ANSWER),
            'content[0] is a part of type "image_url"',
        ),
        ({"prompt": " \n", "completion": "b"}, "prompt is blank"),
        ({"prompt": "a", "completion": ""}, "completion is blank"),
        ({"prompt": "a", "completion": None}, "no completion"),
        ({"prompt": "a", "completion": True}, "completion is a boolean"),
        ({"prompt": "a", "completion": {"x": 1}}, "completion is an object"),
        ({"prompt": "a", "completion": [ASK]}, "completion has no assistant turn"),
        ({"prompt": [ASK, ANSWER], "completion": "b"}, "prompt ends with an assistant turn"),
        ({"instruction": "", "output": "b"}, "instruction is blank"),
        ({"instruction": "a", "output": "b", "history": [["c"]]}, "history is not a list of pairs"),
        (chat(), "messages is empty"),
        (chat(ASK), "no assistant turn"),
        (chat(ANSWER), "no prompt before it"),
        (chat(turn("system", ""), ANSWER), "the prompt is blank"),
        (chat(turn("user", ""), ANSWER), "messages[0].content is blank"),
        (chat(ASK, turn("assistant")), "messages[1].content is blank"),
        (chat(ASK, turn("assistant", "4", weight=0)), "no assistant turn"),
        (chat(ASK, turn("assistant", "4", weight=0.5)), "messages[1].weight"),
        (chat(ASK, turn("\x1b[2Jbot", "4")), r'messages[1].role is "\x1b[2Jbot"'),
        (chat(ASK, "4"), "messages[1] is text"),
        (chat(turn("user", "a", tool_calls=[CALL]), ANSWER), "Only the assistant"),
        (chat(ASK, turn("assistant", tool_calls=[{"arguments": {}}])), "messages[1].tool_calls[0] names no tool"),
        (chat(ASK, turn("assistant", tool_calls=[{"name": "a", "arguments": "{"}])), "arguments is not valid JSON"),
        (chat(ASK, turn("assistant", tool_calls=[{"name": "a", "arguments": [1]}])), "arguments is a list"),
        (chat(SYSTEM, ASK, ANSWER, system="Other."), "system differs"),
        ({"text": "Once upon a time"}, 'its other columns are "text"'),
    ],
)
def test_a_row_that_would_teach_the_wrong_thing_is_refused_by_name(refusal, record, words):
    message = refusal([{"prompt": "fine", "completion": "fine"}, record])
    assert message.startswith("train.jsonl, line 2: ") and words in message


def test_prompts_need_no_target_but_keep_one(load):
    records = [{"prompt": "1?", "solution": 1}, chat(ASK, ANSWER, turn("user", "Sure?")), chat(ASK, ANSWER)]
    bare, follow_up, answered = load(records, shape=PROMPTS)
    assert (bare.prompt, bare.target, bare.columns, bare.as_text) == ([turn("user", "1?")], None, {"solution": 1}, True)
    assert (len(follow_up.prompt), follow_up.target, follow_up.as_text) == (3, None, False)
    assert (answered.prompt, answered.target) == ([ASK], ANSWER)


def test_a_false_label_is_only_a_column_where_there_is_no_target(load, refusal):
    rows = load([{"prompt": "Is 9 prime?", "label": False}, chat(ASK, label=False)], shape=PROMPTS)
    assert [row.columns for row in rows] == [{"label": False}] * 2
    assert "label is false" in refusal([chat(ASK, ANSWER, label=False)], shape=PROMPTS)


def test_rows_can_be_read_with_a_reason_for_each_refusal(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "a", "completion": "b"}\n{"prompt": "c"}\n{')
    good, lacking, broken = read_rows(str(tmp_path / "a.jsonl"), DataSettings(), TARGETS)
    assert good.target["content"] == "b"
    assert (lacking.place, lacking.record, "no completion" in lacking.reason) == (
        "a.jsonl, line 2",
        {"prompt": "c"},
        True,
    )
    assert isinstance(broken, Refusal) and broken.record is None
    with pytest.raises(RowError, match="not JSON"):
        to_row({"prompt": "a", "completion": {1, 2}})


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "a", "completion": "b", "system": "c", "level": 3},
        {"prompt": "a", "solution": "b"},
        {"prompt": [ASK, CALLING, RESULT]},
        {
            "prompt": [ASK, ANSWER, ASK],
            "completion": [CALLING, RESULT, ANSWER],
            "tools": [{"name": "add", "parameters": {"type": "object"}}],
        },
        chat(ASK, turn("assistant", "5", weight=0), ASK, ANSWER, prompt="a column"),
    ],
)
def test_a_row_written_as_a_record_reads_back_the_same(record):
    row = to_row(record, shape=PROMPTS)
    assert to_row(to_record(row), shape=PROMPTS) == row


WORDS = st.sampled_from(
    ["role", "content", "from", "value", "tool_calls", "function", "name", "arguments", "type", "text", "user", "tool"]
)
anything = st.recursive(
    st.sampled_from([None, True, 0, 1.5, "", "{}", "[]", ASK, CALL]) | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=4,
)


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@settings(derandomize=True, database=None, deadline=None, max_examples=300, suppress_health_check=list(HealthCheck))
@given(kind=st.integers(0, 2), at=st.integers(0, 999), value=anything, shape=st.sampled_from([TARGETS, PROMPTS]))
def test_any_value_in_any_place_gives_a_sound_row_or_a_reason(kind, at, value, shape):
    tool = {
        "type": "function",
        "function": {"name": "add", "parameters": {"properties": {"a": {}, "b": {"type": "integer"}}}},
    }
    records = [
        chat(SYSTEM, ASK, CALLING, RESULT, ANSWER | {"weight": 1}, tools=[tool]),
        {"prompt": [turn("user", [{"type": "text", "text": "a"}])], "completion": [CALLING], "system": "b"},
        {"instruction": "a", "input": "b", "output": "c", "history": [["d", "e"]]},
    ]
    record = json.loads(json.dumps(records[kind]))
    holder, key = (found := list(places(record)))[at % len(found)]
    holder[key] = value
    try:
        row = to_row(record, shape=shape)
    except RowError as error:
        assert str(error).endswith((".", "?"))
    else:
        assert all(isinstance(message["content"], str) for message in row.messages)
        assert all(place > 0 and row.messages[place]["role"] == "assistant" for place in row.trained)
        assert row.trained or shape is PROMPTS


def test_each_shape_in_the_docs_is_read():
    page = (Path(__file__).parents[2] / "docs" / "data.md").read_text()
    blocks = re.findall(r"```json\n(.*?)```", page, re.DOTALL)
    records = [json.loads(text) for block in blocks for text in re.split(r"\n(?=\{)", block)]
    trained = [to_row(record, shape=PROMPTS).trained for record in records]
    assert trained == [(1,), (1,), (4,), (1, 3), (2, 4), (1,), ()]
