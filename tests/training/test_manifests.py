"""Training from manifests, and how workers share out reading and tokenising."""

import json
import os
import signal
from pathlib import Path

import pytest
from support.manifests import changed, seal, write_shards
from support.preferences import pairs, preference_recipe
from support.pretraining import documents, pretrain_recipe, run
from support.processes import start_ranks
from support.recipes import grpo_recipe, read_lines, sums, write_recipe, write_rows
from support.speech import coded_rows, recorded_rows, write_speech_recipe
from support.tiny import save_tiny_model, tiny_tokenizer

import sealrun
from sealrun.data.manifest import Manifest
from sealrun.errors import InputError
from sealrun.tokens.replies import ReplyReader

ROWS = {
    write_recipe: sums(12),
    grpo_recipe: [{"prompt": f"say {n}", "number": n} for n in range(12)],
    preference_recipe: pairs(12),
    pretrain_recipe: [{"text": text} for text in documents(30)],
    write_speech_recipe: coded_rows(12),
}


def plain(folder, write, rows=None, **keys):
    write_shards(folder, rows or ROWS[write])
    return write(folder, **{"dataset": "shards/*.jsonl"} | keys)


def assert_same_training(first, second):
    results = run(first), run(second)
    logs = [read_lines(recipe.with_suffix("") / "metrics.jsonl") for recipe in (first, second)]
    assert results[0]["weights_sha256"] == results[1]["weights_sha256"] and logs[0] == logs[1]
    return results


@pytest.mark.parametrize("write", ROWS)
def test_a_manifest_trains_the_weights_that_its_files_do(tmp_path, write):
    recipe = plain(tmp_path, write, training={"max_steps": None, "num_train_epochs": 1})
    assert_same_training(recipe, seal(recipe))
    assert "another tokenizer" not in (tmp_path / "on-rows/events.jsonl").read_text()


def test_recordings_are_encoded_when_they_are_shown(tmp_path):
    recipe = plain(tmp_path, write_speech_recipe, recorded_rows(tmp_path / "shards", 3), training={"max_steps": 2})
    assert_same_training(seal(recipe, "shards/*.jsonl"), recipe)


@pytest.mark.parametrize("write", [write_recipe, write_speech_recipe])
def test_overlong_rows_of_a_manifest_are_refused_or_dropped_also_in_a_mixture(tmp_path, write):
    rows = [dict(row) for row in ROWS[write]]
    rows[5]["text" if "text" in rows[5] else "prompt"] = "long " * 30
    write_rows(tmp_path / "more.jsonl", ROWS[write][:3])
    recipe = plain(tmp_path, write, rows, training={"max_length": 60})
    with pytest.raises(InputError, match=r"1.jsonl, line 2: .* training.max_length is 60"):
        run(seal(recipe))

    def mixed(name, path):
        sources = [{"path": "more.jsonl", "weight": 1}, {"path": path, "weight": 3}]
        return changed(recipe, name, dataset=sources, data={"overlong": "drop"})

    results = assert_same_training(mixed("files", "shards/*.jsonl"), mixed("sealed", "rows"))
    assert results[1]["dropped_rows"] == 1


@pytest.mark.parametrize("write", [write_recipe, pretrain_recipe, write_speech_recipe])
def test_with_another_tokenizer_the_rows_are_tokenised_again(tmp_path, write):
    recipe = plain(tmp_path, write, training={"max_steps": None, "num_train_epochs": 1})
    sealed, tokenizer = seal(recipe), tiny_tokenizer().from_pretrained(save_tiny_model(tmp_path / "model"))
    tokenizer.add_tokens(["row", "not", "1+"])
    tokenizer.save_pretrained(tmp_path / "model")
    assert_same_training(changed(recipe, "files", model="./model"), changed(sealed, "sealed", model="./model"))
    assert "another tokenizer" in (tmp_path / "sealed/events.jsonl").read_text()


def test_a_changed_shard_stops_a_run_which_goes_on_when_it_is_back(tmp_path):
    recipe = plain(tmp_path, write_speech_recipe, checkpoint={"every_steps": 1})
    sealed, shard = seal(recipe), tmp_path / "shards/1.jsonl"
    run(sealed, pause_after=1)
    shard.write_bytes((whole := shard.read_bytes()).replace(b"row", b"cow"))
    with pytest.raises(InputError, match=r"shards/1\.jsonl has changed"):
        run(sealed)
    shard.write_bytes(whole)
    assert_same_training(recipe, sealed)


def counting(arguments):
    """The command, which then says what this worker has read and tokenised."""
    from sealrun.cli.app import main
    from sealrun.tokens.rendering import Renderer

    seen = {"read": [], "tokenised": []}
    locate, sequences = Manifest.locate, Renderer.sequences
    Manifest.locate = lambda self, row: seen["read"].append(row) or locate(self, row)
    Renderer.sequences = lambda self, row, *rest: seen["tokenised"].append(row.place) or sequences(self, row, *rest)
    try:
        main(arguments)
    finally:
        Path(os.environ["SEEN"], f"seen-{os.environ['RANK']}").write_text(json.dumps(seen))


