"""What the audit asks of each run."""

import json
from collections.abc import Iterator

from sealrun.errors import InputError, SealrunError
from sealrun.plans.difference import differences
from sealrun.plans.inputs import locate
from sealrun.plans.plan import Plan
from sealrun.runs import layout
from sealrun.runs.chain import final_seal, pruned_steps
from sealrun.runs.logs import read_lines
from sealrun.runs.results import Result
from sealrun.runs.verify import is_pruned, verify_run
from sealrun.storage import Json, read_json
from sealrun.sweeps.status import Run

Finding = tuple[str, str]
"""The name of a check, and what it found."""


def check_run(run: Run, plan: Plan, frozen: Json, metric: str, owners: dict[str, str]) -> Iterator[Finding]:
    """`frozen` is the plan as it is stored. `owners` gives the name of the run that each plan id belongs to."""
    if not any((run.folder / name).exists() for name in (layout.PLAN, layout.RECORD, layout.RESULT)):
        queued = run.state == "queued"
        yield "missing", "it is still in the queue" if queued else "it has not run, or its folder is gone"
        return
    yield from _plan(run, frozen, owners)
    yield from _seals(run)
    yield from _environment(run, plan)
    if run.result and run.state == "completed":
        yield from _totals(plan, run.result)
        yield from _metric(plan, run.result, metric)
        yield from _checkpoints(run, plan, run.result.steps)
    else:
        where = f"after {run.result.steps if run.result else 0} of {plan.total_updates} updates"
        cause = ": " + run.result.error.partition("\n")[0] if run.result and run.result.error else ""
        yield "diverged" if run.state == "diverged" else "unfinished", f"{run.state} {where}{cause}"


def _plan(run: Run, frozen: Json, owners: dict[str, str]) -> Iterator[Finding]:
    try:
        found = read_json(run.folder / layout.PLAN)
    except InputError:
        yield "plan", f"{layout.PLAN} is missing or cannot be read"
        return
    changes = differences(_without_paths(frozen), _without_paths(found))
    owner = owners.get(str(found.get("plan_id")))
    if found.get("plan_id") != frozen["plan_id"] and owner:
        yield "plan", f"it holds the run {owner} ({'; '.join(c for c in changes if not c.startswith('plan_id'))})"
    elif changes:
        yield "plan", f"{layout.PLAN} is not the frozen plan ({'; '.join(changes)})"
    elif run.result and run.result.plan_id != frozen["plan_id"]:
        yield "plan", f"{layout.RESULT} is that of {owners.get(run.result.plan_id, 'another plan')}"


def _without_paths(plan: Json) -> Json:
    """The parts of a plan that stay the same when its sweep moves."""
    recipe, definition = (part if isinstance(part := plan.get(key), dict) else {} for key in ("recipe", "definition"))
    kept = {key: recipe.get(key) for key in ("seed", "training", "lora", "decentralized", "runtime", "checkpoint")}
    if isinstance(kept["checkpoint"], dict):
        kept["checkpoint"] = kept["checkpoint"] | {"remote": None}
    own = {key: plan.get(key) for key in ("plan_id", "total_updates", "environment")}
    return {**own, **definition, "recipe": kept}


def _seals(run: Run) -> Iterator[Finding]:
    try:
        problems = list(map(str, verify_run(run.folder).problems))
    except SealrunError as error:
        problems = [str(error)]
    yield from (("seal", problem) for problem in problems)


def _environment(run: Run, plan: Plan) -> Iterator[Finding]:
    """Every start counts: a run may have left the frozen code and come back to it."""
    seen = [line.get("environment") for line in read_lines(run.folder / layout.EVENTS)]
    seen += [run.result.environment] if run.result else []
    for text in dict.fromkeys(json.dumps(each) for each in seen if isinstance(each, dict)):
        if changes := differences(plan.environment, json.loads(text)):
            yield "environment", f"it ran with other code or libraries than the frozen ones ({'; '.join(changes)})"


def _totals(plan: Plan, result: Result) -> Iterator[Finding]:
    steps, tokens = result.steps, result.tokens
    patient = plan.recipe.evaluation and plan.recipe.evaluation.patience
    early = bool(patient and result.reason == "patience" and 0 < steps < plan.total_updates)
    if steps != plan.total_updates and not early:
        yield "steps", f"it did {steps} updates, and {plan.total_updates} were planned"
    stage, places = locate(plan, steps if early else plan.total_updates)
    # Only pretraining knows its tokens when it is planned. Elsewhere the steps fix the rows, and so the tokens.
    planned = (plan.details.tokens_per_row or 0) * (sum(s.presentations for s in plan.stages[:stage]) + places.stop)
    if not tokens or (planned and tokens != planned):
        yield "tokens", f"it trained on {tokens} tokens" + (f", and {planned} were planned" if planned else "")


def _metric(plan: Plan, result: Result, metric: str) -> Iterator[Finding]:
    metrics = result.metrics
    if metrics.get(metric) is None:
        yield "metric", f"it has no finite {metric} (its metrics are: {', '.join(metrics) or 'none'})"
    if held_out := plan.evaluation:
        measured, dropped = metrics.get("eval_rows"), metrics.get("eval_rows_dropped") or 0
        if measured is None or measured + dropped != held_out.rows:
            yield "metric", f"it was measured on {metrics.get('eval_rows', 'none')} of {held_out.rows} validation rows"


def _checkpoints(run: Run, plan: Plan, last: int) -> Iterator[Finding]:
    policy = plan.recipe.checkpoint
    present = [step for step in layout.steps_in(run.folder / layout.CHECKPOINTS) if not is_pruned(run.folder, step)]
    between_stages = len(plan.stages) if len(plan.stages) > 1 else 0
    most = between_stages + (policy.keep + 1 if policy.keep else 0)  # the best one stays too
    if len(present) > most:
        yield "checkpoints", f"it holds {len(present)} checkpoints, and checkpoint.keep is {policy.keep}"
    if policy.keep and last not in {*present, *pruned_steps(run.folder)}:
        yield "checkpoints", f"it lacks its last checkpoint, and checkpoint.keep is {policy.keep}"
    final = final_seal(run.folder)
    if final and (saved := any(name.startswith(f"{layout.MODEL}/") for name in final.files)) != policy.save_model:
        held, asked = ("a", "false") if saved else ("no", "true")
        yield "checkpoints", f"it has {held} model, and checkpoint.save_model is {asked}"
