"""`eval` on rows that judge answers: the share of them that a model ranks rightly."""

import gc
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from sealrun.data.dataset import Dataset, open_dataset, require_mapped
from sealrun.data.order import subset
from sealrun.data.originals import own_columns
from sealrun.data.preferences import JUDGED
from sealrun.data.rows import Row
from sealrun.data.scan import note
from sealrun.data.settings import DataSettings
from sealrun.errors import InputError
from sealrun.evaluation.results import Measured, as_asked
from sealrun.evaluation.summary import compare, summarize
from sealrun.operations.saved_models import Evaluation, Prompting, open_candidate, pin_saved, prompting
from sealrun.plans.documents import Overrides
from sealrun.plans.methods.table import METHODS, spec_named, spec_of
from sealrun.plans.pins import ModelPin
from sealrun.plans.recipe import ModelSettings
from sealrun.runs.layout import MODEL, is_run
from sealrun.runs.originals import known_plan, plan_of
from sealrun.settings import split_step
from sealrun.storage import Json

if TYPE_CHECKING:
    from sealrun.evaluation.candidate import Candidate
    from sealrun.evaluation.ranking import Likelihood


@dataclass
class _Model:
    name: str
    pin: ModelPin
    layout: Prompting
    reference: "_Model | None" = None

    @property
    def key(self) -> str:
        return repr([self.pin.identity, self.layout])


def evaluate_ranking(
    names: list[ModelSettings],
    pins: list[ModelPin],
    reference: ModelSettings | None,
    request: Evaluation,
    settings: DataSettings,
    overrides: Overrides,
    progress: Callable[[int, int], None] | None,
) -> Json:
    """`reference` takes the place of each model's own."""
    from sealrun.evaluation.ranking import likelihoods

    rows = open_dataset(request.data, settings, JUDGED.without_switches())
    require_mapped([rows])
    rows = subset(rows, request.max_rows, 0) if request.max_rows else rows
    notes, models = list(rows.notes), []
    waiting: dict[str, Candidate] = {}
    dropped: set[int] = set()

    def admit(model: _Model) -> _Model:
        if model.key not in waiting:
            candidate = open_candidate(model.pin, model.layout, uses_tools=rows.uses_tools)
            dropped.update(candidate.overlong_rows(rows, loss=True, policy=model.layout.data.overlong))
            notes.extend(candidate.notes)
            waiting[model.key] = candidate
        return model

    for name, pin in zip(names, pins, strict=True):
        model = admit(_Model(str(name.name), pin, prompting([pin, *pins], overrides, request.data)))
        if reference:
            model.reference = admit(_Model(str(reference.name), pin_saved(reference), model.layout))
        else:
            try:
                own = _own_reference(model.name, pin)
                model.reference = admit(_Model(str(own.folder), own, model.layout)) if own else None
            except InputError as error:
                cause = str(error).splitlines()[0]
                notes.append(
                    f"{model.name} is not ranked by its reward. {cause} To name its reference, use --reference."
                )
        if not model.reference and (single := next((row for row in rows if not row.rejected), None)):
            raise InputError(
                f"{single.place} has one answer, which can only be judged against a reference, and there is none for "
                f"{model.name}.\nName the model that its training began with in --reference, or give pairs."
            )
        models.append(model)

    found: dict[str, list[list[Likelihood]]] = {}
    total = len(waiting) * len(rows)

    def report(done: int) -> None:
        if progress:
            progress(len(found) * len(rows) + done, total)

    for key in list(waiting):  # one model's weights are in memory at a time
        found[key] = likelihoods(waiting.pop(key), rows, dropped, report)
        gc.collect()
    if equal := [n for n in range(len(rows)) if n not in dropped and not all(each[n] for each in found.values())]:
        heading = "Pairs whose answers have the same tokens under the template, left out"
        notes.append(note(heading, len(equal), rows[equal[0]].place, ""))
        dropped.update(equal)
        found = {key: [[] if n in dropped else own for n, own in enumerate(each)] for key, each in found.items()}
    first, *other = [_Ranked(model, rows, found) for model in models]
    lines = [
        _as_written(row, settings.system) | {"dropped": number in dropped} | line | {"columns": columns}
        for number, (row, line, columns) in enumerate(zip(rows, first.lines, own_columns(rows), strict=True))
    ]
    result: Json = {"data": request.data, "scorer": None, "rows": len(rows), "dropped": len(dropped), "logged": {}}
    result = first.summary() | result
    for second in other:
        both = {
            rule: compare(own, second.by[rule])["difference"] for rule, own in first.by.items() if rule in second.by
        }
        result |= {"against": second.summary(), **compare(first.results, second.results), "differences": both}
        lines = [line | {"against": theirs} for line, theirs in zip(lines, second.lines, strict=True)]
    return result | {"notes": list(dict.fromkeys(notes)), "results": lines}


