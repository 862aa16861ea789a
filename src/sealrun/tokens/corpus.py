"""The tokens of a pretraining plan, for `train` and `inspect`. No weights are loaded."""

from sealrun.errors import InputError
from sealrun.plans.inputs import Inputs
from sealrun.plans.plan import Plan
from sealrun.storage import Json
from sealrun.tokens.rendering import load_tokenizer
from sealrun.tokens.stream import TokenStream


class Corpus:
    def __init__(self, plan: Plan, inputs: Inputs) -> None:
        self.plan, self.tokenizer = plan, load_tokenizer(plan.model)
        length = plan.details.tokens_per_row
        assert length is not None
        self.stages = [TokenStream(rows, self.tokenizer, length) for rows in inputs.stages]
        self.held_out = None if inputs.evaluation is None else TokenStream(inputs.evaluation, self.tokenizer, length)
        for stage, stream in zip(plan.stages, self.stages, strict=True):
            if not len(stream):
                raise InputError(
                    f"The text of {stage.name} has {stream.tokens:,} tokens, and one window takes {length:,}.\n"
                    "Add text, or lower training.max_length."
                )
        if self.held_out is not None and not self.held_out.tokens:
            raise InputError("The held-out rows are all blank. Add text to them, or hold out more.")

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
        return [
            f"{part['stage']} has {part['tokens']:,} tokens, and the run makes {part['epochs']:.3g} epochs of them."
            for part in self.describe()
        ]
