import os
import signal
import subprocess
import sys
import time

import pytest
from support.in_process import command
from support.manifests import write_shards
from support.recipes import write_rows
from support.speech import coded_rows, write_speech_recipe


def test_a_manifest_is_made_planned_from_and_checked(tmp_path):
    files, folder = write_shards(tmp_path, coded_rows(12)), tmp_path / "rows"
    recipe = write_speech_recipe(tmp_path, dataset="rows")
    assert "does not exist" in command("plan", recipe, status=2).stderr
    assert "--recipe and --output" in command("manifest", *files, status=2).stderr
    made = command("manifest", *files, "--recipe", recipe, "-o", folder, "--workers", 1, "--json").json
    stage = command("plan", recipe, "--json").json["stages"][0]
    assert (made["shards"], made["rows"], made["sha256"]) == (3, 12, stage["sha256"])
    assert round(made["hours"] * 3600 * 12.5) == 30
    assert "Every shard is as it was" in command("manifest", "--check", folder).stdout
    files[2].write_text("")
    assert "2.jsonl has changed" in command("manifest", "--check", folder, status=1).stdout


@pytest.mark.slow
def test_ctrl_c_ends_the_workers_with_no_traceback_and_leaves_nothing(tmp_path):
    files, recipe = write_shards(tmp_path, coded_rows(2), 2), write_speech_recipe(tmp_path, dataset="rows")
    write_rows(files[1], [row | {"text": f"row {n}"} for row in coded_rows(1) for n in range(50_000)])
    before, arguments = set(tmp_path.iterdir()), [*files, "--recipe", recipe, "-o", tmp_path / "rows", "--workers=2"]
    with subprocess.Popen(
        [sys.executable, "-m", "sealrun", "manifest", *arguments],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert any(line.startswith("1 of 2") for line in process.stderr)
        while not list(tmp_path.glob(".rows.*/indexes/tmp*")):  # the second shard is begun
            assert process.poll() is None
            time.sleep(0.01)
        os.killpg(process.pid, signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 130 and set(tmp_path.iterdir()) == before
