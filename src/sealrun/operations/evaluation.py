"""Measures a saved model on held-out rows, alone or paired with another."""

import gc
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path

from sealrun.data.dataset import Dataset, open_dataset, require_mapped
from sealrun.data.order import subset
from sealrun.data.problems import check_rows
from sealrun.data.rows import Row
from sealrun.data.settings import DataSettings, Source
from sealrun.data.shapes import PROMPTS, TARGETS
from sealrun.evaluation.results import RowResult, check_destination, write_results
from sealrun.evaluation.summary import compare, summarize
from sealrun.operations.saved_models import (
    ARGUMENTS,
    Evaluation,
    Prompting,
    explaining_full_gpu,
    named_model,
    open_candidate,
    pin_saved,
    prompting,
    with_trained_columns,
)
from sealrun.operations.speech import evaluate_speech
from sealrun.plans.codecs import saved_speech
from sealrun.plans.documents import Overrides, validate
from sealrun.plans.pins import ModelPin
from sealrun.plans.recipe import ModelSettings, TemplateSettings
from sealrun.runs.layout import enclosing_run
from sealrun.scoring.scorers import Scorer, load_scorer
from sealrun.scoring.scores import logged_means
from sealrun.storage import Json, hash_value

Progress = Callable[[int, int], None]
"""Takes the rows done and the rows in all."""


@explaining_full_gpu()
def evaluate(
    model: str | Path,
    data: str | Path,
    *,
    scorer: str | None = None,
    against: str | Path | None = None,
    overrides: Overrides | None = None,
    max_rows: int | None = None,
    max_new_tokens: int = 256,
    allow_download: bool = False,
    out: str | Path | None = None,
    progress: Progress | None = None,
) -> Json:
    """The held-out loss of a run, a model's folder or a Hub model, and with `scorer` the score of its completions.

    Rows get the tools and system prompt that the model was trained with. `overrides` sets a recipe's
    `data` and `chat_template_kwargs` keys. The per-row results are returned, and written to `out`.
    """
    arguments = {"data": str(data), "scorer": scorer, "max_rows": max_rows, "max_new_tokens": max_new_tokens}
    request = validate(Evaluation, arguments, ARGUMENTS)
    out = None if out is None else Path(out).expanduser()
    if out is not None:
        check_destination(out)
    names = [named_model(name, allow_download) for name in (model, against) if name is not None]
    pins = [pin_saved(name) for name in names]
    if scorer == "wer" or any(map(saved_speech, pins)):
        return _written(evaluate_speech(names, pins, request, overrides, progress), out)
    overrides = overrides if isinstance(overrides, Mapping) else list(overrides or ())
    judge = load_scorer(request.scorer) if request.scorer else None
    settings = with_trained_columns(prompting(pins, overrides, request.data).data, request.data, pins)
    rows = open_dataset(request.data, settings, PROMPTS if judge else TARGETS)
    require_mapped([rows])
    rows = rows.read_by_user() if judge and judge.sha256 else rows
    if judge:
        judge.require_scorable(rows)
    rows = subset(rows, max_rows, 0) if max_rows else rows
    # Both models see the same rows, and each sees them through its own template.
    layouts = [prompting([pin, *pins], overrides, request.data) for pin in pins]
    (results, *other), notes = _measure(pins, layouts, rows, judge, max_new_tokens, progress=progress)
    report = {
        "model": names[0].name,
        "data": request.data,
        "scorer": scorer,
        "rows": len(rows),
        **summarize(results),
        "dropped": sum(result.dropped for result in results),
        "logged": logged_means(result.logged for result in results),
    }
    lines = list(map(_line, results))
    for theirs in other:
        report |= {"against": {"model": names[1].name, **summarize(theirs)}, **compare(results, theirs)}
        if any(a.target_tokens != b.target_tokens for a, b in zip(results, theirs, strict=True)):
            notes.append("The two models cut the targets into other tokens, so their losses are not comparable.")
        lines = [
            line | {"against": _line(found, "place", "dropped")} for line, found in zip(lines, theirs, strict=True)
        ]
    return _written(report | {"notes": notes, "results": lines}, out)


def evaluate_rows(
    model: ModelSettings,
    data: Source,
    settings: DataSettings,
    *,
    scorer: str | None,
    max_new_tokens: int = 256,
    template_kwargs: Json | None = None,
    loss: bool = True,
    use_cpu: bool = False,
) -> list[Json]:
    """The lines of a results file, in the files' order, for a caller that holds a recipe's settings.

    Nobody is there to correct a row, so one whose calls no reply could match is dropped.
    """
    judge = load_scorer(scorer) if scorer else None
    rows = open_dataset(data, settings, PROMPTS if judge else TARGETS)
    if judge:  # row by row only: these may be any part of a dataset, such as those that call no tool
        check_rows(rows, judge.check)
    layout = Prompting(data=settings, chat_template_kwargs=TemplateSettings(**template_kwargs or {}))
    (results,), _ = _measure(
        [pin_saved(model)], [layout], rows, judge, max_new_tokens, loss=loss, use_cpu=use_cpu, unattended=True
    )
    return list(map(_line, results))


def default_results_file(model: str, data: str, *arguments: object) -> Path:
    """Under the current folder, or beside the run if that lies in one. Other arguments give another name."""
    run = enclosing_run(Path.cwd())
    names = [re.sub(r"[^\w-]+", "_", Path(name).resolve().name.partition(".json")[0])[:60] for name in (model, data)]
    key = hash_value(repr([Path(model).resolve(), Path(data).resolve(), *arguments]))
    return (run.parent if run else Path()) / "evaluations" / f"{'-'.join(names)}-{key[:8]}.jsonl"


def _written(report: Json, out: Path | None) -> Json:
    if out is not None:
        write_results(out, report["results"])
    return report | {"results_file": out and str(out)}


def _measure(
    pins: list[ModelPin],
    layouts: list[Prompting],
    rows: Dataset[Row],
    scorer: Scorer | None,
    max_new_tokens: int,
    *,
    loss: bool = True,
    use_cpu: bool = False,
    unattended: bool = False,
    progress: Progress | None = None,
) -> tuple[list[list[RowResult]], list[str]]:
    """Each model's results, and the notes. A row that is too long for one model is dropped for all."""
    waiting = [
        open_candidate(pin, layout, uses_tools=rows.uses_tools, use_cpu=use_cpu)
        for pin, layout in zip(pins, layouts, strict=True)
    ]
    policy = layouts[0].data.overlong
    dropped = {number for candidate in waiting for number in candidate.overlong_rows(rows, loss=loss, policy=policy)}
    if scorer:
        for reader in [candidate.reader for candidate in waiting]:
            if unattended:
                dropped |= {number for number, row in enumerate(rows) if reader.problem(row, scorer)}
            else:
                reader.require_readable((row for number, row in enumerate(rows) if number not in dropped), scorer)
    notes = list(dict.fromkeys([*rows.notes, *(note for candidate in waiting for note in candidate.notes)]))
    results: list[list[RowResult]] = []

    def report(done: int, total: int) -> None:
        if progress:
            progress(len(results) * total + done, len(pins) * total)

    while waiting:  # one model's weights are in memory at a time
        results.append(waiting.pop(0).measure(rows, dropped, scorer, max_new_tokens, loss=loss, progress=report))
        gc.collect()  # its layers refer to themselves
    return results, notes


def _line(result: RowResult, *left_out: str) -> Json:
    return {key: value for key, value in asdict(result).items() if key not in {"logged", *left_out}}
