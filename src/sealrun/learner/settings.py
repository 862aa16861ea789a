"""The learner file, and the snapshot of it that a round works from."""

import itertools
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, ValidationInfo, field_validator, model_validator

from sealrun.data.tools import load_tools
from sealrun.errors import InputError
from sealrun.learner.addresses import database_url, harmless_server, server_url
from sealrun.plans.difference import differences
from sealrun.plans.documents import Overrides, override, read_document, validate
from sealrun.plans.methods.table import methods_where, spec_of
from sealrun.plans.recipe import Recipe
from sealrun.scoring.scorers import code_hash
from sealrun.settings import CodeName, Count, LocalPath, Name, NonNegative, Positive, Section, Text
from sealrun.storage import Json, hash_value
from sealrun.usercode import UserFunction

MAX_CANDIDATES = 64
_NOT_OF_A_CANDIDATE: Any = {
    **dict.fromkeys(("dataset", "output_dir", "checkpoint", "slurm"), True),
    "data": {"tools", "columns", "encoding", "duplicates", "overlong"},
}
"""The keys of a recipe that the learner sets itself, or that cannot change any weights."""
SourceName = Literal["generator", "teacher"]


def _url(url: object, info: ValidationInfo) -> str:
    return str(url) if info.context is None else server_url(str(url))  # with no context, it is read from a snapshot


def _variable(name: str, info: ValidationInfo) -> str:
    """It is stored and shown, so it must not be the key itself."""
    like_a_key = re.search(r"\W|^(?=.{20})(?=.*\d).*[a-z]", name) and name not in os.environ
    if like_a_key and info.context is not None:
        raise ValueError("give the name of an environment variable, such as TEACHER_KEY, and not the key itself.")
    return name


Share = Annotated[float, Field(gt=0, lt=1)]
Url = Annotated[str, BeforeValidator(_url)]
Variable = Annotated[Text, AfterValidator(_variable)]
Origins = Annotated[list[Name], Field(min_length=1)]


class Holdouts(Section):
    dev: Count = 100
    test: Count = 200
    fresh: Count = 200
    reserve_share: Share = 0.25
    sanity: LocalPath | None = None
    sanity_scorer: CodeName = "exact"


class Trigger(Section):
    min_new_rows: Count = 200
    max_rounds: Annotated[int, Field(ge=0)] = 20
    monitor_hours: NonNegative | None = 24.0
    origins: Origins | None = None


class Promotion(Section):
    alpha: Share = 0.05
    min_gain: NonNegative = 0.0
    max_regression: NonNegative = 0.02
    approval: bool = False


class Strategy(Section):
    kind: Literal["all", "replay", "hard", "random"]
    name: Name | None = None
    first_round: Count = 1
    last_round: Count | None = None
    start: Literal["base", "champion"] | None = None
    origins: Origins | None = None
    needs: dict[SourceName, Count] = Field(default_factory=dict)
    replay_ratio: NonNegative = 1.0
    weight: Annotated[int, Field(ge=2, le=100)] = 3

    @property
    def label(self) -> str:
        return self.name or self.kind

    @property
    def from_champion(self) -> bool:
        return self.start == "champion" if self.start else self.kind == "replay"

    @property
    def uses_mining(self) -> bool:
        return self.kind in ("hard", "random")

    def serves(self, number: int) -> bool:
        return self.first_round <= number <= (self.last_round or number)


class Mining(Section):
    max_rows: Annotated[int, Field(ge=0)] = 50
    scan_rows: Count = 200


class Generator(Section):
    function: CodeName
    rows: Annotated[int, Field(ge=0)] = 100

    @field_validator("function")
    @classmethod
    def _is_in_a_file(cls, value: str) -> str:
        if UserFunction.parse(value) is None:
            raise ValueError("write it as file.py:function.")
        return value


class Teacher(Section):
    url: Url
    model: Text
    api_key_env: Variable | None = None
    rows: Annotated[int, Field(ge=0)] = 100
    instructions: Text | None = None


class Serve(Section):
    gate: bool = True
    rows: Count = 20
    min_agreement: Annotated[float, Field(ge=0, le=1)] = 0.95
    url: Url | None = None
    model: Text | None = None
    api_key_env: Variable | None = None


class OtherRole(Section):
    role: Text
    password_env: Variable | None = None


