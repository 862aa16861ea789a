"""Works out the `data` settings with which a file will plan, for `sealrun init`."""

import re
import shlex
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any

from sealrun.data.columns import column_name, look_up
from sealrun.data.dataset import open_dataset
from sealrun.data.readers import read_records
from sealrun.data.records import RowError, quoted
from sealrun.data.settings import DataSettings, Source
from sealrun.data.shapes import PROMPTS, TRAINING, Chat, adds_to, is_history, to_row
from sealrun.data.sources import find_files
from sealrun.errors import InputError
from sealrun.storage import Json

_NAMES = {
    "messages": "messages conversations conversation chat dialog dialogue turns input",
    "prompt": "prompt instruction question problem query input request user source text",
    "completion": "completion output response answer target assistant reply solution summary label answers",
    "input": "input context passage",
    "history": "history chat_history conversation_history context",
    "system": "system system_prompt system_message instructions",
}
"""The columns that may hold each part of a conversation, the likeliest first."""
_WORDS = {
    "prompt": f"{_NAMES['prompt']} message description body customer issue complaint email comment subject title",
    "completion": f"{_NAMES['completion']} resolution agent category intent class queue team",
}
"""Words of a column's name that are ground enough to propose it, but not to train on it unasked."""
_MOST_COLUMNS_SHOWN = 40


@dataclass(frozen=True)
class Suggestion:
    data: Json
    """The keys of the recipe's `data` section that the file needs: `columns` and `duplicates`, or neither."""
    rows: int
    repeats: int
    uses_tools: bool
    prompts: int
    """How many different ones."""


def suggest_settings(source: Source, settings: DataSettings | None = None, shape: Chat = TRAINING) -> Suggestion:
    """`settings` is what the user has said already. Raises what planning would, if no settings make the rows fit."""
    settings = settings or DataSettings()
    columns = settings.columns if shape.has_verdicts else training_columns(source, settings)
    rows = open_dataset(source, settings.model_copy(update={"columns": columns, "duplicates": "keep"}), shape)
    data: Json = {"columns": columns} if columns else {}
    if rows.repeats:
        data["duplicates"] = "keep"  # two answers to one prompt may both be meant, so lose neither
    return Suggestion(data, len(rows), rows.repeats, rows.uses_tools, len(set(rows.prompt_keys())))


def training_columns(source: Source, settings: DataSettings) -> dict[str, str]:
    """The user's mapping, or else the one that the file's names call for."""
    record = first_values(source, settings.encoding)
    given = {column_name(ours): theirs for ours, theirs in settings.columns.items()}
    found = {ours: theirs for ours, theirs in given.items() if look_up(record, column_name(theirs)) is not None}
    columns = settings.columns or _columns(record)
    names = {*map(column_name, record), *(found if given else columns)}
    has_both = names & {"prompt", "instruction"} and names & {"completion", "output"}
    is_misnamed = given.keys() - {*TRAINING.columns} and not found.keys() & {*TRAINING.columns}
    if record and not (has_both or is_misnamed or names & {"messages", "conversations", "chosen", "preferred_output"}):
        raise InputError(_ask_for_columns(find_files(source)[0][0].name, record, given, found))
    return columns


def _ask_for_columns(file: str, record: Json, given: dict[str, str], found: dict[str, str]) -> str:
    absent = [quoted(theirs) for ours, theirs in given.items() if ours not in found]
    lead = f"it has no column {' or '.join(absent)}" if absent else "it is not clear which columns to train on"
    shown = {quoted(name, 40): quoted(value, 50) for name, value in islice(record.items(), _MOST_COLUMNS_SHOWN)}
    width = max(map(len, shown))
    lines = [f"{file}: {lead}. Its columns, each with its first value:"]
    lines += [f"  {name:<{width}}  {value}" for name, value in shown.items()]
    if len(record) > len(shown):
        lines.append(f"  and {len(record) - len(shown):,} more")
    if len(record) < 2:
        lines.append("A row needs a prompt and a completion. A table's first line must be its header, not a title.")
        return "\n".join([*lines, "To train on plain text, write a recipe with `method: pretrain`."])
    proposed = {ours: theirs for ours, theirs in found.items() if ours in _WORDS}
    for ours in ("completion", "prompt"):
        taken = set(map(column_name, proposed.values()))
        free = {name: value for name, value in record.items() if column_name(name) not in taken}
        proposed.setdefault(ours, _likeliest(ours, free))
    # A heading may run over two lines, and spacing does not matter to a name.
    flags = (f"--column {shlex.quote(f'{ours}=' + ' '.join(proposed[ours].split()))}" for ours in _WORDS)
    lines.append("Name the prompt and the completion, which become data.columns. If this guess is right, add:")
    return "\n".join([*lines, f"  {' '.join(flags)}"])


