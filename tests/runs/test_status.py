import pytest
from support.in_process import command, exit_status
from support.mutations import mutations
from support.steppers import Toy, run_toy

from sealrun.reports import run as run_pages

RECORDS = ["result.json", "plan.json", "run.json", "events.jsonl", "metrics.jsonl", "seals/step-00000002.json"]


@pytest.mark.parametrize("pause_after", [2, None])
@pytest.mark.parametrize("name", RECORDS)
def test_no_value_in_a_record_gives_a_traceback_and_report_agrees_with_verify(tmp_path, monkeypatch, name, pause_after):
    monkeypatch.setattr(run_pages, "line_chart", lambda *_, **__: None)  # drawing takes a hundred times as long
    run_toy(tmp_path, 3, stages=[1, 2], best=("eval_loss", "min"), toy=Toy(scores={2: 0.5}), pause_after=pause_after)
    for case in mutations(tmp_path / name, most=3):
        command("status", tmp_path)
        command("status", tmp_path, "--json")
        assert ("DAMAGED" in command("status", tmp_path, tmp_path).stdout) == exit_status("verify", tmp_path), case
        assert exit_status("verify", tmp_path) == exit_status("report", tmp_path) < 2, case


def test_a_result_with_null_steps_is_shown_from_its_seal_and_fails_the_report(tmp_path):
    run_toy(tmp_path)
    result = tmp_path / "result.json"
    result.write_text(result.read_text().replace('"steps": 10', '"steps": null'))
    assert "completed, 10 of 10" in command("status", tmp_path).stdout
    assert command("report", tmp_path, "--json", status=1).json["problems"][0].startswith("result.json: changed")
    assert "result.json: changed" in (tmp_path / "report.html").read_text()