class Settings(Section):
    schema_version: Annotated[int, Field(ge=1, le=1)] = 1
    recipe: LocalPath
    home: LocalPath
    database: str | None = None
    privacy: OtherRole | None = None
    lease_seconds: Annotated[Positive, Field(ge=1)] = 60.0
    scorer: CodeName
    max_new_tokens: Count | None = None
    holdouts: Holdouts = Field(default_factory=Holdouts)
    trigger: Trigger = Field(default_factory=Trigger)
    promotion: Promotion = Field(default_factory=Promotion)
    strategies: list[Strategy] = Field(default_factory=lambda: [Strategy(kind="all")])
    search: dict[Text, Annotated[list[JsonValue], Field(min_length=1)]] = Field(default_factory=dict)
    mining: Mining = Field(default_factory=Mining)
    generator: Generator | None = None
    teacher: Teacher | None = None
    serve: Serve | None = None

    @field_validator("strategies", mode="before")
    @classmethod
    def _strategies_by_kind(cls, value: object) -> object:
        if not isinstance(value, list):
            return value
        return [{"kind": item} if isinstance(item, str) else item for item in value]

    # These run first, because pydantic's own complaint about a wrong type would quote the address.
    @field_validator("database", mode="before")
    @classmethod
    def _is_postgresql(cls, url: object) -> str | None:
        return None if url is None else database_url(str(url))

    @field_validator("teacher", "serve", "privacy", mode="before")
    @classmethod
    def _is_a_section(cls, value: object, info: ValidationInfo) -> object:
        if isinstance(value, str | list):
            keys = "role and password_env" if info.field_name == "privacy" else "url and model"
            raise ValueError(f"it must hold keys with values, such as {keys}.")
        return value

    @model_validator(mode="after")
    def _strategies_can_run(self) -> Self:
        labels = [strategy.label.lower() for strategy in self.strategies]
        for strategy in self.strategies:
            place = f'strategies: "{strategy.label}"'
            if labels.count(strategy.label.lower()) > 1:
                raise ValueError(f"{place} is there twice. Give each a name of its own.")
            if not strategy.serves(strategy.first_round):
                raise ValueError(f"{place} has a last_round before its first_round. Correct one of them.")
            if strategy.uses_mining and not self.mining.max_rows:
                raise ValueError(f"{place} needs mined rows, and mining.max_rows is 0. Raise it.")
            if missing := [source for source in strategy.needs if getattr(self, source) is None]:
                raise ValueError(f"{place} needs rows from the {missing[0]}. Add the {missing[0]} section.")
        # A gap can only open at round 1, or right after a strategy's last round.
        for number in sorted({1, *(strategy.last_round + 1 for strategy in self.strategies if strategy.last_round)}):
            if number <= self.trigger.max_rounds and not self.strategies_of(number):
                raise ValueError(f"strategies: none serves round {number}. Add one, or lower trigger.max_rounds.")
        return self

    @model_validator(mode="after")
    def _search_is_of_hyperparameters(self) -> Self:
        size = len(self.strategies)
        for key, values in self.search.items():
            if key != "seed" and not key.startswith(("training.", "lora.")):
                raise ValueError(f"search: {key} cannot be searched. Use seed, or keys under training and lora.")
            size *= len(values)
        if size > MAX_CANDIDATES:
            raise ValueError(f"search and strategies make {size:,} candidates. The limit is {MAX_CANDIDATES}.")
        return self

    @model_validator(mode="after")
    def _can_promote(self) -> Self:
        if 0.5**self.holdouts.fresh > self.promotion.alpha:
            raise ValueError(
                f"holdouts.fresh is {self.holdouts.fresh}: a candidate that won every row would still not pass "
                f"promotion.alpha {self.promotion.alpha:g}. Raise holdouts.fresh."
            )
        if self.serve and self.serve.gate and self.serve.url and self.serve.model:
            raise ValueError(
                "serve.model names a model that the server has already, which cannot be a new candidate. "
                "Leave it out, so that the server is asked for the candidate's folder, or set serve.gate to false."
            )
        return self

    @model_validator(mode="after")
    def _has_roles(self, info: ValidationInfo) -> Self:
        if self.privacy and not self.database and info.context is not None:  # a snapshot holds no database
            raise ValueError("privacy.role names a PostgreSQL role, and this learner uses SQLite. Remove privacy.")
        return self

    def strategies_of(self, number: int) -> list[Strategy]:
        return [strategy for strategy in self.strategies if strategy.serves(number)]

    @property
    def grid(self) -> list[Json]:
        """Each combination of the searched values; one empty one when nothing is searched."""
        return [dict(zip(self.search, values, strict=True)) for values in itertools.product(*self.search.values())]


