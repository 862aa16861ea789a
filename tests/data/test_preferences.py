import csv
import json

import pytest
from support.recipes import write_rows

from sealrun.data.dataset import open_dataset
from sealrun.data.order import split
from sealrun.data.preferences import JUDGED, PAIRED
from sealrun.data.settings import DataSettings
from sealrun.data.shapes import TRAINING
from sealrun.errors import InputError


def user(text):
    return {"role": "user", "content": text}


def said(text):
    return {"role": "assistant", "content": text}


def shared(speaker, text):
    return {"from": speaker, "value": text}


def read(folder, records, shape=PAIRED, **settings):
    return open_dataset(str(write_rows(folder / "rows.jsonl", records)), DataSettings(**settings), shape)


def told(row):
    return [(side.good, [turn["content"] for turn in side.messages], side.trained) for side in row.answers]


ASKED, YES, NO = user("Fine?"), said("Yes."), said("No.")
EARLIER = [user("Hi"), said("Hello")]
TOOL = {"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Fine?", "chosen": "Yes.", "rejected": "No."},
        {"prompt": [ASKED], "chosen": [YES], "rejected": [NO]},
        {"chosen": [ASKED, YES], "rejected": [ASKED, NO]},
        {"prompt": "Fine?", "chosen": [ASKED, YES], "rejected": [ASKED, NO], "messages": [ASKED, YES]},
        {"prompt": [ASKED], "chosen": [ASKED, YES], "rejected": [ASKED, NO]},
        {"instruction": "Fine?", "input": "", "chosen": "Yes.", "rejected": "No."},
        {
            "conversations": [shared("human", "Fine?")],
            "chosen": shared("gpt", "Yes."),
            "rejected": shared("gpt", "No."),
        },
        {"messages": [ASKED], "chosen": YES, "rejected": NO},
        {"system": "", "question": "Fine?", "chosen": "Yes.", "rejected": "No."},
        {"input": "Fine?", "chosen": "Yes.", "rejected": "No.", "label": False},
        {"instruction": "Fine?", "chosen_response": "Yes.", "rejected_response": "No."},
        {"input": {"messages": [ASKED]}, "preferred_output": [YES], "non_preferred_output": [NO]},
        {"chosen": "\n\nHuman: Fine?\n\nAssistant: Yes.", "rejected": "\n\nHuman: Fine?\n\nAssistant: No."},
    ],
)
def test_every_shape_of_a_pair_gives_the_same_row(tmp_path, record):
    assert told(read(tmp_path, [record])[0]) == [(True, ["Fine?", "Yes."], (1,)), (False, ["Fine?", "No."], (1,))]


def test_a_table_may_hold_turns_as_json_under_its_own_names(tmp_path):
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["Prompt", "better", "worse"], map(json.dumps, ([ASKED], [YES], [NO]))])
    settings = DataSettings(columns={"chosen": "better", "rejected": "worse"})
    [row] = open_dataset(str(tmp_path / "rows.csv"), settings, PAIRED)
    assert (row.messages, row.rejected.messages) == ([ASKED, YES], [ASKED, NO])


def test_two_whole_texts_have_their_common_words_as_the_prompt(tmp_path):
    [row] = read(tmp_path, [{"chosen": "The sky is blue.", "rejected": "The sky is black."}])
    assert [texts for _, texts, _ in told(row)] == [["The sky is", " blue."], ["The sky is", " black."]]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [*EARLIER, ASKED], "chosen": YES, "rejected": NO},
        {"chosen": [*EARLIER, ASKED, YES], "rejected": [*EARLIER, ASKED, NO]},
        {"instruction": "Fine?", "history": [["Hi", "Hello"]], "chosen": "Yes.", "rejected": "No."},
        {"prompt": "Fine?", "messages": [*EARLIER, ASKED], "chosen": "Yes.", "rejected": "No."},
        {"prompt": "Fine?", "messages": [*EARLIER, ASKED, YES], "chosen": [YES], "rejected": [NO]},
        {"messages": [*EARLIER, ASKED, NO], "label": False},
        {"messages": [*EARLIER, ASKED], "completion": "No.", "label": "0"},
    ],
)
def test_an_earlier_turn_of_the_assistant_is_only_context(tmp_path, record):
    assert {side.trained for side in read(tmp_path, [record], JUDGED)[0].answers} == {(3,)}


