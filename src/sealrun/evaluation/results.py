"""Per-row results."""

from dataclasses import dataclass, field

from sealrun.data.rows import Row
from sealrun.scoring.scores import reference
from sealrun.storage import Json


@dataclass(frozen=True)
class Measured:
    """What a summary needs of a row. Whatever was not measured keeps its default."""

    place: str
    score: float | None = None
    unparseable: bool = False
    finished: bool | None = None
    loss: float | None = None
    """Per target token."""
    target_tokens: int = 0


@dataclass(frozen=True)
class RowResult(Measured):
    completion: str | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0
    dropped: bool = False
    thought: str | None = None
    answer: str | None = None
    tool_calls: list[Json] | None = None
    logged: dict[str, float] = field(default_factory=dict)
    extra: Json = field(default_factory=dict)


def as_asked(row: Row, system: str | None) -> Json:
    """A row's prompt and reference. The prompt is its messages, unless it is one text under the usual system prompt."""
    turns = row.prompt[1:] if row.prompt[0] == {"role": "system", "content": system} else row.prompt
    prompt = turns[0]["content"] if row.as_text and len(turns) == 1 else row.prompt
    return {"place": row.place, "prompt": prompt, "reference": reference(row)}
