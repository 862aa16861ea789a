"""Which parts of a run a replay trains again."""

import pytest
from support.steppers import Toy, contents, run_toy, steps_kept

from sealrun.errors import InputError
from sealrun.runs.interfaces import Choices
from sealrun.runs.replay import replay
from sealrun.runs.stretches import choose_stretches


def steps(run, *arguments):
    chosen = choose_stretches(run, *arguments)
    return [(start.step if start else 0, *(seal.step for seal in seals)) for start, seals in chosen]


def from_the_beginning(run, stepper_for=lambda seal: Toy(seal.run.choices)):
    return replay(run, stepper_for, stretch=choose_stretches(run, 0)[0])


def test_a_stretch_goes_from_a_kept_checkpoint_through_every_seal_to_its_end(tmp_path):
    run_toy(tmp_path, keep=3)
    assert steps_kept(tmp_path) == [6, 8, 10]
    assert steps(tmp_path) == [(8, 10)] and steps(tmp_path, 6) == [(6, 8, 10)]
    assert steps(tmp_path, None, 8) == [(6, 8)] and steps(tmp_path, None, 4) == steps(tmp_path, 0, 4) == [(0, 2, 4)]


def test_a_sample_is_of_different_stretches_between_kept_checkpoints(tmp_path):
    run_toy(tmp_path, keep=3)
    assert steps(tmp_path, None, None, 9) == [(6, 8), (8, 10)]
    assert {stretch for _ in range(60) for stretch in steps(tmp_path, None, None, 1)} == {(6, 8), (8, 10)}
    assert steps(tmp_path, 0, 8, 9) == [(0, 2, 4, 6), (6, 8)]


def test_a_run_that_keeps_no_checkpoint_is_sampled_at_its_beginning(tmp_path):
    run_toy(tmp_path, keep=0)
    assert steps(tmp_path, None, None, 3) == [(0, 2)]


@pytest.mark.parametrize(
    ("first", "last", "choices"),
    [(4, None, "0, 6, 8"), (10, None, "0, 6, 8"), (8, 8, "0, 6"), (None, 7, "2, 4, 6, 8, 10")],
)
def test_a_step_that_cannot_serve_is_refused_with_those_that_can(tmp_path, first, last, choices):
    run_toy(tmp_path, keep=3)
    with pytest.raises(InputError, match=rf"Choose from: {choices}\.$"):
        choose_stretches(tmp_path, first, last)


def test_a_long_replay_ends_at_the_first_seal_that_differs_though_its_checkpoint_is_gone(tmp_path):
    toy = Toy(hooks={3: lambda: setattr(toy, "state", "a cosmic ray")})
    run_toy(tmp_path, toy=toy, keep=2)
    before, result = contents(tmp_path), from_the_beginning(tmp_path)
    assert (result["ok"], result["to_step"]) == (False, 4) and contents(tmp_path) == before


def test_a_long_replay_follows_each_start_and_each_repair(tmp_path):
    run_toy(tmp_path, toy=Toy(Choices(path="tree")), pause_after=4)
    log = tmp_path / "metrics.jsonl"
    log.write_text(log.read_text().replace('"loss": 0.5,', '"loss": 0.0,'))
    run_toy(tmp_path, toy=Toy(Choices(path="plain")))
    paths = []
    result = from_the_beginning(tmp_path, lambda seal: paths.append(seal.run.choices.path) or Toy(seal.run.choices))
    assert (result["ok"], result["to_step"], paths) == (True, 10, ["tree", "plain"])
