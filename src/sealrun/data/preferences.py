"""The shapes of rows that judge answers: a pair of a chosen and a rejected one, or one answer with a verdict."""

import re
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from itertools import islice, takewhile
from typing import Any

from sealrun.data.columns import column_mapping, listed, renamed
from sealrun.data.prompts import prompt_keys, short_hash
from sealrun.data.readers import read_records
from sealrun.data.reading import Context, Parsed
from sealrun.data.records import RowError, parse_json, quoted, unwrapped
from sealrun.data.rows import Row
from sealrun.data.settings import DataSettings, Source
from sealrun.data.shapes import LEADING_COLUMNS, Chat
from sealrun.data.sources import find_files
from sealrun.data.spellings import PAIRS, ROLES, TEXT_KEYS, VERDICTS, as_boolean, first_key
from sealrun.errors import InputError
from sealrun.storage import Json

_WHOLE = ("messages", "conversations")
_ANSWERS = ("completion", "output", *_WHOLE)
_TURNS_AS_TEXT = re.compile(r'(?s)\s*(\[\s*)?\{(?=.*"(role|from)"\s*:)(?=.*"(content|value|tool_calls)"\s*:).*[\]}]\s*')
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")
"""Anthropic's transcripts, which many sets of pairs copy."""
_RECORDS_TO_RECOGNISE = 10_000


class Preferences(Chat):
    """Each answer is read as a conversation of its own, so it may be written in any way that one can."""

    columns = (*Chat.columns, "chosen", "rejected", "label")
    has_verdicts = True

    def __init__(self, name: str, *, takes_single: bool) -> None:
        super().__init__(name, needs_target=True)
        self.takes_single, self.keyed_by = takes_single, "judged answer" if takes_single else "pair"

    def parse(self, record: Json, context: Context) -> Parsed:
        if names := next((pair for pair in PAIRS if record.keys() >= set(pair)), None):
            sides = self._pair(record, names, context)
            verdicts = [True, False]
        elif self.takes_single and (name := first_key(record, VERDICTS)) in record:
            if (good := as_boolean(written := record.pop(name))) is None:
                raise RowError(f"{name} is {quoted(written)}. Write true for a good answer, and false for a bad one.")
            sides, verdicts = [self._single(record, context, good)], [good]
        else:
            raise _other_kind(record, takes_single=self.takes_single)
        messages, trained, tools = sides[0].value[:3]
        # One prompt may well have several pairs, so a repeat is the same answers too.
        key = short_hash(ascii([sides[0].key, verdicts, [side.value[:2] for side in sides]]).encode())
        return Parsed(
            [[good, side.value] for good, side in zip(verdicts, sides, strict=True)],
            key,
            prompt_keys(messages[: trained[0]], tools)[1],
            uses_tools=any(side.uses_tools for side in sides),
            remarks=tuple({heading: detail for side in sides for heading, detail in side.remarks}.items()),
            no_floats=all(side.no_floats for side in sides),
        )

    def build(self, value: Any, aside: Any, place: str, context: Context) -> Row:
        first, *other = [replace(Chat.build(self, side, aside, place, context), good=good) for good, side in value]
        return replace(first, rejected=other[0]) if other else first

    def _single(self, record: Json, context: Context, good: bool) -> Parsed:
        """The verdict on a whole conversation is on what follows its last question."""
        target = first_key(record, ("completion", "output"))
        if target in record:
            answer = _as_turns(record.pop(target))
            if not _is_whole(answer):
                return self._side(_with_prompt(record), target, answer, context, good)
            record = _without_prompt(record) | {"messages": answer}
        parsed = self.conversation(record, context, good=good)
        messages, trained = parsed.value[:2]
        asked = max((place for place in range(trained[-1]) if messages[place]["role"] == "user"), default=0)
        trained[:] = [place for place in trained if place > asked]
        return parsed

    def _pair(self, record: Json, names: tuple[str, str], context: Context) -> list[Parsed]:
        answers = [_as_turns(record.pop(name)) for name in names]
        record = {f"extra_{name}" if name in VERDICTS else name: value for name, value in record.items()}
        rest = _with_prompt(record)
        if rest.keys().isdisjoint(LEADING_COLUMNS) and all(isinstance(answer, str) for answer in answers):
            rest, answers = _find_prompt(rest, answers)
        stated = rest.get("prompt") if all(map(_is_whole, answers)) else None
        sides = [self._side(rest, names[side], answers[side], context, good=not side) for side in (0, 1)]
        (first, own), (second, other) = (side.value[:2] for side in sides)
        if (shared := _shared(first, second)) == len(first) == len(second):
            raise RowError(f"{names[0]} and {names[1]} are the same answer. Change one, or leave the row out.")
        starts = set(own) & set(other)
        if any(map(_is_whole, answers)):
            # The answers begin where the two part, or where one of them makes its last turn.
            ends = shared in (len(first), len(second))
            starts &= {max((place for place in starts if place < shared), default=0) if ends else shared}
        if not starts or (start := min(starts)) > shared:
            raise RowError(
                f"{names[0]} and {names[1]} have different prompts: they part at turn {shared + 1}, which is not an "
                "answer in both. Give both the same prompt, or leave the row out."
            )
        if isinstance(stated, list) and "prompt" in record and answers[0][: len(stated)] != stated:
            raise RowError(f"{names[0]} is a whole conversation, and does not begin with prompt. Correct one of them.")
        for trained in (own, other):
            trained[:] = [place for place in trained if place >= start]
        return sides

    def _side(self, rest: Json, name: str, answer: Any, context: Context, good: bool) -> Parsed:
        ours = "messages" if _is_whole(answer) else "completion"
        record = (_without_prompt(rest) if _is_whole(answer) else rest) | {ours: answer}
        try:
            parsed = self.conversation(record, context, good=good)
        except RowError as error:
            raise RowError(re.sub(rf"^{ours}\b", name, str(error))) from None
        if "history" in rest and ours == "completion":  # SFT trains the answers in it too
            start = self.conversation(rest | {ours: "?"}, context).value[1][-1]
            parsed.value[1] = [place for place in parsed.value[1] if place >= start]
        return parsed


