import gzip
import json
import logging
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import pytest
from support.in_process import command
from support.processes import Command, on_ranks, start_ranks
from support.steppers import events, flip_bit
from support.trainers import After, Evidence, make_trainer, weights

import sealrun

SCRIPT = {"program": "support.trainers:main"}


def train(output, path, *callbacks, mode="a", **seal):
    """Returns the weights and the file. After a pause, the weights are None."""
    evidence = Evidence(path, mode)
    trainer = make_trainer(output, evidence, *callbacks)
    sealrun.SealCallback(trainer, appends=[path], state=evidence.state, **seal)
    with evidence.file:
        try:
            trainer.train()
        except SystemExit:
            return None, None
    return weights(trainer), path.read_bytes()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """What the script leaves without the callback."""
    folder = tmp_path_factory.mktemp("unbroken")
    trainer = make_trainer(folder, evidence := Evidence(folder / "evidence.csv"), save_strategy="no")
    with evidence.file:
        trainer.train()
    return weights(trainer), (folder / "evidence.csv").read_bytes()


@pytest.mark.parametrize(("name", "step"), [("out/logs/evidence.csv", 5), ("outside.csv", 5), ("outside.csv", 1)])
def test_what_a_killed_start_wrote_after_its_last_seal_is_cut_off_and_kept(tmp_path, unbroken, name, step):
    output, path = tmp_path / "out", tmp_path / name
    killed = Command(output, json.dumps({"evidence": str(path), "die_after": step}), **SCRIPT).wait()
    assert killed.status == -signal.SIGKILL, killed.stderr
    assert train(output, path) == unbroken
    (tail,) = output.glob("_sealed/quarantine/**/*.csv.tail")
    assert tail.read_bytes().startswith(f"{step},".encode())
    report = sealrun.verify(output / "_sealed")
    assert report["ok"] and not report["strays"] and not report["losses"]


@pytest.mark.parametrize("mode", ["w", "a"])
def test_a_handle_that_was_opened_before_the_resume_goes_on_at_the_sealed_end(tmp_path, unbroken, mode):
    train(tmp_path, tmp_path / "evidence.csv", After(3), mode=mode)
    assert train(tmp_path, tmp_path / "evidence.csv", mode=mode) == unbroken


def test_what_a_file_held_before_the_run_stays_and_any_bytes_may_follow(tmp_path):
    path, logger = tmp_path / "shared.log", logging.getLogger(str(tmp_path))
    path.write_bytes(b"\xff\x00 earlier, with no end of line")
    logger.addHandler(handler := logging.FileHandler(path))

    def attempt(*callbacks):
        trainer = make_trainer(tmp_path / "out", After(1, lambda: logger.error("one")), *callbacks)
        sealrun.SealCallback(trainer, appends=[str(path), tmp_path / "never.txt"])
        trainer.train()

    with pytest.raises(ZeroDivisionError):
        attempt(After(1, lambda: 1 / 0))
    attempt()
    handler.close()
    assert path.read_bytes() == b"\xff\x00 earlier, with no end of lineone\n" and not (tmp_path / "never.txt").exists()


def test_an_empty_machine_gets_the_files_and_the_state_from_the_remote_copy(tmp_path, unbroken):
    machine, remote = tmp_path / "machine", tmp_path / "remote"
    train(machine / "out", machine / "evidence.csv", After(5), remote=remote)
    for _ in range(2):  # a paused run, and then a finished one
        shutil.rmtree(machine)
        assert train(machine / "out", machine / "evidence.csv", After(1, pytest.fail), remote=remote) == unbroken
        assert sealrun.verify(machine / "out/_sealed")["ok"] and (machine / "out/checkpoint-9/optimizer.pt").is_file()
    assert sealrun.verify(remote)["ok"]


@pytest.mark.parametrize("damaged", ["evidence.csv", "_sealed/appended/output_dir/evidence.csv"])
def test_verify_names_a_changed_file_or_copy_and_each_repairs_the_other(tmp_path, unbroken, damaged):
    train(tmp_path, tmp_path / "evidence.csv", After(4))
    flip_bit(tmp_path / damaged)
    assert damaged.removeprefix("_sealed/") in command("verify", tmp_path / "_sealed", status=1).stdout
    assert train(tmp_path, tmp_path / "evidence.csv") == unbroken
    report = sealrun.verify(tmp_path / "_sealed")
    assert report["ok"] and not report["losses"]


