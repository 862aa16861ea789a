"""Reads a reply through the template that wrote it, whose form is found by having it write known replies."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

from sealrun.data.problems import check_rows
from sealrun.data.records import quoted
from sealrun.data.rows import Row
from sealrun.data.spellings import THOUGHT_KEYS
from sealrun.errors import InputError
from sealrun.plans.templates import settings_read
from sealrun.scoring.calls import composed
from sealrun.scoring.common_forms import common_calls
from sealrun.scoring.replies import THINK, Form, Marks, Reply
from sealrun.scoring.scores import Scorer
from sealrun.storage import Json
from sealrun.tokens.call_syntax import KNOWN_CALLS, declared_reader, guessed_readers
from sealrun.tokens.layouts import from_last_tag, loose, shared_start, through_first_tag
from sealrun.tokens.rendering import Renderer
from sealrun.tokens.templates import PROBE_TOOL, TemplateRefusal, render

_ASKED, _THOUGHT, _ANSWER = "ZqAsked", "ZqThought", "ZqAnswer"
_UNSHOWN_THOUGHTS = [("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>")]
"""Marks that a model writes, though its template may only mention them, to strip them from earlier turns."""
_VALUES = {"list": [1, "it's", None], "none": None, "object": {"in": {"yes": True}}, "ratio": -0.5, "yes": True}
_TRIALS: list[list[Json]] = [
    [{"name": "look_up", "arguments": {"city": "Oslo", "days": 2}}],
    [{"name": "look_up", "arguments": {}}],
    [{"name": "maps.look-up", "arguments": _VALUES}],
    [{"name": "look_up", "arguments": {"text": 'It\'s "a\\b",\n{so}.'}}],
    [{"name": "look_up", "arguments": {"city": "Oslo"}}, {"name": "wait", "arguments": {"days": 2}}],
]
"""A reader must get the first right. The one that gets most of the others is taken."""
_PROMPT_TAIL = 64


class ReplyReader:
    def __init__(self, renderer: Renderer) -> None:
        self.renderer = renderer
        self._probed = lru_cache(maxsize=64)(lambda settings: _Template(renderer, json.loads(settings)))

    def read(self, row: Row, prompt: list[int], ids: list[int]) -> Reply:
        written, opened = self.renderer.decode(ids), self.renderer.text(prompt[-_PROMPT_TAIL:])
        template = self._template(row)
        return template.form.read(written, row.tools, prompt=opened if template.closes_thoughts else "", ids=ids)

    def message(self, row: Row, reply: Reply) -> Json:
        """A turn of an episode. As in TRL, its content is only what it says before its calls."""
        if not reply.found:
            return reply.message()
        said, opening, _ = reply.unframed.partition(self._template(row).call_opening)
        return reply.message() | {"content": said.rstrip() if opening else ""}

    def require_readable(self, rows: Iterable[Row], scorer: Scorer) -> None:
        """Refuses the rows on which a model that wrote the reference, as its template does, would score 0."""
        check_rows(rows, lambda row: self.problem(row, scorer))

    def problem(self, row: Row, scorer: Scorer) -> str | None:
        """Why the row's calls would not be read. Raises InputError if those of no row would."""
        calls = scorer.expected_calls(row)
        if calls is None or not (row.tools or (row.target and row.target.get("tool_calls"))):
            return None  # a model that is shown no tools writes calls as its prompt asks, not as its template does
        template = self._template(row)
        if not template.reads_calls:
            raise InputError(
                f"{row.place}: the tool calls that the model's chat template writes cannot be read, so none can be "
                "scored.\nUse a scorer of your own, as file.py:function, or another model."
            )
        whole = template.calling(calls) if calls else ""
        # Where a template takes one call a turn, its model can still write several.
        for turn, text in [(calls, whole)] if whole else [([call], template.calling([call])) for call in calls]:
            text = self.renderer.text(self.renderer.tokenizer.encode(text, add_special_tokens=False, verbose=False))
            if not template.form.read(text, row.tools).makes(turn):
                return (
                    f"the model's chat template and tokenizer write the reference's calls as {quoted(text.strip())}, "
                    "which does not read back as the same calls, so a right answer would score 0. Change the row, "
                    "or use a scorer of your own, as file.py:function."
                )
        return None

    def _template(self, row: Row) -> "_Template":
        read = settings_read(self.renderer.tokenizer.chat_template) if row.template_kwargs else ()
        settings = {name: value for name, value in row.template_kwargs.items() if name in read and value is not None}
        template: _Template = self._probed(json.dumps(settings, sort_keys=True))
        return template


