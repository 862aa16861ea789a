"""Measures a saved model on held-out rows, alone or paired with another."""

import gc
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from sealrun.data.dataset import Dataset, open_dataset, require_mapped
from sealrun.data.order import subset
from sealrun.data.originals import own_columns
from sealrun.data.preferences import shape_in
from sealrun.data.problems import check_rows
from sealrun.data.rows import Row
from sealrun.data.settings import DataSettings, Source
from sealrun.data.shapes import PROMPTS, TARGETS
from sealrun.errors import InputError
from sealrun.evaluation.files import check_destination, write_results
from sealrun.evaluation.results import RowResult, as_asked
from sealrun.evaluation.summary import compare, summarize
from sealrun.operations.agents import Playing, tool_figures, unanswered_calls
from sealrun.operations.generation import step_notes
from sealrun.operations.given import are_rows, given, plain, plain_overrides, with_reading_keys
from sealrun.operations.ranking import evaluate_ranking, learnt_from_verdicts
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
from sealrun.operations.text_evaluation import evaluate_text, has_text_rows, is_text_file
from sealrun.plans.codecs import saved_speech
from sealrun.plans.documents import Overrides, validate
from sealrun.plans.pins import ModelPin
from sealrun.plans.recipe import ModelSettings, TemplateSettings
from sealrun.runs.layout import enclosing_run
from sealrun.scoring.functions import FunctionScorer, scorer_of
from sealrun.scoring.scorers import Scorer, load_scorer
from sealrun.scoring.scores import logged_means
from sealrun.settings import Section
from sealrun.storage import Json, hash_value

NEW_TOKENS = 256
Progress = Callable[[int, int], None]
"""Takes the rows done and the rows in all."""


class _Window(Section):
    max_length: Annotated[int, Field(ge=2)] | None


@explaining_full_gpu()
def evaluate(
    model: str | Path,
    data: str | Path | Iterable[Mapping[str, Any]],
    *,
    scorer: str | Callable[..., Any] | None = None,
    against: str | Path | None = None,
    reference: str | Path | None = None,
    agent: str | Path | None = None,
    overrides: Overrides | None = None,
    max_rows: int | None = None,
    max_new_tokens: int | None = None,
    max_length: int | None = None,
    allow_download: bool = False,
    out: str | Path | None = None,
    progress: Progress | None = None,
) -> Json:
    """The held-out loss of a run, a model's folder or a Hub model, and with `scorer` the score of its completions.

    `data` is a file, a glob or the rows themselves. Rows get the tools and system prompt that the model was trained
    with, and plain text is read `max_length` tokens at a time. `overrides` sets a recipe's `data` and
    `chat_template_kwargs` keys. The per-row results are returned, and written to `out`.
    On preference pairs, the score is the share that is ranked rightly: by the reward against `reference`, which a
    model that DPO or KTO trained has by itself, and otherwise by likelihood.
    With `agent`, a recipe or a run, the model plays an episode on each row, with the tools and the limits of that.
    `max_new_tokens` is then its `max_completion_length` by default, and otherwise 256.
    """
    out = None if out is None else Path(out).expanduser()
    if out is not None:
        check_destination(out)
    window = validate(_Window, plain({"max_length": max_length}), ARGUMENTS).max_length
    playing = Playing.asked_for(agent, overrides := with_reading_keys(data, plain_overrides(overrides)))
    if max_new_tokens is None:
        max_new_tokens = (playing and playing.room) or NEW_TOKENS
    with given() as held:
        arguments = {
            "data": held.rows(data, "data") if are_rows(data) else data,
            "scorer": "a function" if callable(scorer) else scorer,
            "max_rows": max_rows,
            "max_new_tokens": max_new_tokens,
        }
        request = validate(Evaluation, plain(arguments), ARGUMENTS)
        names = [named_model(name, allow_download) for name in (model, against) if name is not None]
        pins = [pin_saved(name) for name in names]
        baseline = None if reference is None else named_model(reference, allow_download)
        if playing and (baseline or window):
            raise InputError("--reference and --max-length have no use in an agent's episodes. Leave them out.")
        if playing:
            settings = with_trained_columns(prompting(pins, playing.overrides, request.data).data, request.data, pins)
            report = _evaluate_chat(names, pins, request, scorer, settings, playing.overrides, progress, playing)
        else:
            report = _evaluate(names, pins, baseline, request, scorer, overrides, window, progress)
        notes = [*(note for pair in zip(names, pins, strict=True) for note in step_notes(*pair)), *report["notes"]]
        report |= {"data": held.worded(report["data"]), "notes": list(map(held.worded, notes))}
        for line in report["results"]:
            line["place"] = held.worded(line["place"])
    if out is not None:
        write_results(out, report["results"])
    return report | {"results_file": out and str(out)}


