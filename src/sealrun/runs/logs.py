"""The append-only logs, which are cut back to a seal on resume, and the events, which never are."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from sealrun.runs.interfaces import Notify
from sealrun.runs.layout import EVENTS
from sealrun.runs.lock import Hold
from sealrun.runs.seals import FORMAT, Digest
from sealrun.storage import Json, timestamp

_BLOCK = 1 << 20
_EVENT_TEXTS = ("time", "kind", "message")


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
        with suppress(ValueError, RecursionError):
            if isinstance(value := json.loads(line), dict):
                yield value


def is_step(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**53


def is_measure(value: Any) -> bool:
    """Whether a value from a log, which if damaged may hold anything, is a number that can be shown and drawn."""
    return type(value) in (int, float) and abs(value) < 1e300


def read_events(run: Path) -> list[Json]:
    """The events that have their time, kind and message as text. A step that is none becomes 0."""
    events = (line for line in read_lines(run / EVENTS) if all(isinstance(line.get(key), str) for key in _EVENT_TEXTS))
    return [event if is_step(event.get("step")) else event | {"step": 0} for event in events]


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
    def __init__(self, hold: Hold, sealed: Iterable[str], notify: Notify) -> None:
        self._hold, self._notify = hold, notify
        self._running = {name: RunningDigest().read(hold.run / name) for name in sealed}

    def append(self, lines: Mapping[str, list[Json]]) -> None:
        for name, values in lines.items():
            if content := encode(values):
                path = self._hold.run / name
                # Only now is it known that the run has a log of this name.
                if name not in self._running and os.path.lexists(path):
                    self._notify(
                        "log_set_aside", f"{name} is in no seal, and the run needs its name. It goes to quarantine."
                    )
                    self._hold.quarantine().take(path)
                with self._hold.appending(path) as file:
                    file.write(content)
                self._running.setdefault(name, RunningDigest()).add(content)

    def follow(self, names: Iterable[str]) -> None:
        """Takes in what others have appended to these logs."""
        for name in names:
            self._running.setdefault(name, RunningDigest()).read(self._hold.run / name)

    def digests(self) -> dict[str, Digest]:
        return {name: running.digest for name, running in sorted(self._running.items())}


def begins_with(path: Path, sealed: Digest) -> bool:
    return path.is_file() and not path.is_symlink() and RunningDigest().read(path, sealed.size).digest == sealed


def cut_back(hold: Hold, name: str, size: int) -> None:
    """What follows the first `size` bytes goes to quarantine."""
    with hold.appending(hold.run / name) as file, hold.quarantine().place_for(f"{name}.tail").open("wb") as tail:
        file.seek(size)
        shutil.copyfileobj(file, tail)
        tail.flush()
        file.truncate(size)


def salvage(hold: Hold, name: str, step: int) -> None:
    """Writes a log again from what can be read of it up to `step`. The original goes to quarantine."""
    path = hold.run / name
    with hold.staged(path) as partial, partial.open("wb") as file:
        for line in _parsed(_records(path)):
            if not is_step(line.get("step")) or line["step"] <= step:
                file.write(json.dumps(line).encode() + b"\n")
        hold.quarantine().take(path)


def copy_again(hold: Hold, name: str, sealed: Digest, original: Path | None) -> None:
    """As `salvage`, for a log that is a copy of `original`. If both are damaged, the longer one is taken."""
    path = hold.run / name
    sources = [each for each in (original, path) if each and each.is_file()]
    sources.sort(key=lambda each: (not begins_with(each, sealed), -min(each.stat().st_size, sealed.size)))
    with hold.staged(path) as partial:
        shutil.copyfile(sources[0], partial) if sources else partial.touch()
        os.truncate(partial, min(partial.stat().st_size, sealed.size))
        hold.quarantine().take(path)


def _records(path: Path) -> Iterator[bytes]:
    """The lines of a log, of which those that a formatter has spread over several are joined again."""
    spread: list[bytes] = []
    with suppress(FileNotFoundError, IsADirectoryError), path.open("rb") as file:
        for line in file:
            if line.startswith(b"{"):
                spread.clear()
            spread.append(line)
            if line.startswith(b"}"):
                line = b"".join(spread)
                spread.clear()
            yield line


def append_event(hold: Hold, kind: str, message: str, details: Mapping[str, object]) -> None:
    event = {"format": FORMAT, "time": timestamp(), "kind": kind, "message": message, **details}
    line = json.dumps(event, default=str).encode() + b"\n"
    with hold.appending(hold.run / EVENTS) as file:
        torn = file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"
        file.write(b"\n" + line if torn else line)