def seen_by_two_workers(recipe, what):
    env = {"SEEN": str(recipe.parent), "SEALRUN_CACHE": str(recipe.parent / "cache")}
    ranks = start_ranks(2, "train", recipe, "--json", env=env, program="training.test_manifests:counting")
    assert [rank.wait().status for rank in ranks] == [0, 0], ranks[0].stderr
    alone = run(changed(recipe, "alone", runtime={"shares": 2}))
    assert ranks[0].json["weights_sha256"] == alone["weights_sha256"]
    return [json.loads((recipe.parent / f"seen-{rank}").read_text())[what] for rank in range(2)]


def test_a_worker_reads_only_the_rows_of_its_shares(tmp_path):
    sealed = seal(plain(tmp_path, write_speech_recipe, training={"max_steps": 2}))
    first, second = seen_by_two_workers(sealed, "read")
    assert len(first) == len(second) == 4 and len({*first, *second}) == 8


def test_without_a_manifest_each_row_is_tokenised_by_one_worker(tmp_path):
    first, second = seen_by_two_workers(plain(tmp_path, write_recipe, training={"max_steps": 1}), "tokenised")
    assert len(first) == len(second) == 6 and len({*first, *second}) == 12


def test_grpo_reads_only_the_rows_of_its_updates_also_at_its_first_start(tmp_path, monkeypatch):
    rows = [{"prompt": f"say {n}", "solution": str(n)} for n in range(60)]
    sealed = seal(plain(tmp_path, grpo_recipe, rows, rewards=["exact"], training={"max_steps": 1}))
    read, locate = set(), Manifest.locate
    monkeypatch.setattr(Manifest, "locate", lambda self, row: read.add(row) or locate(self, row))
    run(sealed)
    assert 2 <= len(read) <= 4  # the update's two, and samples for the saved model


def calling(numbers):
    return [{"prompt": f"call {n}", "solution": {"name": "f", "arguments": {"n": n}}} for n in numbers]


def test_calls_that_the_template_cannot_write_still_stop_a_run_from_a_manifest(tmp_path, monkeypatch):
    monkeypatch.setattr(ReplyReader, "problem", lambda self, row, scorer: "1.jsonl, line 2" in row.place and "unread")
    with pytest.raises(InputError, match=r"1\.jsonl, line 2: unread"):
        run(seal(plain(tmp_path, grpo_recipe, calling(range(6)), rewards=["tool_call"])))


def test_some_shard_must_expect_a_tool_call_and_not_each(tmp_path):
    prose = [{"prompt": f"say {n}", "solution": "No tool does that."} for n in range(4)]
    recipe = plain(tmp_path, grpo_recipe, prose + calling(range(2)), rewards=["tool_call"])
    seal(recipe)
    with pytest.raises(InputError, match="full marks to any prose"):
        seal(recipe, "shards/[01].jsonl", "prose")
    assert not (tmp_path / "prose").exists()


@pytest.mark.parametrize("overrides", [[], {}])
def test_eval_takes_a_manifest_with_its_columns_and_refuses_a_changed_shard(tmp_path, overrides):
    rows = [row | {"better": row["completion"] + "!"} for row in sums(5)]
    data = {"columns": {"completion": "better"}, "duplicates": "drop"}
    seal(plain(tmp_path, write_recipe, [*rows, rows[0]], data=data))
    model, shard = save_tiny_model(tmp_path / "model"), tmp_path / "shards/1.jsonl"
    for asked in ({}, {"scorer": "exact", "max_new_tokens": 2}):
        found = sealrun.evaluate(model, tmp_path / "rows", overrides=overrides, **asked)
        files = sealrun.evaluate(model, tmp_path / "shards/*", overrides={"data": data}, **asked)
        assert found["rows"] == 5 and found["results"] == files["results"]
    status = shard.stat()
    shard.write_bytes(shard.read_bytes().replace(b"!", b"?"))
    os.utime(shard, ns=(0, status.st_mtime_ns))
    with pytest.raises(InputError, match=r"1\.jsonl has changed"):
        sealrun.evaluate(model, tmp_path / "rows")


def apart(arguments):
    """The command, with a cache for each worker. The second may meet a mishap at its first row."""
    from sealrun.cli.app import main
    from sealrun.tokens.rendering import Renderer

    def mishap(*_):
        if os.environ["MISHAP"] == "death":
            os.kill(os.getpid(), signal.SIGKILL)
        raise InputError("the template refuses it")

    os.environ["SEALRUN_CACHE"] += os.environ["RANK"]
    if os.environ["MISHAP"] and os.environ["RANK"] == "1":
        Renderer.sequences = mishap
    main(arguments)


@pytest.mark.slow
def test_workers_with_caches_of_their_own_keep_no_tokens_of_a_start_that_failed(tmp_path):
    recipe = plain(tmp_path, write_recipe, training={"max_steps": 1})

    def ranks(mishap):
        env = {"MISHAP": mishap, "SEALRUN_CACHE": str(tmp_path / "cache")}
        started = start_ranks(2, "train", recipe, "--json", env=env, program="training.test_manifests:apart")
        return [rank.wait() for rank in started]

    first, _ = ranks("death")
    assert first.status and "Traceback" not in first.stderr
    first, second = ranks("bad row")
    assert first.status == second.status == 2 and "1.jsonl, line 3: the template refuses it" in first.stderr
    assert ranks("")[0].json["weights_sha256"] == run(changed(recipe, "alone", runtime={"shares": 2}))["weights_sha256"]
