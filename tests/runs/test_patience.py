import pytest
from support.steppers import Toy, raising, run_toy, state_after

from sealrun.errors import SealrunError
from sealrun.runs.verify import verify_run

SCORES = {1: 5.0, 2: 6.0, 3: 4.0, 4: 4.0, 5: 7.0, 6: 1.0}
KEYS = {"best": ("eval_loss", "min"), "patience": 2, "every_steps": None}


@pytest.mark.parametrize("keep", [0, 3])
@pytest.mark.parametrize("pause_after", [None, 1, 2, 3, 4, 5])
def test_patience_ends_at_the_same_step_wherever_the_run_was_paused(tmp_path, pause_after, keep):
    run_toy(tmp_path, toy=Toy(scores=SCORES), pause_after=pause_after, keep=keep, **KEYS)
    result = run_toy(tmp_path, toy=Toy(scores=SCORES), keep=keep, **KEYS)
    assert (result["status"], result["reason"], result["steps"], result["total_updates"]) == (
        "completed",
        "patience",
        5,
        10,
    )
    assert result["weights_sha256"] == state_after(5) and verify_run(tmp_path).ok


def test_a_run_that_dies_while_it_ends_early_trains_no_further(tmp_path):
    run, keys = tmp_path / "run", KEYS | {"remote": tmp_path / "copy", "finish_with_best": True}
    with pytest.raises(SealrunError):
        run_toy(run, toy=Toy(scores=SCORES, hooks={"finish": raising(ValueError())}), **keys)
    toy = Toy(scores=SCORES)
    assert run_toy(run, toy=toy, **keys)["weights_sha256"] == state_after(4) and toy.advanced == []
    assert verify_run(tmp_path / "copy").finished


def test_patience_that_runs_out_at_the_last_update_is_no_early_end(tmp_path):
    assert "reason" not in run_toy(tmp_path, 5, toy=Toy(scores=SCORES), **KEYS)
