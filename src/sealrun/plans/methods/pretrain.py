"""Pretraining. Its rows are documents, but what an update shows are windows of their tokens."""

import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

from sealrun.data.dataset import Dataset, open_source
from sealrun.data.overlap import shared_keys
from sealrun.data.settings import Source
from sealrun.data.text import TEXT, Passage, Piece, pieces
from sealrun.errors import InputError
from sealrun.plans.cache import cached
from sealrun.plans.context import scaled_context
from sealrun.plans.methods.base import Method
from sealrun.plans.pins import TOKENIZER_FILES, ModelPin, Pin
from sealrun.plans.plan import Details
from sealrun.plans.recipe import Stage
from sealrun.storage import Json, hash_value, read_json


class Pretrain(Method):
    objective = "sealrun.training.objectives.pretrain:Pretrain"
    inspector = "sealrun.operations.inspection:inspect_corpus"
    measurer = "sealrun.tokens.measuring:Documents"
    keys = frozenset({"training.max_tokens", "decentralized", "data.plain_text", "training.router_aux_loss_coef"})
    shardable = True

    @property
    def models(self) -> int:
        return self.recipe.decentralized.num_models if self.recipe.decentralized else 1

    def check(self, global_batch_size: int) -> None:
        recipe = self.recipe
        if recipe.decentralized and recipe.slurm:
            for workers in recipe.slurm.worker_counts:
                recipe.decentralized.models_per_rank(workers)
        if recipe.decentralized and recipe.runtime.gradient_dtype != "float32":
            raise InputError("runtime.gradient_dtype has no use with decentralized, which sends weights. Remove it.")
        if global_batch_size % self.models:
            raise InputError(
                f"decentralized.num_models is {self.models}, which does not divide the global batch of "
                f"{global_batch_size}.\nSet training.global_batch_size to a multiple of {self.models}."
            )

    def open(self, source: Source) -> Dataset[Passage]:
        return open_source(source, self.recipe.data, self.for_training(TEXT), self.label)

    def open_evaluation(self, source: Source) -> Dataset[Passage]:
        return open_source(source, self.recipe.data, TEXT.without_switches(), self.label)

    def presentations(self, stage: Stage, rows: Dataset[Passage], rows_per_update: int, model: ModelPin) -> int:
        """The least of the limits that are given, rounded down so that every model gets as many windows."""
        length, budget = self._window(model), self.recipe.training.max_tokens
        limits = [stage.max_steps * rows_per_update] if stage.max_steps else []
        if budget:
            limits.append(budget // length)
        if stage.epochs or not limits:
            windows = sum(self._windows(part, model) for part in rows.parts)
            limits.append(math.ceil(Fraction(str(stage.epochs or 1)) * windows))
        if min(limits) < self.models:
            raise InputError(
                f"{stage.name} is too short: an update needs at least {self.models * length:,} tokens.\n"
                "Raise training.max_tokens or the epochs, add text, or lower training.max_length."
            )
        return min(limits) // self.models * self.models

    def epoch_lengths(self, rows: Dataset[Passage], model: ModelPin) -> list[int] | None:
        with model.tokenizer.opened(TOKENIZER_FILES) as folder:
            if not (folder / "tokenizer.json").exists():
                return None
        lengths = [self._windows(part, model) for part in rows.parts]
        return lengths if all(lengths) else None  # the start refuses a source that fills no window

    def details(self, model: ModelPin) -> Details:
        return Details(tokens_per_row=self._window(model), document_start=self._document_start(model))

    def notes(self, stage: Stage, rows: Dataset[Passage], presentations: int) -> list[str]:
        return []  # how many epochs it is shows only when `train` or `inspect` has the tokens

    def shared_prompts(self, rows: Dataset[Passage], evaluation: Dataset[Passage]) -> tuple[int, list[str]]:
        pairs = [pair for pair in shared_keys(rows, evaluation) if evaluation[pair[0]].text.strip()]
        return len(pairs), [f"{evaluation[held].place} and {rows[trained].place}" for held, trained in pairs[:5]]

    def _windows(self, rows: Dataset[Passage], model: ModelPin) -> int:
        return _count_tokens(rows, model.tokenizer, self._document_start(model) or []) // self._window(model)

    def _settled(self, model: ModelPin) -> Details | None:
        """What an existing run of this model took from the model's files."""
        earlier = self.earlier
        same = earlier and earlier.recipe.method == self.recipe.method and earlier.model.identity == model.identity
        return earlier.details if earlier and same else None

    def _document_start(self, model: ModelPin) -> list[str] | None:
        if settled := self._settled(model):
            return settled.document_start
        _, index = cached("document-starts", [model.tokenizer.identity], lambda _: {"start": _start(model.tokenizer)})
        return index["facts"]["start"] or None

    def _window(self, model: ModelPin) -> int:
        if self.recipe.training.max_length:
            return self.recipe.training.max_length
        settled = self._settled(model) if self.earlier and not self.earlier.recipe.training.max_length else None
        if settled and settled.tokens_per_row:
            return settled.tokens_per_row
        config = model.config or {}
        if model.weights:
            with model.weights.opened(["config.json"]) as folder:
                config = read_json(folder / "config.json")
        context = scaled_context(config)
        if context is None or context < 2:
            raise InputError("The model's configuration gives no context length. Set training.max_length.")
        return context


def joined(encoded: Iterable[tuple[list[int], bool]], start: list[int], eos: int) -> Iterator[list[int]]:
    """A corpus's tokens, part by part: each document between `start` and EOS. With no `start`, an EOS comes first.

    It takes the tokens of each piece, and whether that ends its document.
    """
    yield [] if start else [eos]
    begins = True
    for ids, ends in encoded:
        opening = start if begins and ids[: len(start)] != start else []  # a text may spell it out
        yield [*opening, *ids, eos] if ends else opening + ids
        begins = ends


def _read_tokenizer(file: Path) -> Any:
    """With the tokenizers library alone, since planning does not import transformers."""
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_file(str(file))
    except Exception as error:  # the library raises the base class
        raise InputError(f"model: {file} does not load ({error}). Save the tokenizer again.") from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _start(pin: Pin) -> list[str]:
    """What the tokenizer puts before every text. As in transformers, tokenizer.json overrules add_bos_token."""
    with pin.opened(TOKENIZER_FILES) as folder:
        files = [folder / name for name in ("special_tokens_map.json", "tokenizer_config.json")]
        settings = {key: value for file in files if file.exists() for key, value in read_json(file).items()}
        bos, eos = (
            token["content"] if isinstance(token := settings.get(key), dict) else token
            for key in ("bos_token", "eos_token")
        )
        start = [bos] if bos and settings.get("add_bos_token") else []
        if (folder / "tokenizer.json").exists():
            tokenizer = _read_tokenizer(folder / "tokenizer.json")
            text = tokenizer.encode("a")
            leading = takewhile(lambda pair: pair[1], zip(text.ids, text.special_tokens_mask, strict=True))
            start = [tokenizer.id_to_token(token) for token, _ in leading]
    return [] if start == [eos] else start  # every document follows an EOS anyway


def counting_key(pin: Pin, start: list[str]) -> str:
    """Of all that decides how many tokens a text has."""
    return hash_value([pin.files.get("tokenizer.json") or pin.identity, start])


def _count_tokens(rows: Dataset[Passage], pin: Pin, start: list[str]) -> int:
    if rows.sealed and (facts := rows.sealed.summary.measured).get("counted_with") == counting_key(pin, start):
        return max(int(facts["tokens"]) - bool(start), 0)

    def count(_: Path) -> Json:
        with pin.opened(TOKENIZER_FILES) as folder:
            if not (folder / "tokenizer.json").exists():
                raise InputError(
                    f"To plan epochs, tokens are counted with a tokenizer.json, and {pin.name} has none.\n"
                    "Give the length as max_steps or training.max_tokens instead."
                )
            tokenizer = _read_tokenizer(folder / "tokenizer.json")

        def encode(batch: list[Piece]) -> list[tuple[list[int], bool]]:
            texts = tokenizer.encode_batch_fast([piece.text for piece in batch], add_special_tokens=False)
            return [(text.ids, piece.ends_document) for text, piece in zip(texts, batch, strict=True)]

        encoded = chain.from_iterable(map(encode, pieces(rows)))
        parts = joined(encoded, [tokenizer.token_to_id(token) for token in start], 0)
        return {"tokens": max(sum(map(len, parts)) - 1, 0)}

    _, index = cached("token-counts", [rows.sha256, pin.identity, start], count)
    return int(index["facts"]["tokens"])
