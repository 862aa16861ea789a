"""`eval` on plain text, which needs no chat template."""

import gc
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import asdict
from pathlib import Path

from sealrun.data.columns import column_name
from sealrun.data.dataset import open_dataset, require_mapped
from sealrun.data.order import subset
from sealrun.data.originals import own_columns
from sealrun.data.readers import file_format, read_records
from sealrun.data.settings import DataSettings
from sealrun.data.shapes import LEADING_COLUMNS
from sealrun.data.sources import find_files
from sealrun.data.text import TEXT
from sealrun.errors import InputError
from sealrun.operations.saved_models import Evaluation
from sealrun.plans.pins import ModelPin
from sealrun.plans.source_prompts import trained_window
from sealrun.runs.layout import enclosing_run
from sealrun.runs.originals import plan_of
from sealrun.storage import Json

_KEYS = ("loss", "target_tokens", "bytes", "bits_per_byte")


def is_text_file(data: str, encoding: str) -> bool:
    """Rows of JSON are rows, whatever their file is called."""
    file = find_files(data)[0][0]
    if file_format(file) != "txt":
        return False
    with suppress(InputError):
        return not _first_columns(file, encoding)
    return True


def has_text_rows(data: str, settings: DataSettings) -> bool:
    if mapped := set(map(column_name, settings.columns)) & {"text", *LEADING_COLUMNS}:
        return "text" in mapped
    columns = _first_columns(find_files(data)[0][0], settings.encoding)
    return "text" in columns and columns.isdisjoint([*LEADING_COLUMNS, "completion"])


def _first_columns(file: Path, encoding: str) -> set[str]:
    with suppress(LookupError), closing(read_records(file, encoding)) as records:  # opening the rows names a bad one
        record = next(records, (0, None))[1]
        return set(map(column_name, record)) if isinstance(record, dict) else set()
    return set()


def evaluate_text(
    names: list[str],
    pins: list[ModelPin],
    request: Evaluation,
    settings: DataSettings,
    max_length: int | None,
    progress: Callable[[int, int], None] | None,
) -> Json:
    """The report of `evaluation.evaluate`, for one or two models."""
    rows = open_dataset(request.data, settings.model_copy(update={"tools": None}), TEXT.without_switches())
    require_mapped([rows])
    rows = subset(rows, request.max_rows, 0) if request.max_rows else rows

    from sealrun.evaluation.text import Predictor, TextResult, compare_text, summarize_text

    waiting = [Predictor(pin, rows, max_length, _window(name, pin)) for name, pin in zip(names, pins, strict=True)]
    windows, notes = [each.window for each in waiting], [*rows.notes, *(n for each in waiting for n in each.notes)]
    measured: list[list[TextResult]] = []

    def report(done: int, total: int) -> None:
        if progress:
            progress(len(measured) * total + done, len(pins) * total)

    while waiting:  # one model's weights are in memory at a time
        measured.append(waiting.pop(0).measure(report))
        gc.collect()
    results, *other = measured
    found = {"model": names[0], "data": request.data, "scorer": None, "rows": len(rows), **summarize_text(results)}
    found |= {"max_length": windows[0], "dropped": 0, "logged": {}}
    lines = [
        {"place": row.place, "text": row.text, **_figures(asdict(result)), "columns": columns}
        for row, result, columns in zip(rows, results, own_columns(rows), strict=True)
    ]
    for theirs in other:
        found["against"] = {"model": names[1], **summarize_text(theirs), "max_length": windows[1]}
        found |= compare_text(results, theirs)
        lines = [line | {"against": _figures(asdict(result))} for line, result in zip(lines, theirs, strict=True)]
        if found["loss_difference"] is None:
            notes.append("The two models cut the text into other tokens, so only their bits per byte are comparable.")
        if windows[0] != windows[1]:
            notes.append(
                f"The models read {windows[0]:,} and {windows[1]:,} tokens at a time. --max-length gives both the same."
            )
    return found | {"notes": list(dict.fromkeys(notes)), "results": lines}


def _figures(result: Json) -> Json:
    return {key: result[key] for key in _KEYS}


def _window(name: str, pin: ModelPin) -> int | None:
    """A model that 0.1.0 saved does not state it, so its run is asked."""
    if pin.origin and pin.origin.window:
        return pin.origin.window
    folder = Path(name if Path(name).exists() else name.rpartition("@")[0])
    with suppress(InputError):
        if folder.is_absolute() and (run := enclosing_run(folder)):
            return trained_window(plan_of(run))
    return None
