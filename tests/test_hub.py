"""The real Hub client, against a stand-in for the Hub on loopback."""

import hashlib
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, snapshot_download
from support.recipes import write_recipe

from sealrun import hub
from sealrun.data.dataset import open_dataset
from sealrun.data.settings import DataSettings, HubDataset
from sealrun.data.shapes import TARGETS
from sealrun.errors import InputError, SealrunError
from sealrun.operations.planning import read_recipe
from sealrun.plans.inputs import planned_inputs
from sealrun.plans.pins import pin_model
from sealrun.plans.planner import make_plan
from sealrun.plans.recipe import ModelSettings

OLD, NEW = "a" * 40, "b" * 40
MODEL = dict.fromkeys(
    ["config.json", "model.safetensors", "consolidated.safetensors", "onnx/config.json", "pytorch_model.bin"], "x"
)
PATTERNS = ["*.json", "*.safetensors"]


def row(prompt):
    return json.dumps({"prompt": prompt, "completion": "a"})


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, unquote(urlsplit(self.path).path)
        server.requests.append(path)
        found = re.fullmatch(r"(?:/api)?(?:/models|/datasets)?/(\w+/\w+)/(?:revision|resolve|tree)/(\w+)/?(.*)", path)
        if server.failure or not found or found[1] != "acme/thing":
            status, code = server.failure or (404, "RepoNotFound")
            return self.reply(status, b"{}", {"X-Error-Code": code})
        commit = server.main if found[2] == "main" else found[2]
        if commit not in server.commits:
            return self.reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        if "/tree/" in path:
            page, names = int(self.path.partition("page=")[2] or 0), list(server.commits[commit])
            rows = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in names[page * 1000 :][:1000]]
            more = {"Link": f'<{constants.ENDPOINT}{path}?page={page + 1}>; rel="next"'}
            return self.reply(200, json.dumps(rows).encode(), more if len(rows) == 1000 else {})
        if found[3]:
            body = server.commits[commit][found[3]].encode()
            return self.reply(200, body, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()})
        files = [{"rfilename": name} for name in server.commits[commit]][:1000]
        return self.reply(200, json.dumps({"id": found[1], "sha": commit, "siblings": files}).encode(), {})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.failure, server.main, server.commits = [], None, OLD, {OLD: MODEL, NEW: MODEL}
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("SEALRUN_CACHE", str(tmp_path / "cache"))
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def get(revision=None, *, allow_download, repo="acme/thing"):
    commit = hub.pin(repo, revision, kind="model", allow_download=allow_download)
    return hub.fetch(repo, commit, PATTERNS, kind="model", allow_download=allow_download)


def dataset(**keys):
    return open_dataset(HubDataset(hub="acme/thing", **keys), DataSettings(), TARGETS)


def prompts(rows):
    return [row.prompt[0]["content"] for row in rows]


@pytest.mark.parametrize("revision", [None, OLD])
def test_without_allow_download_the_hub_is_never_asked(server, revision):
    with pytest.raises(InputError, match="allow_download"):
        get(revision, allow_download=False)
    with pytest.raises(InputError, match="allow_download"):
        dataset(revision=revision)
    assert server.requests == []


def test_a_commit_is_pinned_with_no_cache_and_no_network(server):
    assert hub.pin("acme/thing", OLD.upper(), kind="model", allow_download=True) == OLD
    assert server.requests == []


def test_only_a_models_own_top_level_files_are_downloaded(server):
    folder = get(allow_download=True)
    assert folder.name == OLD and sorted(path.name for path in folder.rglob("*")) == [
        "config.json",
        "model.safetensors",
    ]


def test_a_models_named_templates_are_downloaded_with_its_tokenizer(server):
    server.commits[OLD] = MODEL | {"additional_chat_templates/tool_use.jinja": "x", "onnx/chat_template.jinja": "x"}
    with pin_model(ModelSettings(name="acme/thing", allow_download=True)).tokenizer.opened() as folder:
        assert [path.name for path in folder.rglob("*.jinja")] == ["tool_use.jinja"]


def test_what_was_downloaded_works_offline(server):
    folder = get(allow_download=True)
    server.requests.clear()
    assert get(allow_download=False) == get(OLD, allow_download=True) == folder
    assert server.requests == []
    server.failure = (503, "")
    assert get(allow_download=True) == folder


def test_a_branch_follows_the_hub_and_a_commit_does_not(server):
    get(allow_download=True)
    server.main = NEW
    assert [get(allow_download=False).name, get(allow_download=True).name, get(OLD, allow_download=True).name] == [
        OLD,
        NEW,
        OLD,
    ]
    assert get(allow_download=False).name == NEW


def test_a_cache_that_another_program_filled_is_used_if_it_is_whole(server, tmp_path):
    repo = tmp_path / "hub" / "models--acme--thing"
    folder = repo / "snapshots" / OLD
    folder.mkdir(parents=True)
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(OLD)
    for name in ("config.json", "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"):
        with pytest.raises(InputError, match="allow_download"):
            get(allow_download=False)
        (folder / name).write_text("x")
    assert get(allow_download=False) == folder and server.requests == []


