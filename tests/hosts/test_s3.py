"""Against a real S3 server: `eval "$(.ci/s3-local start DIR)"`."""

import os
import shutil
import signal
import socket
import uuid

import pytest
from support.processes import Command, sealrun
from support.recipes import write_recipe
from support.steppers import Toy, events, run_toy, state_after

from sealrun.runs.verify import verify_run

ENDPOINT = os.environ.get("SEALRUN_TEST_S3")
needs_server = pytest.mark.skipif(not ENDPOINT, reason="no S3 server: see .ci/s3-local")
s3fs = pytest.importorskip("s3fs")


@pytest.fixture(autouse=True)
def own_keys(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    settings = {"ACCESS_KEY_ID": "sealrun", "SECRET_ACCESS_KEY": "sealrun-test", "EC2_METADATA_DISABLED": "true"}
    settings |= {"CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull, "DEFAULT_REGION": "us-east-1"}
    for name, value in (settings | {"ENDPOINT_URL": ENDPOINT or ""}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def files():
    return s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)


@pytest.fixture
def remote(files):
    bucket = f"test-{uuid.uuid4().hex[:12]}"
    files.mkdir(bucket)
    yield f"s3://{bucket}/runs/one"
    files.rm(bucket, recursive=True)


@needs_server
def test_a_copy_in_s3_is_pruned_checked_and_restored(tmp_path, remote, files):
    run = tmp_path / "run"
    for step in (2, 4, 6):
        run_toy(run, remote=remote, keep=2, pause_after=step)
    assert {name.split("/")[-2] for name in files.find(f"{remote}/checkpoints")} == {"step-00000004", "step-00000006"}
    files.pipe(f"{remote}/checkpoints/step-00000006/weights-0.bin", b"0" * 64)
    shutil.rmtree(run)
    toy = Toy()
    assert run_toy(run, remote=remote, toy=toy)["weights_sha256"] == state_after(10)
    assert toy.advanced[0] == 5
    assert not events(run, "copy_failed")
    files.get(remote, str(tmp_path / "fetched"), recursive=True)
    assert verify_run(tmp_path / "fetched").problems == []


@needs_server
def test_a_checkpoint_large_enough_to_go_in_parts_comes_back_whole(tmp_path, remote):
    run_toy(tmp_path / "run", remote=remote, pause_after=1, toy=Toy(ballast=110 << 20))
    toy = Toy()
    run_toy(tmp_path / "other", remote=remote, pause_after=2, toy=toy)
    assert toy.advanced == [2]


@needs_server
def test_wrong_keys_are_reported_and_do_not_stop_training(tmp_path, remote, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
        assert run_toy(tmp_path, remote=remote)["status"] == "completed"
    assert "PermissionError" in events(tmp_path, "copy_failed")[0]["message"]


def test_a_server_that_is_down_is_reported_and_does_not_stop_training(tmp_path, monkeypatch):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # and it does not listen
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{ours.getsockname()[1]}")
        assert run_toy(tmp_path, remote="s3://bucket/run")["weights_sha256"] == state_after(10)
    assert "Could not connect" in events(tmp_path, "copy_failed")[0]["message"]


@pytest.mark.slow
@needs_server
def test_a_model_whose_folder_is_deleted_halfway_finishes_from_s3_with_the_same_bits(tmp_path, remote, files):
    keys = {"training": {"max_steps": 120}, "lora": {"r": 4, "dropout": 0.1}}
    unbroken = sealrun("train", write_recipe(tmp_path, "unbroken", **keys), "--json").json
    recipe = write_recipe(tmp_path, checkpoint={"every_steps": 10, "keep": 99, "remote": remote}, **keys)
    first = Command("train", recipe)
    first.wait_until(lambda: (tmp_path / "run/seals/step-00000050.json").exists())
    first.send(signal.SIGTERM)
    assert first.wait().status == 75, first.stderr
    shutil.rmtree(tmp_path / "run")
    assert sealrun("train", recipe, "--json").json["weights_sha256"] == unbroken["weights_sha256"]
    assert events(tmp_path / "run", "resumed")[0]["step"] >= 50
    assert (tmp_path / "run/metrics.jsonl").read_bytes() == (tmp_path / "unbroken/metrics.jsonl").read_bytes()
    sealrun("verify", tmp_path / "run", "--replay")
    assert files.exists(f"{remote}/model/adapter_model.safetensors")
