import signal

import pytest
from support.steppers import Toy, raising, run_toy, state_after, steps_kept, toy_job

from sealrun.runs import signals
from sealrun.runs.driver import drive
from sealrun.runs.signals import PAUSE_SIGNALS, catch_signals
from sealrun.runs.status import run_status
from sealrun.runs.verify import verify_run


def sending(*numbers):
    return lambda: [signal.raise_signal(number) for number in numbers]


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2"])
def test_each_signal_seals_at_the_next_update_and_the_handlers_come_back(tmp_path, name):
    handlers = list(map(signal.getsignal, PAUSE_SIGNALS))
    result = run_toy(tmp_path, toy=Toy(hooks={5: sending(signal.Signals[name])}))
    assert (result["status"], result["reason"], result["sealed_step"]) == ("paused", name, 5)
    assert list(map(signal.getsignal, PAUSE_SIGNALS)) == handlers
    assert run_toy(tmp_path)["weights_sha256"] == state_after(10)


def test_more_signals_during_the_save_do_not_tear_it(tmp_path):
    hooks = {1: sending(signal.SIGINT), "save": sending(*PAUSE_SIGNALS)}
    assert run_toy(tmp_path, toy=Toy(hooks=hooks))["sealed_step"] == 1
    assert verify_run(tmp_path).ok


def test_a_second_ctrl_c_later_on_stops_at_the_last_seal(tmp_path, monkeypatch):
    monkeypatch.setattr(signals, "_ECHO_SECONDS", -1)
    result = run_toy(tmp_path, toy=Toy(hooks={5: sending(signal.SIGINT, signal.SIGINT)}))
    assert (result["status"], result["sealed_step"], steps_kept(tmp_path)) == ("paused", 4, [2, 4])
    assert run_toy(tmp_path)["weights_sha256"] == state_after(10)


def test_a_signal_while_loading_pauses_without_waiting_for_it(tmp_path):
    def load_for_ever(choices, notify):
        signal.raise_signal(signal.SIGTERM)
        raise AssertionError("loading went on")

    assert drive(toy_job(tmp_path), load_for_ever)["status"] == run_status(tmp_path).status == "paused"
    assert run_toy(tmp_path)["weights_sha256"] == state_after(10)


def test_a_signal_before_the_run_begins_is_not_lost(tmp_path):
    run_toy(tmp_path, pause_after=3)
    with catch_signals():
        signal.raise_signal(signal.SIGUSR1)
        result = drive(toy_job(tmp_path), raising(AssertionError("nothing is loaded")))
    assert (result["reason"], result["steps"]) == ("SIGUSR1", 3)


@pytest.mark.parametrize("moment", [10, "finish"])
def test_a_signal_at_the_very_end_lets_the_run_finish_and_the_caller_know(tmp_path, moment):
    with catch_signals() as caught:
        assert run_toy(tmp_path, toy=Toy(hooks={moment: sending(signal.SIGTERM)}))["status"] == "completed"
    assert caught.received == "SIGTERM"
