import json

import pytest
from support.steppers import Toy, raising, run_toy

from sealrun.errors import SealrunError
from sealrun.runs.results import read_result
from sealrun.runs.status import run_status

ALWAYS = {"format", "status", "plan_id", "steps", "total_updates", "sealed_step", "tokens", "seconds", "best"}
ALWAYS |= {"peak_memory_bytes", "started", "finished", "deadline", "same_bits", "environment", "execution"}
STATUS = {"run", "loss", "seconds_left", "stages", "checkpoints", "starts", "copy_problem", "events"}


def own_keys(run):
    stored = json.loads((run / "result.json").read_text())
    assert read_result(run).to_json() == stored and stored.keys() >= ALWAYS
    assert run_status(run).to_json().keys() == stored.keys() | STATUS
    return stored.keys() - ALWAYS


def test_a_result_has_the_keys_of_its_status_and_no_others(tmp_path):
    assert run_toy(tmp_path, pause_after=3) == read_result(tmp_path).to_json()
    assert own_keys(tmp_path) == {"reason"}
    with pytest.raises(SealrunError):
        run_toy(tmp_path, toy=Toy(hooks={5: raising(ValueError())}))
    assert own_keys(tmp_path) == {"error", "diverged"}
    run_toy(tmp_path)
    assert own_keys(tmp_path) == {"weights_sha256", "metrics"}


def test_a_steppers_own_part_comes_back_as_it_was_given(tmp_path):
    part, toy = {"metrics": {"eval_rows": 2, "eval_loss": 2.0, "eval_score": None}, "corpus": {"tokens": 7}}, Toy()
    toy.finish = lambda *_: part
    for result in run_toy(tmp_path, toy=toy), run_toy(tmp_path):
        assert json.dumps({key: result[key] for key in part}) == json.dumps(part)


@pytest.mark.parametrize("content", ["", "[]", "{}", '{"status": "paused", "plan_id": "a", "seconds": "x"}'])
def test_a_wrecked_result_does_not_stop_a_resume(tmp_path, content):
    run_toy(tmp_path, pause_after=3)
    (tmp_path / "result.json").write_text(content)
    assert read_result(tmp_path) is None and run_status(tmp_path).steps == 3
    assert run_toy(tmp_path)["status"] == "completed"
