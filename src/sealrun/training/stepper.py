"""The one training loop: an objective's gradient, then an update rule's step."""

import math
import time
from dataclasses import asdict
from pathlib import Path
from pkgutil import resolve_name

import torch

from sealrun.errors import SealrunError, is_out_of_memory
from sealrun.plans.environment import installed_version
from sealrun.plans.inputs import locate, planned_inputs
from sealrun.plans.methods.table import spec_of
from sealrun.plans.plan import Plan
from sealrun.plans.shares import exemption
from sealrun.runs.interfaces import Choices, NotBegun, Notify, Timing, Update
from sealrun.storage import Json, read_json, write_json
from sealrun.training.executor import Executor, Outcome
from sealrun.training.gossip import Decentralized
from sealrun.training.machine import keep_freed_memory, machine
from sealrun.training.objective import Objective, Setting
from sealrun.training.rules import diverged
from sealrun.training.scaling import LossScale
from sealrun.training.schedule import is_evaluated, is_logged, rate_factor
from sealrun.training.shares import settle_shares
from sealrun.training.weights import InitialWeights
from sealrun.training.workers import Workers

FORMAT = 1
_EXECUTION_KEYS = {"max_tokens_per_pass", "max_examples_per_pass", "parallelism", "gradient_dtype", "compile"}


class Training:
    """Nothing carries over from one update to the next but what `save` writes."""

    def __init__(self, plan: Plan, workers: Workers, choices: Choices | None, notify: Notify) -> None:
        self.plan, self.workers = plan, workers
        keep_freed_memory()
        cut = settle_shares(plan.recipe, workers, choices, notify)
        setting = Setting(plan, planned_inputs(plan), workers, choices, notify)
        for message in setting.inputs.read_anew:
            notify("rows_read_anew", message)
        self.objective: Objective = resolve_name(spec_of(plan.recipe).objective)(setting)
        self.executor = self.make_executor()
        self.rule = self.executor.update_rule()
        with self.rule.final_weights() as weights:
            self.initial = InitialWeights(weights, workers)
        self.evaluation: dict[str, float] = {}
        self.step, self.choices = 0, setting.choices.model_copy(update=cut)
        self.execution = machine(workers.device, self.choices) | plan.recipe.runtime.model_dump(include=_EXECUTION_KEYS)
        if not exemption(plan.recipe):
            self.execution["shares"] = workers.shares
        if plan.recipe.training.optim == "adamw_8bit":
            self.execution["bitsandbytes"] = installed_version("bitsandbytes")
        if "training.gradient_checkpointing" in plan.first_values:
            self.execution["gradient_checkpointing"] = plan.recipe.training.gradient_checkpointing

    def make_executor(self) -> Executor:
        if self.plan.recipe.decentralized:
            return Decentralized(self.objective)
        return Executor(self.objective.module, self.plan, self.workers)

    def advance(self, step: int) -> Update:
        outcome = self.backward(step)
        return self.report(step, outcome, self.rule.apply(step, rate_factor(self.plan, step)))

    def backward(self, step: int) -> Outcome:
        stage, places = locate(self.plan, step)
        rows = self.objective.orders[stage].update(places)
        self.objective.module.train()
        self._began = time.monotonic()
        try:
            work = self.objective.prepare(step, stage, rows)
            outcome = work.outcome(self.executor.backward(step, work))
        except SealrunError as error:  # all workers have it
            if is_out_of_memory(error):
                raise NotBegun(str(error)) from error
            raise
        self._passed = time.monotonic() - (self.executor.exchange.seconds if self.executor.exchange else 0)
        if not math.isfinite(outcome.loss):
            raise diverged(step, "loss", fp16=self.plan.recipe.training.fp16)
        return outcome

    def report(self, step: int, outcome: Outcome, applied: Json) -> Update:
        """Evaluates the new weights if that is due, and gives the update's lines."""
        plan, factor = self.plan, rate_factor(self.plan, step)
        self.step, stepped = step, time.monotonic()
        evaluation = self._evaluate(step, on_sample=True) if is_evaluated(plan, step) else {}
        timing = Timing(self._passed - self._began, stepped - self._passed, time.monotonic() - stepped)

        lines: list[Json] = []
        where = {"step": step, "stage": plan.stages[locate(plan, step)[0]].name}
        loss = outcome.loss if outcome.tokens else None  # with every row dropped, there is none
        if is_logged(plan, step) and loss is not None:
            measured = {"loss": outcome.loss, **applied, **self._rates(factor), "tokens": outcome.tokens}
            scale = {"loss_scale": self.executor.scale} if self.executor.loss_scale else {}
            lines.append(where | measured | scale | outcome.metrics)
        if evaluation:
            lines.append(where | evaluation)
        logs = {"metrics.jsonl": lines, **outcome.logs, **(self.objective.evaluation_logs if evaluation else {})}
        return Update(logs, loss, outcome.tokens, evaluation, timing, outcome.metrics, outcome.seals)

    def save(self, folder: Path) -> None:
        self.rule.require_finite(self.step)
        self.rule.save(folder)
        if self.workers.rank == 0:
            progress = {"step": self.step, "evaluation": self.evaluation}
            if self.executor.loss_scale:
                progress["loss_scale"] = asdict(self.executor.loss_scale)
            write_json(folder / "state.json", {"format": FORMAT, **progress, "totals": self.objective.totals})

    def load(self, folder: Path) -> None:
        state = read_json(folder / "state.json", newest_format=FORMAT)
        self.step, self.evaluation = state["step"], state["evaluation"]
        self.objective.totals = state["totals"]
        if self.executor.loss_scale:
            self.executor.loss_scale = LossScale(**state["loss_scale"])
        self.rule.load(folder)

    def finish(self, model_folder: Path | None, best: Path | None) -> Json:
        summary = self.objective.summary() | self.objective.totals
        if best:
            self.load(best)
        # Checkpoints are only ever compared on the sample, so the whole is measured once the model has been chosen.
        if self.objective.inputs.sample:
            summary["sample_metrics"] = self.evaluation
            self._evaluate(self.step, on_sample=False)
        with self.rule.final_weights() as weights:
            result = self.initial.compare(weights)
            if model_folder:
                self.objective.setting.step = self.step
                self.objective.export(model_folder, result["weights_sha256"])
        if self.workers.device.type == "cuda":
            result["peak_device_memory_bytes"] = max(self.workers.gather(torch.cuda.max_memory_allocated()))
        return result | summary | {"model_step": self.step, "metrics": self.evaluation}

    def _rates(self, factor: float) -> Json:
        rates = {group.name: group.peak_rate * factor for group in self.rule.groups}
        first = {"learning_rate": next(iter(rates.values()))}
        return first | {"learning_rates": rates} if self.plan.recipe.training.parameter_groups else first

    def _evaluate(self, step: int, *, on_sample: bool) -> dict[str, float]:
        self.objective.setting.step, self.objective.setting.on_sample = step, on_sample
        self.objective.module.eval()
        with self.rule.final_weights(), torch.no_grad():
            evaluation = self.objective.evaluate()
        if not all(map(math.isfinite, evaluation.values())):
            raise diverged(step, "held-out loss", fp16=self.plan.recipe.training.fp16)
        self.evaluation = evaluation
        return evaluation
