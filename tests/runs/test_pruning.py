import shutil

import pytest
from support.in_process import command
from support.steppers import Toy, contents, events, flip_bit, run_toy, state_after, steps_kept

from sealrun.operations.pruning import prune
from sealrun.runs import pruning
from sealrun.runs.lock import take_lock
from sealrun.runs.verify import verify_run

BEST = {"best": ("eval_loss", "min")}


class Named(Toy):
    def finish(self, model_folder, best):
        return super().finish(model_folder, best) | {"model_step": 2 if best else 10}


def scored():
    return Named(scores={2: 1.0, 4: 2.0})


@pytest.mark.parametrize(
    ("keys", "flags", "kept"),
    [
        ({}, [], [2]),
        ({}, ["--all"], []),
        ({}, ["--all", "--keep=last", "--keep=6"], [6, 10]),
        ({"finish_with_best": True}, [], [10]),
        ({"finish_with_best": True}, ["--keep=last"], [2, 10]),
        ({"save_model": False}, [], [2, 10]),
        ({"stages": [3, 7]}, [], [2, 3]),
    ],
)
def test_a_finished_run_keeps_only_the_weights_that_its_model_does_not_hold(tmp_path, keys, flags, kept):
    run_toy(tmp_path, toy=scored(), **BEST, **keys)
    before, had = contents(tmp_path), steps_kept(tmp_path)
    expected = command("prune", tmp_path, *flags, "--dry-run", "--json").json
    assert contents(tmp_path) == before
    assert command("prune", tmp_path, *flags, "--json").json == expected and steps_kept(tmp_path) == kept
    found = verify_run(tmp_path)
    assert (found.problems, found.losses, found.strays) == ([], [], [])
    assert found.pruned == events(tmp_path, "pruned")[0]["removed"] == sorted(set(had) - set(kept))
    before = contents(tmp_path)
    run_toy(tmp_path, **BEST, **keys)
    assert "nothing to remove" in command("prune", tmp_path, *flags).stdout and contents(tmp_path) == before


def test_a_pruned_run_that_is_paused_resumes(tmp_path):
    keys = BEST | {"finish_with_best": True}
    run_toy(tmp_path, toy=scored(), pause_after=9, **keys)
    assert prune(tmp_path, everything=True)["removed"] == [6, 8] and verify_run(tmp_path).ok
    toy = scored()
    assert run_toy(tmp_path, toy=toy, **keys)["weights_sha256"] == state_after(2) and toy.advanced == [10]
    assert verify_run(tmp_path).ok


def test_only_what_was_pruned_may_be_missing(tmp_path):
    run_toy(tmp_path, toy=Named())
    prune(tmp_path, keep=[8])
    shutil.rmtree(tmp_path / "checkpoints/step-00000008")
    assert [problem.path for problem in verify_run(tmp_path).problems] == ["checkpoints/step-00000008"]
    record = tmp_path / "seals/pruned.json"
    record.write_text(record.read_text().replace('"step": 6', '"step": 8'))
    assert len(verify_run(tmp_path).problems) == 3


def test_quarantined_weights_go_and_a_users_files_stay(tmp_path):
    run_toy(tmp_path, pause_after=6)
    flip_bit(tmp_path / "checkpoints/step-00000006/weights-0.bin")
    (tmp_path / "checkpoints/step-00000006/mine.pt").write_text("mine")
    run_toy(tmp_path, toy=Named())
    (tmp_path / "checkpoints/step-00000008/notes.txt").write_text("mine")
    assert len(list(tmp_path.glob("quarantine/**/weights-0.bin"))) == 1
    prune(tmp_path)
    assert [file.name for file in tmp_path.glob("**/weights*")] == ["weights.txt"] and verify_run(tmp_path).ok
    assert list(tmp_path.glob("quarantine/**/mine.pt")) and (tmp_path / "checkpoints/step-00000008/notes.txt").exists()


def test_nothing_goes_from_a_run_that_is_damaged_or_in_use_or_for_a_wrong_step(tmp_path):
    run_toy(tmp_path, toy=Named())
    assert "Its steps: 6, 8, 10" in command("prune", tmp_path, "--keep=best", status=2).stderr
    with take_lock(tmp_path):
        assert "in use" in command("prune", tmp_path, status=2).stderr
    flip_bit(tmp_path / "model/weights.txt")
    assert "model/weights.txt" in command("prune", tmp_path, status=1).stderr and steps_kept(tmp_path) == [6, 8, 10]


def test_a_kill_while_pruning_leaves_a_run_that_verifies(tmp_path, monkeypatch):
    def once(hold, seal, remove=pruning.remove_checkpoint):
        remove(hold, seal)
        raise KeyboardInterrupt

    run_toy(tmp_path, toy=Named())
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pruning, "remove_checkpoint", once)
        prune(tmp_path)
    assert (
        verify_run(tmp_path).ok and prune(tmp_path)["removed"] == [8, 10] and verify_run(tmp_path).pruned == [6, 8, 10]
    )


def test_the_remote_copy_keeps_what_is_pruned_here(tmp_path):
    run, copy = tmp_path / "run", tmp_path / "copy"
    run_toy(run, remote=copy, toy=Named())
    prune(run)
    run_toy(run, remote=copy)
    assert steps_kept(run) == [] and steps_kept(copy) == [6, 8, 10] and verify_run(copy).ok
    shutil.rmtree(copy)
    (copy / ".writers").mkdir(parents=True)
    run_toy(run, remote=copy)
    shutil.rmtree(run)
    run_toy(run, remote=copy)
    assert verify_run(run).ok and not events(run, "copy_damaged")
