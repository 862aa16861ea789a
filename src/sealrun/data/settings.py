"""The recipe's `dataset` and `data` keys."""

import functools
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    SerializerFunctionWrapHandler,
    TypeAdapter,
    ValidationInfo,
    WrapValidator,
    model_serializer,
    model_validator,
)

from sealrun.settings import LocalPath, NonNegative, Section, Text
from sealrun.storage import Json


class HubDataset(Section):
    hub: Text
    revision: Text | None = None
    files: Text | list[Text] | None = None
    allow_download: bool = False


Source = LocalPath | list[LocalPath] | HubDataset
"""A file or a glob, several of them, or a dataset on the Hub."""


class DataSettings(Section):
    tools: LocalPath | None = None
    columns: dict[str, Text] = {}
    system: Text | None = None
    encoding: Text = "utf-8"
    duplicates: Literal["error", "drop", "keep"] = "error"
    overlong: Literal["error", "drop", "truncate"] = "error"
    plain_text: bool = False


class MixedSource(DataSettings):
    """One source of a mixture. A `data` key that it gives, even as null, takes the place of the recipe's."""

    path: LocalPath | Annotated[list[LocalPath], Field(min_length=1)] | None = None
    hub: Text | None = None
    revision: Text | None = None
    files: Text | list[Text] | None = None
    allow_download: bool = False
    weight: NonNegative | None = None

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if (self.path is None) == (self.hub is None):
            raise ValueError("give either path (a file, a glob or a list of them) or hub (a dataset on the Hub).")
        if self.path and (stray := [key for key in HubDataset.model_fields if getattr(self, key)]):
            raise ValueError(f"{stray[0]} belongs to a source with hub, and this one has path. Remove it.")
        return self

    @model_serializer(mode="wrap")
    def _only_what_was_given(self, serialize: SerializerFunctionWrapHandler) -> Json:
        return {key: value for key, value in serialize(self).items() if key in self.model_fields_set}

    @property
    def source(self) -> Source:
        return self.path or HubDataset(**self.model_dump(include=set(HubDataset.model_fields)))

    @property
    def own(self) -> Json:
        """Its `data` keys."""
        return self.model_dump(include=set(DataSettings.model_fields))

    def over(self, data: DataSettings) -> DataSettings:
        return data.model_copy(update=self.own)


def mixed_sources(dataset: object) -> list[MixedSource]:
    """Empty for a dataset that is no mixture, such as a list of files."""
    return [item for item in dataset if isinstance(item, MixedSource)] if isinstance(dataset, list) else []


def _one_kind(value: Any, _: Any, info: ValidationInfo) -> Any:
    """A list with any keys in it is a mixture. Left to the union, each kind would complain of the other's items."""
    only_in_lists = MixedSource.model_fields.keys() - HubDataset.model_fields.keys()
    if isinstance(value, dict) and (keys := sorted(only_in_lists & value.keys())):
        raise ValueError(f"{keys[0]} is a key of a source in a list. Write it as [{{{keys[0]}: ...}}], even for one.")
    mixed = isinstance(value, list) and any(isinstance(item, dict | MixedSource) for item in value)
    value = [{"path": item} if isinstance(item, str) else item for item in value] if mixed else value
    return _adapter(mixed).validate_python(value, strict=True, context=info.context)


@functools.cache
def _adapter(mixed: bool) -> TypeAdapter[Any]:
    return TypeAdapter(list[MixedSource] if mixed else Source)


def _weighs_all_or_none(value: Any) -> Any:
    weights = [source.weight for source in mixed_sources(value)]
    if None in weights and set(weights) != {None}:
        raise ValueError(
            f"source {weights.index(None)} (counted from 0) has no weight, and another has one. Give every source a "
            "weight, or none to show each in proportion to its rows."
        )
    if set(weights) == {0}:
        raise ValueError("every weight is 0, which leaves nothing to train on. Raise one.")
    return value


Sources = Annotated[Source | list[MixedSource], WrapValidator(_one_kind), AfterValidator(_weighs_all_or_none)]
"""What a recipe's `dataset` holds: one source, or a mixture."""
