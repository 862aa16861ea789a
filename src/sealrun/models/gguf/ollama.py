"""Writes an Ollama Modelfile. Ollama runs Go templates, so the trained template's outline is written as one.

Left to itself, Ollama would take the stock template that looks most like the GGUF's, and say nothing.
"""

import json
import re
from collections import defaultdict
from pathlib import Path

from jinja2 import Environment

from sealrun.errors import counted
from sealrun.models.gguf.outline import SYSTEM, TOOLS, Outline, Unfit, find_outline, rewritten
from sealrun.storage import Json
from sealrun.tokens.rendering import Renderer


def modelfile(
    gguf: str, renderer: Renderer, system: str | None, tools: list[Json], bos: str
) -> tuple[str | None, list[str]]:
    """Its text, unless the template cannot be carried, and notes. `bos` is what Ollama puts before a prompt itself."""
    try:
        outline, changes = find_outline(renderer.tokenizer, tools), rewritten(renderer.tokenizer)
        if outline.no_tools and tools:
            raise Unfit(outline.no_tools)
    except Unfit as error:
        return None, [
            f"No Modelfile was written: the chat template cannot be carried to Ollama, as {error}. "
            "Given the GGUF alone, Ollama may prompt the model otherwise than it was trained. Use llama-server."
        ]
    notes = [f"The chat template {change}, and Ollama does not. Do that in the client." for change in changes]
    if tools:
        others = "lose their arguments' order and keys such as `minimum`" if outline.style else "are refused"
        notes.append(f"The Modelfile holds the text of {counted(len(tools), 'tool')}. In Ollama, other tools {others}.")
    stops = [json.dumps(renderer.text([token]), ensure_ascii=False) for token in renderer.stop_ids]
    lines = [
        f"FROM ./{gguf}",
        *["PARAMETER temperature 0", "PARAMETER repeat_penalty 1", *(f"PARAMETER stop {stop}" for stop in stops)],
        f'TEMPLATE """{go_template(outline, system, bos)}"""',
    ]
    return "\n".join(lines) + "\n", notes


def go_template(outline: Outline, system: str | None, bos: str) -> str:
    borders = defaultdict(list)
    slots = {SYSTEM: "{{ $system }}", TOOLS: '{{ template "tools" $.Tools }}'}
    for (before, after), border in outline.borders.items():
        pieces = re.split(f"({SYSTEM}|{TOOLS})", border.removeprefix(bos) if before.startswith("start") else border)
        borders[after].append(
            (before, "".join(slots.get(text) or "{{ " + _go(text) + " }}" for text in pieces if text))
        )
    written = outline.borders.get(("user", "call"), "").removeprefix(outline.borders["user", "end"])
    orders = {tool["function"]["name"]: _argument_names(tool) for tool, _ in outline.tools}
    jinja = Environment("<%", "%>", "<<", ">>", "<#", "#>", trim_blocks=True, lstrip_blocks=True)
    jinja.filters["go"] = _go
    text = jinja.from_string(Path(__file__).with_name("ollama.gotmpl").read_text()).render(
        outline=outline,
        borders=borders,
        system=system or "",
        call_tag="".join(written.rpartition("{")[0].split()[-1:]),
        places={f"{name}|{key}": place for name, keys in orders.items() for place, key in enumerate(keys)},
        tool_key=tool_key,
    )
    return text.strip()


def tool_key(tool: Json) -> str:
    """What a template can tell a tool by."""
    function = tool["function"]
    return "|".join([function["name"], function.get("description") or "", *sorted(_argument_names(tool))])


def _argument_names(tool: Json) -> list[str]:
    return list((tool["function"].get("parameters") or {}).get("properties") or ())


def _go(text: str) -> str:
    """A Go string that no text can end early, and that holds nothing which a Modelfile would read otherwise."""
    escapes = {'"': r"\x22", "\\": r"\\", "\n": r"\n"}
    return '"' + "".join(escapes.get(c) or (c if c.isprintable() else f"\\U{ord(c):08x}") for c in text) + '"'
