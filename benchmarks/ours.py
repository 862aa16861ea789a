"""Sealrun's side of the race. All that the race uses of Sealrun is here."""

import json
from pathlib import Path

import sealrun
from benchmarks.side import Facts, Task, Turns
from benchmarks.workloads import COMPLETION_TOKENS
from sealrun.compute.devices import first_path
from sealrun.compute.generation import generate
from sealrun.compute.network import Network
from sealrun.compute.probe import settle
from sealrun.data.order import Order
from sealrun.models.loading import choose_device, load_model
from sealrun.operations import planning
from sealrun.plans.inputs import locate, planned_inputs
from sealrun.tokens.rendering import plan_renderer
from sealrun.tokens.sequences import Sequence
from sealrun.training.machine import deterministic, keep_freed_memory
from sealrun.training.stepper import Training
from sealrun.training.workers import Workers


def updates(task: Task, turns: Turns) -> None:
    keep_freed_memory()
    with deterministic():
        workers = Workers(choose_device(task.device == "cpu"))
        training = Training(planning.plan(task.recipe), workers, None, require_no_fallback)
        for step in turns:
            [line] = training.advance(step).logs["metrics.jsonl"]
            if line.get("no_signal_share"):
                raise RuntimeError("A group was skipped, which would flatter the time.")
            turns.report(loss=line["loss"], length=line.get("completion_length"), logp=line.get("logp_chosen"))


def require_no_fallback(kind: str, message: str, /, **details: object) -> None:
    if kind.endswith("_path"):
        raise RuntimeError(message)


def decoding(task: Task, turns: Turns) -> None:
    import torch  # after Sealrun, which tells OpenMP how long to spin

    keep_freed_memory()
    given = json.loads(task.inputs.read_text())
    plan, device = planning.plan(task.recipe), choose_device(task.device == "cpu")
    dtype = torch.bfloat16 if task.bf16 else torch.float32
    model = load_model(plan.model, device, dtype=dtype)
    network = Network(model.requires_grad_(False), dtype=dtype)
    # Greedy decoding is that of `sealrun eval`, and sampling that of a GRPO run.
    path = first_path(device, plan.recipe.runtime.compile if task.temperature else "auto")
    if faults := settle(network, path, generates=True):
        raise RuntimeError(f"Sealrun left its tuned path: {faults}")
    for _ in turns:
        made = generate(network, given["prompts"], given["stop_ids"], COMPLETION_TOKENS, temperature=task.temperature)
        turns.report(ids=[completion.ids for completion in made])


def inputs(task: Task) -> Facts:
    """The rows that our side will take, in its order, and as token ids wherever a peer accepts those."""
    plan = planning.plan(task.recipe)
    planned = planned_inputs(plan)
    renderer, rows = plan_renderer(plan, planned), planned.stages[0]
    if task.workload in ("greedy", "sampling"):
        prompts = [renderer.prompt(rows[row]) for row in range(task.rows)]
        return {"prompts": prompts, "stop_ids": list(renderer.stop_ids)}
    order = Order(rows, plan.recipe.seed, 0)
    steps = [[rows[order[place]] for place in locate(plan, step)[1]] for step in range(1, task.turns + 1)]
    if task.workload.endswith("-grpo"):
        listed = [[{"prompt": row.prompt, **row.columns} for row in step] for step in steps]
    elif task.workload.endswith("-dpo"):
        listed = [[_as_pair(*renderer.sequences(row)) for row in step] for step in steps]
    else:
        listed = [[(ids, list(kept)) for row in step for ids, kept in renderer.sequences(row)] for step in steps]
    return {"updates": listed, "learning_rate": plan.recipe.training.learning_rate}


def _as_pair(chosen: Sequence, rejected: Sequence) -> Facts:
    start = chosen.trained[0]
    return {"prompt_ids": chosen.ids[:start], "chosen_ids": chosen.ids[start:], "rejected_ids": rejected.ids[start:]}


def train_and_merge(recipe: Path, merged: Path) -> None:
    sealrun.train(recipe, allow_environment_change=True)
    sealrun.export(recipe.with_name("run"), merged, merge=True, dtype="float32")
