"""How to prompt a model whose sources had different system prompts, tools or columns."""

import json
import shlex
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from sealrun.data.settings import DataSettings
from sealrun.data.suggest import has_columns
from sealrun.data.tools import load_tools
from sealrun.errors import InputError
from sealrun.plans.origin import Prompts, SourcePrompts
from sealrun.storage import Json


def for_rows(prompts: Prompts | None, file: str | None, encoding: str) -> Prompts | None:
    """As the source that is most like `file`: by its columns, then by its name. The main source wins a tie."""
    if not (prompts and prompts.sources and file):
        return prompts

    def likeness(source: SourcePrompts) -> tuple[bool, bool, int]:
        fits = not source.columns
        with suppress(InputError):  # the file is refused where it is opened
            fits = has_columns(file, encoding, source.columns.values())
        return fits, file.endswith(f"/{source.name}"), len(source.columns)

    return prompts.model_copy(update=max(prompts.sources, key=likeness).model_dump(exclude={"name"}))


def notes_on_choice(
    prompts: Prompts | None, data: DataSettings, tools_file: Callable[[list[Json]], Path]
) -> Iterator[str]:
    """Says whose way of prompting `data` is, and how to get each of the others."""
    sources = prompts.sources if prompts else []
    if all((source.system, source.tools) == (sources[0].system, sources[0].tools) for source in sources):
        return
    tools = load_tools(Path(data.tools)) if data.tools else None
    used, others = [], []
    for source in sources:
        changes = []
        if source.system != data.system:
            changes.append(f"data.system={json.dumps(source.system, ensure_ascii=False)}")
        if source.tools != tools:
            changes.append(f"data.tools={tools_file(source.tools) if source.tools else 'null'}")
        if changes:
            others.append(f"For {source.name}: " + " ".join(f"--set {shlex.quote(change)}" for change in changes))
        else:
            used.append(source.name)
    if used:  # or else the user has chosen something of their own
        summary = (
            "The model was trained on sources with different system prompts or tools. Rows that have none of their "
            f"own get those of {used[0]}."
        )
        yield "\n  ".join([summary, *others])
