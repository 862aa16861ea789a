"""The shapes of chat rows, recognised from their keys."""

import json
from pathlib import Path
from typing import Any

from sealrun.data.messages import read_messages, read_text
from sealrun.data.prompts import prompt_keys
from sealrun.data.reading import Context, Parsed, Shape, column_mapping, parse_record
from sealrun.data.records import RowError, parse_json, quoted, unwrapped
from sealrun.data.rows import Row
from sealrun.data.settings import DataSettings
from sealrun.data.tools import Toolbox, as_tools
from sealrun.storage import Json

LEADING_COLUMNS = ("messages", "conversations", "prompt", "instruction")
"""The first of these that a record has decides its shape."""
_PAIRS = (("chosen", "rejected"), ("preferred_output", "non_preferred_output"))
_MEDIA = ("image", "images", "image_url", "video", "videos", "audio", "audios")
_VERDICTS = ("label", "kto_tag")
_SUSPECT = {"rejected", "non_preferred_output", "completions", *_MEDIA, *_VERDICTS}
_EXACT = {str, int, bool}
_MISFITS = "Rows with a call that does not fit its tool's schema, and is trained as written"
_OWN_SYSTEM = "Rows that keep their own system prompt in place of data.system"


class Chat(Shape[Row]):
    columns = (*LEADING_COLUMNS, "completion", "input", "output", "history", "system", "tools", "solution")

    def __init__(self, name: str, *, needs_target: bool) -> None:
        self.name, self.needs_target = name, needs_target

    def parse(self, record: Json, context: Context) -> Parsed:
        if suspect := not _SUSPECT.isdisjoint(record):
            _refuse_other_kinds(record)
        messages, trained, as_text = self._conversation(record, context.mapping)
        if suspect and trained:
            _refuse_bad_example(record)
        if "system" in record or context.settings.system:
            messages, trained = _with_system(messages, trained, record, context.settings.system)
        remarks: tuple[tuple[str, str], ...] = ()
        if context.settings.system and messages[0]["content"] != context.settings.system:
            remarks = ((_OWN_SYSTEM, ""),)
        if trained and trained[0] == 0:
            del trained[0]  # a greeting that nothing prompts can only be context
            if not trained:
                raise RowError("the assistant's turn has no prompt before it. Add one, or leave the row out.")
        prompt = messages[: trained[-1]] if trained else messages
        if not prompt[-1]["content"].strip() and not any(message["content"].strip() for message in prompt):
            raise RowError("the prompt is blank. Fill it in, or leave the row out.")

        written = record.pop("tools", None) or record.pop("functions", None)
        tools = (as_tools(written) or None) if written else None
        if toolbox := Toolbox(tools) if tools else context.toolbox:
            remarks += _check_calls(messages, trained, toolbox)
        columns = dict(sorted(record.items())) if len(record) > 1 else record
        key, asked = prompt_keys(prompt, tools)
        uses_tools, no_floats = toolbox is not None, tools is None and _EXACT.issuperset(map(type, columns.values()))
        for message in messages:
            if len(message) > 2 or message["role"] == "tool":
                no_floats = False
                uses_tools = uses_tools or "tool_calls" in message or message["role"] == "tool"
        return Parsed([messages, trained, tools, columns, as_text], key, asked, None, uses_tools, remarks, no_floats)

    def build(self, value: Any, aside: Any, place: str, context: Context) -> Row:
        messages, trained, tools, columns, as_text = value
        shared = context.toolbox.tools if context.toolbox else None
        return Row(messages, tuple(trained), tools or shared, columns, as_text, place)

    def _conversation(self, record: Json, mapping: dict[str, str]) -> tuple[list[Json], list[int], bool]:
        """Takes its columns out of `record`."""
        for leading in (*mapping, *LEADING_COLUMNS):
            if leading in record and leading in LEADING_COLUMNS:
                break
        else:
            raise _missing("prompt", record, mapping)
        if leading in ("messages", "conversations"):
            messages, trained = read_messages(record.pop(leading), leading)
            last = messages[-1]["role"]
            if not self.needs_target and (last == "user" or (last == "tool" and "solution" in record)):
                return messages, [], False
            if self.needs_target and not trained:
                raise RowError(f"{leading} has no assistant turn to train on. Add one, or leave the row out.")
            return messages, trained, False

        written = record.pop(leading)
        if leading == "instruction":
            messages, trained = _alpaca_prompt(written, record)
        else:
            messages, trained = _turns(written, "prompt", "user")[0], []
        if messages[-1]["role"] == "assistant":
            raise RowError("prompt ends with an assistant turn. Move that turn into the completion.")
        target = "output" if leading == "instruction" and "completion" not in record else "completion"
        answer = record.pop(target, None)
        if answer is None and self.needs_target:
            raise _missing(target, record, mapping)
        if not self.needs_target and (answer is None or (answer == "" and "solution" in record)):
            return messages, [], not isinstance(written, list | dict)
        completion, wanted = _turns(answer, target, "assistant")
        if not wanted:
            raise RowError(f"{target} has no assistant turn to train on. Add one, or leave the row out.")
        trained += [len(messages) + place for place in wanted]
        return messages + completion, trained, not isinstance(written, list | dict)


TARGETS = Chat("targets", needs_target=True)
PROMPTS = Chat("prompts", needs_target=False)