@dataclass(frozen=True)
class Snapshot:
    """All that a round depends on and a user can edit. It is stored, so it holds no secret part of an address."""

    settings: Settings
    recipe: Recipe
    tools: list[Json] | None
    code: dict[str, str]
    """The hash of each of the user's functions, by its name in the learner file."""

    @property
    def max_new_tokens(self) -> int:
        evaluation = self.recipe.evaluation
        return self.settings.max_new_tokens or (evaluation.max_new_tokens if evaluation else 256)

    def scorer_of(self, holdout: str) -> str:
        return self.settings.holdouts.sanity_scorer if holdout == "sanity" else self.settings.scorer

    def changes_since(self, earlier: Self) -> list[str]:
        """Those that can give other candidates on the same rows."""

        def decisive(snapshot: Self) -> Json:
            recipe = snapshot.recipe.model_dump(mode="json", exclude=_NOT_OF_A_CANDIDATE)
            learner = snapshot.settings.model_dump(mode="json", include={"strategies", "search", "mining"})
            return recipe | learner | {"tools_sha256": hash_value(repr(snapshot.tools))}

        return differences(decisive(earlier), decisive(self))

    def require_same_code(self, name: str) -> None:
        if code_hash(name) != self.code.get(name):
            raise InputError(f"{name} changed after the round began. The next round will use the new code.")

    def to_json(self) -> dict[str, Json]:
        servers = {
            key: section.model_dump(mode="json") | {"url": harmless_server(section.url)}
            for key, section in (("teacher", self.settings.teacher), ("serve", self.settings.serve))
            if section and section.url
        }
        return {
            "settings": self.settings.model_dump(mode="json") | {"database": None} | servers,
            "recipe": self.recipe.model_dump(mode="json"),
            "tools": {"tools": self.tools},
            "code": self.code,
        }

    @classmethod
    def from_json(cls, parts: dict[str, Json]) -> Self:
        settings, recipe = Settings.model_validate(parts["settings"]), Recipe.model_validate(parts["recipe"])
        return cls(settings, recipe, parts["tools"]["tools"], parts["code"])


def read_settings(path: Path, overrides: Overrides | None = None) -> Settings:
    document = read_document(path, overrides)
    if "home" not in document and {"model", "grid"} & document.keys():
        raise InputError(f"{path} is a recipe or a sweep. Give a learner file, which names its recipe and its home.")
    return validate(Settings, document, path)


def take_snapshot(settings: Settings) -> Snapshot:
    path = Path(settings.recipe)
    # Each candidate gets a folder in the home, so the recipe need not name one.
    document = read_document(path) | {"output_dir": settings.home}
    recipe = validate(Recipe, document, path)
    if not spec_of(recipe).takes_plain_conversations() or recipe.stages or recipe.model.name is None:
        methods = methods_where(lambda spec: spec.takes_plain_conversations())
        raise InputError(f"{path}: a learner needs method {methods}, a model.name, and one dataset. Change it.")
    if recipe.tools or recipe.environment:
        raise InputError(f"{path}: a learner judges one turn, and runs no tool. Remove tools and environment.")
    if recipe.mixed_sources:
        raise InputError(f"{path}: a learner keeps its rows in one pool, and takes no mixture. List only the files.")
    for values in settings.grid:
        try:
            validate(Recipe, override(document, values), path)
        except InputError as error:
            raise InputError(f"search: these values do not fit the recipe: {values}.\n{error}") from error
    tools = load_tools(Path(recipe.data.tools)) if recipe.data.tools else None
    if settings.teacher and not tools:
        raise InputError(f"The teacher writes examples for tools, and {path} names none. Add data.tools to it.")
    names = [settings.scorer, settings.holdouts.sanity_scorer]
    names += [settings.generator.function] if settings.generator else []
    return Snapshot(settings, recipe, tools, {name: digest for name in names if (digest := code_hash(name))})
