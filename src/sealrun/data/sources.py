"""Finds the files that a `dataset` key stands for."""

import glob
import os
from pathlib import Path

from sealrun import hub
from sealrun.data.settings import HubDataset, Source
from sealrun.errors import InputError
from sealrun.hub_layout import choose_files


def find_files(source: Source) -> tuple[list[Path], Source]:
    """The files in reading order, and the source with its Hub revision pinned to a commit."""
    if isinstance(source, HubDataset):
        return _hub_files(source)
    if not source:
        raise InputError("dataset is an empty list. Name at least one file.")
    return [path for name in ([source] if isinstance(source, str) else source) for path in _local_files(name)], source


def short_names(paths: list[Path]) -> list[str]:
    """The files' names, with as much of their folders as tells them apart."""
    if len({path.name for path in paths}) == len(set(paths)):
        return [path.name for path in paths]
    return [str(path.relative_to(os.path.commonpath(paths))) for path in paths]


def _local_files(name: str) -> list[Path]:
    path = Path(name).absolute()
    try:
        if path.is_file():
            return [path]
        if (path / "manifest.json").is_file():
            raise InputError(
                f"{path} is a manifest, which a recipe takes only as a whole dataset or source. Name its shards here, "
                "or to mix manifests write each as a source: [{path: A}, {path: B}]."
            )
        if path.is_dir():
            raise InputError(f'{path} is a folder. Name its files, as in "{path.name}/*.jsonl".')
        if path.exists():
            raise InputError(f"{path} is not a regular file, so it cannot be read twice. Save the rows to a file.")
        # The folders that exist are no pattern, even if their names hold brackets.
        root = next(folder for folder in path.parents if folder.is_dir())
        pattern = str(path.relative_to(root))
        matches = sorted(glob.glob(pattern, root_dir=root, recursive=True))  # noqa: PTH207 (skips hidden files)
        found = [root / match for match in matches if (root / match).is_file()]
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from error
    if found:
        return found
    if glob.escape(pattern) != pattern:
        raise InputError(f"No file matches {path}. Check the pattern; a recipe's paths are relative to the recipe.")
    raise InputError(
        f"{path} does not exist. Check the path; a recipe's paths are relative to the recipe, "
        "and a dataset on the Hub is written as {hub: owner/name}."
    )


def _hub_files(source: HubDataset) -> tuple[list[Path], HubDataset]:
    allowed = source.allow_download
    commit = hub.pin(source.hub, source.revision, kind="dataset", allow_download=allowed)
    listed = hub.list_files(source.hub, commit, kind="dataset", allow_download=allowed)
    names = choose_files(source.hub, listed, [source.files] if isinstance(source.files, str) else source.files)
    folder = hub.fetch(source.hub, commit, list(map(glob.escape, names)), kind="dataset", allow_download=allowed)
    return [folder / name for name in names], source.model_copy(update={"revision": commit})
