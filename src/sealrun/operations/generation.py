"""Asks a saved model, through the template that it was trained with."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from sealrun.data.rows import Row
from sealrun.data.tools import load_tools
from sealrun.errors import InputError
from sealrun.operations.given import plain, plain_overrides
from sealrun.operations.saved_models import (
    ARGUMENTS,
    explaining_full_gpu,
    named_model,
    open_candidate,
    pin_saved,
    prompting,
)
from sealrun.plans.documents import Overrides, validate
from sealrun.plans.pins import ModelPin
from sealrun.plans.recipe import ModelSettings
from sealrun.settings import Count, NonNegative, Section
from sealrun.storage import Json, derive_seed

if TYPE_CHECKING:
    from sealrun.evaluation.candidate import Candidate
    from sealrun.evaluation.conversation import Conversation


class _Request(Section):
    max_new_tokens: Count
    temperature: NonNegative
    seed: int


@explaining_full_gpu()
def generate(
    model: str | Path,
    prompts: str | Iterable[str],
    *,
    overrides: Overrides | None = None,
    max_new_tokens: int = 256,
    temperature: float = 0.0,
    seed: int = 0,
    allow_download: bool = False,
) -> Json:
    """A completion for each prompt, with its tool calls: [] for none, None where one cannot be read."""
    if isinstance(prompts, Mapping) or hasattr(prompts, "columns"):  # going through it would give its columns' names
        raise InputError('The prompts are a table or a dict. Give one column of it, such as rows["prompt"].')
    request, prompts = (
        _request(max_new_tokens, temperature, seed),
        [prompts] if isinstance(prompts, str) else [*prompts],
    )
    for number, prompt in enumerate(prompts, 1):
        if not isinstance(prompt, str):
            raise InputError(f"Prompt {number} is of type {type(prompt).__name__}. Give the user's message as text.")
        if not prompt.strip():
            raise InputError(f"Prompt {number} is blank. Give the text to send to the model.")
        if re.search("[\ud800-\udfff]", prompt):
            raise InputError(f"Prompt {number} holds bytes that are not UTF-8. Send it as UTF-8.")
    candidate, opening = _open(model, overrides, allow_download)
    rows = [
        Row([*opening.messages, {"role": "user", "content": prompt}], tools=opening.tools, place=f"prompt {number}")
        for number, prompt in enumerate(prompts, 1)
    ]
    seeds = [derive_seed(request.seed, "generate", number) for number in range(len(rows))]
    found = candidate.complete(rows, request.max_new_tokens, request.temperature, seeds)
    completions = [{"prompt": prompt, **one} for prompt, one in zip(prompts, found, strict=True)]
    return {"completions": completions, "notes": candidate.notes}


def start_conversation(
    model: str | Path,
    *,
    overrides: Overrides | None = None,
    max_new_tokens: int = 256,
    temperature: float = 0.0,
    seed: int = 0,
    allow_download: bool = False,
) -> "Conversation":
    """With the weights loaded, so that what is wrong with a model shows before the user has typed anything."""
    request = _request(max_new_tokens, temperature, seed)
    candidate, opening = _open(model, overrides, allow_download)
    greeting = Row([*opening.messages, {"role": "user", "content": "?"}], tools=opening.tools, place="Before a message")
    candidate.overlong_rows([greeting], loss=False, policy=None)
    candidate.network.eval()

    from sealrun.evaluation.conversation import Conversation

    return Conversation(candidate, opening, request.max_new_tokens, request.temperature, request.seed)


def step_notes(name: ModelSettings, pin: ModelPin) -> list[str]:
    """A run's best and last steps move while it trains."""
    if not (pin.origin and str(name.name).endswith(("@best", "@last"))):
        return []
    return [f"{name.name} is " + (f"step {pin.origin.step:,}." if pin.origin.step else "the run's final model.")]


def _request(max_new_tokens: int, temperature: float, seed: int) -> _Request:
    arguments = {"max_new_tokens": max_new_tokens, "temperature": temperature, "seed": seed}
    return validate(_Request, plain(arguments), ARGUMENTS)


def _open(model: str | Path, overrides: Overrides | None, allow_download: bool) -> tuple["Candidate", Row]:
    """The model, and what every conversation with it begins with."""
    pin = pin_saved(name := named_model(model, allow_download))
    settings = prompting([pin], plain_overrides(overrides))
    tools = load_tools(settings.data.tools) if settings.data.tools else None
    messages = [{"role": "system", "content": settings.data.system}] if settings.data.system else []
    candidate = open_candidate(pin, settings, uses_tools=bool(tools))
    candidate.renderer.row_notes += step_notes(name, pin)
    return candidate, Row(messages, tools=tools)