def _likeliest(ours: str, record: Json) -> str:
    """By the words of its name. Else the prompt is the longest text, and the completion is the last column."""
    likely = _WORDS[ours].split()

    def merit(item: tuple[int, str]) -> tuple[bool, bool, int, int]:
        place, name = item
        words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
        is_text = bool(re.search(r"[^\W\d]{2}", str(record[name]))) and not {*words} & {"id", "name", "date", "time"}
        rank = min((likely.index(word) for word in words if word in likely), default=len(likely))
        if ours == "prompt":
            return is_text, rank < len(likely), len(str(record[name])), -place
        return is_text, rank < len(likely), -rank, place

    return max(enumerate(record), key=merit)[1]


def has_columns(source: Source, encoding: str, names: Iterable[str]) -> bool:
    first = first_values(source, encoding, 100)
    return all(look_up(first, column_name(name)) is not None for name in names)


def first_values(source: Source, encoding: str, rows: int | None = None) -> Json:
    """Each column's first value that is not blank, since a row may lack a history or a passage that others have."""
    values: Json = {}
    with closing(read_records(find_files(source)[0][0], encoding)) as records:
        for _, record in islice(records, rows):
            if isinstance(record, dict) and (not values or not values.keys().isdisjoint(record)):
                blank = (key for key in record if values.get(key) in (None, "", [], "[]"))
                values |= {key: "" if record[key] is None else record[key] for key in blank}
    return values


def _columns(record: Json) -> dict[str, str]:
    values = {column_name(key): value for key, value in record.items()}
    written = {column_name(key): key for key in record}
    mapping: dict[str, str] = {}

    def find(ours: str, fits: Callable[[Any], object] = lambda _: True, more: str = "") -> str | None:
        free = (name for name in (_NAMES[ours] + more).split() if name in values and name not in mapping.values())
        if name := next((name for name in free if fits(values[name])), None):
            mapping[ours] = name
        return name

    if {"chosen", "rejected"} <= values.keys():
        return {}
    if find("messages", are_turns) == "input" and "output" in values:
        mapping = {"prompt": "input"}  # the earlier turns of a request to OpenAI's Responses are no targets
    if name := mapping.get("messages"):
        if _is_unanswered(values[name]):
            find("completion")
        if name == "conversations":
            del mapping["messages"]
    elif not (mapping or find("prompt")) or not find("completion"):
        return {}
    elif not are_turns(prompt := values[mapping["prompt"]]):
        find("history", is_history)
        # Alpaca's shape is the one with a place for the passage that a question is about.
        is_alpaca = mapping["prompt"] == "instruction"
        questions = " question query problem" if is_alpaca else ""
        if find("input", lambda value: adds_to(value, str(prompt)), questions) or is_alpaca:
            mapping = {"instruction": mapping.pop("prompt")} | mapping | {"output": mapping["completion"]}
            del mapping["completion"]
    find("system", lambda value: isinstance(value, str))
    return {ours: written[theirs] for ours, theirs in mapping.items() if ours != theirs}


def are_turns(value: Any) -> bool:
    return bool(re.match(r"\[\s*[\[{]", str(value)))


def _is_unanswered(turns: Any) -> bool:
    try:
        return not to_row({"messages": turns}, shape=PROMPTS).trained
    except RowError:  # planning will say where
        return False
