"""A corpus as one long row of tokens, made once and read in windows."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from sealrun.data.dataset import Dataset
from sealrun.data.manifest import Manifest
from sealrun.data.mixture import locate_in, spans_of
from sealrun.data.text import Passage, Piece, pieces
from sealrun.errors import InputError
from sealrun.plans.methods.pretrain import joined
from sealrun.runs.interfaces import Team
from sealrun.storage import Json, hash_value
from sealrun.tokens.checked import CheckedFile, writing
from sealrun.tokens.rendering import tokenizer_rules
from sealrun.tokens.sequences import Sequence
from sealrun.tokens.sharing import ALONE, built_together
from sealrun.tokens.usage import Usage

Encoded = list[tuple[list[int], bool]]


class TokenStream:
    """Each document between `start` and EOS. Neighbouring windows share a token, so each is a target exactly once."""

    def __init__(
        self, rows: Dataset[Passage], tokenizer: Any, length: int, start: Iterable[int] = (), team: Team = ALONE
    ) -> None:
        start, manifest = list(start), rows.sealed
        rules = stream_key(tokenizer, start)
        key = hash_value(["stream", rows.sha256, tokenizer_rules(tokenizer), tokenizer.eos_token_id, start])
        self.notes = manifest.notes_if_stale(rules) if manifest else []
        self._read: Callable[[int, int], bytes]
        if manifest and (facts := manifest.measured(rules)):
            opening = bytes.fromhex(facts["opening"])
            self._read, self._type = partial(_of_manifest, manifest, opening), np.dtype(facts["type"])
            self.sha256, self.tokens = key, int(facts["tokens"]) + bool(opening) - 1
        else:
            jobs, write = partial(pieces, rows), partial(_write, key, tokenizer, start)
            folder, index, mend = built_together(team, "tokens", key, jobs, partial(encode, tokenizer), write)
            file, facts = CheckedFile(folder / "tokens", key, lambda: mend() / "tokens"), index["facts"]
            self._read, self._type = file.read, np.dtype(facts["type"])
            self.sha256, self.tokens = index["sha256"], file.size // self._type.itemsize - 1
        self.length, self.usage = length, Usage.from_json(facts)

    def __len__(self) -> int:
        """The count of whole windows."""
        return self.tokens // self.length

    @property
    def with_tail(self) -> range:
        """The numbers of the whole windows, and of a short one behind them if there is one."""
        return range(math.ceil(self.tokens / self.length))

    def windows(self, numbers: Iterable[int]) -> list[Sequence]:
        """A window's inputs are all but its last token, and its targets all but its first."""
        width = self._type.itemsize
        stored = (self._read(n * self.length * width, ((n + 1) * self.length + 1) * width) for n in numbers)
        parts = (np.frombuffer(data, self._type).tolist() for data in stored)
        return [Sequence(ids, list(range(1, len(ids)))) for ids in parts]


class MixedStream:
    """The windows of a stage, numbered source after source. No window holds text of two sources."""

    def __init__(self, streams: list[TokenStream]) -> None:
        self.streams, self.length = streams, streams[0].length
        self.sizes = [len(stream) for stream in streams]
        self.tokens = sum(stream.tokens for stream in streams)
        self.usage = Usage.of_all(stream.usage for stream in streams)
        hashes = [stream.sha256 for stream in streams]
        self.sha256 = hash_value(hashes) if hashes[1:] else hashes[0]
        self._spans = spans_of(self.sizes)

    def __len__(self) -> int:
        return self._spans[-1].stop

    def locate(self, number: int) -> tuple[int, int]:
        """A window's source, and its number there."""
        return locate_in(self._spans, number)

    def windows(self, numbers: Iterable[int]) -> list[Sequence]:
        return [self.streams[source].windows([own])[0] for source, own in map(self.locate, numbers)]


def stream_key(tokenizer: Any, start: list[int]) -> str:
    """Of all that decides the tokens of a text."""
    if tokenizer.eos_token_id is None:
        raise InputError(
            "model: the tokenizer has no EOS token to join documents with. Set eos_token in tokenizer_config.json."
        )
    return hash_value(["stream", tokenizer_rules(tokenizer), tokenizer.eos_token_id, start])


def _of_manifest(manifest: Manifest, opening: bytes, start: int, stop: int) -> bytes:
    return opening[start:stop] + manifest.read("tokens", max(start - len(opening), 0), stop - len(opening))


def encode(tokenizer: Any, batch: list[Piece]) -> Encoded:
    options = {"add_special_tokens": False, "split_special_tokens": False, "return_attention_mask": False}
    encoded = tokenizer([piece.text for piece in batch], verbose=False, **options)["input_ids"]
    return [(ids, piece.ends_document) for ids, piece in zip(encoded, batch, strict=True)]


def stored(tokenizer: Any, start: list[int], batches: Iterable[Encoded], facts: Json) -> Iterator[bytes]:
    """The parts of a stream. At the end `facts` has the type of its numbers, and the usage of added tokens."""
    kind = "<u2" if max(tokenizer.get_vocab().values()) < 2**16 else "<u4"
    used: set[int] = set()
    for ids in joined(chain.from_iterable(batches), start, tokenizer.eos_token_id):
        used.update(ids)
        yield np.array(ids, kind).tobytes()
    facts.update(type=kind, **Usage(used, used).to_json(tokenizer.added_tokens_decoder))


def _write(key: str, tokenizer: Any, start: list[int], folder: Path, batches: Iterable[Encoded]) -> Json:
    facts: Json = {}
    with writing(folder / "tokens", key) as file:
        for part in stored(tokenizer, start, batches, facts):
            file.write(part)
    return facts
