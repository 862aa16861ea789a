"""Finds the files that a `dataset` key stands for."""

import glob
import json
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
    if folder := manifest_folder(source):
        return _shards(Path(folder).resolve()), source
    return [path for name in ([source] if isinstance(source, str) else source) for path in _local_files(name)], source


def manifest_folder(source: Source) -> str | None:
    """Where `source` is one manifest, and nothing else."""
    names = [source] if isinstance(source, str) else source if isinstance(source, list) else []
    return names[0] if len(names) == 1 and os.path.isfile(Path(names[0], "manifest.json")) else None  # noqa: PTH113


def short_names(paths: list[Path]) -> list[str]:
    """The files' names, with as much of their folders as tells them apart."""
    if len({path.name for path in paths}) == len(set(paths)):
        return [path.name for path in paths]
    return [str(path.relative_to(os.path.commonpath(paths))) for path in paths]


def _shards(manifest: Path) -> list[Path]:
    """Unchecked: `open_dataset` holds them, and this list, against the manifest's hashes."""
    listing = manifest / "shards.json"
    try:
        paths = [Path(os.path.normpath(manifest / shard["path"])) for shard in json.loads(listing.read_bytes())]
    except (OSError, ValueError, LookupError, TypeError):
        paths = []
    if not paths:
        raise InputError(f"{listing} is missing or damaged. Restore it, or make the manifest again.")
    if gone := next((path for path in paths if not path.is_file()), None):
        raise InputError(f"{gone}, which a manifest needs, is missing.\nKeep a manifest and its shards together.")
    return paths


def _local_files(name: str) -> list[Path]:
    path = Path(name).absolute()
    try:
        if path.name == "manifest.json" and path.with_name("shards.json").is_file():
            raise InputError(f"{path} is one file of a manifest. Name its folder, {path.parent}.")
        if path.is_file():
            return [path]
        if (path / "manifest.json").is_file():
            raise InputError(
                f"{path} is a manifest, which is taken only as a whole dataset or source. Name its shards here, "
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
