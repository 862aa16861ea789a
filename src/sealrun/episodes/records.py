"""An episode as it is played, and as a log holds it."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Literal, get_args

from sealrun.data.rows import Row
from sealrun.scoring.replies import Reply
from sealrun.scoring.scores import Score
from sealrun.storage import Json

Failure = Literal["raised", "timed_out", "too_long", "unknown_tool", "bad_arguments", "malformed"]
_LONGEST_ERROR = 300


@dataclass
class Call:
    name: str
    arguments: Json
    result: str | None = None
    """As the model is shown it. None for a call that came after the last round."""
    failure: Failure | None = None

    def fail(self, failure: Failure, message: str) -> "Call":
        self.failure, self.result = failure, json.dumps({"error": message[:_LONGEST_ERROR]}, ensure_ascii=False)
        return self


@dataclass
class Turn:
    text: str
    tokens: int
    calls: list[Call]
    result_tokens: int = 0
    """Those that follow it and were not sampled: the results, and the opening of the next turn."""


@dataclass
class Episode:
    row: Row
    key: tuple[int, ...]
    """Tells it from the others that its update or evaluation logs."""
    seed: int
    """For the tools and the environment."""
    draws: int = 0
    """The seed of the sampling."""
    observation: str | None = None
    prompt: list[int] = field(default_factory=list)
    room: int = 0
    ids: list[int] = field(default_factory=list)
    """All that follows the prompt."""
    turns: list[Turn] = field(default_factory=list)
    messages: list[Json] = field(default_factory=list)
    reply: Reply = field(init=False)
    """Its last turn."""
    ended: Literal["answer", "turn_limit", "token_limit"] | None = None
    scores: list[Score] = field(default_factory=list)
    strayed: bool = False
    """Its environment had to be rebuilt, and came out otherwise. So it is not trained on."""

    def record(self, *, scores: bool) -> Json:
        """With `scores` where they rest on an environment, since a replay has none."""
        record: Json = {"seed": self.seed, "observation": self.observation, "ended": self.ended}
        record |= {"turns": list(map(asdict, self.turns))} | ({"strayed": True} if self.strayed else {})
        return record | {"scores": list(map(asdict, self.scores))} if scores else record


def sampled_places(record: Json) -> list[int]:
    """Which of an episode's ids the model chose."""
    places: list[int] = []
    start = 0
    for turn in record["turns"]:
        places += range(start, start + turn["tokens"])
        start += turn["tokens"] + turn["result_tokens"]
    return places


def answered_calls(records: Iterable[Json]) -> Iterator[Json]:
    return (call for each in records for turn in each["turns"] for call in turn["calls"] if call["result"] is not None)


def tool_metrics(records: list[Json]) -> dict[str, float]:
    """The first two are as TRL defines them. Each kind of failure is a count."""
    if not records:
        return {}
    failures = Counter(call["failure"] for call in answered_calls(records))
    calls = failures.total()
    return {
        "tools/call_frequency": calls / len(records),
        "tools/failure_frequency": (calls - failures[None]) / max(calls, 1),
        "tools/turn_limit_share": fmean(record["ended"] == "turn_limit" for record in records),
        **({"tools/strayed_share": strayed} if (strayed := fmean("strayed" in record for record in records)) else {}),
    } | {f"tool_failures/{kind}": failures[kind] for kind in get_args(Failure)}
