"""The keys of another tool's file, and what has become of each."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from sealrun.errors import InputError
from sealrun.plans.faults import show_value
from sealrun.plans.foreign_keys import SECTIONS, Fate, tool_of
from sealrun.storage import Json

T = TypeVar("T")
IDLE = "it is empty, or asks for what Sealrun does anyway"
_WORDS = {"yes": True, "on": True, "true": True, "no": False, "off": False, "false": False}
_KINDS = {str: "text", float: "a number", list: "a list", dict: "keys with values"}


class Setting(NamedTuple):
    value: Any
    keys: tuple[str, ...]
    """Theirs, which it comes from."""
    note: str = ""


class Ledger:
    def __init__(self, path: Path, document: Json, folder: Path) -> None:
        self.path, self.tool = path, tool_of(document)
        self.folder = folder
        """The recipe's."""
        self.given: Json = {}
        """Their keys, dotted where they lie inside others. Without the empty ones."""
        self.defaults: Json = {}
        self.settings: dict[str, Setting] = {}
        """By our dotted keys."""
        self.left_out: dict[str, tuple[Fate, str]] = {}
        self.steps: list[str] = []
        """What the user must do before training."""
        for key, value in document.items():
            self.add(str(key), value, nested=key in SECTIONS.split())

    def add(self, key: str, value: Any, *, nested: bool = False) -> None:
        if value in (None, "", [], {}):
            self.leave([key], "unneeded", IDLE)
        elif nested and isinstance(value, dict):
            for name, item in value.items():
                self.add(f"{key}.{name}", item)
        else:
            self.given[key] = value

    def open(self, key: str) -> None:
        """If `key` holds other keys, each of them is to have a fate of its own."""
        if isinstance(self.given.get(key), dict):
            self.add(key, self.given.pop(key), nested=True)

    def get(self, key: str, kind: type[T]) -> T | None:
        """The file's value, or else the tool's default."""
        value: Any = self.given.get(key, self.defaults.get(key))
        if kind is float and type(value := plain(value)) is int:
            return value  # type: ignore[return-value]
        if kind is str and type(value) in (int, float):
            value = str(value)
        if value is not None and not isinstance(value, kind):
            raise InputError(f"{self.path}: {key} is {show_value(value)}. It must be {_KINDS[kind]}.")
        return value

    def names(self, key: str) -> list[str]:
        """A list, which may be written with commas."""
        return as_names(self.given.get(key, []))

    def find(self, names: str) -> str:
        """The first of them that the file has, perhaps in its `trl` section, or "" if it has none."""
        return next((key for name in names.split() for key in (name, f"trl.{name}") if key in self.given), "")

    def set(self, ours: str, value: Any, keys: Iterable[str] = (), note: str = "") -> None:
        known = tuple(key for key in keys if key in self.given or key in self.defaults)
        self.settings[ours] = Setting(value, known, note)

    def value(self, ours: str) -> Any:
        return self.settings[ours].value if ours in self.settings else None

    def leave(self, keys: Iterable[str], fate: Fate, why: str) -> None:
        self.left_out |= {key: (fate, why) for key in keys if key}

    def skip(self, keys: Iterable[str], why: str) -> None:
        """Says why those of `keys` that the file has are not needed."""
        self.leave(filter(self.given.__contains__, keys), "unneeded", why)

    def withdraw(self, ours: str, why: str, fate: Fate = "unneeded") -> None:
        """Takes back a setting, or all those of a section."""
        for name in [name for name in self.settings if f"{name}.".startswith(f"{ours}.")]:
            self.leave(filter(self.given.__contains__, self.settings.pop(name).keys), fate, why)

    def unsettled(self) -> list[str]:
        settled = {*self.left_out, *(key for setting in self.settings.values() for key in setting.keys)}
        return [key for key in self.given if key not in settled]

    def bases(self) -> Iterator[Path]:
        """The tools read a path from the folder that they start in. That is this one, or most likely the file's own, or
        one above it, as with examples/lora/sft.yaml."""
        yield Path.cwd()
        yield from self.path.absolute().parents[:3]

    def locate(self, name: str) -> Path:
        """Where `name` exists, or else where it would lie from the current folder."""
        places = [base / os.path.expanduser(name) for base in self.bases()]  # noqa: PTH111 (leaves an unknown ~user)
        return next(filter(os.path.exists, places), places[0])


def as_names(value: Any) -> list[str]:
    items = value if isinstance(value, list) else str(value).split(",")
    return [name for item in items if (name := str(item).strip())]


def plain(value: Any) -> Any:
    """As the tools read a switch or a number: they take `yes`, "2e-4" and 500.0."""
    if isinstance(value, str):
        value = _WORDS.get(value.lower(), value)
    if isinstance(value, str) and re.match(r"[-+.\d]", value):
        with suppress(ValueError):
            value = float(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value
