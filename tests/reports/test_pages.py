import json
import shutil
import sys
from dataclasses import replace

import pytest
from support.sweeps import RATE, finished_sweep, pretend, write_sweep

from sealrun.cli.app import main
from sealrun.operations.training import job_of
from sealrun.reports.charts import thinned
from sealrun.reports.curves import mean_curves
from sealrun.runs.lock import Hold
from sealrun.runs.logs import append_event
from sealrun.sweeps.compare import compare, write_comparison
from sealrun.sweeps.planning import prepare

MARKUP = '</svg><b>"x"</b> & $\\y$ <img src=x>'


def report(*arguments, status=0):
    with pytest.raises(SystemExit) as exit:
        main(["report", *map(str, arguments)])
    assert exit.value.code == status


def part(page, title):
    return page.locator("section", has=page.get_by_role("heading", name=title, exact=True))


def cells(locator):
    return [row.split("\t") for row in locator.locator("tbody tr:visible").all_inner_texts()]


@pytest.fixture
def ladder(tmp_path):
    """A plan of two stages, of 3 and 5 updates."""
    stages = [
        {"name": "broad", "dataset": "train.jsonl", "max_steps": 3, "tier": MARKUP},
        {"name": "best", "dataset": "train.jsonl", "max_steps": 5},
    ]
    recipe = {
        "dataset": None,
        "stages": stages,
        "training": {"max_steps": None},
        "evaluation": {"dataset": "train.jsonl"},
    }
    sweep = prepare(write_sweep(tmp_path, recipe=recipe, grid={}, seeds=[1]))
    return sweep.plan(sweep.cells[0])


def test_a_run_shows_its_curves_stages_interruptions_and_provenance(ladder, open_page):
    pretend(ladder, replace(job_of(ladder), pause_after=4))
    append_event(Hold(ladder.folder), "resumed", MARKUP, {"step": 4})  # as a start that was killed leaves it
    pretend(ladder)
    report(ladder.folder)
    page = open_page(ladder.folder / "report.html")
    assert "8 of 8" in page.locator(".tiles").inner_text() and page.locator(".good").count() == 1
    loss = page.get_by_role("img", name="loss", exact=True)
    assert loss.bounding_box()["width"] > 400 and {"broad", "best"} <= set(loss.locator("text").all_text_contents())
    assert loss.locator('path[style*="dasharray"]').count() == 1
    assert [row[:4] + row[-2:] for row in cells(part(page, "Stages"))] == [
        ["broad", MARKUP, "1 to 3", "3 of 3", "2.3333", "yes"],
        ["best", "–", "4 to 8", "5 of 5", "2.125", "yes"],
    ]
    events = cells(part(page, "Interruptions and events"))
    assert [row[2] for row in events] == ["started", "paused", "resumed", "killed", "resumed", "completed"]
    provenance = part(page, "Provenance")
    assert ladder.plan_id in provenance.inner_text() and "lora.alpha" not in provenance.inner_text()
    provenance.get_by_text("The whole recipe").click()
    assert "lora.alpha" in provenance.inner_text()


