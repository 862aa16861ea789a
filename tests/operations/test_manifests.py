"""Making a manifest, and planning from one."""

import gzip
import json
import os
import shutil

import pyarrow
import pyarrow.parquet
import pytest
from support.manifests import changed, seal, write_shards
from support.pretraining import documents, pretrain_recipe
from support.recipes import grpo_recipe, sums, write_recipe, write_rows
from support.speech import BOOKS, coded_rows, recorded_rows, tiny_codec, write_speech_recipe

from sealrun.data import manifest
from sealrun.errors import InputError
from sealrun.operations import planning
from sealrun.operations.manifests import check_manifest, make_manifest
from sealrun.plans.inputs import planned_inputs


def rows_of(recipe):
    return planned_inputs(planning.plan(recipe)).stages[0]


def spoken(folder, rows=None, **keys):
    write_shards(folder, rows or coded_rows(12))
    return write_speech_recipe(folder, dataset="shards/*", **keys)


def edit(path, old, new, *, keep_time=False):
    status = path.stat()
    path.write_bytes(path.read_bytes().replace(old, new))
    os.utime(path, ns=(0, status.st_mtime_ns + (0 if keep_time else 1)))


def test_a_manifest_gives_the_rows_of_its_files_in_every_format(tmp_path):
    rows, shards = [row | {"prompt": row["prompt"] + " é", "colour": 1.50} for row in sums(16)], tmp_path / "shards"
    lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    write_rows(shards / "a.jsonl", rows[:2])
    (shards / "b.jsonl").write_bytes(f"\ufeff{lines[2]}\r\n\r\n{lines[3]}".encode())
    (shards / "c.jsonl").write_bytes(f"{lines[4]}\r{lines[5]}\r".encode())
    (shards / "d.jsonl.gz").write_bytes(gzip.compress("\n".join(lines[6:8]).encode()))
    (shards / "e.json").write_text(json.dumps(rows[8:10], indent=1))
    (shards / "f.csv").write_text("prompt;completion\nsix?;6\n")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows[10:]), shards / "g.parquet")
    (shards / "h.jsonl").touch()
    recipe = write_recipe(tmp_path, dataset="shards/*")
    plain, sealed = rows_of(recipe), rows_of(seal(recipe))
    assert list(sealed) == list(plain) and len(sealed) == 17 and sealed.notes == plain.notes != []
    copied = [shard.name for shard in sealed.manifest.shards if shard.index.size("rows")]
    assert copied == ["c.jsonl", "d.jsonl.gz", "e.json", "f.csv", "g.parquet"]


def test_planning_reads_no_shard_and_still_knows_rows_hours_tokens_and_overlap(tmp_path):
    texts = [{"text": text} for text in documents(30)]
    for name, write, rows in ("speech", write_speech_recipe, coded_rows(12)), ("text", pretrain_recipe, texts):
        write_shards(folder := tmp_path / name, rows)
        write_rows(folder / "seen.jsonl", rows[7:9])
        recipe = write(folder, dataset="shards/*", training={"max_steps": None, "num_train_epochs": 2}, evaluation=None)
        overlapping = {"evaluation": {"dataset": "seen.jsonl"}}
        plain, sealed = planning.plan(changed(recipe, "plain", **overlapping)), seal(recipe)
        found = planning.plan(changed(sealed, "overlapping", **overlapping))
        assert (found.shared_prompts, found.notes) == (2, plain.notes)
        for part in "shards", "rows/indexes":
            shutil.rmtree(folder / part)
        stage = planning.plan(sealed).stages[0]
        assert (stage.rows, stage.presentations) == (plain.stages[0].rows, plain.stages[0].presentations)
        assert stage.audio_hours == pytest.approx(plain.stages[0].audio_hours)


def test_planning_conversations_reads_no_row(tmp_path):
    write_shards(tmp_path, sums(6))
    sealed = seal(grpo_recipe(tmp_path, rewards=["exact"]))
    shutil.rmtree(tmp_path / "shards")
    assert planning.plan(sealed).rows == 6
    with pytest.raises(InputError, match="not checked for rewards: tool_call"):
        planning.plan(changed(sealed, "other", rewards=["tool_call"]))


