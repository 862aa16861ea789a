"""How an export was prompted, and a sample of what it was trained on, for the checks that need them."""

from pathlib import Path

from transformers import AutoTokenizer

from sealrun.data.rows import Row
from sealrun.plans.inputs import planned_inputs
from sealrun.plans.methods.table import spec_of
from sealrun.plans.origin import Origin
from sealrun.plans.plan import Plan
from sealrun.tokens.rendering import Renderer


def export_renderer(folder: Path, origin: Origin) -> Renderer:
    """The folder's template already holds all that training added to it."""
    return Renderer(
        AutoTokenizer.from_pretrained(folder, trust_remote_code=False),
        template_kwargs=origin.prompts.template_kwargs,
        plain_text=origin.prompts.plain_text,
        other_stop_ids=origin.fingerprint["stop_ids"],
    )


def sample_rows(plan: Plan, count: int) -> list[Row]:
    """So many from each stage, evenly spaced, if they are conversations. Raises InputError if the data has changed."""
    stages = planned_inputs(plan).stages if spec_of(plan.recipe).conversations else []
    return [rows[number] for rows in stages for number in range(0, len(rows), -(-len(rows) // count))]