def test_damage_to_both_is_recorded_as_a_loss_and_the_rest_of_the_text_stays(tmp_path, unbroken):
    train(tmp_path, tmp_path / "evidence.csv", After(4))
    flip_bit(tmp_path / "evidence.csv")
    (tmp_path / "_sealed/appended/output_dir/evidence.csv").unlink()
    _, text = train(tmp_path, tmp_path / "evidence.csv")
    assert sum(ours != theirs for ours, theirs in zip(text, unbroken[1], strict=True)) == 1
    report = sealrun.verify(tmp_path / "_sealed")
    assert report["ok"] and [loss["path"] for loss in report["losses"]] == ["appended/output_dir/evidence.csv"]


def test_a_file_that_is_rewritten_is_not_sealed_and_what_is_no_file_is_refused(tmp_path):
    path = tmp_path / "evidence.csv"
    with pytest.raises(sealrun.SealrunError, match="Only append to it"):
        train(tmp_path, path, After(3, lambda: path.write_text("anew")))
    for wrong, message in [(tmp_path, "not a plain file"), (tmp_path / "_sealed/x", "own folder"), (3, "neither")]:
        sealrun.SealCallback(trainer := make_trainer(tmp_path), appends=wrong)
        with pytest.raises(sealrun.InputError, match=message):
            trainer.train()
    sealrun.SealCallback(trainer := make_trainer(tmp_path), appends=tmp_path / "packed.gz")
    with gzip.open(tmp_path / "packed.gz", "at"), pytest.raises(sealrun.InputError, match="open in a compressor"):
        trainer.train()
    sealrun.SealCallback(trainer := make_trainer(tmp_path))
    trainer.train()
    assert events(tmp_path / "_sealed", "appended_unnamed")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rank{rank}.csv", "both.csv"])
def test_the_files_and_the_state_of_every_rank_are_cut_back(tmp_path, name):
    def arguments(folder, **more):
        keys = {"gradient_accumulation_steps": 1, "evidence": f"{tmp_path}/{folder}/{name}"}
        return tmp_path / folder, json.dumps(keys | more)

    def lines(folder):
        return {path.name: sorted(path.read_bytes().splitlines()) for path in (tmp_path / folder).glob("*.csv")}

    on_ranks(2, *arguments("unbroken"), **SCRIPT)
    assert all(rank.wait().status for rank in start_ranks(2, *arguments("broken", die_after=5), **SCRIPT))
    on_ranks(2, *arguments("broken"), **SCRIPT)
    assert lines("broken") == lines("unbroken") and len(set().union(*lines("broken").values())) == 19
    assert sealrun.verify(tmp_path / "broken/_sealed")["ok"]


def test_a_file_that_is_named_again_keeps_what_was_trained_while_it_was_not(tmp_path):
    path = tmp_path / "steps.txt"

    def note(step):
        with path.open("a") as file:
            file.write(str(step))

    def attempt(appends, *callbacks):
        trainer = make_trainer(tmp_path / "out", *(After(n, lambda n=n: note(n)) for n in range(1, 10)), *callbacks)
        sealrun.SealCallback(trainer, appends=appends)
        with suppress(SystemExit, ZeroDivisionError):
            trainer.train()

    attempt([path], After(2))
    attempt([], After(4))
    attempt([path], After(5, lambda: 1 / 0))
    attempt([path])
    assert path.read_text() == "123456789" and sealrun.verify(tmp_path / "out/_sealed")["ok"]


def test_a_name_that_would_seal_nothing_is_refused_or_told_of(tmp_path, monkeypatch):
    def attempt(appends, *callbacks):
        sealrun.SealCallback(trainer := make_trainer(tmp_path / "out", *callbacks, max_steps=2), appends=appends)
        with suppress(SystemExit):
            trainer.train()

    with pytest.raises(sealrun.InputError, match="Name each file"):
        attempt(tmp_path / "rank*.csv")
    monkeypatch.chdir(tmp_path)
    with Path("opened.csv").open("a") as file, pytest.raises(sealrun.InputError, match="Give its whole path"):
        monkeypatch.chdir(tmp_path.parent)
        attempt(file)
    attempt(tmp_path / "misspelt.csv", After(1))
    attempt(tmp_path / "misspelt.csv")
    assert "nothing has written it" in (tmp_path / "out/_sealed/events.jsonl").read_text()


def test_a_finished_run_leaves_a_file_outside_that_has_since_been_put_to_other_use(tmp_path):
    train(tmp_path / "out", path := tmp_path / "evidence.csv")
    path.write_bytes(b"another run's lines\n")
    assert train(tmp_path / "out", path)[1] == b"another run's lines\nstep,draw,sum\r\n"
    assert sealrun.verify(tmp_path / "out/_sealed")["ok"]
