"""Works out the `data` settings with which a file will plan, for `sealrun init`."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from itertools import islice

from sealrun.data.dataset import open_dataset
from sealrun.data.readers import read_records
from sealrun.data.reading import column_name
from sealrun.data.settings import DataSettings, Source
from sealrun.data.shapes import TARGETS
from sealrun.data.sources import find_files
from sealrun.storage import Json

_CONVERSATIONS = ("conversation", "chat", "dialog", "dialogue", "turns")
_PROMPTS = ("prompt", "instruction", "question", "problem", "query", "input", "request", "user", "source", "text")
_TARGETS = (
    "completion",
    "output",
    "response",
    "answer",
    "target",
    "assistant",
    "reply",
    "solution",
    "summary",
    "label",
)


@dataclass(frozen=True)
class Suggestion:
    data: Json
    """The keys of the recipe's `data` section that the file needs: `columns` and `duplicates`, or neither."""
    rows: int
    repeats: int
    uses_tools: bool


def suggest_settings(source: Source, settings: DataSettings | None = None) -> Suggestion:
    """`settings` is what the user has said already. Raises what planning would, if no settings make the rows fit."""
    settings = settings or DataSettings()
    columns = settings.columns or _columns(_first_record(source, settings.encoding))
    rows = open_dataset(source, settings.model_copy(update={"columns": columns, "duplicates": "keep"}), TARGETS)
    data: Json = {"columns": columns} if columns else {}
    if rows.repeats:
        data["duplicates"] = "keep"  # two answers to one prompt may both be meant, so lose neither
    return Suggestion(data, len(rows), rows.repeats, rows.uses_tools)


def has_columns(source: Source, encoding: str, names: Iterable[str]) -> bool:
    return set(map(column_name, names)) <= set(map(column_name, _first_record(source, encoding)))


def _first_record(source: Source, encoding: str) -> Json:
    with closing(read_records(find_files(source)[0][0], encoding)) as records:
        return next((record for _, record in islice(records, 100) if isinstance(record, dict)), {})


def _columns(record: Json) -> dict[str, str]:
    written = {column_name(key): key for key in record}
    if {"messages", "conversations"} & written.keys() or {"chosen", "rejected"} <= written.keys():
        return {}
    for name in _CONVERSATIONS:
        if name in written and isinstance(record[written[name]], list):
            return {"messages": written[name]}
    prompt = next((name for name in _PROMPTS if name in written), None)
    target = next((name for name in _TARGETS if name in written), None)
    if prompt is None or target is None:
        return {}
    # Only Alpaca's shape has a place for the passage that a question is about.
    passage = next((name for name in ("input", "context", "passage") if name in written and name != prompt), None)
    is_conversation = prompt == "prompt" and isinstance(record[written[prompt]], list | dict)
    if prompt == "instruction" or (passage and not is_conversation):
        mapping = {"instruction": prompt, "input": passage, "output": target}
    else:
        mapping = {"prompt": prompt, "completion": target}
    if system := next((name for name in ("system", "system_prompt") if name in written), None):
        mapping["system"] = system
    return {ours: written[theirs] for ours, theirs in mapping.items() if theirs and ours != theirs}