def _evaluate(
    names: list[ModelSettings],
    pins: list[ModelPin],
    reference: ModelSettings | None,
    request: Evaluation,
    scorer: str | Callable[..., Any] | None,
    overrides: Overrides,
    window: int | None,
    progress: Progress | None,
) -> Json:
    """Finds out what kind of model and of data these are."""
    is_speech = scorer == "wer" or any(map(saved_speech, pins))
    if not is_speech:
        settings = prompting(pins, overrides).data
        is_text = is_text_file(request.data, settings.encoding)
        if is_text and scorer:
            raise InputError(f"{request.data} is plain text, which has no prompts to score. Leave out the scorer.")
        if not is_text:
            settings = with_trained_columns(prompting(pins, overrides, request.data).data, request.data, pins)
        expected = learnt_from_verdicts(pins[0])
        if not (is_text or scorer or window) and (reference or shape_in(request.data, settings, expected=expected)):
            return evaluate_ranking(names, pins, reference, request, settings, overrides, progress)
    if reference:
        raise InputError("--reference serves to rank preference rows, with no --scorer or --max-length. Leave it out.")
    if not is_speech and (is_text or (not scorer and has_text_rows(request.data, settings))):
        return evaluate_text([str(name.name) for name in names], pins, request, settings, window, progress)
    if window:
        raise InputError("--max-length cuts plain text into windows, and these rows are read whole. Leave it out.")
    if is_speech:
        return evaluate_speech(names, pins, request, overrides, progress)
    return _evaluate_chat(names, pins, request, scorer, settings, overrides, progress)


def _evaluate_chat(
    names: list[ModelSettings],
    pins: list[ModelPin],
    request: Evaluation,
    scorer: str | Callable[..., Any] | None,
    settings: DataSettings,
    overrides: Overrides,
    progress: Progress | None,
    playing: Playing | None = None,
) -> Json:
    judge = scorer_of(scorer) if callable(scorer) else load_scorer(request.scorer) if request.scorer else None
    judge = judge or (playing.rewards() if playing else None)
    rows = open_dataset(request.data, settings, PROMPTS if judge else TARGETS)
    require_mapped([rows])
    rows = rows.read_by_user() if playing or isinstance(judge, FunctionScorer) else rows
    if judge:
        judge.require_scorable(rows)
    rows = subset(rows, request.max_rows, 0) if request.max_rows else rows
    columns = own_columns(rows)
    if playing and judge:
        rows, judge = playing.prepared(rows, judge)
    # Both models see the same rows, and each sees them through its own template.
    layouts = [prompting([pin, *pins], overrides, request.data) for pin in pins]
    room, loss = request.max_new_tokens, not playing
    (results, *other), notes = _measure(pins, layouts, rows, judge, room, loss=loss, progress=progress)
    notes += [] if playing else unanswered_calls(rows, results, judge)
    report = {
        "model": names[0].name,
        "data": request.data,
        "scorer": judge.name if judge and not isinstance(scorer, str) else scorer,
        "rows": len(rows),
        **summarize(results),
        **tool_figures(results),
        "dropped": sum(result.dropped for result in results),
        "logged": logged_means(result.logged for result in results),
    }
    lines = [
        as_asked(row, settings.system) | _line(result) | {"columns": own}
        for row, result, own in zip(rows, results, columns, strict=True)
    ]
    for theirs in other:
        against = {"model": names[1].name, **summarize(theirs), **tool_figures(theirs)}
        report |= {"against": against, **compare(results, theirs)}
        if any(a.target_tokens != b.target_tokens for a, b in zip(results, theirs, strict=True)):
            notes.append("The two models cut the targets into other tokens, so their losses are not comparable.")
        lines = [
            line | {"against": _line(found, "place", "dropped")} for line, found in zip(lines, theirs, strict=True)
        ]
    return report | {"notes": notes, "results": lines}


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
    """Each row's result, in the files' order, for a caller that holds a recipe's settings.

    The rows may be private, so a result holds neither prompt, reference nor columns.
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
