import csv
import datetime
import gzip
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sealrun.data import parquet as parquet_reader
from sealrun.data import readers
from sealrun.data.dataset import open_dataset
from sealrun.data.records import MAX_DEPTH, MAX_ROW_CHARACTERS, RowError
from sealrun.data.settings import DataSettings
from sealrun.data.shapes import TARGETS
from sealrun.errors import InputError

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=30, suppress_health_check=list(HealthCheck)
)
ROWS = [
    {"prompt": 'Say "hi", twice; please', "completion": "hi\nhi"},
    {"prompt": "one\u2028two\x85three\x0cfour", "completion": "café\t☕"},
    {"prompt": " 2+2 ", "completion": "4"},
]


def lines(rows, **options):
    return "".join(json.dumps(row, ensure_ascii=False, **options) + "\n" for row in rows)


def table(rows, **options):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n", **options)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def parquet(rows):
    data = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), data, row_group_size=2)
    return data.getvalue()


def renamed(rows):
    return [{" Completion ": row["completion"], "PROMPT": row["prompt"]} for row in rows]


FORMS = {
    "lines.jsonl": lines,
    "lines.json": lines,
    "no-suffix": lines,
    "escaped.jsonl": lambda rows: "\n".join(map(json.dumps, rows)),
    "bom-crlf.jsonl": lambda rows: "\ufeff" + lines(rows).replace("\n", "\r\n"),
    "cr.jsonl": lambda rows: lines(rows).replace("\n", "\r"),
    "blank-lines.jsonl": lambda rows: "\n \n" + lines(rows).replace("\n", "\n\t\n"),
    "names.jsonl": lambda rows: lines(renamed(rows)),
    "indented.jsonl": lambda rows: lines(rows, indent=2),
    "packed.jsonl.gz": lambda rows: gzip.compress(("\ufeff" + lines(rows)).encode()),
    "array.json": lambda rows: json.dumps(rows),
    "last-comma.json": lambda rows: json.dumps(rows, indent=1)[:-2] + ",\n]\n",
    "bom-array.JSON": lambda rows: "\ufeff\n" + json.dumps(rows, indent=1, ensure_ascii=False),
    "commas.csv": table,
    "excel.csv": lambda rows: "\ufeff" + table(renamed(rows), delimiter=";").replace("\n", "\r\n") + ";\r\n",
    "declared.csv": lambda rows: "sep=;\n\n" + table(rows, delimiter=";", quoting=csv.QUOTE_ALL),
    "pandas.csv": lambda rows: table([{"": number} | row for number, row in enumerate(rows)]),
    "tabs.tsv": lambda rows: table(rows, delimiter="\t"),
    "quoted.tsv": lambda rows: table(rows, delimiter="\t", quoting=csv.QUOTE_ALL),
    "packed.csv.gz": lambda rows: gzip.compress(table(rows).encode()),
    "table.parquet": parquet,
}


def texts(rows):
    return [{"prompt": row.messages[0]["content"], "completion": row.messages[1]["content"]} for row in rows]


@pytest.mark.parametrize("name", FORMS)
def test_every_way_of_saving_gives_the_rows_of_the_clean_file(load, name):
    """A BOM does not change the schema, and U+2028 does not split a row."""
    rows = load(FORMS[name](ROWS), name)
    assert texts(rows) == ROWS
    assert rows.sha256 == load(ROWS).sha256


# A CSV file cannot tell a carriage return in a cell from a line ending.
awkward = st.lists(st.sampled_from("\"',;|\t\n\\{}[] \u2028\ufeff\x85\x0b\x1a\x1ea0é😀"), max_size=8).map("".join)
pairs = st.fixed_dictionaries({"prompt": awkward.map("q{}".format), "completion": awkward.map("a{}".format)})


@seeded
@given(rows=st.lists(pairs, min_size=1, max_size=4))
def test_any_text_survives_every_format(tmp_path, rows):
    for name, form in FORMS.items():
        content = form(rows)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        records = [record for _, record in readers.read_records(tmp_path / name, "utf-8")]
        assert [{key.strip().lower(): value for key, value in record.items()} for record in records] == rows, name


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | awkward,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(awkward, inner, max_size=3),
    max_leaves=6,
)