class _Template:
    """A chat template, under one row's settings."""

    def __init__(self, renderer: Renderer, settings: Json) -> None:
        self._tokenizer, self._settings = renderer.tokenizer, settings
        self._stops = "|".join(map(re.escape, self._tokenizer.convert_ids_to_tokens(renderer.stop_ids)))
        self._question = [{"role": "user", "content": _ASKED}]
        self._plain, self._with_tools = (self._starts(self._question, tools) for tools in (None, [PROBE_TOOL]))
        self.form = replace(self._framing(), fold=_fold(self._tokenizer), writes=self._answering)
        self.reads_calls = self._choose_call_reader()
        prompt, answer = self._plain
        behind = self.form.read(answer.removeprefix(prompt), prompt=prompt)
        self.closes_thoughts = bool(behind.text) or not answer.startswith(prompt)
        """False if it writes an answer straight behind a <think>, which then opens no thought."""

    def calling(self, calls: Sequence[Json]) -> str:
        """The reply that makes these calls. Empty if the template refuses it."""
        return self._reply(self._rendered(self._question, [PROBE_TOOL], _calling(calls)), self._with_tools)

    @cached_property
    def call_opening(self) -> str:
        """The tag or the character with which it begins a call."""
        found = re.match(r"<[^<>]+>|\[[A-Z_]+\]|.", self.form.read(self.calling(KNOWN_CALLS[:1])).text)
        return found[0] if found else "<tool_call>"

    def _answering(self, text: str) -> str:
        return self._reply(self._rendered(self._question, None, {"content": text}), self._plain)

    def _rendered(self, context: list[Json], tools: list[Json] | None, turn: Json | None) -> str:
        """All that follows the context's last text: with no turn, the end of the prompt."""
        messages = [*context, {"role": "assistant", **turn}] if turn else context
        try:
            text = render(self._tokenizer, messages, tools, prompt=not turn, settings=self._settings)
        except TemplateRefusal:
            return ""
        return text.partition(_ASKED)[2]

    def _starts(self, context: list[Json], tools: list[Json] | None) -> tuple[str, str]:
        """A prompt and an answer. What they and another turn all begin with is no part of the reply."""
        return self._rendered(context, tools, None), self._rendered(context, tools, {"content": _ANSWER})

    def _reply(self, whole: str, starts: tuple[str, str]) -> str:
        return re.split(self._stops, whole[shared_start(whole, *starts) :], maxsplit=1)[0]

    def _framing(self) -> Form:
        source, starts = self._tokenizer.chat_template, self._plain
        thoughts = [THINK, *(Marks(loose(start), loose(end)) for start, end in _UNSHOWN_THOUGHTS if end in source)]
        joints = []
        for key in THOUGHT_KEYS:
            whole = self._rendered(self._question, None, {"content": _ANSWER, key: _THOUGHT})
            if found := re.match(f"(.*){_THOUGHT}(.*){_ANSWER}", self._reply(whole, starts), re.DOTALL):
                start = found[1].strip() or from_last_tag(whole.partition(_THOUGHT)[0])
                end = through_first_tag(found[2])
                thoughts += [Marks(loose(start), loose(end))] if end.strip() else []
                joints.append(found[2].removeprefix(end))
        form = Form(tuple(dict.fromkeys(thoughts)))

        named = {"name": KNOWN_CALLS[1]["name"], "tool_call_id": "call00000"}
        called = [{"role": "user", "content": "Well?"}, {"role": "assistant", **_calling(KNOWN_CALLS[1:])}]
        after_result = self._starts([*called, {"role": "tool", "content": _ASKED, **named}], [PROBE_TOOL])
        answers = [form.read(self._reply(each[1], each)).text for each in (starts, self._with_tools, after_result)]
        before, _, after = zip(
            *(answer.partition(_ANSWER) for answer in [*answers, _ANSWER] if _ANSWER in answer), strict=True
        )
        # A thought may also be followed by a call, and so by the joint without the answer's own opening.
        openings = [*before, *joints, *(joint.strip().removesuffix(before[0].strip()) for joint in joints)]
        return replace(form, opening=_any_of(openings, r"\s*(?:{})"), closing=_any_of(after, r"(?:{})\s*\Z"))

    def _choose_call_reader(self) -> bool:
        one, both = (self.form.read(self.calling(calls)).text for calls in (KNOWN_CALLS[:1], KNOWN_CALLS))
        if "ZqTextA" not in one:
            return True  # it writes no calls, so a model's are in one of the common forms
        declared = [declared_reader(self._tokenizer)] if getattr(self._tokenizer, "response_template", None) else []
        forms = [replace(self.form, own_calls=read) for read in (common_calls, *guessed_readers(one, both), *declared)]
        written = list(map(self.calling, _TRIALS))
        passed = [
            [form.read(text).makes(calls) for text, calls in zip(written, _TRIALS, strict=True)] for form in forms
        ]
        best = max(passed, key=lambda results: (results[0], sum(results)))
        self.form = forms[passed.index(best)]
        return best[0]


def _calling(calls: Sequence[Json]) -> Json:
    # Mistral's templates insist on ids of nine characters.
    made = [{"id": f"call{number:05}", "type": "function", "function": call} for number, call in enumerate(calls)]
    return {"content": "", "tool_calls": made}


def _any_of(framings: Iterable[str], pattern: str) -> re.Pattern[str]:
    longest_first = sorted(set(map(loose, framings)) - {""}, key=lambda each: (-len(each), each))
    return re.compile(pattern.format("|".join(longest_first) or "(?!)"))


def _fold(tokenizer: Any) -> Callable[[str], str]:
    """A model is trained on text as its tokenizer normalises it, and can write no other."""
    normalizer = getattr(getattr(tokenizer, "backend_tokenizer", None), "normalizer", None)
    return (lambda text: composed(normalizer.normalize_str(composed(text)))) if normalizer else composed
