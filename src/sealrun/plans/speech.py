"""The recipe's `speech` section."""

import re
from typing import Literal, Self

from pydantic import Field, model_validator

from sealrun.settings import Count, ModelName, Section, Text

MOSS = "OpenMOSS-Team/MOSS-Audio-Tokenizer-v2"
PromptField = Literal["instruction", "language", "reference", "length", "timing"]


class CodecSettings(Section):
    name: ModelName = "kyutai/mimi"
    revision: Text | None = None
    codebooks: Count = 12
    allow_download: bool = False
    trust_remote_code: bool = False

    @model_validator(mode="after")
    def _remote_code_is_chosen_and_pinned(self) -> Self:
        if self.name == MOSS and not (self.trust_remote_code and re.fullmatch("[0-9a-f]{40}", self.revision or "")):
            raise ValueError(
                f"{MOSS} runs Python code from its repository. Read that code, then set trust_remote_code to true "
                "and revision to the 40-character commit that you read."
            )
        if self.trust_remote_code and self.name != MOSS:
            raise ValueError(f"trust_remote_code is only for {MOSS}. Remove it.")
        return self


class TalkerSettings(Section):
    """The sizes that are left out follow from the backbone's width."""

    hidden_size: Count | None = None
    intermediate_size: Count | None = None
    num_hidden_layers: Count = 1
    num_attention_heads: Count | None = None


class SpeechSettings(Section):
    codec: CodecSettings = Field(default_factory=CodecSettings)
    talker: TalkerSettings = Field(default_factory=TalkerSettings)
    prompt: list[PromptField] = Field(default_factory=list)

    @property
    def fields(self) -> list[PromptField]:
        """What the prompt holds besides the text. Timing marks bring a length with them."""
        return sorted({field for field in self.prompt if field != "length" or "timing" not in self.prompt})
