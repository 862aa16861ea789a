"""The shapes of chat rows, recognised from their keys."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from sealrun.data import spellings
from sealrun.data.columns import Remarks, column_mapping, listed, look_up, unread
from sealrun.data.messages import Conversation, JsonResult, read_text
from sealrun.data.prompts import prompt_keys
from sealrun.data.reading import Context, Parsed, Shape, parse_record
from sealrun.data.records import RowError, kind_of, parse_json, quoted, unwrapped
from sealrun.data.rows import Row
from sealrun.data.settings import DataSettings
from sealrun.data.spellings import SWITCHES, TEMPLATE_COLUMNS, as_boolean, first_key
from sealrun.data.tools import Toolbox, as_tools
from sealrun.storage import Json

LEADING_COLUMNS = ("messages", "conversations", "prompt", "instruction")
"""The first of these that a record has decides its shape."""
_PARTS = ("completion", "input", "output", "history", "system", "tools", "solution")
_MEDIA = ("image", "images", "image_url", "video", "videos", "audio", "audios")
_SYSTEMS = ("system", "system_prompt", "system_message")
_SETTINGS = ("chat_template_kwargs", *TEMPLATE_COLUMNS)
_MASKS = {*SWITCHES, "weights", "loss_masks", "loss_weights"}
_SUSPECT = {*dict(spellings.PAIRS).values(), "completions", *spellings.VERDICTS, *_MEDIA, *_MASKS, *_SETTINGS}
_NOT_FOR_TEMPLATES = {*SWITCHES, *spellings.UNFINISHED, "ipython"}
_EXACT = {str, int, bool}
_UNSPACED = "\u0e00"
"""From Thai on, as in Chinese and Japanese, a letter beside a word need not be part of it."""
_MISFITS = "Rows with a call that does not fit its tool's schema, and is trained as written"
_OWN_SYSTEM = "Rows that keep their own system prompt in place of data.system"
_UNANSWERED = "Rows that end with a question that has no answer, and so is not trained"


class Chat(Shape[Row]):
    columns: tuple[str, ...] = (*LEADING_COLUMNS, *_PARTS, *_SETTINGS)
    has_verdicts = False
    """Whether its rows say which answers are good and which are bad."""

    def __init__(self, name: str, *, needs_target: bool) -> None:
        self.name, self.needs_target = name, needs_target

    def parse(self, record: Json, context: Context) -> Parsed:
        return self.conversation(record, context)

    def conversation(self, record: Json, context: Context, *, good: bool = True) -> Parsed:
        """Targets that are not `good` may call tools wrongly."""
        if suspect := not _SUSPECT.isdisjoint(record):
            _refuse_other_kinds(record)
        masked_by, mask = _mask(record) if suspect else ("", ())
        as_text = self._read(turns := Conversation(), record, context.mapping, mask)
        written = record.pop("tools", None) or record.pop("functions", None)
        tools = (as_tools(written) or None) if written else None
        if turns.has_results:
            turns.order_results()
        messages, trained, remarks = turns.messages, turns.trained, tuple(turns.remarks.items())
        if record or context.settings.system:
            messages, trained = _with_system(messages, trained, record, context.settings.system)
        if context.settings.system and messages[0]["content"] != context.settings.system:
            remarks += ((_OWN_SYSTEM, ""),)
        if trained and trained[0] == 0:
            del trained[0]  # a greeting that nothing prompts can only be context
            if not trained:
                raise RowError("the assistant's turn has no prompt before it. Add one, or leave the row out.")
        prompt = messages[: trained[-1]] if trained else messages
        if not prompt[-1]["content"].strip() and not any(message["content"].strip() for message in prompt):
            raise RowError("the prompt is blank. Fill it in, or leave the row out.")
        if (toolbox := Toolbox(tools) if tools else context.toolbox) and good:
            remarks += _check_calls(messages, trained, toolbox)
        if suspect and trained:
            _refuse_bad_example(record)
        if record:
            rest = {name: value for name, value in record.items() if name not in ("solution", masked_by, *_SETTINGS)}
            remarks += unread(rest, context.mapping, messages, trains=self.trains)
        value = [messages, trained, tools, dict(sorted(record.items())) if record else record, as_text]
        settings = _template_settings(record) if suspect else {}
        results = turns.has_results and [n for n, turn in enumerate(messages) if type(turn["content"]) is JsonResult]
        if settings or results:
            value += [settings, results or []]
        key, asked = prompt_keys(prompt, [*(tools or ()), settings] if settings else tools)
        no_floats = turns.is_plain and not (tools or settings) and _EXACT.issuperset(map(type, record.values()))
        return Parsed(
            value, key, asked, None, bool(toolbox or turns.has_results or turns.has_calls), remarks, no_floats
        )

    def build(self, value: Any, aside: Any, place: str, context: Context) -> Row:
        messages, trained, tools, columns, as_text, *more = value
        settings, results = more or ({}, [])
        tools = tools or (context.toolbox.tools if context.toolbox else None)
        for message in messages:
            for key in message.keys() & _NOT_FOR_TEMPLATES:
                del message[key]
        if not trained and "reward_model" in columns:  # where verl keeps the reference
            columns.setdefault("solution", look_up(columns, "reward_model.ground_truth"))
        return Row(messages, tuple(trained), tools, columns, as_text, place, settings, tuple(results))

    def _read(self, turns: Conversation, record: Json, mapping: dict[str, str], mask: tuple[bool, ...]) -> bool:
        """Takes the conversation's columns out of `record`, and says whether the prompt was written as text."""
        for leading in (*mapping, *LEADING_COLUMNS):
            if leading in record and leading in LEADING_COLUMNS:
                break
        else:
            raise _missing("prompt", record, mapping)
        for ours, theirs in mapping.items():
            form = spellings.JSON_AS_TEXT.get((ours, theirs)) if theirs != "answers" or "tools" in record else None
            if form and isinstance(record.get(ours), str) and form.match(record[ours]):
                record[ours] = parse_json(record[ours], theirs)
        written, is_whole = record.pop(leading), leading in ("messages", "conversations")
        takes_output = leading == "instruction" or "output" in mapping
        target = "output" if takes_output and "completion" not in record else "completion"
        if is_whole:
            turns.add(written, leading, mask=mask)
        elif leading == "prompt" and isinstance(written, list | dict):
            _add(turns, written, leading, "user", train=False)
        else:
            _add_question(turns, written, leading, record, mapping, has_answer=target in record)
        last = turns.messages[-1]["role"]
        if last == "assistant" and not is_whole:
            raise RowError("prompt ends with an assistant turn. Move that turn into the completion.")
        answer = None if last == "assistant" else record.pop(target, None)
        if answer == "" and (is_whole or (not self.needs_target and "solution" in record)):
            answer = None
        if answer is not None:
            before = len(turns.trained)
            _add(turns, _without_prompt(answer, turns.messages), target, "assistant")
            if len(turns.trained) == before:
                raise RowError(f"{target} has no assistant turn to train on. Add one, or leave the row out.")
        elif not self.needs_target:
            if not is_whole or last == "user" or (last == "tool" and "solution" in record):
                turns.trained.clear()
        elif not is_whole:
            raise _missing(target, record, mapping)
        elif not turns.trained:
            raise RowError(f"{leading} has no assistant turn to train on. Add one, or leave the row out.")
        elif last == "user":
            turns.remarks[_UNANSWERED] = ""
        return not is_whole and not isinstance(written, list | dict)


