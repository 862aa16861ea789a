"""Runs of a sweep that ended on patience, or were pruned afterwards."""

from dataclasses import replace

from support.in_process import command
from support.sweeps import RATE, Formula, finished_sweep, formula, write_sweep

from sealrun.operations.training import job_of
from sealrun.runs.driver import drive
from sealrun.runs.results import Result
from sealrun.sweeps.checks import check_run
from sealrun.sweeps.launches import new_launch
from sealrun.sweeps.planning import prepare
from sealrun.sweeps.status import Run


class Worsening(Formula):
    """Its held-out loss is least at the update that its seed gives."""

    def advance(self, step):
        update = super().advance(step)
        self.metrics |= {"eval_loss": formula(self.plan) + abs(step - self.plan.recipe.seed)}
        update.logs["metrics.jsonl"].append({"step": step} | self.metrics)
        return replace(update, evaluation=dict(self.metrics))


def test_runs_that_end_on_patience_pass_the_audit_and_are_shown_as_complete(tmp_path, cli):
    recipe = {"evaluation": {"split": 0.2, "every_steps": 1, "patience": 2}, "training": {"max_steps": 9}}
    sweep = prepare(write_sweep(tmp_path, recipe=recipe, grid={RATE: [1e-2]}, set={"checkpoint.keep": 1}))
    new_launch(sweep, sweep.cells).save(sweep)
    for plan in map(sweep.plan, sweep.cells):
        drive(job_of(plan), lambda *_, plan=plan: Worsening(plan))
    assert cli("audit", sweep.root, "--json")["winner_runs"] == [str(sweep.folder(cell)) for cell in sweep.cells]
    run = sweep.folder(sweep.cells[0])
    output = command("status", run).stdout
    assert "completed, 3 of 9 updates" in output and "evaluation.patience ended it" in output and "left" not in output
    assert command("status", run, "--json").json["seconds_left"] == 0
    assert "completed early  4 of 9" in command("status", sweep.root).stdout
    command("report", run)
    assert "evaluation.patience ended it" in (run / "report.html").read_text()


def test_only_patience_excuses_missing_updates_and_the_tokens_follow_them(tmp_path):
    def totals(patience, **result):
        recipe = {"evaluation": {"split": 0.2, "every_steps": 1, "patience": patience}}
        sweep = prepare(write_sweep(tmp_path, f"patience-{patience}", recipe))
        plan = sweep.plan(cell := sweep.cells[0])
        plan = plan.model_copy(update={"details": plan.details.model_copy(update={"tokens_per_row": 10})})
        plan.folder.mkdir(parents=True, exist_ok=True)
        (plan.folder / "plan.json").write_text("{}")
        run = Run(cell, plan.folder, Result(status="completed", plan_id=plan.plan_id, steps=2, **result), "completed")
        return {check for check, _ in check_run(run, plan, plan.to_json(), "eval_loss", {})} & {"steps", "tokens"}

    assert totals(1, reason="patience", tokens=80) == set()
    assert totals(1, reason="patience", tokens=160) == {"tokens"}
    assert totals(1, tokens=160) == totals(None, reason="patience", tokens=160) == {"steps"}


def test_a_pruned_run_passes_the_audit(tmp_path, cli):
    sweep = finished_sweep(tmp_path, grid={}, set={"checkpoint.keep": 2})
    assert command("prune", sweep.folder(sweep.cells[0]), "--all", "--json").json["removed"] == [4]
    assert "The runs of the best setting" in cli("audit", sweep.root)
