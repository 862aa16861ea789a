import json
import shutil

import pytest
from support.steppers import Toy, contents, flip_bit, raising, run_toy

from sealrun.cli.app import main
from sealrun.errors import InputError, SealrunError
from sealrun.operations import verification
from sealrun.runs.interfaces import Choices
from sealrun.runs.replay import replay
from sealrun.runs.verify import require_finished, verify_run
from sealrun.storage import hash_value


@pytest.fixture
def run(tmp_path):
    run_toy(tmp_path / "run", keep=2)
    return tmp_path / "run"


def found(run):
    return [(problem.path, problem.kind) for problem in verify_run(run).problems]


def command(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    output = capsys.readouterr()
    return stop.value.code, output.out + output.err


def test_every_file_is_named_when_it_is_changed_or_grows(run):
    files = contents(run)
    assert len(files) > 15
    for name, (content, _) in files.items():
        flip_bit(run / name)
        assert (name, "changed") in found(run)
        (run / name).write_bytes(content + b"\n")
        assert (name, "changed") in found(run) or name == "events.jsonl"
        (run / name).write_bytes(content)
    assert found(run) == []


def test_every_file_is_named_when_it_is_missing(run):
    for name, (content, _) in contents(run).items():
        (run / name).unlink()
        assert (name, "missing") in found(run) or (name.startswith("seals/") and found(run) == [("seals/", "missing")])
        (run / name).write_bytes(content)


@pytest.mark.parametrize(
    "name",
    [
        *("model/extra.bin", "model/adapter_config.json", "model/chat_template.jinja", "model/merges.txt"),
        *("model/additional_chat_templates/._a.jinja", "checkpoints/step-00000010/state-00001.safetensors"),
        "checkpoints/step-00000010/sub/adapter_config.json",
    ],
)
def test_an_extra_file_that_a_loader_could_pick_up_is_named(run, name):
    (run / name).parent.mkdir(exist_ok=True)
    (run / name).write_text("x")
    assert found(run) == [(name, "extra")]


def test_a_removed_checkpoint_fails_verify_but_the_model_can_still_be_used(run):
    shutil.rmtree(run / "checkpoints/step-00000008")
    assert found(run) == [("checkpoints/step-00000008", "missing")]
    assert require_finished(run).steps == 10


def test_a_result_edited_to_another_status_is_named(run):
    result = json.loads((run / "result.json").read_text())
    (run / "result.json").write_text(json.dumps(result | {"status": "paused"}))
    assert found(run) == [("result.json", "changed")]


def test_a_checkpoint_from_another_run_of_the_same_plan_is_a_mix_up(run, tmp_path):
    run_toy(tmp_path / "twin", keep=2)
    shutil.copytree(tmp_path / "twin/checkpoints/step-00000008", run / "checkpoints/step-00000008", dirs_exist_ok=True)
    assert found(run) == [("checkpoints/step-00000008/seal.json", "changed")]


def restamp(path, change):
    seal = json.loads(path.read_text())
    del seal["sha256"]
    change(seal)
    path.write_text(json.dumps(seal | {"sha256": hash_value(seal)}, indent=2) + "\n")


@pytest.mark.parametrize("name", ["../../plan.json", "/absolute"])
def test_a_seal_that_names_a_path_outside_its_folder_is_refused(run, name):
    restamp(
        run / "checkpoints/step-00000010/seal.json",
        lambda seal: seal["files"].update({name: {"size": 1, "sha256": ""}}),
    )
    assert "outside its folder" in verify_run(run).problems[0].detail


def test_a_seal_of_a_newer_format_asks_for_an_upgrade(run):
    restamp(run / "seal.json", lambda seal: seal.update(format=2, more=1))
    with pytest.raises(InputError, match="Upgrade"):
        verify_run(run)


def test_only_a_finished_and_whole_run_can_be_built_on(run, tmp_path):
    run_toy(tmp_path / "paused", pause_after=2)
    with pytest.raises(InputError, match="status: paused"):
        require_finished(tmp_path / "paused")
    flip_bit(run / "model/weights.txt")
    with pytest.raises(SealrunError, match=r"model/weights.txt: changed"):
        require_finished(run)


@pytest.mark.parametrize(("keep", "stretch"), [(2, (8, 10)), (0, (0, 2))])
def test_replay_trains_a_stretch_again_and_leaves_the_run_alone(tmp_path, keep, stretch):
    run_toy(tmp_path, keep=keep)
    before = contents(tmp_path)
    result = replay(tmp_path, lambda seal: Toy(seal.run.choices))
    assert (result["ok"], result["from_step"], result["to_step"]) == (True, *stretch)
    assert contents(tmp_path) == before


def test_replay_catches_sealed_weights_that_training_does_not_give(tmp_path):
    toy = Toy(hooks={9: lambda: setattr(toy, "state", "a cosmic ray")}, execution={"threads": 8})
    run_toy(tmp_path, toy=toy)
    assert verify_run(tmp_path).ok
    result = replay(tmp_path, lambda seal: Toy(seal.run.choices, execution={"threads": 1}))
    paths = {problem["path"] for problem in result["problems"]}
    assert {"checkpoints/step-00000010/weights-0.bin", "metrics.jsonl"} <= paths
    assert (result["ok"], result["execution_changes"]) == (False, ["threads: 8 -> 1"])


def test_replay_takes_the_choices_that_its_stretch_ran_with(tmp_path):
    run_toy(tmp_path, toy=Toy(Choices(path="tree")), pause_after=4)
    with pytest.raises(SealrunError):
        run_toy(tmp_path, toy=Toy(Choices(path="plain"), hooks={5: raising(ValueError())}))
    given = []
    assert replay(tmp_path, lambda seal: given.append(seal.run.choices) or Toy(seal.run.choices))["ok"]
    assert given == [Choices(path="tree")]


def test_a_mismatch_is_put_down_to_a_run_that_was_not_deterministic(tmp_path, capsys, monkeypatch):
    toy = Toy(hooks={9: lambda: setattr(toy, "state", "summed in another order")})
    run_toy(tmp_path, toy=toy, deterministic=False)
    replayed = replay(tmp_path, lambda seal: Toy(seal.run.choices))
    assert (replayed["ok"], replayed["deterministic"], replayed["execution_changes"]) == (False, False, [])
    verified = verify_run(tmp_path).to_json() | {"ok": False, "replay": {"stretches": [replayed]}}
    monkeypatch.setattr(verification, "verify", lambda *_, **__: verified)
    assert "ran with runtime.deterministic: false" in command(capsys, "verify", tmp_path, "--replay")[1]
    assert "not claimed: runtime.deterministic is false" in command(capsys, "status", tmp_path)[1]


def test_the_verify_command_exits_1_and_names_the_file(run, capsys):
    assert command(capsys, "verify", run)[0] == 0
    flip_bit(run / "metrics.jsonl")
    status, output = command(capsys, "verify", run)
    assert (status, "changed  metrics.jsonl" in output) == (1, True)
    assert json.loads(command(capsys, "verify", run, "--json")[1])["ok"] is False


@pytest.mark.parametrize("name", ["status", "verify"])
def test_a_folder_that_is_no_run_is_bad_input(tmp_path, capsys, name):
    status, output = command(capsys, name, tmp_path / "nothing")
    assert (status, "is not a run" in output) == (2, True)


def test_status_shows_progress_by_stage(tmp_path, capsys):
    run_toy(tmp_path, stages=[3, 4, 3], pause_after=5)
    status = json.loads(command(capsys, "status", tmp_path, "--json")[1])
    assert (status["status"], status["loss"], status["slurm"]) == ("paused", 0.2, None)
    assert [stage["done"] for stage in status["stages"]] == [3, 2, 0]
    assert "paused, 5 of 10 updates" in command(capsys, "status", tmp_path)[1]
