import json
import shutil

import pytest
from pydantic import create_model
from support.steppers import contents, run_toy, state_after

from sealrun.runs import seals
from sealrun.runs.interfaces import Choices
from sealrun.runs.seals import CheckpointSeal, Damaged, RunRecord, parse_stamped
from sealrun.runs.verify import verify_run
from sealrun.storage import hash_value


@pytest.fixture
def earlier_release(monkeypatch):
    """Until it is undone, records are written without some of today's fields."""

    def without(document):
        kept = {key: value for key, value in document.items() if key not in ("pass_tokens", "initial_weights_sha256")}
        return {key: without(value) if isinstance(value, dict) else value for key, value in kept.items()}

    with monkeypatch.context() as patch:
        dump = seals.Stamped.model_dump
        patch.setattr(seals.Stamped, "model_dump", lambda self: without(dump(self)))
        yield patch


@pytest.mark.parametrize("deleted", [False, True])
@pytest.mark.parametrize("pause_after", [5, None])
def test_a_run_from_before_a_field_verifies_and_resumes_here_or_from_its_copy(
    tmp_path, earlier_release, pause_after, deleted
):
    run, remote = tmp_path / "run", tmp_path / "remote"
    run_toy(run, remote=remote, pause_after=pause_after)
    earlier_release.undo()
    sealed = {name: content for name, (content, _) in contents(run / "seals").items()}
    assert not any(b"pass_tokens" in content for content in sealed.values())
    assert verify_run(run).problems == []
    if deleted:
        shutil.rmtree(run)
    assert run_toy(run, remote=remote)["weights_sha256"] == state_after(10)
    assert verify_run(run).problems == verify_run(remote).problems == []
    assert sealed == {name: (run / "seals" / name).read_bytes() for name in sealed}
    assert not list(run.glob("quarantine/*/checkpoints"))


@pytest.fixture
def content(tmp_path):
    run_toy(tmp_path, pause_after=2)
    return (tmp_path / "seals/step-00000002.json").read_bytes()


def test_a_seal_keeps_its_text_and_hash_when_its_class_gains_a_field(content):
    seal = parse_stamped(create_model("Later", __base__=CheckpointSeal, shares=(int, 1)), content, "seal")
    assert (seal.shares, seal.text().encode(), seal.sha256) == (1, content, json.loads(content)["sha256"])
    changed = seal.model_copy(update={"shares": 2})
    assert parse_stamped(type(seal), changed.text().encode(), "seal").shares == 2


def text(document, indent=2):
    return json.dumps(document, indent=indent) + "\n"


EDITS = {
    "a value": lambda seal: text(seal | {"tokens": 21}),
    "a number's type": lambda seal: text(seal | {"tokens": 20.0}),
    "the spacing": lambda seal: text(seal, indent=4),
    "the order": lambda seal: text({"step": None} | seal),
    "the inner order": lambda seal: text(seal | {"run": dict(reversed(seal["run"].items()))}),
    "a key twice": lambda seal: text(seal).replace("{", '{\n  "step": 7,', 1),
    "a default left out": lambda seal: text(seal | {"run": seal["run"] | {"choices": {"path": "first"}}}),
    "a key added": lambda seal: text({"note": ""} | seal),
}


@pytest.mark.parametrize("edit", EDITS)
def test_any_edit_of_a_seal_is_damage(content, edit):
    assert text(json.loads(content)).encode() == content
    with pytest.raises(Damaged):
        parse_stamped(CheckpointSeal, EDITS[edit](json.loads(content)).encode(), "seal")


@pytest.mark.parametrize("choices", [{}, {"path": "tree"}, {"path": "plain"}, {"initial_weights_sha256": "ab"}])
def test_the_choices_that_format_1_stored_open(choices):
    record = {"format": 1, "plan_id": "a", "started": 1.5, "max_wall_seconds": None, "environment": {}}
    record["choices"] = choices
    stored = text(record | {"sha256": hash_value(record)}).encode()
    assert parse_stamped(RunRecord, stored, "run.json").choices == Choices(**choices)
