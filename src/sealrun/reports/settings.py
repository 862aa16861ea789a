"""The settings in which several runs differ, and how they are named."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from sealrun.addresses import scrubbed
from sealrun.plans.difference import flatten
from sealrun.plans.plan import Plan
from sealrun.storage import Json, hash_value
from sealrun.sweeps.records import value_key

Column = dict[int, Any]
"""A setting's value in each run that has it, by the run's place."""

_PLACES: Json = {"output_dir": True, "slurm": True, "checkpoint": {"remote"}}
"""Where a run is, which says nothing of what it is."""


def parsed(plan: Json) -> Plan | None:
    """None for a run that has no recipe, or has lost its plan."""
    with suppress(ValidationError):
        return Plan.model_validate(plan)
    return None


def differing(plans: list[Plan | Json]) -> dict[str, Column]:
    """A plan with no recipe is given as it is stored. Inputs differ by their contents, and never by their paths."""
    recipes = _recipes({place: plan for place, plan in enumerate(plans) if isinstance(plan, Plan)})
    others = {place: plan["definition"] for place, plan in enumerate(plans) if isinstance(plan, dict) and plan}
    columns: dict[str, Column] = defaultdict(dict)
    for key, column in [*_columns("", recipes), *_columns("", others)]:
        columns[key] |= dict(zip(column, scrubbed(list(column.values())), strict=True))
    return dict(columns)


def short_names(keys: Iterable[str]) -> list[str]:
    """Keys without their sections, where that leaves them distinct."""
    names = {key: key.removeprefix("training.").removeprefix("decentralized.") for key in keys}
    return list(names.values() if len(set(names.values())) == len(names) else names)


def _columns(key: str, values: Column) -> Iterator[tuple[str, Column]]:
    if len(set(map(value_key, values.values()))) < 2:
        return
    sections = {place: value for place, value in values.items() if isinstance(value, dict)}
    if all(value is None or place in sections for place, value in values.items()):
        if len(sections) < len(values):  # one column says that, and not one for each key of the section
            yield key, {place: place in sections for place in values}
    elif all(is_numbered(value) for value in values.values()) and len(set(map(len, values.values()))) == 1:
        sections = {place: dict(enumerate(value)) for place, value in values.items()}
    else:
        yield key, values
        return
    for name in dict.fromkeys(name for section in sections.values() for name in section):
        inner = {place: section.get(name) for place, section in sections.items()}
        yield from _columns(f"{key}.{name}" if key else name, inner)


def is_numbered(value: Any) -> bool:
    """Whether it is a list of sections."""
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _recipes(plans: Mapping[int, Plan]) -> Column:
    """Each recipe, in which an input has a short name that only equal inputs share."""
    recipes = {place: plan.recipe.model_dump(mode="json", exclude=_PLACES) for place, plan in plans.items()}
    contents = {place: _contents(plans[place], recipe) for place, recipe in recipes.items()}
    paths: dict[str, str] = {}
    for found in contents.values():
        paths = {content: path for path, content in found.items()} | paths
    uses, short = Counter(paths.values()), _shortened(set(paths.values()))
    names = {content: short[path] + (f" ({content[:6]})" if uses[path] > 1 else "") for content, path in paths.items()}
    return {
        place: _renamed(recipe, {path: names[content] for path, content in contents[place].items()}.get)
        for place, recipe in recipes.items()
    }


def _shortened(paths: set[str]) -> dict[str, str]:
    """Each path's shortest end that no other has."""
    ends = {path: [path.split("/", cut)[-1] for cut in range(path.count("/"), -1, -1)] for path in paths}
    uses = Counter(end for own in ends.values() for end in own)
    return {path: next((end for end in own if uses[end] == 1), path) for path, own in ends.items()}


def _contents(plan: Plan, recipe: Json) -> dict[str, str]:
    """A hash for each value of the recipe that names files, a model or a function."""
    pinned: Json = plan.data_files | {pin.name: pin.identity for pin in reversed(plan.model.pins)}
    pinned |= {name: [digest, name.rpartition(":")[2]] for name, digest in plan.code.items()}
    found = {}
    for name in {value for value in flatten(recipe).values() if isinstance(value, str) and "/" in value}:
        if inside := [content for path, content in pinned.items() if f"{path}/".startswith(f"{name}/")]:
            found[name] = hash_value(inside)
    return dict(sorted(found.items()))


def _renamed(value: Any, name_of: Callable[[str], str | None]) -> Any:
    if isinstance(value, dict):
        return {key: _renamed(item, name_of) for key, item in value.items()}
    if isinstance(value, list):
        return [_renamed(item, name_of) for item in value]
    return (name_of(value) or value) if isinstance(value, str) else value