@seeded
@given(rows=st.lists(st.dictionaries(awkward, values, min_size=1, max_size=2), max_size=4), piece=st.integers(1, 9))
def test_an_array_reads_the_same_wherever_its_pieces_end(tmp_path, monkeypatch, rows, piece):
    monkeypatch.setattr(readers, "_PIECE", piece)
    text = json.dumps(rows, indent=1)
    (tmp_path / "rows.json").write_text(text)
    starts = [number for number, line in enumerate(text.split("\n"), 1) if line.startswith(" {")]
    assert list(readers.read_records(tmp_path / "rows.json", "utf-8")) == list(zip(starts, rows, strict=True))


@settings(seeded, max_examples=150)
@given(name=st.sampled_from(sorted(FORMS)), at=st.integers(0, 2000), cut=st.integers(0, 9), junk=st.binary(max_size=4))
def test_a_damaged_file_gives_records_or_an_error_and_no_traceback(tmp_path, name, at, cut, junk):
    content = FORMS[name](ROWS)
    content = content if isinstance(content, bytes) else content.encode()
    at %= len(content)
    (tmp_path / name).write_bytes(content[:at] + junk + content[at + cut :])
    try:
        records = list(readers.read_records(tmp_path / name, "utf-8"))
    except InputError as error:
        assert name in str(error)
    else:
        assert all(line >= 1 for line, _ in records)
        assert json.dumps(
            [record for _, record in records if not isinstance(record, RowError)], ensure_ascii=False
        ).encode()


@pytest.mark.parametrize("name", ["lines.jsonl", "commas.csv", "bom-array.JSON"])
def test_bytes_of_another_encoding_are_blamed_on_their_line_until_it_is_named(load, refusal, name):
    rows = [{"prompt": "a", "completion": "b"}, {"prompt": "café", "completion": "c"}]
    content = FORMS[name](rows).removeprefix("\ufeff")
    line = {"lines.jsonl": 2, "commas.csv": 3, "bom-array.JSON": 8}[name]
    message = refusal(content.encode("cp1252"), name)
    assert f"{name}, line {line}: the byte 0xE9" in message and "data.encoding" in message
    assert "utf-16" in refusal(content.encode("utf-16"), name)
    for encoding in ("cp1252", "utf-16", "utf-16-be", "utf-8-sig"):
        assert load(content.encode(encoding), name, encoding=encoding).sha256 == load(rows).sha256


@pytest.mark.parametrize("encoding", ["utf-8", "UTF8", "utf-8-sig"])
def test_utf_8_may_have_a_bom_however_the_recipe_spells_it(load, encoding):
    assert texts(load("\ufeff" + lines(ROWS), encoding=encoding)) == ROWS


@pytest.mark.parametrize("encoding", ["klingon", "hex", "utf-16", "utf-32"])
def test_a_wrong_encoding_names_the_key(refusal, encoding):
    assert "data.encoding" in refusal(ROWS, encoding=encoding)


def test_errors_name_file_line_field_and_remedy_for_many_rows_at_once(refusal):
    """No error blames the first row for a fault in a later one."""
    rows = [{"prompt": f"q{n}", "completion": "a"} for n in range(100)]
    for row in rows[50:75]:
        row["completion"] = " "
    assert refusal(rows) == (
        "train.jsonl, line 51: completion is blank. Fill it in, or leave the row out. "
        f"(24 more rows too: {', '.join(map(str, range(52, 71)))}, …)"
    )


