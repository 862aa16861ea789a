"""Tokenises a shard for its manifest, once. See `data.manifest_writing.Measure`."""

import math
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from sealrun.data.dataset import FileRows
from sealrun.data.hashtree import TreeWriter
from sealrun.data.rows import Row
from sealrun.data.text import Passage, pieces
from sealrun.errors import InputError
from sealrun.plans.methods.base import Method
from sealrun.plans.methods.pretrain import counting_key
from sealrun.plans.pins import ModelPin
from sealrun.plans.templates import check_settings
from sealrun.scoring.scorers import Scorer, load_scorer
from sealrun.storage import Json
from sealrun.tokens.cache import DOUBTED, collected, convert, manifest_key
from sealrun.tokens.corpus import require_writable
from sealrun.tokens.rendering import load_renderer, load_tokenizer
from sealrun.tokens.replies import ReplyReader
from sealrun.tokens.sharing import ALONE, slices
from sealrun.tokens.stream import encode, stored, stream_key
from sealrun.usercode import UserFunction


class Conversations:
    def __init__(self, method: Method, model: ModelPin, uses_tools: bool) -> None:
        recipe, self.prompts = method.recipe, bool(method.completion_room)
        settings = recipe.chat_template_kwargs.model_dump(exclude_none=True)
        check_settings(settings, [model.tokenizer])
        self.renderer = load_renderer(
            model, template_kwargs=settings, plain_text=recipe.data.plain_text, uses_tools=uses_tools
        )
        self.key, self.reader = manifest_key(self.renderer, self.prompts), ReplyReader(self.renderer)
        self.rewards = [load_scorer(each.name) for each in method.rewards if UserFunction.parse(each.name) is None]

    def __call__(self, rows: FileRows[Row], index: TreeWriter) -> tuple[Json, Sequence[int]]:
        facts: Json = {"key": self.key}
        ends, lengths = array("q", [0]), array("q")

        def tokens() -> Iterator[bytes]:
            parts = map(partial(convert, rows, self.renderer, self.prompts, math.inf), slices(len(rows), ALONE))
            for data, length in collected(parts, facts):
                ends.append(ends[-1] + len(data))
                lengths.append(length)
                yield data

        index.add("tokens", tokens())
        index.add("token_ends", [np.array(ends, "<i8").data])
        scorable = [reward.name for reward in self.rewards if _is_scorable(rows, reward)]
        return facts | {DOUBTED: int(self._doubts(rows)), "scorable": scorable}, lengths

    def _doubts(self, rows: FileRows[Row]) -> bool:
        """Whether a reward would miss the calls that some row expects. A run refuses that row, unless it drops it."""
        try:
            return any(self.reader.problem(row, reward) for reward in self.rewards for row in rows)
        except InputError:
            return True


def _is_scorable(rows: FileRows[Row], reward: Scorer) -> bool:
    with suppress(InputError):
        reward.require_scorable(rows)
        return True
    return False


class Documents:
    def __init__(self, method: Method, model: ModelPin, uses_tools: bool) -> None:
        self.tokenizer, start = load_tokenizer(model), method.details(model).document_start or []
        self.start = self.tokenizer.convert_tokens_to_ids(start)
        self.keys = {
            "key": stream_key(self.tokenizer, self.start),
            "counted_with": counting_key(model.tokenizer, start),
        }

    def __call__(self, rows: FileRows[Passage], index: TreeWriter) -> tuple[Json, Sequence[int]]:
        require_writable(rows, self.tokenizer)
        facts: Json = dict(self.keys)
        parts = stored(self.tokenizer, self.start, map(partial(encode, self.tokenizer), pieces(rows)), facts)
        opening = next(parts)  # it goes before the first shard alone
        size = index.add("tokens", parts)
        return facts | {"opening": opening.hex(), "tokens": size // np.dtype(facts["type"]).itemsize}, ()
