"""What a model keeps of how it was trained: its sources' system prompts, tools and columns, and its window."""

from pathlib import Path

from sealrun.data.settings import DataSettings, MixedSource, mixed_sources
from sealrun.data.tools import load_tools
from sealrun.errors import InputError
from sealrun.plans.origin import SourcePrompts
from sealrun.plans.plan import Plan
from sealrun.storage import hash_file


def source_prompts(plan: Plan) -> list[SourcePrompts]:
    """How the sources were put to the model, the main one first. Only that one, if they were all alike."""
    found: list[SourcePrompts] = []
    for number, (name, data) in enumerate(_shown_sources(plan), 1):
        planned = plan.data_files.get(data.tools or "")
        if data.tools and planned and (not Path(data.tools).is_file() or hash_file(Path(data.tools)) != planned):
            raise InputError(f"{data.tools} changed after planning. Put it back, and run the same command again.")
        tools = load_tools(Path(data.tools)) if data.tools else None
        name += f" ({number})" if name in (each.name for each in found) else ""
        found.append(SourcePrompts(name=name, tools=tools, system=data.system, columns=data.columns))
    ways = [source.model_dump(exclude={"name"}) for source in found]
    return found if any(way != ways[0] for way in ways) else found[:1]


def trained_window(plan: Plan) -> int | None:
    """Fresh weights know only the positions that they were trained on, whatever their configuration allows."""
    own, inherited = plan.details.tokens_per_row, plan.model.origin and plan.model.origin.window
    return own if plan.recipe.model.config else max(inherited, own or 0) if inherited else None


def _shown_sources(plan: Plan) -> list[tuple[str, DataSettings]]:
    """The last stage first, and in each stage the greatest share."""
    found: list[tuple[str, DataSettings]] = []
    for stage, planned in zip(plan.recipe.ladder[::-1], plan.stages[::-1], strict=True):
        pairs = zip(planned.sources, mixed_sources(stage.dataset), strict=True)
        ranked = sorted(pairs, key=lambda pair: -(pair[0].share or 0))
        own = [(_name(source), source.over(plan.recipe.data)) for _, source in ranked if source.weight != 0]
        found += own or [(stage.name, plan.recipe.data)]
    return found


def _name(source: MixedSource) -> str:
    """With no folder, since the model may be published."""
    paths = [source.path] if isinstance(source.path, str) else source.path or []
    return source.hub or ", ".join(Path(path).name for path in paths)
