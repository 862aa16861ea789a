"""sealrun.json, in a model that we wrote: the run that made it, and how its prompts were put together."""

from typing import Literal

from pydantic import SerializerFunctionWrapHandler, model_serializer

from sealrun.settings import Section
from sealrun.storage import Json

FORMAT = 2
ORIGIN_FILE = "sealrun.json"


class Ancestor(Section):
    plan_id: str
    weights_sha256: str
    step: int | None = None
    """Of a checkpoint. A run's final model has none."""

    @model_serializer(mode="wrap")
    def _no_empty_step(self, serialize: SerializerFunctionWrapHandler) -> Json:
        """A lineage is part of a plan's id."""
        return {key: value for key, value in serialize(self).items() if key != "step" or value is not None}


class SourcePrompts(Section):
    name: str
    tools: list[Json] | None
    system: str | None
    columns: dict[str, str]


class Prompts(Section):
    """What `eval` and `generate` default to, so that the model is prompted as it was trained."""

    tools: list[Json] | None
    system: str | None
    columns: dict[str, str]
    template_kwargs: Json
    plain_text: bool
    sources: list[SourcePrompts] = []
    """If a mixture's sources differ in the first three. Those above are then the first source's."""


class Origin(Ancestor):
    format: int = FORMAT
    lineage: list[Ancestor]
    path_to_base: str | None = None
    """From an adapter to its local base, by which a base that has moved along with it is found."""
    folder: str | None = None
    """Where the model was written. Format 1 had this in place of relative paths, and it is never written now."""
    base: Json | None
    """The identity of the weights that the run started from."""
    quantization: Literal["nf4"] | None = None
    """Of an adapter: how those weights were quantised, as they must be again."""
    method: str
    reference: Literal["base", "other", "none"] | None = None
    """Of a model tuned on preferences: what its loss compared it with. An adapter on an adapter has "other", since
    the two are saved as one."""
    window: int | None = None
    """Of a model that began with fresh weights: the most tokens of plain text that it was trained on at a time."""
    prompts: Prompts
    fingerprint: Json