class _Ranked:
    """One model's results."""

    def __init__(self, model: _Model, rows: Dataset[Row], found: "dict[str, list[list[Likelihood]]]") -> None:
        from sealrun.evaluation.ranking import margins

        self.model, self.rule = model, "reward" if model.reference else "likelihood"
        self.by: dict[str, list[Measured]] = {self.rule: [], "likelihood": []}
        self.lines: list[Json] = []
        for number, (row, own) in enumerate(zip(rows, found[model.key], strict=True)):
            gaps = dict[str, float](
                margins(row, own, found[model.reference.key][number] if model.reference else None).items()
            )
            good = own[0] if own and row.good else None
            measured = Measured(
                row.place, loss=good and -good.logprob / good.tokens, target_tokens=good.tokens if good else 0
            )
            for rule, results in self.by.items():
                results.append(replace(measured, score=float(gaps[rule] > 0) if rule in gaps else None))
            line = {"score": self.results[-1].score, "margin": gaps.get(self.rule), "loss": measured.loss}
            self.lines.append(line | {f"{rule}_margin": gaps.get(rule) for rule in self.by})

    @property
    def results(self) -> list[Measured]:
        return self.by[self.rule]

    def summary(self) -> Json:
        figures = {rule: summarize(results) for rule, results in self.by.items()}
        return {
            "model": self.model.name,
            **figures[self.rule],
            "ranked_by": self.rule,
            "reference": self.model.reference and self.model.reference.name,
            "rankings": {
                rule: {"score": each["score"], "interval": each["interval"]}
                for rule, each in figures.items()
                if each["scored"]
            },
        }


def learnt_from_verdicts(pin: ModelPin) -> bool:
    method = pin.origin.method if pin.origin else ""
    return method in METHODS and bool((shape := spec_named(method).conversations) and shape.has_verdicts)


def _own_reference(name: str, pin: ModelPin) -> ModelPin | None:
    """The model that its training was measured against. Away from its run, only an adapter's base can be that."""
    if not (pin.origin and learnt_from_verdicts(pin)) or pin.origin.reference == "none":
        return None
    run = step[0] if (step := split_step(name)) else pin.folder.parent if pin.folder.name == MODEL else None
    if run and is_run(run) and "recipe" in known_plan(run):
        if not spec_of((plan := plan_of(run)).recipe).has_reference:
            return None
        for own in plan.model.pins:
            try:
                with nullcontext() if own.commit else own.opened():
                    pass
            except InputError:
                raise InputError(f"The model that it began with is no longer at {own.name}.") from None
        return plan.model
    if not pin.adapter or pin.origin.reference == "other":
        raise InputError("Away from its run, it does not say where the model that it began with is.")
    return pin.model_copy(update={"adapter": None, "adapter_settings": None, "origin": None})


def _as_written(row: Row, system: str | None) -> Json:
    def answer(side: Row) -> object:
        turns = side.messages[side.trained[0] :]
        return turns if len(turns) > 1 else turns[0].get("tool_calls") or turns[0]["content"]

    asked = as_asked(replace(row, trained=row.trained[:1]), system)
    answers = {"chosen" if side.good else "rejected": answer(side) for side in row.answers}
    return {"place": row.place, "prompt": asked["prompt"], **answers}