def test_a_damaged_run_gets_a_page_that_says_so(ladder, open_page):
    pretend(ladder)
    with (ladder.folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "loss": NaN}\n{"step": 10, "lo')
    report(ladder.folder, status=1)
    assert "metrics.jsonl: changed" in open_page(ladder.folder / "report.html").locator(".bad").inner_text()


def test_a_sweep_shows_its_ranking_maps_curves_differences_and_failures(tmp_path, open_page):
    sweep = finished_sweep(tmp_path, grid={RATE: [1e-3, 1e-2, 1e3], "data.system": [MARKUP, "plain"]})
    report(sweep.root)
    page = open_page(sweep.root / "report.html")
    ranking = cells(part(page, "Ranking"))
    assert ranking[0][:3] == ["1", "0.01", MARKUP]
    assert [row[-1] for row in ranking] == ["winner", "too few seeds to tell", "worse", "worse", *["not ranked"] * 2]
    winners = cells(part(page, "The winner's runs"))
    best = [cell for cell in sweep.cells if list(cell.settings.values()) == [0.01, MARKUP]]
    assert [row[:2] for row in winners] == [[str(sweep.folder(cell)), str(cell.seed)] for cell in best]
    curves = part(page, "Curves")
    assert curves.locator(".swatch").first.inner_text() == f"learning_rate=0.01, data.system={MARKUP}"
    assert curves.get_by_role("img", name="loss", exact=True).locator('path[clip-path][style*="--line"]').count() == 4
    heat = part(page, "Heat maps")
    assert heat.locator("td.best").first.inner_text() == ranking[0][4]
    shades = [cell.evaluate("e => getComputedStyle(e).backgroundColor") for cell in heat.locator("td[style]").all()]
    assert shades[0] == shades[1] != shades[2] == shades[3]
    assert part(page, "Response curves").get_by_role("img").count() == 2
    labels = part(page, "Paired differences").locator("text").all_text_contents()
    assert f"learning_rate=0.001, data.system={MARKUP}" in labels
    assert [row[0] for row in cells(part(page, "Failures"))] == ["diverged"] * 4

    failed = sweep.folder(sweep.cells[-1])
    report(failed)
    assert "not finite" in open_page(failed / "report.html").locator(".bad").inner_text()
    (sweep.folder(sweep.cells[0]) / "result.json").write_text('{"seconds": "edited"}')
    for cell in sweep.cells[1:]:
        shutil.rmtree(sweep.folder(cell))
    report(sweep.root, status=1)
    assert "no winner" in open_page(sweep.root / "report.html").locator("main").inner_text()


def test_runs_on_record_and_their_comparison_get_pages(tmp_path, open_page, capsys):
    for name, gain in (("a", 0.5), ("b", 0)):
        rows = (f"{n},{seed},{n + gain * (1 + seed / 100)}\n" for n in range(25) for seed in (1, 2, 3))
        (tmp_path / f"{name}.csv").write_text("<b>lr,seed,loss\n" + "".join(rows))
    report(tmp_path / "a.csv", "--metric", "loss", "--out", tmp_path / "a.html", "--json")
    assert json.loads(capsys.readouterr().out) == {"report": str(tmp_path / "a.html")}
    page = open_page(tmp_path / "a.html")
    page.get_by_text("The other 5 settings").click()
    assert len(cells(part(page, "Ranking"))) == 25 and "taken on record" in page.locator("main").inner_text()

    write_comparison(compare(tmp_path / "a.csv", tmp_path / "b.csv", "loss"), tmp_path / "compared")
    report(tmp_path / "compared")
    page = open_page(tmp_path / "compared/report.html")
    assert "Overall: A is higher" in page.locator(".notice").inner_text()
    assert {row[4] for row in cells(part(page, "Paired differences"))} == {"0.51"}


def test_a_settings_curve_is_the_mean_of_its_seeds_as_far_as_all_went():
    assert mean_curves([{"loss": {1: 4, 2: 2, 3: 0}, "kl": {3: 1}}, {"loss": {1: 2, 2: 1}}]) == {"loss": {1: 3, 2: 1.5}}


def test_a_long_curve_is_thinned_and_keeps_its_spike():
    values = [1.0] * 100_000
    values[51_234] = 9.0
    curve = thinned("loss", range(100_000), values)
    assert len(curve.x) <= 500 and curve.x[-1] == 99_999 and max(curve.high) == 9.0


def test_what_cannot_be_reported_is_bad_input(tmp_path, ladder, capsys, monkeypatch):
    pretend(ladder)
    report(tmp_path / "absent", status=2)
    report(ladder.folder, "--out", ladder.folder / "result.json", status=2)
    for name in [name for name in sys.modules if name.startswith("sealrun.reports.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "matplotlib.style", None)
    report(ladder.folder, status=2)
    printed = capsys.readouterr().err
    assert "does not exist" in printed and "End it in .html" in printed and 'pip install ".[report]"' in printed
