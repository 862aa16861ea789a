"""Lays a round out as steps with dependencies."""

from itertools import product

from sealrun.learner.history import History
from sealrun.learner.outputs import Arguments
from sealrun.learner.records import Step
from sealrun.learner.settings import Settings
from sealrun.learner.trigger import Decision


def lay_out(decision: Decision, settings: Settings, history: History, aside: list[int], trial: list[int]) -> list[Step]:
    """The steps, each after all that it needs. Every kind of round has one step named "conclude"."""
    if decision.kind == "baseline":
        steps = _chain([], freeze="freeze", export="export_base", evaluate="evaluate_base", conclude="establish")
    elif decision.kind == "monitor":
        steps = _chain([], draw="draw", evaluate="evaluate_monitored", conclude="flag_drop")
    else:
        steps = _candidates(decision, settings, history, _variants(aside, trial)) + _judgement(settings)
    for name, source in (("generator", settings.generator), ("teacher", settings.teacher)):
        if source and source.rows:
            last = "mine" if any(step.name == "mine" for step in steps) else "conclude"
            steps.append(Step(f"take-in-{name}", "fetch", [last], Arguments(source=name, rows=source.rows)))
    return steps


def _candidates(decision: Decision, settings: Settings, history: History, variants: list[Arguments]) -> list[Step]:
    strategies = settings.strategies_of(decision.retried.first_try if decision.retried else decision.number)
    steps = [
        Step(f"fetch-{source}", "fetch", [], Arguments(source=source, rows=rows))
        for source in ("generator", "teacher")
        if (rows := max(strategy.needs.get(source, 0) for strategy in strategies)) and not decision.retried
    ]
    assert history.champion is not None
    if any(strategy.uses_mining for strategy in strategies) and not history.mined(history.champion.sequence):
        steps.append(Step("mine-first", "mine", [step.name for step in steps]))
    gathered, scored = [step.name for step in steps], []
    for strategy, variant in product(strategies, variants):
        rows_of, build = variant.but(strategy=strategy.label), f"build-{strategy.label}{variant.variant}"
        steps.append(Step(build, "build", gathered, rows_of))
        for index, values in enumerate(settings.grid, 1):
            name = (f"{strategy.label}.{index}" if settings.search else strategy.label) + variant.variant
            arguments = rows_of.but(candidate=name, search=values)
            steps.append(Step(f"train-{name}", "train", [build], arguments))
            steps.append(Step(f"dev-{name}", "evaluate_dev", [f"train-{name}"], arguments))
            scored.append(f"dev-{name}")
    return [*steps, *_chain(scored, select="select", draw="draw")]


def _variants(aside: list[int], trial: list[int]) -> list[Arguments]:
    """The batches as they stand, and if some are on trial, with those the other way."""
    other = Arguments(variant=".with" if set(trial) <= set(aside) else ".without", without=sorted({*aside} ^ {*trial}))
    return [Arguments(without=aside) if aside else Arguments(), *([other] if trial else [])]


def _judgement(settings: Settings) -> list[Step]:
    steps = [Step(f"evaluate-{who}", f"evaluate_{who}", ["draw"]) for who in ("candidate", "champion")]
    actions = {"decide": "decide", "export": "export_candidate"}
    actions |= {"serve": "check_serving"} if settings.serve else {}
    actions |= {"conclude": "promote"}
    actions |= {"mine": "mine"} if settings.mining.max_rows else {}
    return steps + _chain([step.name for step in steps], **actions)


def _chain(needs: list[str], **actions: str) -> list[Step]:
    steps = []
    for name, action in actions.items():
        steps.append(Step(name, action, needs))
        needs = [name]
    return steps