def to_row(
    record: Any,
    *,
    tools: list[Json] | None = None,
    settings: DataSettings | None = None,
    shape: Chat = TARGETS,
    place: str = "",
) -> Row:
    """Checks a record that came from no file, or raises RowError. `tools` stands in for `settings.tools`."""
    try:
        text = json.dumps(record, ensure_ascii=False, allow_nan=False)
        text.encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise RowError(f"the row is not JSON ({error}). Use only text, numbers, lists and objects.") from None
    settings = settings or DataSettings()
    context = Context(settings, Toolbox(tools) if tools else None, column_mapping(settings, shape), Path(), place)
    return shape.build(parse_record(parse_json(text), shape, context).value, None, place, context)


def to_record(row: Row, *, tools: list[Json] | None = None) -> Json:
    """A record that reads back as `row`. Its tools are left out if they are `tools`, the recipe's."""
    record = {name: value for name, value in row.columns.items() if name not in ("messages", "conversations")}
    if row.tools and row.tools != tools:
        record["tools"] = row.tools
    turns = [
        message | {"weight": 0} if message["role"] == "assistant" and place not in row.trained else message
        for place, message in enumerate(row.messages)
    ]
    start = int(turns[0]["role"] == "system")
    if row.as_text and not any(place <= start for place in row.trained) and (row.trained or len(turns) == start + 1):
        record |= {"system": turns[0]["content"]} if start else {}
        return (
            {"prompt": turns[start]["content"]} | ({"completion": turns[start + 1 :]} if row.trained else {}) | record
        )
    return {"messages": turns} | record


def _turns(value: Any, field: str, role: str) -> tuple[list[Json], list[int]]:
    if isinstance(value, dict | list):
        first = value[0] if value and isinstance(value, list) else value
        if isinstance(first, dict) and ("role" in first or "from" in first):
            return read_messages(value, field)
    text = read_text(value, field)
    if not text or text.isspace():
        raise RowError(f"{field} is blank. Fill it in, or leave the row out.")
    return [{"role": role, "content": text}], [0]


def _with_system(
    messages: list[Json], trained: list[int], record: Json, default: str | None
) -> tuple[list[Json], list[int]]:
    own = read_text(record.pop("system", None), "system")
    if messages[0]["role"] == "system":
        if own.strip() and own != messages[0]["content"]:
            raise RowError("system differs from the system turn that the row also has. Keep one of the two.")
    elif system := own if own.strip() else default:
        return [{"role": "system", "content": system}, *messages], [place + 1 for place in trained]
    return messages, trained


def _alpaca_prompt(instruction: Any, record: Json) -> tuple[list[Json], list[int]]:
    history = unwrapped(record.pop("history", None) or [], "history")
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise RowError("history is not a list of pairs. Write [[instruction, output], ...].")
    messages: list[Json] = []
    for place, (question, answer) in enumerate(history):
        messages += _turns(question, f"history[{place}][0]", "user")[0]
        messages += _turns(answer, f"history[{place}][1]", "assistant")[0]
    trained = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    parts = [read_text(instruction, "instruction"), read_text(record.pop("input", None), "input")]
    return messages + _turns("\n\n".join(filter(str.strip, parts)), "instruction", "user")[0], trained


def _missing(column: str, record: Json, mapping: dict[str, str]) -> RowError:
    others = f"its other columns are {', '.join(map(quoted, list(record)[:12]))}" if record else "it has no others"
    for ours in LEADING_COLUMNS if column == "prompt" else [column]:
        if ours in mapping:
            return RowError(
                f"the row has no {quoted(mapping[ours])}, which data.columns.{ours} names; {others}. "
                "Fill it in, or correct data.columns."
            )
    wanted = "prompt (or messages, conversations or instruction)" if column == "prompt" else column
    example = "{prompt: question, completion: answer}" if column == "prompt" else f"{{{column}: answer}}"
    return RowError(f"the row has no {wanted}; {others}. Add it, or name its column in data.columns, as in {example}.")


def _refuse_other_kinds(record: Json) -> None:
    for better, worse in _PAIRS:
        if better in record and worse in record:
            raise RowError(
                f"{better} and {worse} make a preference pair, which Sealrun does not train on. "
                f"To train on the better answer alone, set data.columns to {{completion: {better}}}."
            )
    for name in _MEDIA:
        if record.get(name):
            raise RowError(f"{name} is set, and this method trains on text alone. Leave out the row or the column.")
    if "completions" in record and "labels" in record:
        raise RowError("completions and labels are stepwise supervision, which Sealrun does not train on.")


def _refuse_bad_example(record: Json) -> None:
    """A verdict is on a target. In a row with none, it is a column like any other."""
    for name in _VERDICTS:
        if name in record and str(record[name]).strip().lower() == "false":
            raise RowError(f"{name} is false, so the row is an example of what not to say. Leave such rows out.")


def _check_calls(messages: list[Json], trained: list[int], toolbox: Toolbox) -> tuple[tuple[str, str], ...]:
    """Only targets are checked: a wrong call in the context may be there to be corrected."""
    misfit = None
    for place in trained:
        for call in messages[place].get("tool_calls", ()):
            if unknown := toolbox.unknown(call["function"]):
                raise RowError(f"tool_calls of turn {place + 1}: {unknown}")
            misfit = misfit or toolbox.misfit(call["function"])
    return ((_MISFITS, misfit),) if misfit else ()
