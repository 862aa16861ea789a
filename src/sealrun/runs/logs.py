"""The append-only logs, which are cut back to a seal on resume, and the events, which never are."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from sealrun.runs.layout import EVENTS, Quarantine
from sealrun.runs.seals import FORMAT, Digest
from sealrun.storage import Json, staged, timestamp

_BLOCK = 1 << 20


def encode(lines: Iterable[Json]) -> bytes:
    return "".join(json.dumps(line, allow_nan=False) + "\n" for line in lines).encode()


def read_lines(path: Path) -> Iterator[Json]:
    """The whole lines of a log. A line that a kill or a bad disk tore is passed over."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        yield from _parsed(file)


def last_lines(path: Path) -> list[Json]:
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _BLOCK // 16))
        return list(_parsed(file))
    return []


def _parsed(lines: Iterable[bytes]) -> Iterator[Json]:
    for line in lines:
        with suppress(ValueError):
            if isinstance(value := json.loads(line), dict):
                yield value


def log_names(run: Path) -> list[str]:
    return sorted(path.name for path in run.glob("*.jsonl") if path.name != EVENTS)


class RunningDigest:
    """The digest of a growing prefix of a file, each byte of which is read once."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self.size = 0

    def add(self, content: bytes) -> None:
        self._hash.update(content)
        self.size += len(content)

    def read(self, path: Path, size: int | None = None) -> "RunningDigest":
        """Reads on to `size` bytes, or to the end of the file."""
        with suppress(FileNotFoundError), path.open("rb") as file:
            file.seek(self.size)
            while block := file.read(_BLOCK if size is None else max(0, min(_BLOCK, size - self.size))):
                self.add(block)
        return self

    @property
    def digest(self) -> Digest:
        return Digest(size=self.size, sha256=self._hash.hexdigest())


class Logs:
    def __init__(self, run: Path) -> None:
        self._run = run
        self._running = {name: RunningDigest().read(run / name) for name in log_names(run)}

    def append(self, lines: Mapping[str, list[Json]]) -> None:
        for name, values in lines.items():
            if content := encode(values):
                with (self._run / name).open("ab") as file:
                    file.write(content)
                self._running.setdefault(name, RunningDigest()).add(content)

    def digests(self) -> dict[str, Digest]:
        return {name: running.digest for name, running in sorted(self._running.items())}


def cut_logs(run: Path, sealed: Mapping[str, Digest], step: int, quarantine: Quarantine) -> list[str]:
    """Cuts each log back to its seal, and returns the names of those that no longer match it."""
    damaged = []
    for name in sorted({*log_names(run), *sealed}):
        path = run / name
        if name not in sealed:
            quarantine.take(path)
        elif path.is_symlink() or RunningDigest().read(path, sealed[name].size).digest != sealed[name]:
            damaged.append(name)
            _salvage(path, step, quarantine)
        elif path.stat().st_size > sealed[name].size:
            with path.open("r+b") as file, quarantine.place_for(f"{name}.tail").open("wb") as tail:
                file.seek(sealed[name].size)
                shutil.copyfileobj(file, tail)
                tail.flush()
                file.truncate(sealed[name].size)
    return damaged


def _salvage(path: Path, step: int, quarantine: Quarantine) -> None:
    with staged(path) as partial, partial.open("wb") as file:
        for line in read_lines(path):
            if not isinstance(line.get("step"), int) or line["step"] <= step:
                file.write(json.dumps(line).encode() + b"\n")
        quarantine.take(path)


def append_event(run: Path, kind: str, message: str, details: Mapping[str, object]) -> None:
    event = {"format": FORMAT, "time": timestamp(), "kind": kind, "message": message, **details}
    line = json.dumps(event, default=str).encode() + b"\n"
    with (run / EVENTS).open("a+b") as file:
        torn = file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"
        file.write(b"\n" + line if torn else line)
