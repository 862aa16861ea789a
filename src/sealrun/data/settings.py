"""The recipe's `dataset` and `data` keys."""

from typing import Literal

from sealrun.settings import LocalPath, Section, Text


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
    overlong: Literal["error", "drop"] = "error"
    plain_text: bool = False