def test_answers_may_call_tools_and_only_a_good_one_must_do_so_rightly(tmp_path):
    def calling(name):
        return {"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": "{}"}}]}

    good, bad = [calling("look"), {"role": "tool", "content": "sunny"}, YES], [calling("guess")]
    rows = read(tmp_path, [{"prompt": [ASKED], "chosen": good, "rejected": bad, "tools": json.dumps([TOOL])}])
    assert rows.uses_tools and [(side.trained, side.tools) for side in rows[0].answers] == [
        ((1, 3), [TOOL]),
        ((1,), [TOOL]),
    ]
    with pytest.raises(InputError, match=r"line 1: .*guess"):
        read(tmp_path, [{"prompt": [ASKED], "chosen": bad, "rejected": good, "tools": [TOOL]}])


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Fine?", "completion": "No.", "label": False},
        {"prompt": [ASKED], "completion": [NO], "label": "false"},
        {"instruction": "Fine?", "output": "No.", "kto_tag": False},
        {"messages": [ASKED, NO], "label": 0},
        {"question": "Fine?", "completion": [ASKED, NO], "label": False},
    ],
)
def test_every_shape_of_a_single_answer_gives_the_same_row(tmp_path, record):
    assert told(read(tmp_path, [record], JUDGED)[0]) == [(False, ["Fine?", "No."], (1,))]


@pytest.mark.parametrize(
    ("record", "shape", "words"),
    [
        ({"prompt": "a", "chosen": "b", "rejected": [said("b")]}, PAIRED, "chosen and rejected are the same answer"),
        ({"chosen": [ASKED, YES], "rejected": [user("Well?"), NO]}, PAIRED, "different prompts: they part at turn 1"),
        ({"chosen": [*EARLIER, ASKED, YES], "rejected": [*EARLIER, user("So"), NO]}, PAIRED, "part at turn 3"),
        ({"prompt": [user("So")], "chosen": [ASKED, YES], "rejected": [ASKED, NO]}, PAIRED, "not begin with prompt"),
        ({"prompt": "a", "chosen": "b", "rejected": " "}, PAIRED, "rejected is blank"),
        ({"prompt": "a", "chosen": "b", "rejected": None}, PAIRED, "has chosen and no rejected"),
        ({"chosen": "Yes.", "rejected": "No."}, PAIRED, "has no prompt"),
        ({"prompt": "a", "completion": "b"}, PAIRED, "are for method sft"),
        ({"prompt": "a", "completion": "b", "label": True}, PAIRED, "are for method kto"),
        ({"prompt": "a", "completion": "b"}, JUDGED, "has no label"),
        ({"prompt": "a", "completion": "b", "label": "meh"}, JUDGED, 'label is "meh". Write true'),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, TRAINING, "is for method dpo"),
        ({"prompt": "a", "completion": "b", "label": False}, TRAINING, "method kto"),
    ],
)
def test_a_bad_row_is_named_with_a_remedy(tmp_path, record, shape, words):
    with pytest.raises(InputError, match=r"rows\.jsonl, line 1: ") as raised:
        read(tmp_path, [record], shape)
    assert words in str(raised.value)


def test_a_prompt_may_have_several_pairs_which_a_split_keeps_together(tmp_path):
    records = [{"prompt": f"ask {n % 6}", "chosen": f"yes {n}", "rejected": "no"} for n in range(18)]
    trained, held_out = ({row.prompt[0]["content"] for row in part} for part in split(read(tmp_path, records), 0.3, 0))
    assert held_out and trained.isdisjoint(held_out)
    with pytest.raises(InputError, match=r"line 19: the pair repeats that of rows.jsonl, line 1"):
        read(tmp_path, records + records[:1])
