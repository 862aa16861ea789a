import json
import subprocess

import pytest
from pydantic import ValidationError
from support.steppers import toy_job

from sealrun.errors import InputError
from sealrun.hosts.slurm import batch_script, submit, warning_seconds
from sealrun.hosts.slurm_jobs import Attempt, parse_accounting
from sealrun.plans.cluster import CheckpointSettings, SlurmSettings


def test_the_recipes_settings_reach_the_header(tmp_path):
    settings = SlurmSettings(
        nodes=32, gpus_per_node=4, time="12:00:00", partition="p", account="a", options=["--mem=0"]
    )
    header = set(batch_script(toy_job(tmp_path), settings, ["true"]).splitlines())
    wanted = "nodes=32 ntasks-per-node=4 gpus-per-node=4 time=12:00:00 partition=p account=a mem=0 signal=USR1@600"
    assert {f"#SBATCH --{option}" for option in [*wanted.split(), "requeue", "open-mode=append"]} <= header
    assert settings.workers == 128


def test_the_command_reaches_the_shell_as_text(tmp_path):
    words = ["it's", "$(echo run)", "`echo run`", "a b\n#SBATCH --nodes=9", "*", '"', ""]
    script = batch_script(toy_job(tmp_path / "my $HOME; run"), SlurmSettings(), words)
    definitions = script.partition("\njob=")[0] + '\nprintf "%s\\0" "${command[@]}" "$seals"'
    printed = subprocess.run(["bash", "-c", definitions], capture_output=True, text=True, check=True).stdout
    assert printed.split("\0")[:-1] == [*words, f"{tmp_path}/my $HOME; run/seals"]


@pytest.mark.parametrize(
    "keys",
    [{"partition": "a\nb"}, {"account": "a\rb"}, {"options": ["--x=1\ny"]}, {"options": ["-p gpu"]}, {"time": "4h"}],
    ids=json.dumps,
)
def test_settings_that_would_not_be_one_option_are_refused(keys):
    with pytest.raises(ValidationError):
        SlurmSettings(**keys)


def test_a_remote_is_relative_to_the_recipe_and_holds_no_password(tmp_path):
    assert (
        CheckpointSettings.model_validate({"remote": "copy"}, context={"base": tmp_path}).remote == f"{tmp_path}/copy"
    )
    with pytest.raises(ValidationError, match="password"):
        CheckpointSettings(remote="s3://key:secret@bucket/run")


@pytest.mark.parametrize(
    ("limit", "seconds"), [(10, 120), ("10:30", 126), ("0:20:00", 240), ("0-0:30", 360), ("2-0", 600), (None, 120)]
)
def test_the_warning_comes_a_fifth_of_the_time_limit_early(limit, seconds):
    assert warning_seconds(SlurmSettings(time=limit).time) == seconds


def test_accounting_unfolds_ranges_and_reads_every_kind_of_row():
    attempts = parse_accounting(
        "14_3|FAILED|1:0|2026-01-01T10:00:00|2026-01-01T10:01:00\n"
        "14_[2-4,6-7%2]|PENDING|0:0|Unknown|Unknown\n"
        "14_[10-14:2]|CANCELLED by 0|0:0|None|2026-01-01T10:02:00\n"
    )
    assert sorted(attempts) == [2, 3, 4, 6, 7, 10, 12, 14]
    assert attempts[3] == Attempt(
        state="FAILED", exit_code="1:0", start="2026-01-01T10:00:00", end="2026-01-01T10:01:00"
    )
    assert attempts[12] == Attempt(state="CANCELLED", exit_code="0:0", start=None, end="2026-01-01T10:02:00")
    assert parse_accounting("9|TIMEOUT|0:15|Unknown|Unknown\n")[None].exit_code == "0:15"


def test_without_slurm_the_error_says_where_to_submit(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="login node"):
        submit(toy_job(tmp_path / "run"), SlurmSettings(), ["true"])