PAIRED = Preferences("pairs", takes_single=False)
JUDGED = Preferences("verdicts", takes_single=True)


def shape_in(source: Source, settings: DataSettings, *, expected: bool = False) -> Preferences | None:
    """What a file's first rows are. Labels that are all true, or may be classes, are verdicts only if `expected`."""
    for columns, mapping in _first_rows(source, settings):
        if any(columns.keys() >= set(pair) for pair in PAIRS):
            return PAIRED
        if (name := first_key(columns, VERDICTS)) not in columns or as_boolean(columns[name]) is None:
            return None
        is_verdict = name == "kto_tag" or name in mapping or str(columns[name]).strip().lower() == "false"
        if expected or (is_verdict and not as_boolean(columns[name])):
            return None if columns.keys().isdisjoint(_ANSWERS) else JUDGED
    return None


def may_have_verdicts(source: Source, settings: DataSettings) -> bool:
    """Whether its labels are 0 and 1, and its answers are more than the names of two classes."""
    labels, answers = set[bool | None](), set[int]()
    for columns, _ in _first_rows(source, settings):
        labels.add(as_boolean(columns.get("label")))
        answers.add(hash(repr(columns.get(first_key(columns, _ANSWERS)))))
        if None in labels:
            break
    return labels == {True, False} and len(answers) > 2


def _first_rows(source: Source, settings: DataSettings) -> Iterator[tuple[Json, dict[str, str]]]:
    """Under our column names, each with the mapping that gave those."""
    file = find_files(source)[0][0]
    # Whatever is wrong with the file or the settings, opening the rows will say it better.
    with suppress(InputError, RowError, LookupError), closing(read_records(file, settings.encoding)) as records:
        mapping = column_mapping(settings.columns, JUDGED.columns)
        for _, record in islice(records, _RECORDS_TO_RECOGNISE):
            yield renamed(record, mapping)[0] if isinstance(record, dict) else {}, mapping