def test_a_manifest_is_the_same_on_two_workers_and_moves_with_its_shards_and_recordings(tmp_path):
    here, there = tmp_path / "here", tmp_path / "there"
    recipe = spoken(here, recorded_rows(here / "shards", 3) + coded_rows(3))
    first = planning.plan(seal(recipe, "shards/*.jsonl"))
    seal(recipe, "shards/*.jsonl", "twin", workers=2)
    assert (here / "twin/manifest.json").read_text() == (here / "rows/manifest.json").read_text()
    shutil.copytree(here, there, copy_function=shutil.copy)
    shutil.rmtree(here)
    assert planning.plan(there / "on-rows.json").plan_id == first.plan_id
    assert [row.clip.path for row in rows_of(there / "on-rows.json")][2:4] == [str(there / "shards/2.wav"), None]


def test_bad_rows_of_several_shards_are_named_and_nothing_is_left(tmp_path):
    rows = coded_rows(12)
    rows[1]["text"], rows[10]["codes"] = " ", [[99] * BOOKS]
    with pytest.raises(InputError, match=r"0.jsonl, line 2: text is blank.*\n2.jsonl, line 3: codes holds"):
        seal(spoken(tmp_path, rows))
    assert not list(tmp_path.glob("*rows*/")) and not list(tmp_path.glob(".*"))


def test_a_row_that_the_template_refuses_is_refused_when_the_manifest_is_made(tmp_path):
    write_shards(tmp_path, [*sums(5), {"prompt": "<|im_end|>", "completion": "no"}])
    with pytest.raises(InputError, match=r"2.jsonl, line 2: message 1 holds <\|im_end"):
        seal(write_recipe(tmp_path))


def test_repeats_between_shards_are_refused_dropped_or_kept_as_in_plain_files(tmp_path):
    rows = coded_rows(6)
    recipe = spoken(tmp_path, [*rows[:5], rows[1], rows[0], rows[4], rows[4]])
    write_rows(tmp_path / "shards/2.jsonl", [rows[0], rows[4]])
    with pytest.raises(InputError, match=r"1.jsonl, line 3: the prompt repeats that of 0.jsonl, line 2"):
        seal(recipe)
    write_rows(tmp_path / "shards/3.jsonl", [rows[5], rows[5], rows[2], rows[2]])
    for fate, count in ("drop", 6), ("keep", 12):
        own = changed(recipe, f"plain-{fate}", data={"duplicates": fate})
        plain, sealed = rows_of(own), rows_of(seal(own, name=fate))
        assert list(sealed) == list(plain) and (len(sealed), sealed.repeats) == (count, 6)
        assert sealed.notes[0].partition(" (")[0] == plain.notes[0].partition(" (")[0]


def test_a_recipe_that_would_read_other_rows_is_refused_with_what_differs(tmp_path):
    sealed, codec = seal(spoken(tmp_path)), {"name": str(tiny_codec()), "codebooks": BOOKS}
    for keys, message in [
        ({"speech": {"codec": codec | {"codebooks": 2}}}, "speech.codec.codebooks: 3 then, 2 now"),
        ({"speech": {"codec": codec, "prompt": ["length"]}}, r'speech.prompt: \[\] then, \["length"\] now'),
        ({"data": {"columns": {"text": "words"}}}, "data.columns"),
        ({"method": "sft", "speech": None}, 'kind of row: "speech" then'),
        ({"dataset": ["rows", "train.jsonl"]}, "write each as a source"),
    ]:
        with pytest.raises(InputError, match=message):
            planning.plan(changed(sealed, "other", **keys))
    assert planning.plan(changed(sealed, "no-repeats", data={"duplicates": "drop"})).rows == 12