TRAINING = Chat("targets", needs_target=True)
TARGETS = TRAINING.without_switches()
PROMPTS = Chat("prompts", needs_target=False).without_switches()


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
    mapping = column_mapping(settings.columns, shape.columns)
    context = Context(settings, Toolbox(tools) if tools else None, mapping, Path(), place)
    return shape.build(parse_record(parse_json(text), shape, context).value, None, place, context)


def to_record(row: Row, *, tools: list[Json] | None = None) -> Json:
    """A record that reads back as `row`. Its tools are left out if they are `tools`, the recipe's."""
    masks = [name for name in _MASKS if row.trained and str(row.columns.get(name)).startswith("[")]
    record = {name: value for name, value in row.columns.items() if name not in ("messages", "conversations", *masks)}
    if row.tools and row.tools != tools:
        record["tools"] = row.tools
    turns = [
        message
        | ({"weight": 0} if message["role"] == "assistant" and place not in row.trained else {})
        | ({"content": json.loads(message["content"])} if place in row.json_results else {})
        for place, message in enumerate(row.messages)
    ]
    start = int(turns[0]["role"] == "system")
    is_exchange = len(turns) == start + 1 + bool(row.trained) or (row.trained and "input" not in record)
    if row.as_text and turns[start]["role"] == "user" and is_exchange:
        record |= {"system": turns[0]["content"]} if start else {}
        return (
            {"prompt": turns[start]["content"]} | ({"completion": turns[start + 1 :]} if row.trained else {}) | record
        )
    return {"messages": turns} | record


