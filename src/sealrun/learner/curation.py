"""Checks rows one by one, before they meet the learner's other rows."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from sealrun.data.prompts import prompt_key
from sealrun.data.reading import Refusal, read_rows
from sealrun.data.records import MAX_ROW_CHARACTERS, RowError
from sealrun.data.rows import Row
from sealrun.data.settings import DataSettings, Source
from sealrun.data.shapes import PROMPTS, TARGETS, to_record, to_row
from sealrun.data.tools import Toolbox
from sealrun.learner.settings import Snapshot
from sealrun.plans.methods.table import spec_of
from sealrun.scoring.scorers import load_scorer
from sealrun.storage import Json


@dataclass(frozen=True)
class Arrival:
    place: str
    record: Any
    refusal: str | None = None
    prompt: str | None = None
    """The key of the prompt that the row is scored on."""
    earlier_prompts: list[str] = field(default_factory=list)
    """The keys of the prompts that its earlier turns answer, trained or not: training on it shows those too."""
    split: str | None = None
    """The one that a generator made it for. Any other row goes where the hash of its prompt says."""


@dataclass(frozen=True)
class Delivery:
    """What the generator or the teacher gave."""

    arrivals: list[Arrival]
    source: str
    model: Json | None = None
    tokens: int = 0
    problem: str | None = None
    """Why it gave less than it was asked for."""


class Curator:
    """Rows are stored without the recipe's tools and system prompt, which each round adds from its snapshot."""

    def __init__(self, snapshot: Snapshot, holdout: str = "") -> None:
        self.tools, self.data = snapshot.tools, snapshot.recipe.data
        self.shape = PROMPTS if holdout == "sanity" else spec_of(snapshot.recipe).conversations or TARGETS
        self._shown = DataSettings(system=self.data.system)
        self._method = spec_of(snapshot.recipe) if holdout == "train" else None
        scorer = snapshot.scorer_of(holdout)
        # A user's scorer has no check, and its file may import torch.
        self.scorer = None if scorer in snapshot.code else load_scorer(scorer)

    def read(self, source: Source) -> list[Arrival]:
        settings = DataSettings(columns=self.data.columns, encoding=self.data.encoding)
        return [self._arrival(found) for found in read_rows(source, settings, self.shape)]

    def parse(self, records: Iterable[Any], name: str) -> list[Arrival]:
        arrivals, settings = [], DataSettings(columns=self.data.columns)
        for number, record in enumerate(records, 1):
            place = f"{name}, row {number}"
            try:
                arrivals.append(self._arrival(to_row(record, settings=settings, shape=self.shape, place=place)))
            except RowError as error:
                arrivals.append(self._arrival(Refusal(place, str(error), record)))
        return arrivals

    def stored(self, record: Json) -> Row | str:
        """The row as a round shows it, or what is wrong with it under today's tools, scorer and rules of reading."""
        if len(json.dumps(record)) >= MAX_ROW_CHARACTERS:
            return f"the row has more than {MAX_ROW_CHARACTERS:,} characters as JSON"
        try:
            row = to_row(record, tools=self.tools, settings=self._shown, shape=self.shape if self._method else PROMPTS)
        except RowError as error:
            return str(error)
        return self._problem(row) or (self._method.unfit(row) if self._method else None) or row

    def _arrival(self, found: Row | Refusal) -> Arrival:
        if isinstance(found, Refusal):
            return Arrival(found.place, found.record and ascii(found.record), found.reason)
        if problem := self._problem(found):
            return Arrival(found.place, to_record(found), problem)
        answered = (turn for turn, message in enumerate(found.prompt) if message["role"] == "assistant")
        earlier = [prompt_key(replace(found, trained=(turn,))) for turn in answered]
        return Arrival(found.place, to_record(found, tools=self.tools), None, prompt_key(found), earlier)

    def _problem(self, row: Row) -> str | None:
        if tools := row.tools or self.tools:
            row, toolbox = replace(row, tools=tools), Toolbox(tools)
            for call in (call for turn in row.trained for call in row.messages[turn].get("tool_calls", ())):
                if problem := toolbox.unknown(call["function"]) or toolbox.misfit(call["function"]):
                    return problem
        return self.scorer.check(row) if self.scorer else None
