"""Finds a model by the name that a user gives, and the way in which it expects to be prompted."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import Field

from sealrun.data.settings import DataSettings
from sealrun.data.suggest import has_columns
from sealrun.errors import InputError, SealrunError
from sealrun.operations.mixed_prompts import for_rows, notes_on_choice
from sealrun.operations.planning import require_whole
from sealrun.operations.steps import step_model
from sealrun.plans.codecs import saved_speech
from sealrun.plans.documents import Overrides, override, validate
from sealrun.plans.origin import Prompts
from sealrun.plans.pins import ModelPin, pin_model
from sealrun.plans.recipe import ModelSettings, TemplateSettings
from sealrun.plans.templates import check_settings
from sealrun.runs.layout import BELOW_TRAINER, is_run
from sealrun.settings import CodeName, Count, LocalPath, Section
from sealrun.storage import Json, cache_folder, hash_value, write_json

if TYPE_CHECKING:
    from sealrun.evaluation.candidate import Candidate

ARGUMENTS = Path("the arguments")
"""Stands for a document in the current folder, so that paths in arguments are read as those in a recipe are."""


class Prompting(Section):
    """The sections of a recipe that decide how a row is put to a model."""

    data: DataSettings = Field(default_factory=DataSettings)
    chat_template_kwargs: TemplateSettings = Field(default_factory=TemplateSettings)


class Evaluation(Section):
    """What `sealrun eval` is asked for, of any kind of model."""

    data: LocalPath
    scorer: CodeName | None
    max_rows: Count | None
    max_new_tokens: Count


def named_model(name: str | Path, allow_download: bool) -> ModelSettings:
    """A run, RUN@STEP, a model's folder, or a Hub name, which may end in @REVISION."""
    document: Json = {"name": str(name.expanduser().absolute() if isinstance(name, Path) else name)}
    if "@" in document["name"] and not _is_local(document["name"]):
        document["name"], _, document["revision"] = document["name"].partition("@")
    return validate(ModelSettings, document | {"allow_download": allow_download}, ARGUMENTS)


def pin_saved(model: ModelSettings) -> ModelPin:
    if found := step_model(model.name or ""):
        return pin_model(model.model_copy(update={"name": str(found.folder)}))
    require_whole(model.name or "")
    return pin_model(model)


def trained_prompts(pins: list[ModelPin]) -> Prompts | None:
    return next((pin.origin.prompts for pin in pins if pin.origin), None)


def with_trained_columns(settings: DataSettings, source: str, pins: list[ModelPin]) -> DataSettings:
    """The training file's column names apply, unless the user gives others or this file has other ones."""
    columns = trained.columns if (trained := for_rows(trained_prompts(pins), source, settings.encoding)) else {}
    if columns and not settings.columns and has_columns(source, settings.encoding, columns.values()):
        return settings.model_copy(update={"columns": columns})
    return settings


def prompting(pins: list[ModelPin], overrides: Overrides | None, rows: str | None = None) -> Prompting:
    """How the first of `pins` that Sealrun trained was prompted, with the user's changes.

    After a mixture, that is as the source which the file `rows` is most like.
    """
    document: Json = {"data": {"duplicates": "keep"}}
    encoding = validate(Prompting, override({}, overrides or ()), ARGUMENTS).data.encoding
    if trained := for_rows(trained_prompts(pins), rows, encoding):
        tools = str(_tools_file(trained.tools)) if trained.tools else None
        document["data"] |= {"system": trained.system, "plain_text": trained.plain_text, "tools": tools}
        document["chat_template_kwargs"] = trained.template_kwargs
    settings = validate(Prompting, override(document, overrides or ()), ARGUMENTS)
    added = settings.chat_template_kwargs.model_dump().keys() - (trained.template_kwargs if trained else ())
    check_settings(added, [pin.tokenizer for pin in pins])
    return settings


def open_candidate(pin: ModelPin, settings: Prompting, *, uses_tools: bool, use_cpu: bool = False) -> "Candidate":
    if pin.weights and saved_speech(pin):
        raise InputError(f"{pin.weights.name} is a speech model, and writes no text. Use `sealrun speak`.")

    from sealrun.evaluation.candidate import Candidate
    from sealrun.tokens.rendering import load_renderer

    template_kwargs = settings.chat_template_kwargs.model_dump(exclude_none=True)
    plain_text = settings.data.plain_text
    renderer = load_renderer(pin, template_kwargs=template_kwargs, plain_text=plain_text, uses_tools=uses_tools)
    renderer.row_notes += notes_on_choice(trained_prompts([pin]), settings.data, _tools_file)
    return Candidate(pin, renderer, use_cpu=use_cpu)


@contextmanager
def explaining_full_gpu() -> Iterator[None]:
    """Goes by the text: torch's allocator, the CUDA runtime and cuBLAS each raise a class of their own."""
    try:
        yield
    except RuntimeError as error:
        if not re.search(r"CUDA (error: )?out of memory|CUBLAS_STATUS_ALLOC_FAILED", str(error)):
            raise
        raise SealrunError(
            f"The GPU is out of memory ({str(error).splitlines()[0][:200]}).\n"
            "Free some of it, or use the CPU: put CUDA_VISIBLE_DEVICES= (with an empty value) before the command."
        ) from error


def _is_local(name: str) -> bool:
    """A Hub model's revision may have any name, so this goes by what comes before it."""
    run = Path(name.rpartition("@")[0])
    return name.startswith((".", "/", "~")) or Path(name).exists() or is_run(run) or is_run(run / BELOW_TRAINER)


def _tools_file(tools: list[Json]) -> Path:
    # The order of a tool's keys reaches the prompt, so it is part of the name.
    path = cache_folder("tools") / f"{hash_value(repr(tools))}.json"
    write_json(path, tools)
    return path