def _mask(record: Json) -> tuple[str, tuple[bool, ...]]:
    """The column, if any, that has a switch for each of the row's messages."""
    name = next((name for name in record if name in _MASKS and re.match(r"\[[\s\w.,]*\]$", str(record[name]))), "")
    if name and isinstance(turns := unwrapped(record.get("messages", record.get("conversations")), "messages"), list):
        switches = [as_boolean(entry) for entry in str(record[name])[1:-1].split(",")]
        if None not in switches and len(switches) == len(turns):
            return name, tuple(switch == (SWITCHES.get(name) != "off") for switch in switches)
    return "", ()


def _add(turns: Conversation, value: Any, field: str, role: str, *, train: bool = True) -> None:
    """A column that holds turns, or else the text, the parts or the calls of one turn."""
    if isinstance(value, dict | list) and value:
        items = [item if isinstance(item, dict) else {} for item in (value if isinstance(value, list) else [value])]
        if any("role" in item or "from" in item for item in items):
            return turns.add(value, field, train=train)
        if isinstance(value, list) and all("type" in item for item in items):
            return turns.add({"role": role, "content": value}, field, train=train)
        if isinstance(value, list) and all("name" in item and "arguments" in item for item in items):
            return turns.add({"role": role, "tool_calls": value}, field, train=train)
    if not (text := read_text(value, field)).strip():
        raise RowError(f"{field} is blank. Fill it in, or leave the row out.")
    return turns.add([{"role": role, "content": text}], field, train=train)


def _add_question(
    turns: Conversation, written: Any, field: str, record: Json, mapping: dict[str, str], *, has_answer: bool
) -> None:
    """Text with its `history` and its `input`. Beside `prompt`, columns of those names may mean something else."""
    meant = ("history", "input") if field == "instruction" else mapping
    if "history" in record and ("history" in meant or is_history(record["history"])):
        history = unwrapped(record.pop("history") or [], "history")
        for place, entry in enumerate(history if isinstance(history, list) else [None]):
            if isinstance(entry, dict):
                turns.add(history, "history")
                break
            if not isinstance(entry, list) or len(entry) != 2:
                raise RowError("history is not a list of pairs. Write [[instruction, output], ...].")
            _add(turns, entry[0], f"history[{place}][0]", "user")
            _add(turns, entry[1], f"history[{place}][1]", "assistant")
    text = read_text(written, field)
    if "input" in record and ("input" in meant or (has_answer and adds_to(record["input"], text))):
        text = "\n\n".join(filter(str.strip, [text, read_text(record.pop("input"), "input")]))
    _add(turns, text, field, "user")


def is_history(value: Any) -> bool:
    """Whether a column begins as earlier turns do. A game's moves or a list of events do not."""
    with suppress(RowError):
        match unwrapped(value, "history"):
            case [[str(), str() | int() | float()], *_]:
                return True
            case [dict(turn), *_]:
                return "role" in turn or turn.keys() >= {"from", "value"} or turn.keys() <= spellings.ROLES.keys()
    return False


