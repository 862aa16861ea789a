"""The tokens of a pretraining plan, for `train` and `inspect`. No weights are loaded."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from sealrun.data.dataset import Dataset
from sealrun.data.order import Order
from sealrun.data.text import Passage
from sealrun.errors import InputError
from sealrun.plans.inputs import Inputs
from sealrun.plans.pins import stated_stop_ids
from sealrun.plans.plan import Plan
from sealrun.runs.interfaces import Team
from sealrun.storage import Json, hash_value
from sealrun.tokens.alphabet import Alphabet
from sealrun.tokens.rendering import load_tokenizer, tokenizer_rules
from sealrun.tokens.sharing import ALONE, built_together, refuse_rows, slices
from sealrun.tokens.stream import MixedStream, TokenStream, stream_key
from sealrun.tokens.usage import Usage


class Corpus:
    def __init__(self, plan: Plan, inputs: Inputs, *, screens: bool = True, team: Team = ALONE) -> None:
        """Without `screens`, text that the tokenizer cannot write is not refused."""
        self.plan, self.tokenizer = plan, load_tokenizer(plan.model)
        length = plan.details.tokens_per_row
        assert length is not None
        start = self.tokenizer.convert_tokens_to_ids(plan.details.document_start or [])
        for rows in (part for whole in inputs.all for part in whole.parts if screens):
            if not (rows.sealed and rows.sealed.measured(stream_key(self.tokenizer, start))):
                require_writable(rows, self.tokenizer, team)
        stream_of = partial(TokenStream, tokenizer=self.tokenizer, length=length, start=start, team=team)
        self.stages = [MixedStream([stream_of(part) for part in rows.parts]) for rows in inputs.stages]
        self.held_out = None if inputs.evaluation is None else stream_of(inputs.evaluation)
        self.sample = None
        """Of the held-out rows that are measured along the way, unless those are all blank."""
        if inputs.evaluation is not None and inputs.sample:
            self.sample = sample if (sample := stream_of(inputs.evaluation.select(inputs.sample))).tokens else None
        self.usages = [stream.usage for stream in self.stages]
        self.usages += [] if self.held_out is None else [Usage(self.held_out.usage.read, set())]
        for stage, mixed in zip(plan.stages, self.stages, strict=True):
            for name, stream in zip(stage.source_names, mixed.streams, strict=True):
                if not len(stream):
                    raise InputError(
                        f"The text of {name} has {stream.tokens:,} tokens, and one window takes {length:,}.\n"
                        "Add text, or lower training.max_length."
                    )
        self.orders = [
            Order(rows, plan.order_seed, number, self.stages[number].sizes) for number, rows in enumerate(inputs.stages)
        ]
        if self.held_out is not None and not self.held_out.tokens:
            raise InputError("The held-out rows are all blank. Add text to them, or hold out more.")

    @property
    def stop_ids(self) -> list[int]:
        return corpus_stop_ids(self.plan, self.tokenizer)

    def describe(self) -> list[Json]:
        """Of each stage: its tokens, their hash, and how many times the run goes through them."""
        return [
            {
                "stage": stage.name,
                "tokens": stream.tokens,
                "sha256": stream.sha256,
                "epochs": stage.presentations / len(stream),
            }
            for stage, stream in zip(self.plan.stages, self.stages, strict=True)
        ]

    @property
    def notes(self) -> list[str]:
        return [note for mixed in self.stages for stream in mixed.streams for note in stream.notes] + [
            f"{part['stage']} has {part['tokens']:,} tokens, and the run makes {part['epochs']:.3g} epochs of them."
            for part in self.describe()
        ]


def corpus_stop_ids(plan: Plan, tokenizer: Any) -> list[int]:
    """Existing weights go on stopping where they did, as at the end of a turn."""
    stated = stated_stop_ids(plan.model) if plan.model.weights else []
    own = [token for token in stated if token in tokenizer.added_tokens_decoder]
    return list(dict.fromkeys([*own, tokenizer.eos_token_id]))


def require_writable(rows: Dataset[Passage], tokenizer: Any, team: Team = ALONE) -> None:
    alphabet = Alphabet(tokenizer)

    def check(numbers: range) -> list[tuple[str, str]]:
        texts = (row for row in map(rows.__getitem__, numbers) if row.text.strip())
        return [(row.place, f"the text holds {lost}") for row in texts if (lost := alphabet.problem(row.text))]

    def refuse(_: Path, found: Iterable[list[tuple[str, str]]]) -> Json:
        refuse_rows(problem for part in found for problem in part)
        return {}

    key = hash_value([rows.sha256, tokenizer_rules(tokenizer)])
    built_together(team, "writable", key, partial(slices, len(rows), team), check, refuse)
