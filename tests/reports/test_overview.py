import json
import shutil
from dataclasses import replace

import pytest
from support.in_process import command
from support.recipes import sums, write_recipe, write_rows
from support.steppers import Toy, run_toy
from support.sweeps import RATE, Formula, finished_sweep, formula

from sealrun.operations.planning import plan as make_plan
from sealrun.operations.training import job_of
from sealrun.reports.curves import chart_groups, read_curves
from sealrun.runs.driver import drive
from sealrun.storage import hash_value

MARKUP = '</svg><b>"x"</b> & $\\y$ \x1b[31m'


class Evaluated(Formula):
    """Its held-out loss is least at update 2."""

    def advance(self, step):
        update = super().advance(step)
        evaluation = self.metrics | {"eval_loss": formula(self.plan) + abs(step - 2)}
        update.logs["metrics.jsonl"].append({"step": step} | evaluation)
        return replace(update, evaluation=evaluation)


def make_run(folder, name, rate=0.01, *, pause_after=None, metrics=None, **keys):
    keys = {"evaluation": {"split": 0.2}, "output_dir": f"runs/{name}", "training": {"learning_rate": rate}} | keys
    plan = make_plan(write_recipe(folder, name, **keys))
    drive(replace(job_of(plan), pause_after=pause_after), lambda *_: Evaluated(plan, **(metrics or {})))
    return plan


def listed(*paths):
    return {run["name"]: run for run in command("status", *paths, "--json").json["runs"]}


def line_of(name, output):
    return next(line for line in output.splitlines() if line.startswith(f"{name} "))


def test_a_folder_of_runs_gives_one_table_with_only_the_settings_that_differ(tmp_path):
    low, high = make_run(tmp_path, "run-10", 0.001), make_run(tmp_path, "run-2", 0.01, pause_after=3, seed=7)
    (tmp_path / "runs/latest").symlink_to(low.folder)
    found = listed(tmp_path / "runs")
    assert found.keys() == {"run-2", "run-10"} == listed(low.folder, high.folder).keys()
    assert found["run-2"]["settings"] == {"seed": 7, RATE: 0.01}
    assert found["run-2"]["best_evaluation"] == {"metric": "eval_loss", "step": 2, "value": formula(high)}
    assert found["run-2"]["last_metrics"] == {"loss": 2 + 1 / 3, "eval_loss": formula(high) + 1}
    assert command("status", low.folder, "--json").json.items() <= (found["run-10"] | {"slurm": None}).items()
    output = command("status", tmp_path / "runs").stdout
    assert "paused     3 of 4" in line_of("run-2", output) and "at 2 *" in line_of("run-2", output)
    assert "at 2  " in line_of("run-10", output) and "[A]" not in output


def test_the_json_of_one_run_gains_no_key(tmp_path):
    plan = make_run(tmp_path, "one")
    added = command("status", plan.folder, "--json").json.keys() - json.loads((plan.folder / "result.json").read_text())
    assert added == {
        "run",
        "loss",
        "seconds_left",
        "stages",
        "checkpoints",
        "starts",
        "copy_problem",
        "events",
        "slurm",
    }


def test_inputs_differ_by_their_contents_and_not_by_their_paths(tmp_path):
    make_run(tmp_path, "first")
    write_rows(tmp_path / "copy/train.jsonl", sums(10))
    make_run(tmp_path, "moved", dataset="copy/train.jsonl")
    assert command("status", tmp_path / "runs", "--json").json["settings"] == []
    make_run(tmp_path, "edited", rows=sums(11))
    names = {name: run["settings"]["dataset"] for name, run in listed(tmp_path / "runs").items()}
    assert names["first"] == names["moved"] != names["edited"] and names["edited"].startswith("train.jsonl (")