@pytest.mark.parametrize(
    ("repo", "revision", "failure", "words"),
    [
        ("acme/other", None, None, "no model acme/other"),
        ("acme/thing", "v9", None, 'no revision "v9"'),
        ("acme/thing", None, (403, "GatedRepo"), "gated"),
        ("acme/a thing", None, None, "owner/name"),
    ],
)
def test_a_refusal_names_its_remedy(server, repo, revision, failure, words):
    server.failure = failure
    with pytest.raises(InputError, match=words):
        get(revision, allow_download=True, repo=repo)


def test_a_list_of_files_that_the_hub_cuts_short_is_read_page_by_page(server):
    server.commits[OLD] = dict.fromkeys((f"train-{number:04}.jsonl" for number in range(1500)), "x")
    assert hub.list_files("acme/thing", OLD, kind="dataset", allow_download=True) == list(server.commits[OLD])


def test_a_token_that_may_list_a_model_and_not_download_it_is_no_fault_of_the_network(server):
    hub.pin("acme/thing", None, kind="model", allow_download=True)
    server.failure = (403, "")
    with pytest.raises(InputError, match="a token that may read it"):
        hub.fetch("acme/thing", OLD, PATTERNS, kind="model", allow_download=True)


def test_a_hub_that_is_down_is_a_failure_and_no_fault_of_the_input(server):
    server.failure = (503, "")
    with pytest.raises(SealrunError, match="Check the network") as caught:
        get(allow_download=True)
    assert caught.value.exit_status == 1


def test_a_model_with_only_pickled_weights_is_refused(server):
    server.commits[OLD] = {"config.json": "x", "pytorch_model.bin": "x"}
    with pytest.raises(InputError, match=r"no \.safetensors weights"):
        get(allow_download=True)


def test_a_dataset_is_read_from_its_training_files_at_a_pinned_commit(server):
    shards = {f"data/train-0000{n}-of-00002.jsonl": row(f"q{n}") for n in (1, 0)}
    server.commits = {OLD: shards | {"data/test.jsonl": row("t"), "README.md": ""}, NEW: {"rows.jsonl": row("new")}}
    rows = dataset(allow_download=True)
    assert (prompts(rows), rows.source.revision) == (["q0", "q1"], OLD)
    assert prompts(dataset(files="*/test*", allow_download=True)) == ["t"]
    server.main = NEW
    assert prompts(dataset(allow_download=True)) == ["new"]
    assert dataset(revision=OLD).sha256 == rows.sha256


@pytest.mark.parametrize("names", [["data/test-00000-of-00001.jsonl"], ["train_v1.jsonl", "train_v2.jsonl"]])
def test_files_that_are_not_plainly_the_training_split_are_read_only_when_named(server, names):
    server.commits[OLD] = {name: row(name) for name in names}
    with pytest.raises(InputError, match="Set `files`"):
        dataset(allow_download=True)
    assert prompts(dataset(files=names[-1], allow_download=True)) == names[-1:]


@pytest.mark.parametrize("forget_the_list", [False, True])
def test_a_dataset_with_a_missing_shard_is_not_read_in_part(server, tmp_path, forget_the_list):
    server.commits[OLD] = {f"train-0000{n}-of-00002.jsonl": row(f"q{n}") for n in (0, 1)}
    dataset(allow_download=True)
    next((tmp_path / "hub").rglob("train-00001*")).unlink()
    if forget_the_list:
        shutil.rmtree(tmp_path / "cache")
    with pytest.raises(InputError, match="allow_download"):
        dataset(revision=OLD)
    assert len(dataset(revision=OLD, allow_download=True)) == 2


def test_another_programs_partial_download_serves_for_a_model_and_not_for_a_dataset(server):
    server.commits[OLD] = MODEL | {"results.json": "x", "train_0.jsonl": row("a"), "train_1.jsonl": row("b")}
    snapshot_download("acme/thing", allow_patterns=["config.json", "model.safetensors"])
    assert get(allow_download=False).name == OLD
    snapshot_download("acme/thing", repo_type="dataset", allow_patterns="train_0.jsonl")
    with pytest.raises(InputError, match=r"train_1\.jsonl .* allow_download"):
        dataset()


@pytest.mark.parametrize("files", [None, "nothing.csv"])
def test_a_dataset_with_several_configurations_lists_them(server, files):
    server.commits[OLD] = {f"{name}/train-00000-of-00001.jsonl": row(name) for name in ("main", "socratic")}
    with pytest.raises(InputError, match=re.escape("main/train*.jsonl, socratic/train*.jsonl")):
        dataset(files=files, allow_download=True)


def test_each_hub_source_of_a_mixture_keeps_its_commit(server, tmp_path):
    server.commits = {OLD: {"a.jsonl": row("a"), "b.jsonl": row("b")}, NEW: {"a.jsonl": row("c"), "b.jsonl": row("d")}}
    sources = [{"hub": "acme/thing", "files": f"{name}.jsonl", "allow_download": True, "weight": 1} for name in "ab"]
    recipe = read_recipe(write_recipe(tmp_path, dataset=[*sources, {"path": "train.jsonl", "weight": 2}]))
    plan = make_plan(recipe)
    server.main = NEW
    assert [source.revision for source in plan.stages[0].sources] == [OLD, OLD, None]
    assert [part[0].place for part in planned_inputs(plan).stages[0].parts][1:] == [
        "acme/thing/b.jsonl, line 1",
        "train.jsonl, line 1",
    ]
    assert make_plan(recipe, earlier=plan).plan_id == plan.plan_id != make_plan(recipe).plan_id
