"""Checks the prompts of speech rows against a tokenizer, and counts their positions: for a manifest, or at a start."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from sealrun.data.dataset import FileRows
from sealrun.data.hashtree import TreeWriter
from sealrun.data.speech import Utterance
from sealrun.models.loading import HOST
from sealrun.models.speech.codecs import Coder
from sealrun.models.speech.prompts import Prompter
from sealrun.plans.codecs import FORMAT
from sealrun.plans.methods.speech import Speech
from sealrun.plans.pins import ModelPin
from sealrun.storage import Json, hash_value
from sealrun.tokens.rendering import load_tokenizer, tokenizer_rules
from sealrun.tokens.sharing import refuse_rows


class Measures(NamedTuple):
    lengths: list[int]
    added_tokens: set[int]
    problems: list[tuple[str, str]]


def measures(prompter: Prompter, rows: Iterable[Utterance], *, screens: bool = True) -> Measures:
    found = Measures([], set(), [])
    for row in rows:
        if screens and (problem := prompter.problem(row.prompt)):
            found.problems.append((row.place, problem))
        found.added_tokens.update(tokens := prompter.tokens(row.prompt))
        found.lengths.append(len(tokens) + row.clip.frames)
    found.added_tokens.intersection_update(prompter.tokenizer.added_tokens_decoder)
    return found


def manifest_key(tokenizer: Any) -> str:
    return hash_value(["speech", FORMAT, tokenizer_rules(tokenizer), tokenizer.bos_token_id])


class Utterances:
    """A `data.manifest_writing.Measure`."""

    def __init__(self, method: Speech, model: ModelPin, uses_tools: bool) -> None:
        self.prompter = Prompter(load_tokenizer(model), Coder(method.codec, HOST))
        self.key = manifest_key(self.prompter.tokenizer)

    def __call__(self, rows: FileRows[Utterance], index: TreeWriter) -> tuple[Json, Sequence[int]]:
        found = measures(self.prompter, rows)
        refuse_rows(found.problems)
        return {"key": self.key, "read": sorted(found.added_tokens)}, found.lengths
