"""The docs and the recipe schema name the same keys."""

import re
from pathlib import Path
from typing import get_args, get_origin

from pydantic import BaseModel

from sealrun.plans.recipe import Recipe

ROOT = Path(__file__).parents[2]
# A file's name, a class in one of the packages, or a placeholder for any key.
NO_KEY = re.compile(r"\.(jsonl?|ya?ml|toml|csv|py|md|txt|html|safetensors|bin|parquet|[A-Z]\w+|\*)$")


def keys_below(annotation):
    """Dotted keys. A list's places are left out, and a key of the user's choosing is written NAME."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield name
            yield from (f"{name}.{key}" for key in keys_below(field.annotation))
    elif get_origin(annotation) is dict:
        yield from ["NAME", *(f"NAME.{key}" for key in keys_below(get_args(annotation)[1]))]
    else:
        for argument in get_args(annotation):
            yield from keys_below(argument)


def named_keys():
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        for text in re.findall(r"`(?:--set )?([a-z_]+(?:\[\d*\]|\.[\w<>*]+)*)(?:`|=|: )", page.read_text()):
            yield page.name, re.sub(r"\[\d*\]|\.(\d+|N)(?=\.)", "", text)


KEYS = set(keys_below(Recipe))


def test_every_key_of_the_schema_is_documented():
    named = {key for _, key in named_keys()}
    # A Hub dataset has the same keys wherever it stands.
    wanted = {re.sub(r"^\w+\.dataset\.", "dataset.", key) for key in KEYS if not key.endswith("NAME")}
    assert sorted(wanted - named) == []


def test_no_page_names_a_key_that_is_gone():
    known = re.compile("|".join(re.sub("NAME$", ".+", re.escape(key)).replace("NAME", "[^.]+") for key in KEYS))
    dotted = [(page, key) for page, key in named_keys() if "." in key and key.partition(".")[0] in Recipe.model_fields]
    assert len(dotted) > 50
    assert [(page, key) for page, key in dotted if not known.fullmatch(key) and not NO_KEY.search(key)] == []
