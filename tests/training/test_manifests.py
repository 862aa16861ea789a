"""Training from manifests, and how workers share out reading and tokenising."""

import json
import os
from pathlib import Path

import pytest
from support.manifests import changed, seal, write_shards
from support.preferences import pairs, preference_recipe
from support.pretraining import documents, pretrain_recipe, run
from support.processes import start_ranks
from support.recipes import grpo_recipe, read_lines, sums, write_recipe, write_rows
from support.speech import coded_rows, recorded_rows, write_speech_recipe
from support.tiny import save_tiny_model, tiny_tokenizer

from sealrun.data.manifest import Manifest
from sealrun.errors import InputError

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
