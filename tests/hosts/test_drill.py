import json
import shutil
import subprocess
import sys

import pytest
from support.steppers import source_environment

from sealrun.cli.app import main
from sealrun.hosts import drill as drills
from sealrun.hosts.chain import Chain
from sealrun.hosts.drill import Drill, verdict
from sealrun.hosts.select import choose_host
from sealrun.plans.cluster import SlurmSettings
from sealrun.runs.driver import drive


def test_the_drill_goes_through_each_way_of_stopping_without_torch(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    command = [sys.executable, "-m", "sealrun", "drill", "--seconds", "3", "--json"]
    done = subprocess.run(command, cwd=tmp_path, env=source_environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads(done.stdout)
    ends = ["paused (SIGTERM)", "killed", "paused (runtime.max_invocation_seconds)", "completed"]
    assert [allocation["ended"] for allocation in result["allocations"]] == ends
    assert result["state"] == result["unbroken_state"]
    assert "does not prove" in result["limits"]


class Forgetful(Chain):
    def load(self, folder):
        pass


def test_the_drill_fails_when_a_resume_loses_the_state(tmp_path):
    drill = Drill(tmp_path, 1)
    for _ in range(2):
        drive(drill.job("halting"), lambda *_: Forgetful())
    result = verdict(drill, [])
    assert (result["status"], "end state differs" in result["problems"][0]) == ("failed", True)


def test_the_drill_fails_when_nothing_resumed(tmp_path):
    drill = Drill(tmp_path, 1)
    drive(drill.job(), lambda *_: Chain())
    assert verdict(drill, [])["problems"] == ["The chain never resumed from a checkpoint."]


def test_a_drill_never_restores_an_earlier_one_from_the_same_store(tmp_path):
    for _ in range(2):
        job = Drill(tmp_path / "drill", 1, str(tmp_path / "store")).job("halting")
        statuses = [drive(job, lambda *_: Chain(), host=choose_host(job))["status"] for _ in range(2)]
        assert statuses == ["paused", "completed"]
        shutil.rmtree(job.folder)


def test_a_second_call_waits_for_the_drill_that_was_submitted(tmp_path, monkeypatch):
    job = Drill(tmp_path, 1).job("halting")
    for _ in range(2):
        drive(job, lambda *_: Chain())
    monkeypatch.setattr(drills.slurm, "slurm_status", lambda _: {"id": "7"})
    monkeypatch.setattr(drills, "is_queued", lambda _: False)
    assert drills.drill_on_slurm(Drill(tmp_path, 1), SlurmSettings(), print)["status"] == "passed"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "not this run's"),
        (["--on", "determined"], "not a Determined trial"),
        (["--set", "slurm.nodes=2"], "Give --on slurm"),
        (["--set", "slurm.node=2"], 'Did you mean "nodes"'),
    ],
)
def test_a_drill_that_cannot_start_is_bad_input(tmp_path, capsys, arguments, message):
    (tmp_path / "mine.txt").touch()
    with pytest.raises(SystemExit) as stop:
        main(["drill", str(tmp_path), *arguments])
    assert (stop.value.code, message in capsys.readouterr().err) == (2, True)
