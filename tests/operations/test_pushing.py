import shlex
import socket

import pytest
from huggingface_hub import constants
from support.hub_server import SIGNATURE, TOKEN, hub_server, repository
from support.in_process import command
from support.recipes import write_recipe

import sealrun


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    look_up = socket.getaddrinfo

    def only_loopback(host, *rest, **options):
        assert host == "127.0.0.1"
        return look_up(host, *rest, **options)

    with hub_server() as server:
        monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
        settings = {"ENDPOINT": server.url, "HF_TOKEN_PATH": str(tmp_path / "none"), "HF_HUB_OFFLINE": False}
        for name, value in (settings | {"HF_HUB_DISABLE_XET": True}).items():
            monkeypatch.setattr(constants, name, value)
        for name, value in {"HF_TOKEN": TOKEN, "HF_ENDPOINT": server.url, "no_proxy": "*"}.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    command("train", write_recipe(folder := tmp_path_factory.mktemp("pushing")))
    return folder / "run"


def push(run, out, *options, status=0):
    return command("export", run, out, "--merge", "--push", "me/desk", *options, status=status)


def test_a_push_is_one_private_commit_of_the_export_with_no_path_or_token(run, tmp_path, hub):
    result = sealrun.export(run, tmp_path / "out", merge=True, push="desk")
    repo = hub.repos["me/desk"]
    assert result["pushed"] == {"repo": "me/desk", "commit": f"{1:040}", "private": True} and repo["private"]
    assert repo["files"] == {".gitattributes": b""} | {p.name: p.read_bytes() for p in (tmp_path / "out").iterdir()}
    for secret in (tmp_path.parent, run.parent.name, TOKEN, "test-models"):
        assert not any(str(secret).encode() in content for content in repo["files"].values())


def test_weights_go_to_the_large_file_store_once_and_no_commit_is_made_without_them(run, tmp_path, hub):
    hub.store_refuses = True
    said = push(run, tmp_path / "out", status=1).stderr
    assert "model.safetensors" in said and "expired" in said and SIGNATURE not in said
    assert hub.repos["me/desk"]["commits"] == 0
    hub.store_refuses, weights = False, (tmp_path / "out/model.safetensors").read_bytes()
    for _ in range(2):
        command(*shlex.split(said.splitlines()[-1])[1:])
    assert hub.uploads == 1 and [weights] == [*hub.large_files.values()]
    assert hub.repos["me/desk"]["files"]["model.safetensors"] == weights


def test_a_repository_is_public_only_when_asked(run, tmp_path, hub):
    assert "public repository me/desk" in push(run, tmp_path / "out", "--public").stdout
    assert not hub.repos["me/desk"]["private"]
    hub.repos["me/other"] = repository(private=True)
    assert "stays so" in command("export", tmp_path / "out", "--push", "me/other", "--public").stderr
    assert hub.repos["me/other"]["private"]


@pytest.mark.parametrize(
    ("repo", "complaint"),
    [(repository(private=False), "is public"), (repository("weights.bin", private=True), "no export of Sealrun's")],
)
def test_a_public_or_foreign_repository_is_refused_before_the_work_and_again_at_the_push(
    run, tmp_path, hub, monkeypatch, repo, complaint
):
    hub.repos["me/desk"] = repo
    assert complaint in push(run, tmp_path / "out", status=2).stderr and not (tmp_path / "out").exists()
    monkeypatch.setattr("sealrun.operations.export.require_pushable", lambda *_, **__: None)
    assert complaint in push(run, tmp_path / "out", status=1).stderr and repo["commits"] == 0


def test_an_older_export_is_replaced_whole_and_other_files_stay(run, tmp_path, hub):
    old = ["adapter_config.json", "adapter_model.safetensors", "model-q8_0.gguf", "Modelfile"]
    own = ["LICENSE", "results.json", "onnx/config.json"]
    repo = hub.repos["me/desk"] = repository("sealrun.json", *old, *own, private=True)
    assert "model-q8_0.gguf" in push(run, tmp_path / "out").stderr and repo["commits"] == 1
    assert repo["files"].keys() == {".gitattributes", *own, *(path.name for path in (tmp_path / "out").iterdir())}


def test_a_failed_push_keeps_the_export_and_gives_a_command_that_pushes_it_alone(run, tmp_path, hub):
    hub.is_full, out = True, tmp_path / "my model"
    said = push(run, out, status=1).stderr
    assert "storage limit" in said and TOKEN not in said
    hub.is_full, exported = False, {path.name for path in out.iterdir()}
    for name in (".env", "rows.jsonl"):
        (out / name).write_text("private")
    assert "not pushed: rows.jsonl" in command(*shlex.split(said.splitlines()[-1])[1:]).stderr
    assert hub.repos["me/desk"]["files"].keys() == {".gitattributes", *exported} and "model.safetensors" in exported


@pytest.mark.parametrize("secret", ["token", "path"])
def test_a_file_that_holds_the_token_or_a_local_path_stops_the_push(run, tmp_path, hub, secret):
    sealrun.export(run, out := tmp_path / "out", merge=True)
    (out / "README.md").write_text(TOKEN if secret == "token" else f"See {out}/config.json")
    said = command("export", out, "--push", "me/desk", status=1).stderr
    assert "README.md holds" in said and secret in said and TOKEN not in said and not hub.repos


def test_an_adapter_on_a_local_base_is_not_pushed(run, tmp_path, hub):
    assert "--merge" in command("export", run, tmp_path / "out", "--push", "me/desk", status=2).stderr
    sealrun.export(run, tmp_path / "out")
    assert "--merge" in command("export", tmp_path / "out", "--push", "me/desk", status=2).stderr and not hub.repos


def test_what_cannot_be_pushed_is_said_before_the_work(run, tmp_path, monkeypatch):
    assert "owner/name" in command("export", run, tmp_path / "out", "--merge", "--push", "a/b/c", status=2).stderr
    assert "Add --push" in command("export", run, tmp_path / "out", "--public", status=2).stderr
    assert "name a new folder" in command("export", run, "--push", "me/desk", status=2).stderr
    monkeypatch.delenv("HF_TOKEN")
    assert "hf auth login" in push(run, tmp_path / "out", status=2).stderr and not list(tmp_path.iterdir())