def _other_kind(record: Json, *, takes_single: bool) -> RowError:
    for pair in PAIRS:
        for has, lacks in (pair, pair[::-1]):
            if has in record:
                return RowError(f"the row has {has} and no {lacks}. Fill it in, or leave the row out.")
    wanted, example = "chosen and rejected", "{chosen: better, rejected: worse}"
    if takes_single:
        wanted, example = "label (true or false), and no chosen and rejected", "{label: is_good}"
    method = "sft" if record.keys().isdisjoint(VERDICTS) else "kto"
    return RowError(
        f"the row has no {wanted}; its columns are {listed(record)}. Name its own in data.columns, as in {example}. "
        f"Rows with one answer{' and a label' if method == 'kto' else ''} are for method {method}."
    )


def _as_turns(answer: Any) -> Any:
    """A table's cell holds turns as JSON."""
    is_json = isinstance(answer, str) and _TURNS_AS_TEXT.fullmatch(answer)
    return parse_json(answer, "an answer") if is_json else answer


def _is_whole(answer: Any) -> bool:
    return isinstance(answer, list) and bool(answer) and _role(answer[0]) in ("system", "user")


def _role(turn: Any) -> str | None:
    return ROLES.get(str(turn.get("role") or turn.get("from")).strip().lower()) if isinstance(turn, dict) else None


def _with_prompt(record: Json) -> Json:
    """All earlier turns become the prompt, so that none is trained. Beside a prompt, `messages` may hold them."""
    rest = {name: value for name, value in record.items() if name not in _WHOLE}
    if isinstance(asked := rest.get("prompt"), str) and (turns := _up_to(asked, record.get(first_key(record, _WHOLE)))):
        return rest | {"prompt": turns}
    if "prompt" in rest or "instruction" in rest:
        return rest | ({"prompt": _as_turns(rest["prompt"])} if "prompt" in rest else {})
    if (name := first_key(record, _WHOLE)) in record:
        return rest | {"prompt": unwrapped(record[name], name)}
    if isinstance(request := rest.get("input"), dict) and "messages" in request:  # OpenAI's
        rest |= {"input": request["messages"]} | ({"tools": request["tools"]} if request.get("tools") else {})
    if (name := first_key(rest, ("question", "input"))) in rest:  # Axolotl's
        rest["prompt"] = rest.pop(name)
    return rest


def _up_to(asked: str, written: Any) -> list[Any]:
    """The turns through the user's last, if that is `asked` and others precede it."""
    turns = _as_turns(written)
    for place in reversed(range(1, len(turns) if isinstance(turns, list) else 0)):
        if _role(turns[place]) == "user":
            return turns[: place + 1] if turns[place].get(first_key(turns[place], TEXT_KEYS)) == asked else []
    return []


def _without_prompt(record: Json) -> Json:
    return {name: value for name, value in record.items() if name not in LEADING_COLUMNS}


def _find_prompt(rest: Json, texts: list[str]) -> tuple[Json, list[Any]]:
    """Of two whole texts: their turns if they are transcripts, and otherwise the words that both begin with."""
    if all(map(_SPEAKER.match, texts)):
        pieces = [_SPEAKER.split(text)[1:] for text in texts]
        return rest, [[{"from": a, "value": b} for a, b in zip(p[::2], p[1::2], strict=True)] for p in pieces]
    shared = texts[0][: _shared(*texts)]
    cut = max(map(shared.rfind, " \n\t"))
    if cut < 1:
        raise RowError(
            "the row has no prompt, and its two answers do not begin with one. Add it, or name its column in "
            "data.columns, as in {prompt: query}."
        )
    return rest | {"prompt": shared[:cut]}, [text[cut:] for text in texts]


def _shared(first: Iterable[Any], second: Iterable[Any]) -> int:
    """How many turns or letters the two begin with alike."""
    return sum(1 for _ in takewhile(lambda turns: turns[0] == turns[1], zip(first, second, strict=False)))
