"""Places that hold a copy of a run. A file arrives whole or not at all, and a missing one is FileNotFoundError."""

import shutil
from pathlib import Path
from typing import Protocol

from sealrun.errors import InputError, needs_extra
from sealrun.runs.layout import is_unfinished
from sealrun.runs.seals import entries
from sealrun.storage import staged


class Store(Protocol):
    def names(self) -> set[str]: ...

    def read(self, name: str) -> bytes: ...

    def write(self, name: str, content: bytes) -> None: ...

    def get(self, name: str, target: Path) -> None: ...

    def put(self, source: Path, name: str) -> None: ...

    def remove(self, name: str) -> None: ...


class FolderStore:
    def __init__(self, root: Path) -> None:
        self._root = root

    def __str__(self) -> str:
        return str(self._root)

    def names(self) -> set[str]:
        return {name for name in entries(self._root) if not any(map(is_unfinished, name.split("/")))}

    def _file(self, name: str) -> Path:
        path = self._root / name
        if path.resolve() != self._root.resolve() / name:
            raise FileNotFoundError(f"{path} is a link")
        return path

    def read(self, name: str) -> bytes:
        return self._file(name).read_bytes()

    def write(self, name: str, content: bytes) -> None:
        with staged(self._root / name) as partial:
            partial.write_bytes(content)

    def get(self, name: str, target: Path) -> None:
        shutil.copyfile(self._file(name), target)

    def put(self, source: Path, name: str) -> None:
        with staged(self._root / name) as partial:
            shutil.copyfile(source, partial)

    def remove(self, name: str) -> None:
        path = self._root / name
        path.unlink(missing_ok=True)
        while (path := path.parent) != self._root and not any(path.iterdir()):
            path.rmdir()


class FsspecStore:
    def __init__(self, url: str) -> None:
        self._url, scheme = url, url.partition("://")[0]
        extra = {"s3": "s3", "gs": "gcs", "gcs": "gcs"}.get(scheme, "remote")
        with needs_extra(extra, f"checkpoint.remote {url}"):
            import fsspec
        # The uploader tries again later by itself, so a pause need not sit through the client's long retries.
        options = {"config_kwargs": {"retries": {"total_max_attempts": 1}}} if scheme == "s3" else {}
        try:
            self._files, self._root = fsspec.url_to_fs(
                url, use_listings_cache=False, skip_instance_cache=True, **options
            )
        except ImportError as error:
            remedy = f'pip install ".[{extra}]" in a clone of Sealrun' if extra != "remote" else "install that"
            raise InputError(
                f"checkpoint.remote {url} needs another package ({error}).\nTo go on, {remedy}."
            ) from error
        except ValueError as error:
            raise InputError(f"checkpoint.remote {url}: {error}. Give s3://, gs:// or a folder.") from error

    def __str__(self) -> str:
        return self._url

    def names(self) -> set[str]:
        prefix = f"{self._root}/"
        return {path.removeprefix(prefix) for path in self._files.find(self._root) if not path.endswith("/")}

    def read(self, name: str) -> bytes:
        return bytes(self._files.cat_file(f"{self._root}/{name}"))

    def write(self, name: str, content: bytes) -> None:
        self._files.pipe_file(f"{self._root}/{name}", content)

    def get(self, name: str, target: Path) -> None:
        self._files.get_file(f"{self._root}/{name}", str(target))

    def put(self, source: Path, name: str) -> None:
        self._files.put_file(str(source), f"{self._root}/{name}")

    def remove(self, name: str) -> None:
        self._files.rm_file(f"{self._root}/{name}")


def open_store(address: str, run: Path) -> Store:
    if "://" in address.removeprefix("file://"):
        return FsspecStore(address)
    folder, run = Path(address.removeprefix("file://")).resolve(), run.resolve()
    if folder.is_relative_to(run) or run.is_relative_to(folder):
        raise InputError(f"checkpoint.remote {folder} overlaps output_dir {run}. Give a folder on another disk.")
    return FolderStore(folder)