def test_a_missing_section_is_one_setting_and_many_settings_share_a_column(tmp_path):
    make_run(tmp_path, "lora")
    make_run(tmp_path, "whole", lora=None)
    assert [run["settings"] for run in listed(tmp_path / "runs").values()] == [{"lora": True}, {"lora": False}]
    odd = {"weight_decay": 0.1, "adam_beta1": 0.8, "adam_beta2": 0.9, "max_grad_norm": 2.0, "warmup_steps": 1}
    make_run(tmp_path, "odd", training=odd, data={"system": "a" * 50})
    output = command("status", tmp_path / "runs").stdout
    assert all(key in output for key in odd) and "data.system=aaa" in line_of("odd", output)
    assert "data.system=null" in line_of("Unless", output)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"evaluation": {"split": 0.5}}, "[B] 5 rows"),
        ({"metrics": {"eval_rows": 1, "eval_tokens": 20}}, "[B] 1 row "),
        ({"metrics": {"eval_tokens": 31}}, "as 31 tokens"),
    ],
)
def test_values_that_were_not_measured_alike_are_never_ranked_or_drawn_together(tmp_path, open_page, keys, said):
    make_run(tmp_path, "a", 0.1, metrics={"eval_tokens": 20})
    make_run(tmp_path, "b", 0.03, metrics={"eval_tokens": 20})
    make_run(tmp_path, "other", 0.01, **keys)
    output = command("status", tmp_path / "runs").stdout
    assert said in output and "[B]" in line_of("other", output) and "[A]" in line_of("a", output)
    assert [name for name in ("a", "b", "other") if "*" in line_of(name, output)] == ["b"]
    command("report", tmp_path / "runs")
    page = open_page(tmp_path / "runs/report.html")
    lines = 'path[clip-path][style*="--line"]'
    charts = [page.get_by_role("img", name=name, exact=True) for name in ("eval_loss [A]", "eval_loss [B]", "loss")]
    assert [chart.locator(lines).count() for chart in charts] == [2, 1, 3]


def test_scores_of_different_scorers_are_not_measured_alike(tmp_path):
    for scorer in ("exact", "number"):
        make_run(tmp_path, scorer, evaluation={"split": 0.2, "scorer": scorer}, metrics={"eval_score": 0.5})
    assert [run["measured_on"] for run in listed(tmp_path / "runs").values()] == [
        {"eval_score": "A"},
        {"eval_score": "B"},
    ]


