"""Pretraining. Its rows are documents, but what an update shows are windows of their tokens."""

import math
from fractions import Fraction
from pathlib import Path

from sealrun.data.dataset import Dataset, open_dataset
from sealrun.data.overlap import shared_keys
from sealrun.data.settings import Source
from sealrun.data.text import TEXT, Passage, pieces
from sealrun.errors import InputError
from sealrun.plans.cache import cached
from sealrun.plans.methods.base import Method
from sealrun.plans.pins import ModelPin, Pin
from sealrun.plans.plan import Details
from sealrun.plans.recipe import Stage
from sealrun.storage import Json, read_json


class Pretrain(Method):
    objective = "sealrun.training.objectives.pretrain:Pretrain"
    inspector = "sealrun.operations.inspection:inspect_corpus"
    keys = frozenset({"training.max_tokens", "decentralized", "data.plain_text"})
    shardable = True
    plain_text = True

    @property
    def models(self) -> int:
        return self.recipe.decentralized.num_models if self.recipe.decentralized else 1

    def check(self, global_batch_size: int) -> None:
        recipe = self.recipe
        if recipe.decentralized and recipe.slurm:
            recipe.decentralized.models_per_rank(recipe.slurm.workers)
        if recipe.decentralized and recipe.runtime.gradient_dtype != "float32":
            raise InputError("runtime.gradient_dtype has no use with decentralized, which sends weights. Remove it.")
        if global_batch_size % self.models:
            raise InputError(
                f"decentralized.num_models is {self.models}, which does not divide the global batch of "
                f"{global_batch_size}.\nSet training.global_batch_size to a multiple of {self.models}."
            )

    def open(self, source: Source) -> Dataset[Passage]:
        return open_dataset(source, self.recipe.data, TEXT)

    def presentations(self, stage: Stage, rows: Dataset[Passage], rows_per_update: int, model: ModelPin) -> int:
        """The least of the limits that are given, rounded down so that every model gets as many windows."""
        length, budget = self._window(model), self.recipe.training.max_tokens
        limits = [stage.max_steps * rows_per_update] if stage.max_steps else []
        if budget:
            limits.append(budget // length)
        if stage.epochs or not limits:
            windows = _count_tokens(rows, model.tokenizer) // length
            limits.append(math.ceil(Fraction(str(stage.epochs or 1)) * windows))
        if min(limits) < self.models:
            raise InputError(
                f"{stage.name} is too short: an update needs at least {self.models * length:,} tokens.\n"
                "Raise training.max_tokens or the epochs, add text, or lower training.max_length."
            )
        return min(limits) // self.models * self.models

    def details(self, model: ModelPin) -> Details:
        return Details(tokens_per_row=self._window(model))

    def notes(self, stage: Stage, rows: Dataset[Passage], presentations: int) -> list[str]:
        return []  # how many epochs it is shows only when `train` or `inspect` has the tokens

    def shared_prompts(self, rows: Dataset[Passage], evaluation: Dataset[Passage]) -> tuple[int, list[str]]:
        pairs = [pair for pair in shared_keys(rows, evaluation) if evaluation[pair[0]].text.strip()]
        return len(pairs), [f"{evaluation[held].place} and {rows[trained].place}" for held, trained in pairs[:5]]

    def _window(self, model: ModelPin) -> int:
        if self.recipe.training.max_length:
            return self.recipe.training.max_length
        config = model.config or {}
        if model.weights:
            with model.weights.opened(["config.json"]) as folder:
                config = read_json(folder / "config.json")
        context = config.get("max_position_embeddings") or config.get("n_positions")
        if not isinstance(context, int) or context < 2:
            raise InputError("The model's configuration gives no context length. Set training.max_length.")
        return context


def _count_tokens(rows: Dataset[Passage], pin: Pin) -> int:
    """With the tokenizers library alone, since planning does not import transformers."""
    from tokenizers import Tokenizer

    def count(_: Path) -> Json:
        with pin.opened(["tokenizer.json"]) as folder:
            try:
                tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
            except Exception as error:  # the library raises the base class
                raise InputError(
                    f"To plan epochs, tokens are counted with the tokenizer.json of {pin.name}, which does not load "
                    f"({error}).\nGive the length as max_steps or training.max_tokens instead."
                ) from error
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokens = 0
        for batch in pieces(rows):
            encoded = tokenizer.encode_batch_fast([piece.text for piece in batch], add_special_tokens=False)
            tokens += sum(map(len, encoded)) + sum(piece.ends_document for piece in batch)
        return {"tokens": tokens}

    _, index = cached("token-counts", [rows.sha256, pin.identity], count)
    return int(index["facts"]["tokens"])