def adds_to(value: Any, prompt: str) -> bool:
    """Whether a column adds to its prompt. Many files keep it beside a prompt that was made from it."""
    if kind_of(value) not in ("text", "a number") or not (text := " ".join(str(value).split())):
        return False
    before, found, after = " ".join(prompt.split()).rpartition(text)
    return not found or any(edge.isalnum() and edge < _UNSPACED for edge in before[-1:] + after[:1])


def _without_prompt(answer: Any, prompt: list[Json]) -> Any:
    """In many preference sets, each answer begins with the prompt again."""
    repeats = isinstance(answer, list) and len(answer) > len(prompt) and answer[: len(prompt)] == prompt
    return answer[len(prompt) :] if repeats else answer


def _with_system(
    messages: list[Json], trained: list[int], record: Json, default: str | None
) -> tuple[list[Json], list[int]]:
    name, has_turn = first_key(record, _SYSTEMS), messages[0]["role"] == "system"
    if name != "system" and (has_turn or not adds_to(record[name], messages[0]["content"])):
        name = "system"
    own = read_text(record.pop(name, None), name)
    if has_turn:
        if own.strip() and own != messages[0]["content"]:
            raise RowError("system differs from the system turn that the row also has. Keep one of the two.")
    elif system := own if own.strip() else default:
        return [{"role": "system", "content": system}, *messages], [place + 1 for place in trained]
    return messages, trained


def _template_settings(record: Json) -> Json:
    """The columns stay in the row too, for rewards."""
    written = unwrapped(record.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    if not isinstance(written, dict):
        raise RowError(f'chat_template_kwargs is {kind_of(written)}. Write one like {{"enable_thinking": false}}.')
    settings: Json = {}
    for name, value in [*written.items(), *((name, record.get(name)) for name in TEMPLATE_COLUMNS)]:
        if value is None or (value == "" and name in TEMPLATE_COLUMNS):
            continue
        if name == "enable_thinking" and (value := as_boolean(value)) is None:
            raise RowError("enable_thinking is neither true nor false. Write one of the two.")
        if settings.setdefault(name, value) != value:
            raise RowError(f"{name} differs from that in chat_template_kwargs. Keep one of the two.")
    return dict(sorted(settings.items()))


def _missing(column: str, record: Json, mapping: dict[str, str]) -> RowError:
    others = f"its other columns are {listed(record)}" if record else "it has no others"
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
    for better, worse in spellings.PAIRS:
        if better in record and worse in record:
            raise RowError(
                f"{better} and {worse} make a preference pair, which is for method dpo. "
                f"To use the better answer alone, set data.columns to {{completion: {better}}}."
            )
    for name in _MEDIA:
        if record.get(name):
            raise RowError(f"{name} is set, and this method trains on text alone. Leave out the row or the column.")
    if "completions" in record and "labels" in record:
        raise RowError("completions and labels are stepwise supervision, which Sealrun does not train on.")


def _refuse_bad_example(record: Json) -> None:
    """A verdict is on a target. A `label` of 0 may be a class."""
    for name, verdicts in (("label", ("false",)), ("kto_tag", ("false", "0"))):
        if name in record and str(record[name]).strip().lower() in verdicts:
            raise RowError(
                f"{name} is false, so the row is an example of what not to say. Leave such rows out, or train with "
                "method kto."
            )


def _check_calls(messages: list[Json], trained: list[int], toolbox: Toolbox) -> Remarks:
    """Only targets are checked: a wrong call in the context may be there to be corrected."""
    misfit = None
    for place in trained:
        for call in messages[place].get("tool_calls", ()):
            if unknown := toolbox.unknown(call["function"]):
                raise RowError(f"tool_calls of turn {place + 1}: {unknown}")
            misfit = misfit or toolbox.misfit(call["function"])
    return ((_MISFITS, misfit),) if misfit else ()