def test_a_source_and_the_held_out_rows_get_the_settings_that_the_recipe_gives_them(tmp_path):
    write_rows(tmp_path / "a.jsonl", [{"q": row["prompt"], "completion": "x"} for row in sums(4)])
    write_rows(tmp_path / "b.jsonl", [row | {"train": False} for row in sums(3, start=3)])
    sources = [{"path": "a", "columns": {"prompt": "q"}}, {"path": "train.jsonl"}]
    recipe = write_recipe(tmp_path, dataset=sources, evaluation={"dataset": "b", "scorer": "exact"})
    for name in "ab":
        make_manifest([str(tmp_path / f"{name}.jsonl")], recipe, tmp_path / name)
    plan = planning.plan(recipe)
    assert ([source.rows for source in plan.stages[0].sources], plan.evaluation.rows) == ([4, 10], 3)
    assert plan.shared_prompts == 3 and any("are not looked for" in note for note in plan.notes)
    with pytest.raises(InputError, match="never overwritten"):
        make_manifest([str(tmp_path / "a.jsonl")], recipe, tmp_path / "a")


def test_a_split_holds_out_the_same_rows_as_of_the_files_and_says_what_it_costs(tmp_path):
    recipe = spoken(tmp_path, evaluation={"split": 0.25})
    plain, sealed = planning.plan(recipe), planning.plan(seal(recipe))
    assert list(planned_inputs(sealed).evaluation) == list(planned_inputs(plain).evaluation)
    assert sealed.stages[0].audio_hours == plain.stages[0].audio_hours and "only some rows" in sealed.notes[-1]


def test_a_changed_shard_fails_at_its_first_read_and_a_later_change_at_its_row(tmp_path):
    sealed = seal(spoken(tmp_path))
    edit(tmp_path / "shards/1.jsonl", b"row 7", b"row x", keep_time=True)
    rows = rows_of(sealed)
    assert [rows[0].prompt.text, rows[8].prompt.text] == ["row 0", "row 8"]
    edit(tmp_path / "shards/2.jsonl", b"row 9", b"row y", keep_time=True)
    for number in 4, 9:
        with pytest.raises(InputError, match=f"shards/{number // 4}.jsonl has changed"):
            rows[number]
    (tmp_path / "shards/0.jsonl").unlink()
    problems = check_manifest(tmp_path / "rows")["problems"]
    assert [f"{n}.jsonl" in problem for n, problem in enumerate(problems)] == [True] * 3


def test_only_a_shard_that_was_written_to_is_hashed_whole_and_only_once(tmp_path, monkeypatch):
    sealed, hashed, hash_file = seal(spoken(tmp_path)), [], manifest.hash_file
    monkeypatch.setattr(manifest, "hash_file", lambda path: hashed.append(path.name) or hash_file(path))
    edit(tmp_path / "shards/1.jsonl", b"", b"")
    assert list(rows_of(sealed)) == list(rows_of(sealed)) and hashed == ["1.jsonl"]


@pytest.mark.parametrize("name", ["manifest.json", "shards.json", "indexes/0", "tables"])
def test_a_changed_file_of_the_manifest_is_named(tmp_path, name):
    seal(spoken(tmp_path))
    assert check_manifest(tmp_path / "rows")["ok"]
    edit(tmp_path / "rows" / name, *(b'"rows": ', b'"rows": 1') if "json" in name else (b"\0", b"\1"))
    try:
        found = check_manifest(tmp_path / "rows")["problems"]
    except InputError as error:
        found = [str(error)]
    assert len(found) == 1 and f"rows/{name} " in found[0]


def test_a_check_names_each_recording_that_is_changed_or_missing(tmp_path):
    seal(spoken(tmp_path, recorded_rows(tmp_path / "shards", 3)), "shards/*.jsonl")
    assert check_manifest(tmp_path / "rows")["ok"]
    first, second, third = sorted((tmp_path / "shards").glob("[0-9].[wf]*"))
    shutil.copyfile(second, first)
    third.unlink()
    one, other = check_manifest(tmp_path / "rows")["problems"]
    assert f"{first} has changed" in one and f"no file {third}" in other


def test_a_recipe_that_names_the_summary_is_sent_to_its_folder(tmp_path):
    sealed = seal(spoken(tmp_path))
    with pytest.raises(InputError, match=f"Name its folder, {tmp_path}/rows"):
        planning.plan(changed(sealed, "other", dataset="rows/manifest.json"))