GOOD = '{"prompt": "a", "completion": "b"}'


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.jsonl", GOOD + '\n{"prompt": "c", "prompt": "d"}', 'line 2: the row repeats the key "prompt"'),
        ("a.json", '[\n{"messages": [{"role": "user", "role": "tool"}]}]', 'line 2: the row repeats the key "role"'),
        ("a.jsonl", '{"prompt": "c", "Prompt ": "d"}', '"prompt" and "Prompt " name the same column'),
        ("a.csv", "prompt,prompt,completion\na,b,c", 'line 1: the header repeats the column "prompt"'),
        ("a.jsonl", GOOD + '\n\n{"prompt": "c", "compl', "line 3: the row is not valid JSON"),
        ("a.jsonl", '{"prompt": "c", "completion": NaN}', "JSON has no NaN"),
        ("a.jsonl", '{"prompt": "c", "completion": "d", "score": 1e999}', "infinite"),
        ("a.jsonl", "{'prompt': 'c'}", "json.dumps"),
        ("a.jsonl", '{"prompt": "\\ud83d", "completion": "d"}', "line 1: the row is not valid JSON"),
        ("a.jsonl", GOOD + "\n[1]", "line 2: the row is a list"),
        ("a.json", f"[{GOOD},\n{GOOD[:-1]}", "line 2: the JSON from here on cannot be read"),
        ("a.json", f"[{GOOD}\n", "premature EOF"),
        ("a.json", f"[{GOOD}\n{GOOD}]", "line 2: the JSON from here on cannot be read"),
        ("a.json", f"[\n[{GOOD}], [{GOOD}]]", 'line 2: "[" is no object'),
        ("a.json", f"[{GOOD}, {{}}]", 'near ", {}"'),
        ("a.json", '[{"prompt": "\\ud83d", "completion": "d"}]', "line 1: the row is not valid JSON"),
        ("a.json", '[{"prompt": "\\udc00", "completion": "d"}]', "line 1: the JSON from here on"),
        ("a.jsonl", f"\ufeff{GOOD}\n\ufeff{GOOD}", "list several files rather than joining them"),
        ("a.csv", "\ufeffprompt,completion\na,b\n" * 2, "line 3: the row repeats the header"),
        ("a.json", f"[{GOOD}]\n[{GOOD}]", "trailing garbage"),
        ("a.csv", 'prompt,completion\n"a\nb",c\nd,e,f', "line 4: the row has 3 cells"),
        ("a.csv", "prompt,completion\na", "line 2: the row has 1 cell"),
        ("a.csv", 'prompt,completion\na,b\nc,"d\ne,f\n', "line 3: bad quoting"),
        ("a.csv", "prompt,completion\na,b\nprompt,completion\n", "line 3: the row repeats the header"),
        ("a.csv", "My rows\nprompt,completion\na,b", "header must be the first line"),
        ("a.csv", "prompt,completion\n\"[{'role': 'user'}]\",b", "json.dumps"),
        ("a.jsonl", "", "the dataset is empty"),
        ("a.jsonl", "\ufeff\n\n", "the dataset is empty"),
        ("a.json", "[]", "the dataset is empty"),
        ("a.csv", "prompt,completion\n", "the dataset is empty"),
        ("a.txt", "Once upon a time", "plain text"),
        ("a.xlsx", b"PK\x03\x04", "spreadsheet"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("a.parquet", b"PAR1 and no more", "cannot be read as Parquet"),
        ("a.jsonl.gz", gzip.compress(GOOD.encode())[:-9], "damaged gzip"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(refusal, name, content, words):
    message = refusal(content, name)
    assert words in message and name in message


@pytest.mark.parametrize("wrap", ["{}", "[{}]"])
def test_nesting_is_limited(load, refusal, wrap):
    def nested(levels):
        return wrap.format(GOOD[:-1] + ', "extra": ' + "[" * (levels - 1) + "]" * (levels - 1) + "}")

    assert len(load(nested(MAX_DEPTH))) == 1
    for levels in (MAX_DEPTH + 1, 100_000):
        assert f"limit of {MAX_DEPTH} levels" in refusal(nested(levels))


@pytest.mark.parametrize("name", ["lines.jsonl", "array.json", "commas.csv", "table.parquet"])
def test_the_size_of_a_row_is_limited(refusal, monkeypatch, name):
    limit = MAX_ROW_CHARACTERS if name == "lines.jsonl" else 1000
    for module in (readers, parquet_reader):
        monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", limit)
    rows = [ROWS[2], {"prompt": "x" * (limit + 9), "completion": "y"}]
    (message,) = refusal(FORMS[name](rows), name).splitlines()
    assert f"limit of {limit:,} characters" in message


@pytest.mark.parametrize(
    ("name", "start", "middle"),
    [
        ("a.jsonl", '{"prompt": "', "x"),
        ("a.json", '[{"prompt": "', "x},{"),
        ("a.json", '[{"prompt": [', '{"a": 1},'),
        ("a.csv", "prompt,completion\n", ","),
        ("a.csv", "prompt, completion\n", '"a\n", '),
        ("a.tsv", 'prompt\tcompletion\na\t"', "line\n"),
        ("a.tsv", "", "x"),
    ],
)
def test_a_row_past_the_limit_is_refused_without_reading_to_its_end(refusal, monkeypatch, name, start, middle):
    monkeypatch.setattr(readers, "MAX_ROW_CHARACTERS", 1000)
    monkeypatch.setattr(readers, "_PIECE", 100)
    (message,) = refusal((start + middle * 20_000).encode() + b"\xff", name).splitlines()
    assert "limit of 1,000 characters" in message


@pytest.mark.parametrize("number", ["3.10", "1e3", "1E+3", "-0.50", "0.0000001", "2.5", "12345678901234567890.5", "7"])
def test_a_number_is_trained_as_written_and_stays_a_number_in_other_columns(load, number):
    row = f'{{"prompt": {number}, "completion": {number}, "solution": {number}}}'
    turns = f'[{{"role": "user", "content": {number}}}, {{"role": "assistant", "content": {number}}}]'
    files = {"a.jsonl": row, "a.json": f"[{row}]", "b.jsonl": f'{{"messages": {turns}}}'}
    files |= {"a.csv": f"prompt,completion\n{number},{number}", "b.csv": table([{"messages": turns}])}
    for name, content in files.items():
        assert texts(load(content, name)) == [{"prompt": number, "completion": number}], name
    solution = load(row)[0].columns["solution"]
    assert (solution, type(solution)) == (json.loads(number), type(json.loads(number)))


def test_a_number_as_written_serves_as_a_switch_an_argument_and_a_result(load):
    call = '{"role": "assistant", "weight": 0.00, "tool_calls": [{"name": "f", "arguments": {"x": 2.50}}]}'
    turns = f'{{"role": "user", "content": "a"}}, {call}, {{"role": "tool", "content": 3.10}}'
    (row,) = load(f'{{"messages": [{turns}, {{"role": "assistant", "content": "b"}}]}}')
    assert row.messages[1]["tool_calls"][0]["function"]["arguments"] == {"x": 2.5}
    assert (row.trained, row.messages[2]["content"]) == ((3,), "3.10")


def test_a_long_cell_and_messages_in_a_cell_are_read(load):
    prompt = [{"role": "user", "content": "x" * 200_000}]
    rows = load(table([{"prompt": json.dumps(prompt), "completion": "y"}]), "a.csv")
    assert rows[0].prompt == prompt


def test_parquet_columns_of_other_types_are_kept_as_json(load, refusal):
    row = {"prompt": "a", "completion": 7, "day": datetime.date(2024, 1, 2), "score": float("nan")}
    (loaded,) = load(parquet([row]), "a.parquet")
    assert (loaded.target["content"], loaded.columns, loaded.place) == ("7", {"day": "2024-01-02"}, "a.parquet, row 1")
    assert 'row 1: column "image"' in refusal(parquet([row | {"image": {"bytes": b"PNG"}}]), "a.parquet")


def test_a_single_precision_number_is_trained_as_written(load):
    data, number = io.BytesIO(), pyarrow.array([3.1], pyarrow.float32())
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["a"], "completion": number, "score": number}), data)
    (row,) = load(data.getvalue(), "a.parquet")
    assert (row.target["content"], row.columns["score"]) == ("3.1", number[0].as_py())


def test_several_files_and_globs_are_read_in_order(tmp_path, load):
    folder = tmp_path / "data [v2]"
    for part, row in zip(["a/part.jsonl", "b/part.jsonl", "c.jsonl"], ROWS, strict=True):
        (folder / part).parent.mkdir(parents=True, exist_ok=True)
        (folder / part).write_text(lines([row]))
    (folder / "._c.jsonl").write_bytes(b"\0\5\x16\7")
    for source in (f"{folder}/**/*.jsonl", [f"{folder}/?/*.jsonl", f"{folder}/c.jsonl"]):
        rows = open_dataset(source, DataSettings(), TARGETS)
        assert rows.sha256 == load(ROWS).sha256
        assert [row.place for row in rows] == ["a/part.jsonl, line 1", "b/part.jsonl, line 1", "c.jsonl, line 1"]


@pytest.mark.parametrize(("name", "words"), [("no.jsonl", "not exist"), ("*.csv", "No file matches"), ("", "folder")])
def test_a_wrong_path_is_refused(tmp_path, name, words):
    with pytest.raises(InputError, match=words):
        open_dataset(str(tmp_path / name), DataSettings(), TARGETS)
