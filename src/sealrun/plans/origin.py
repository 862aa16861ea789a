"""sealrun.json, in a model that we wrote: the run that made it, and how its prompts were put together."""

from sealrun.settings import Section
from sealrun.storage import Json

FORMAT = 1
ORIGIN_FILE = "sealrun.json"


class Ancestor(Section):
    plan_id: str
    weights_sha256: str


class Prompts(Section):
    """What `eval` and `generate` default to, so that the model is prompted as it was trained."""

    tools: list[Json] | None
    system: str | None
    columns: dict[str, str]
    template_kwargs: Json
    plain_text: bool


class Origin(Section):
    format: int = FORMAT
    plan_id: str
    weights_sha256: str
    lineage: list[Ancestor]
    folder: str
    """Where the model was written, from which a base that has moved along with it is found."""
    base: Json | None
    """The identity of the weights that the run started from."""
    method: str
    prompts: Prompts
    fingerprint: Json
