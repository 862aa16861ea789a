"""Adds a GGUF and a Modelfile to a whole export."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from sealrun.errors import InputError
from sealrun.models.gguf.jinja import for_llama_cpp
from sealrun.models.gguf.ollama import modelfile, tool_key
from sealrun.models.gguf.programs import GET_PROGRAMS, LlamaCpp
from sealrun.models.gguf.trial import try_served
from sealrun.models.trained import export_renderer, sample_rows
from sealrun.plans.origin import Origin
from sealrun.plans.plan import Plan
from sealrun.storage import Json, read_json, scratch, write_json, write_text
from sealrun.tokens.rendering import Renderer
from sealrun.tokens.templates import render

MODELFILE = "Modelfile"
_MOST_TOOLS, _MOST_ROWS = 100, 2000
_TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates")


def write_gguf(folder: Path, plan: Plan, origin: Origin, llama_cpp: LlamaCpp) -> tuple[Json, list[str]]:
    """`folder` holds the model in float32, so that it is rounded once. Returns the new files' names, and notes."""
    prompts, (tools, notes) = origin.prompts, _trained_tools(plan, origin)
    renderer = export_renderer(folder, origin)
    tokenizer, out = renderer.tokenizer, folder / f"model-{llama_cpp.kind}.gguf"
    bos = added_bos(tokenizer)
    with scratch(folder / "view") as room:
        view = _view(folder, room / "model", plan, renderer, add_bos=bool(bos))
        write_json(room / "metadata.json", {"general.name": f"Model {plan.plan_id[:12]}", "general.sampling.temp": 0.0})
        llama_cpp.convert(view, room / "metadata.json", out)
    if llama_cpp.server:
        notes += try_served(llama_cpp.server, out, renderer, prompts.system, tools)
    else:
        notes.append(f"llama-server is not on PATH, so its prompts were not compared with training's. {GET_PROGRAMS}")
    text, more = modelfile(out.name, renderer, prompts.system, tools, bos)
    if text:
        write_text(folder / MODELFILE, text)
    return {"gguf": out.name, "modelfile": MODELFILE if text else None}, notes + more


def added_bos(tokenizer: Any) -> str:
    """The token that a server is to put before each prompt: BOS, if the tokenizer does that and the template agrees."""
    bos, prompt = tokenizer.bos_token or "", render(tokenizer, [{"role": "user", "content": "A"}])
    return bos if tokenizer.encode("A")[:1] == [tokenizer.bos_token_id] and prompt.startswith(bos) else ""


def _view(folder: Path, view: Path, plan: Plan, renderer: Renderer, *, add_bos: bool) -> Path:
    """The model as the converter is to see it. llama.cpp adds BOS by a flag, and stops at the tokenizer's EOS."""
    view.mkdir(parents=True)
    for path in folder.iterdir():
        if not path.name.startswith(".") and path.name not in (*_TEMPLATES, "tokenizer_config.json"):
            (view / path.name).symlink_to(path)
    # transformers no longer saves this file. The converter says so itself if it cannot do without.
    with suppress(InputError), plan.model.tokenizer.opened() as source:
        if (source / "tokenizer.model").exists() and not (view / "tokenizer.model").exists():
            (view / "tokenizer.model").symlink_to(source / "tokenizer.model")
    ending = renderer.tokenizer.convert_ids_to_tokens(renderer.stop_ids[0])
    config = read_json(folder / "tokenizer_config.json") | {"add_bos_token": add_bos, "add_eos_token": False}
    config.pop("auto_map", None)  # the converter would run the code that it names
    write_json(view / "tokenizer_config.json", config | {"eos_token": ending})
    write_text(view / "chat_template.jinja", for_llama_cpp(renderer.tokenizer, ending))
    return view


def _trained_tools(plan: Plan, origin: Origin) -> tuple[list[Json], list[str]]:
    """Those of data.tools, and then those of the rows."""
    tools, notes = {tool_key(tool): tool for tool in origin.prompts.tools or ()}, []
    try:
        for tool in (tool for row in sample_rows(plan, _MOST_ROWS) for tool in row.tools or ()):
            if len(tools) < _MOST_TOOLS:
                tools.setdefault(tool_key(tool), tool)
    except InputError as error:
        notes.append(f"The run's rows cannot be read, so any tools in them are unknown: {str(error).splitlines()[0]}")
    return list(tools.values()), notes
