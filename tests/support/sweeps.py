"""Sweeps whose runs are planned, driven and sealed as real ones are, with a formula in place of the training."""

import json
import math
import random

from sealrun.errors import SealrunError
from sealrun.operations.training import job_of
from sealrun.runs.driver import drive
from sealrun.runs.interfaces import Choices, Diverged, Update
from sealrun.sweeps.launches import new_launch
from sealrun.sweeps.planning import prepare
from support.recipes import write_recipe

RATE = "training.learning_rate"
WEIGHTLESS = {"checkpoint.keep": 0, "checkpoint.save_model": False}


def write_sweep(folder, name="sweep", recipe=None, **keys):
    """Writes NAME.json: 3 rates × 2 seeds into NAME/. Unless `recipe` names one, the model cannot be loaded."""
    recipe = {"evaluation": {"split": 0.2}, **(recipe or {})}
    if "model" not in recipe:
        (folder / "unloadable").mkdir(exist_ok=True)
        for file in ("config.json", "model.safetensors"):
            (folder / "unloadable" / file).write_text("{}")
        recipe["model"] = "./unloadable"
    base = write_recipe(folder, f"{name}-base", **recipe)
    sweep = {"recipe": base.name, "output_dir": name, "set": WEIGHTLESS, "grid": {RATE: [1e-3, 1e-2, 1e-1]}}
    path = folder / f"{name}.json"
    path.write_text(json.dumps(sweep | {"seeds": [1, 2]} | keys))
    return path


def formula(plan):
    """Least at a rate of 0.01, 0.5 more without clipping, and with a little noise."""
    training = plan.recipe.training
    noise = random.Random(f"{plan.recipe.seed} {training.learning_rate} {training.max_grad_norm}").uniform(0, 0.01)
    return 2 + (math.log10(training.learning_rate) + 2) ** 2 + 0.5 * (training.max_grad_norm is None) + noise


class Formula:
    def __init__(self, plan, **metrics):
        self.plan, self.choices, self.execution = plan, Choices(), {"device": "none"}
        self.metrics = {"eval_loss": formula(plan), "eval_rows": plan.evaluation.rows} | metrics

    def advance(self, step):
        if self.plan.recipe.training.learning_rate > 100:
            raise Diverged("The loss is not finite.")
        lines = [{"step": step, "loss": 2 + 1 / step, "learning_rate": self.plan.recipe.training.learning_rate}]
        return Update({"metrics.jsonl": lines}, tokens=10)

    def save(self, folder):
        (folder / "state.json").write_text("{}")

    def load(self, folder):
        pass

    def finish(self, model_folder, best):
        if model_folder:
            (model_folder / "weights").write_text(self.plan.plan_id)
        return {"metrics": self.metrics, "weights_sha256": self.plan.plan_id}


def pretend(plan, job=None, **metrics):
    try:
        return drive(job or job_of(plan), lambda *_: Formula(plan, **metrics))
    except SealrunError:
        if plan.recipe.training.learning_rate <= 100:
            raise


def pretend_all(sweep):
    new_launch(sweep, sweep.cells).save(sweep)
    for cell in sweep.cells:
        pretend(sweep.plan(cell))
    return sweep


def finished_sweep(folder, name="sweep", **keys):
    return pretend_all(prepare(write_sweep(folder, name, **keys)))
