import json
import os
import shutil

import pytest
from support.in_process import command
from support.steppers import Heard, Toy, contents, events, flip_bit, raising, run_toy, state_after, toy_job

from sealrun.errors import InputError, SealrunError
from sealrun.runs import seals
from sealrun.runs.driver import drive
from sealrun.runs.replay import replay
from sealrun.runs.verify import require_model, verify_run


def indent(path):
    values = (
        map(json.loads, path.read_text().splitlines()) if path.suffix == ".jsonl" else [json.loads(path.read_text())]
    )
    path.write_text("".join(json.dumps(value, indent=4) + "\n" for value in values))


def crlf(path):
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))


def cut_short(path):
    os.truncate(path, path.stat().st_size // 2)


def sealed_bytes(run):
    return {
        name: content for name, (content, _) in contents(run).items() if not name.startswith(("events", "quarantine"))
    }


def losses(run):
    verified = verify_run(run)
    assert verified.problems == []
    return [loss.path for loss in verified.losses]


@pytest.mark.parametrize("damage", [indent, crlf, cut_short, os.unlink])
@pytest.mark.parametrize("name", ["plan.json", "run.json", "seals/step-00000004.json"])
def test_a_paused_runs_record_is_put_back_at_the_resume(tmp_path, name, damage):
    run_toy(tmp_path, pause_after=5, keep=9)
    before = (tmp_path / name).read_bytes()
    damage(tmp_path / name)
    assert run_toy(tmp_path, keep=9)["weights_sha256"] == state_after(10)
    assert (tmp_path / name).read_bytes() == before and losses(tmp_path) == []
    assert [event["path"] for event in events(tmp_path, "repaired")] == [name]


@pytest.mark.parametrize("damage", [indent, cut_short, os.unlink])
@pytest.mark.parametrize("name", ["plan.json", "run.json", "result.json"])
def test_a_finished_run_without_checkpoints_keeps_its_model_and_gets_its_record_back(tmp_path, name, damage):
    result, before = run_toy(tmp_path, keep=0), sealed_bytes(tmp_path)
    damage(tmp_path / name)
    assert require_model(tmp_path) and "Run `sealrun train`" in command("verify", tmp_path, status=1).stdout
    heard = Heard()
    assert drive(toy_job(tmp_path, keep=0), raising(AssertionError("nothing is loaded")), progress=heard) == result
    assert sealed_bytes(tmp_path) == before and losses(tmp_path) == [] and "were repaired" in heard.text


@pytest.mark.parametrize("pause_after", [5, None])
@pytest.mark.parametrize("damage", [indent, crlf])
def test_a_formatter_that_went_over_the_whole_run_loses_nothing(tmp_path, damage, pause_after):
    run_toy(tmp_path, pause_after=pause_after)
    for path in [*tmp_path.rglob("*.json"), *tmp_path.glob("*.jsonl")]:
        damage(path)
    toy = Toy()
    run_toy(tmp_path, toy=toy)
    assert toy.advanced == list(range((pause_after or 10) + 1, 11)) and losses(tmp_path) == []


LOSSES = {
    "metrics.jsonl": lambda run: cut_short(run / "metrics.jsonl"),
    "samples.jsonl": lambda run: (run / "samples.jsonl").unlink(),
    "seals/": lambda run: flip_bit(run / "seals/step-00000002.json"),
    "checkpoints/step-00000006": lambda run: cut_short(run / "checkpoints/step-00000006/weights-0.bin"),
}


@pytest.mark.parametrize("pause_after", [9, None])
@pytest.mark.parametrize("path", LOSSES)
def test_what_is_lost_is_recorded_once_and_verify_goes_on_saying_so(tmp_path, path, pause_after):
    run_toy(tmp_path, pause_after=pause_after)
    LOSSES[path](tmp_path)
    assert not verify_run(tmp_path).ok
    run_toy(tmp_path)
    before = contents(tmp_path)
    assert run_toy(tmp_path)["weights_sha256"] == state_after(10) and contents(tmp_path) == before
    assert losses(tmp_path) == [path] and f"lost     {path}" in command("verify", tmp_path).stdout


@pytest.mark.parametrize("name", ["events.jsonl", "checkpoints/step-00000008"])
def test_a_finished_run_records_what_was_deleted(tmp_path, name):
    run_toy(tmp_path)
    shutil.move(tmp_path / name, tmp_path / "elsewhere")
    run_toy(tmp_path)
    assert losses(tmp_path) == [name]


def test_a_repair_names_the_steps_it_cannot_vouch_for_and_later_damage_still_fails(tmp_path):
    run_toy(tmp_path, pause_after=8)
    log = tmp_path / "metrics.jsonl"
    log.write_text(log.read_text().replace('"loss": 0.2,', '"loss": 0.0,'))
    run_toy(tmp_path, pause_after=9)
    assert "steps 5 to 8" in verify_run(tmp_path).losses[0].detail
    assert replay(tmp_path, lambda seal: Toy(seal.run.choices))["ok"]
    log.write_text(log.read_text().replace('"loss": 0.5,', '"loss": 0.0,'))
    assert [problem.path for problem in verify_run(tmp_path).problems] == ["metrics.jsonl"]


def test_a_repair_survives_a_fallback_to_before_it(tmp_path):
    run_toy(tmp_path, pause_after=6)
    (tmp_path / "metrics.jsonl").unlink()
    with pytest.raises(SealrunError):
        run_toy(tmp_path, toy=Toy(hooks={7: raising(ValueError())}))
    assert losses(tmp_path) == ["metrics.jsonl"]
    flip_bit(tmp_path / "checkpoints/step-00000006/weights-0.bin")
    run_toy(tmp_path)
    assert set(losses(tmp_path)) == {"metrics.jsonl"}


@pytest.mark.parametrize("pause_after", [5, None])
def test_a_plan_that_no_seal_holds_is_written_again_and_that_is_recorded(tmp_path, monkeypatch, pause_after):
    dump, job = seals.Stamped.model_dump, toy_job(tmp_path, pause_after=pause_after)
    job.plan["created"] = "then"
    with monkeypatch.context() as earlier:
        new = ("plan", "result", "losses")
        earlier.setattr(seals.Stamped, "model_dump", lambda self: {k: v for k, v in dump(self).items() if k not in new})
        drive(job, lambda *_: Toy())
    (tmp_path / "plan.json").unlink()
    with pytest.raises(InputError, match="Give the recipe and the inputs that it began with"):
        run_toy(tmp_path, 12)
    assert run_toy(tmp_path)["weights_sha256"] == state_after(10) and losses(tmp_path) == ["plan.json"]


def test_another_runs_plan_or_record_is_outvoted(tmp_path):
    run_toy(tmp_path / "other", 3)
    for step, name in ((2, "plan.json"), (4, "run.json")):
        run_toy(tmp_path / "run", pause_after=step)
        shutil.copy(tmp_path / "other" / name, tmp_path / "run")
        with pytest.raises(InputError, match="steps: 10 -> 3"):
            run_toy(tmp_path / "run", 3)
    run_toy(tmp_path / "run")
    assert losses(tmp_path / "run") == []


def test_the_only_checkpoint_gets_its_seal_back(tmp_path):
    run_toy(tmp_path, pause_after=5, keep=1)
    (tmp_path / "checkpoints/step-00000005/seal.json").unlink()
    toy = Toy()
    run_toy(tmp_path, toy=toy)
    assert toy.advanced[0] == 6 and losses(tmp_path) == []


@pytest.mark.parametrize("name", ["model/weights.txt", "seal.json"])
@pytest.mark.parametrize(("keep", "advice"), [(1, "and train again"), (0, "train with --restart")])
def test_the_remedy_for_a_damaged_model_works_with_and_without_checkpoints(tmp_path, name, keep, advice):
    run_toy(tmp_path, keep=keep)
    flip_bit(tmp_path / name)
    assert advice in command("verify", tmp_path, status=1).stdout
    with pytest.raises(SealrunError, match=f"remove its result.json .*{advice}"):
        run_toy(tmp_path, keep=keep)
    (tmp_path / "result.json").unlink()
    assert run_toy(tmp_path, keep=keep, restart=not keep)["weights_sha256"] == state_after(10)
    assert losses(tmp_path) == []


def test_the_remedies_for_an_extra_file_and_for_a_changed_checkpoint_work(tmp_path):
    run_toy(tmp_path)
    (tmp_path / "model/config.json").touch()
    flip_bit(tmp_path / "checkpoints/step-00000008/weights-0.bin")
    said = command("verify", tmp_path, status=1).stdout
    assert "Move the extra files out" in said and "delete its folder" in said
    (tmp_path / "model/config.json").rename(tmp_path / "config.json")
    shutil.rmtree(tmp_path / "checkpoints/step-00000008")
    run_toy(tmp_path)
    assert losses(tmp_path) == ["checkpoints/step-00000008"]


def test_a_finished_run_is_cleared_of_what_a_kill_left(tmp_path):
    run_toy(tmp_path)
    for name in (
        "checkpoints/.pruned.0123abcd.partial",
        "checkpoints/.step-00000004.pruned",
        ".model.0123abcd.partial",
    ):
        (tmp_path / name).mkdir()
    run_toy(tmp_path)
    assert [path.name for path in tmp_path.rglob(".*")] == [".lock"] and losses(tmp_path) == []


def swap_weights(run, step):
    """For others that come with a seal of their own."""
    folder = run / f"checkpoints/step-{step:08d}"
    (folder / "state-0.json").write_text('{"format": 1, "state": "other"}')
    seal = seals.read_stamped(seals.CheckpointSeal, run, folder / "seal.json")
    seal.model_copy(update={"files": seals.digest_files(folder, seal.files)}).write(folder / "seal.json")


def test_a_swapped_checkpoint_is_not_resumed_from(tmp_path):
    run_toy(tmp_path, pause_after=4)
    swap_weights(tmp_path, 4)
    assert run_toy(tmp_path)["weights_sha256"] == state_after(10)
    assert [event["damaged"] for event in events(tmp_path, "fallback")] == [4]


def test_a_swapped_checkpoint_does_not_become_the_model(tmp_path):
    toy = Toy(scores={2: 0.1, 4: 0.2}, hooks={5: lambda: swap_weights(tmp_path, 2)})
    result = run_toy(tmp_path, 5, toy=toy, best=("eval_loss", "min"), finish_with_best=True)
    assert result["weights_sha256"] == state_after(4)


def test_a_loss_stays_on_record_when_the_record_is_deleted(tmp_path):
    run_toy(tmp_path)
    for damage, name in ((cut_short, "metrics.jsonl"), (os.unlink, "run.json")):
        damage(tmp_path / name)
        run_toy(tmp_path)
        assert losses(tmp_path) == ["metrics.jsonl"]
    assert ": verified but for what was lost" in command("verify", tmp_path).stdout
