"""The sweep file, and the recipes that it stands for."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, model_validator

from sealrun.errors import InputError
from sealrun.plans.documents import override, parse_override, read_document, validate
from sealrun.plans.recipe import Recipe
from sealrun.settings import LocalPath, Section, Text
from sealrun.storage import Json
from sealrun.sweeps.records import describe, spell, value_key

MAX_RUNS = 20_000

_SET_BY_THE_SWEEP = {"seed": "List the seeds under `seeds`.", "output_dir": "Each run gets a folder in the sweep's."}


class Select(Section):
    metric: Text = "eval_loss"
    goal: Literal["min", "max"] | None = None

    @model_validator(mode="after")
    def _has_a_goal(self) -> Self:
        if self.goal is None and not self.metric.endswith("loss"):
            raise ValueError(f"is less or more {self.metric} better? Set goal to min or max.")
        return self


class SweepFile(Section):
    schema_version: Annotated[int, Field(ge=1, le=1)] = 1
    recipe: LocalPath
    output_dir: LocalPath
    set: dict[str, JsonValue] = Field(default_factory=dict)
    grid: dict[str, Annotated[list[JsonValue], Field(min_length=1)]] = Field(default_factory=dict)
    seeds: Annotated[list[Annotated[int, Field(ge=0, lt=2**32)]], Field(min_length=1)]
    select: Select = Field(default_factory=Select)

    @model_validator(mode="after")
    def _names_each_run_once(self) -> Self:
        for part, keys in (("grid", self.grid), ("set", self.set)):
            for key in sorted(_SET_BY_THE_SWEEP.keys() & keys):
                raise ValueError(f"{part} cannot hold {key}. {_SET_BY_THE_SWEEP[key]}")
        if any(key.partition(".")[0] == "slurm" for key in self.grid):
            raise ValueError("grid cannot hold slurm keys, since an array's tasks are alike. Move them to `set`.")
        for key in sorted(self.grid.keys() & self.set):
            raise ValueError(f"{key} is both set and in the grid. Keep one.")
        lists: dict[str, Sequence[Any]] = {"seeds": self.seeds, **{f"grid.{k}": v for k, v in self.grid.items()}}
        if (count := math.prod(map(len, lists.values()))) > MAX_RUNS:
            raise ValueError(f"grid × seeds makes {count:,} runs, and the limit is {MAX_RUNS:,}. Split the sweep.")
        for name, values in lists.items():
            seen = set()
            for value in values:
                if value_key(value) in seen:
                    raise ValueError(f"{name} holds {spell(value)} twice. Remove one.")
                seen.add(value_key(value))
        return self


class Protocol(Section):
    """What a sweep is, wherever it lies."""

    grid: dict[str, list[Any]]
    seeds: list[int]
    metric: str
    goal: Literal["min", "max"]
    recipe: Json
    """What all runs share, as the user wrote it."""
    only: list[Json] | None = None
    """A confirmation runs these settings of the grid, the earlier winner first."""
    confirms: str | None = None
    """The id of the sweep that picked them."""

    @property
    def settings(self) -> list[Json]:
        return self.only or [dict(zip(self.grid, each, strict=True)) for each in itertools.product(*self.grid.values())]

    @property
    def cells(self) -> list["Cell"]:
        settings = self.settings
        width = max(3, len(str(len(settings))))
        return [
            Cell(f"{number:0{width}}-seed{seed}", each, seed)
            for number, each in enumerate(settings, 1)
            for seed in self.seeds
        ]


@dataclass(frozen=True)
class Cell:
    """One run of a sweep."""

    name: str
    settings: Json
    seed: int

    def __str__(self) -> str:
        return f"{self.name} ({describe(self.settings)})"


def read_sweep(path: Path, overrides: Iterable[str] = ()) -> tuple[SweepFile, Protocol]:
    """An override of a key that sweep files lack is taken as the recipe's."""
    document = read_document(path)
    if "model" in document and "recipe" not in document:
        raise InputError(f"{path} is a recipe. A sweep file names one: it has recipe, output_dir, grid and seeds.")
    for part in ("grid", "set"):
        if isinstance(document.get(part), dict):
            document[part] = _dotted(document[part], path)
    for key, value in map(parse_override, overrides):
        first, _, rest = key.partition(".")
        part, key = (first, rest) if first in SweepFile.model_fields else ("set", key)
        if part in ("grid", "set") and key and isinstance(keys := document.get(part, {}), dict):
            document[part] = keys | {key: value}
        else:
            document = override(document, {f"{part}.{key}" if key else part: value})
    sweep = validate(SweepFile, document, path)
    recipe = read_document(Path(sweep.recipe), sweep.set)
    shared = {key: value for key, value in recipe.items() if key not in _SET_BY_THE_SWEEP}
    select = sweep.select
    return sweep, Protocol(
        grid=sweep.grid, seeds=sweep.seeds, metric=select.metric, goal=select.goal or "min", recipe=shared
    )


def expand(sweep: SweepFile, protocol: Protocol) -> list[Recipe]:
    """The recipe of each cell, which is yet to get its own folder. All faults are reported at once."""
    recipes: list[Recipe] = []
    faults: dict[str, Json] = {}
    for cell in protocol.cells:
        own = {"seed": cell.seed, "output_dir": sweep.output_dir}
        try:
            recipes.append(validate(Recipe, override(protocol.recipe, cell.settings | own), Path(sweep.recipe)))
        except InputError as error:
            for line in str(error).splitlines():
                faults.setdefault(line, cell.settings)
    if faults:
        raise InputError("\n".join(f"{line} (With {describe(settings)}.)" for line, settings in faults.items()))
    return recipes


def _dotted(keys: Json, path: Path, prefix: str = "") -> Json:
    """`{training: {beta: x}}`, which is also how TOML reads a dotted key, means `{training.beta: x}`."""
    flat: Json = {}
    for name, value in keys.items():
        key = f"{prefix}{name}"
        inner = _dotted(value, path, key + ".") if value and isinstance(value, dict) else {key: value}
        for repeated in sorted(flat.keys() & inner):
            raise InputError(f"{path}: {repeated} is given twice. Keep one.")
        flat |= inner
    return flat