def test_damaged_and_foreign_folders_are_named_and_hide_no_run(tmp_path, open_page):
    runs = tmp_path / "runs"
    for name, rate in (("whole", 0.1), ("also", 0.2), ("edited", 0.01), ("later", 0.01)):
        make_run(tmp_path, name, rate, data={"system": MARKUP} if name == "also" else None)
    (runs / "also").rename(runs / MARKUP.replace("/", ""))
    run_toy(runs / "nested/toy", 3, toy=Toy(scores={2: 0.5}))
    later = {"format": 99}
    with (runs / "edited/metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "eval_loss": 0.0}\n[1]\n{"step": 6, "lo')
    (runs / "later/run.json").write_text(json.dumps(later | {"sha256": hash_value(later)}))
    for name in ("plots", "foreign"):
        (runs / name).mkdir()
    (runs / "foreign/plan.json").write_text('["not ours"]')
    output = command("status", runs).stdout
    assert "DAMAGED" in line_of("edited", output) and "edited: metrics.jsonl: changed" in output
    assert "*" not in line_of("edited", output) and "DAMAGED" not in line_of("whole", output)
    assert "DAMAGED" in line_of("foreign", output) and line_of("nested/toy", output)
    assert "plots holds no run" in output and "later cannot be read" in output and "\x1b" not in output
    assert command("report", runs, "--json", status=1).json["problems"][0].startswith("edited: metrics.jsonl")
    page = open_page(runs / "report.html")
    assert "edited: metrics.jsonl" in page.locator(".bad").inner_text() and page.locator("tbody tr").count() == 5
    assert page.get_by_role("img", name="eval_loss [A]").locator('path[clip-path][style*="--line"]').count() == 1

    result = command("status", runs / "whole", runs / "typo", status=2)
    assert line_of("whole", result.stdout) and "typo" in result.stderr
    assert "no run was found" in command("status", runs / "plots", status=2).stderr


def test_a_page_of_several_runs_overwrites_only_a_page(tmp_path, monkeypatch):
    folders = [make_run(tmp_path, name, pause_after=1).folder for name in "ab"]
    monkeypatch.setattr("sealrun.reports.overlay.line_chart", lambda *_, **__: None)
    monkeypatch.chdir(tmp_path)
    assert command("report", *folders, "--json").json == command("report", *folders, "--json").json
    (tmp_path / "report.html").write_text("mine")
    assert "--out" in command("report", *folders, status=2).stderr
    assert (tmp_path / "report.html").read_text() == "mine"


def test_of_many_runs_the_best_have_the_colours(tmp_path, open_page):
    worse = make_run(tmp_path, "worse", 0.1)
    for place in range(22):
        shutil.copytree(worse.folder, tmp_path / f"runs/copy-{place}")
    make_run(tmp_path, "winner", 0.01)
    command("report", tmp_path / "runs")
    page = open_page(tmp_path / "runs/report.html")
    names = page.locator(".key .swatch").all_inner_texts()
    assert (names[0], names[8:]) == ("winner", ["16 more"]) and page.locator("tbody tr:visible").count() == 20


def test_a_recipe_or_a_saved_plan_with_the_name_of_a_record_hides_no_run_beside_it(tmp_path):
    make_run(tmp_path, "run").save(tmp_path / "plan.json")
    assert list(listed(tmp_path)) == ["run"]


def test_status_lists_the_runs_of_a_sweep(tmp_path):
    sweep = finished_sweep(tmp_path, grid={RATE: [0.1]})
    found = command("status", sweep.root, "--json").json
    assert (len(found["runs"]), found["settings"], found["left_out"]) == (2, ["seed"], [])


def test_a_long_log_is_sampled_and_keeps_each_evaluation_and_its_end(tmp_path):
    lines = [{"step": step, "loss": 1 / step} for step in range(1, 1001)]
    write_rows(tmp_path / "metrics.jsonl", [*lines[:77], {"step": 77, "eval_loss": 3}, *lines[77:]])
    curves = read_curves(tmp_path, 100)
    assert list(curves["loss"]) == [*range(1, 1000, 100), 1000] and curves["eval_loss"] == {77: 3}


def test_charts_follow_from_the_names_of_the_metrics():
    logged = ["step", "loss", "grad_norm", "tokens", "reward", "rewards/a", "rewards/b", "eval_score", "eval_rows"]
    assert list(chart_groups(logged)) == ["reward", "rewards", "eval_score", "grad_norm", "loss"]
    assert list(chart_groups(["loss", "margin", "accuracy", "eval_loss", "eval_accuracy"]).items()) == [
        ("loss", ["loss", "eval_loss"]),
        ("accuracy", ["accuracy", "eval_accuracy"]),
        ("margin", ["margin"]),
    ]


def test_mixtures_beside_a_plain_run_show_their_files_and_weights(tmp_path):
    write_rows(tmp_path / "a.jsonl", [{"question": f"ask {n}", "answer": "yes"} for n in range(9)])
    write_rows(tmp_path / "b.jsonl", sums(9))
    first = {"path": "a.jsonl", "weight": 3, "columns": {"prompt": "question", "completion": "answer"}}
    make_run(tmp_path, "mixed", dataset=[first, {"path": "b.jsonl", "weight": 1}])
    make_run(tmp_path, "plain")
    said = command("status", tmp_path / "runs").stdout
    assert "a.jsonl 3.0; b.jsonl 1.0" in line_of("mixed", said) and "from a.jsonl and 1 more" in said
