import threading
import time

import pytest
from support.steppers import Heard, Toy, contents, events, flip_bit, raising, run_toy, state_after, toy_job

from sealrun.errors import InputError, SealrunError
from sealrun.runs.driver import drive
from sealrun.runs.host import Host
from sealrun.runs.status import run_status
from sealrun.runs.verify import verify_run


def test_a_finished_run_says_so_and_changes_nothing(tmp_path):
    result = run_toy(tmp_path)
    before, heard = contents(tmp_path), Heard()
    job = toy_job(tmp_path, environment={"torch": "another"}, restart=True)
    assert drive(job, raising(AssertionError("no stepper is needed")), progress=heard) == result
    assert "already finished" in heard.text
    assert contents(tmp_path) == before


def test_a_finished_run_with_a_damaged_model_is_not_called_done_and_can_be_mended(tmp_path):
    run_toy(tmp_path)
    flip_bit(tmp_path / "model/weights.txt")
    with pytest.raises(SealrunError, match=r"model/weights.txt: changed"):
        run_toy(tmp_path)
    (tmp_path / "result.json").unlink()
    assert run_toy(tmp_path)["weights_sha256"] == state_after(10)
    assert verify_run(tmp_path).ok


@pytest.mark.parametrize("pause_after", [4, None])
def test_a_changed_plan_is_refused_with_what_differs(tmp_path, pause_after):
    run_toy(tmp_path, pause_after=pause_after)
    before = contents(tmp_path)
    with pytest.raises(InputError, match="steps: 10 -> 12"):
        run_toy(tmp_path, 12, restart=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["thesis.tex", "metrics.jsonl", ".hidden", "result.json"])
def test_a_folder_with_other_peoples_files_is_refused_and_untouched(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=name):
        run_toy(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_second_process_on_a_live_run_is_refused(tmp_path):
    def intrude():
        assert run_status(tmp_path).status == "running"
        with pytest.raises(InputError, match="in use"):
            run_toy(tmp_path)

    assert run_toy(tmp_path, toy=Toy(hooks={5: intrude}))["weights_sha256"] == state_after(10)
    assert verify_run(tmp_path).ok


def test_a_changed_environment_is_refused_unless_allowed_and_then_recorded(tmp_path):
    changed = run_toy(tmp_path, pause_after=2)["environment"] | {"torch": "2.14"}
    before = contents(tmp_path)
    with pytest.raises(InputError, match=r"(?s)torch: .* -> 2.14.*--allow-environment-change"):
        run_toy(tmp_path, environment=changed)
    assert contents(tmp_path) == before
    run_toy(tmp_path, environment=changed, allow_environment_change=True, pause_after=4)
    result = run_toy(tmp_path, environment=changed)
    assert (result["environment"], result["same_bits"]) == (changed, False)
    assert len(events(tmp_path, "environment_changed")) == 1


def test_a_saved_plan_does_not_start_in_another_environment(tmp_path):
    with pytest.raises(InputError, match="since this plan was made"):
        run_toy(tmp_path, environment={"torch": "2.14"})
    assert contents(tmp_path) == {}
    run_toy(tmp_path, environment={"torch": "2.14"}, allow_environment_change=True)
    assert events(tmp_path, "environment_changed")


def test_it_can_be_driven_off_the_main_thread(tmp_path):
    thread = threading.Thread(target=run_toy, args=[tmp_path])
    thread.start()
    thread.join()
    assert run_status(tmp_path).status == "completed"


@pytest.fixture
def clock(monkeypatch):
    """Both clocks stand still, except that `clock(n)` moves them."""
    now = [time.time()]
    monkeypatch.setattr(time, "time", lambda: now[0])
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return lambda seconds: now.append(now.pop() + seconds)


def slow_toy(clock, seconds):
    return Toy(hooks=dict.fromkeys(range(1, 11), lambda: clock(seconds)))


def test_an_allocation_pauses_before_its_budget_is_spent(tmp_path, clock):
    began = time.time()
    result = run_toy(tmp_path, toy=slow_toy(clock, 30), max_invocation_seconds=100.0, invoked=began)
    assert (result["reason"], result["sealed_step"]) == ("runtime.max_invocation_seconds", 3)
    assert time.time() - began < 100


def test_the_budget_leaves_time_for_the_upload(tmp_path, clock):
    host = Host()
    host.upload_seconds = lambda: 10.0
    assert (
        run_toy(tmp_path, toy=slow_toy(clock, 30), host=host, max_invocation_seconds=100.0, invoked=time.time())[
            "steps"
        ]
        == 2
    )


def test_a_budget_below_one_update_still_makes_progress(tmp_path):
    assert [run_toy(tmp_path, 3, max_invocation_seconds=1e-9)["steps"] for _ in range(3)] == [1, 2, 3]


def test_checkpoints_come_by_the_clock_too(tmp_path, clock):
    run_toy(tmp_path, toy=slow_toy(clock, 250), every_steps=None, keep=9)
    assert run_status(tmp_path).checkpoints == [3, 6, 9, 10]


def test_past_the_deadline_it_seals_fails_and_names_the_setting(tmp_path, clock):
    with pytest.raises(SealrunError, match=r"runtime.max_wall_seconds is 80") as failure:
        run_toy(tmp_path, toy=slow_toy(clock, 30), max_wall_seconds=80.0, invoked=time.time())
    status = run_status(tmp_path)
    assert (failure.value.exit_status, status.status, status.sealed_step) == (1, "failed", 3)


def test_no_restart_resets_the_deadline_not_even_before_the_first_checkpoint(tmp_path, clock):
    with pytest.raises(SealrunError, match="no GPU"):
        drive(toy_job(tmp_path, max_wall_seconds=80.0, invoked=time.time()), raising(RuntimeError("no GPU")))
    clock(81)
    for keys in ({"max_wall_seconds": 80.0, "restart": True}, {"max_wall_seconds": 9000.0}, {}):
        with pytest.raises(SealrunError, match="max_wall_seconds is 80"):
            drive(toy_job(tmp_path, invoked=time.time(), **keys), raising(AssertionError("nothing is loaded")))
    assert run_toy(tmp_path, max_wall_seconds=9000.0, allow_environment_change=True)["status"] == "completed"
    assert events(tmp_path, "deadline_changed")[0]["after"] == 9000
