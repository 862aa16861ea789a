"""The files that a script appends to.

They may lie anywhere, so each seal adds their new bytes to a copy inside the run. That copy is a log like any other:
sealed by prefix, uploaded, and cut back. A resume then brings each file to what its copy holds.
"""

import gc
import io
import os
import shutil
from bz2 import BZ2File
from collections.abc import Sequence
from contextlib import suppress
from gzip import GzipFile
from lzma import LZMAFile
from pathlib import Path
from typing import IO, Any

from sealrun.errors import InputError, SealrunError
from sealrun.runs import layout
from sealrun.runs.chain import final_seal, sealed_chain
from sealrun.runs.logs import RunningDigest, begins_with
from sealrun.runs.seals import CheckpointSeal, Digest
from sealrun.runs.session import Session
from sealrun.storage import Json, hash_value, sync
from sealrun.training.workers import Workers

File = str | os.PathLike[str] | IO[Any]
_COMPRESSORS = {GzipFile, BZ2File, LZMAFile}
_WRITERS = {io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO, *_COMPRESSORS}
_COMPARED_BYTES = 4096


class Appended:
    """Every rank makes every call. Each names files of its own, and the first to name one looks after it."""

    def __init__(self, files: Sequence[File], run: Path, team: Workers) -> None:
        self._files, self._run, self._team = files, run, team
        self.paths: dict[str, Path] = {}
        """Of all ranks, by the name of the copy."""
        self._own: dict[str, Path] = {}
        for rank, named in enumerate(team.together(lambda: [_place(file, run) for file in files])):
            for name, path in named:
                if name not in self.paths and path not in self.paths.values():
                    self.paths[name] = path
                    self._own |= {name: path} if rank == team.rank else {}

    def bring_back(self, session: Session) -> Json:
        """Call it once the session is open. Returns how each file began, for the run's choices."""
        first = session.choices.appended if session.choices else {}
        sealed, current = session.lead(lambda: self._sealed_names(session))
        for name in sorted(current - self.paths.keys()) if self._team.rank == 0 else []:
            message = f"The script no longer names the file of which {name} is the copy, so that is not cut back."
            session.notify("appended_unnamed", message, log=name)
        if not self.paths:
            return {}
        handles = self._flush()

        def bring_back_own() -> list[tuple[str, Json, str | None]]:
            return [
                (name, first.get(name) or _digest(path).model_dump(), self._restore(session, name))
                if name in current
                else (name, *self._begin(session, name, first.get(name), has_copy=name in sealed))
                for name, path in self._own.items()
            ]

        outcomes = [outcome for own in self._team.together(bring_back_own) for outcome in own]
        for handle in handles:  # one that is not in append mode would write at its old place
            handle.seek(0, os.SEEK_END)
        for name, _, change in outcomes if self._team.rank == 0 else []:
            if change:
                session.notify("appended_restored", change, log=name)
        return {name: digest for name, digest, _ in outcomes}

    def _sealed_names(self, session: Session) -> tuple[set[str], set[str]]:
        """The copies in the newest seal, and those of them that the start which made it kept up with their files."""
        run, step = self._run, session.step
        head = final_seal(run) if session.result else sealed_chain(run, session.job.plan_id, [step]).get(step)
        sealed = {name for name in head.logs if name.startswith(layout.APPENDED)} if head else set()
        choices = head.run.choices if isinstance(head, CheckpointSeal) else None
        return sealed, sealed.intersection(choices.appended) if choices else sealed

    def _begin(self, session: Session, name: str, first: Json | None, *, has_copy: bool) -> tuple[Json, str | None]:
        """The checkpoint was made without the file. What that held when it was named is the user's, and stays."""
        path = self._own[name]
        if session.result:
            return {}, None
        if not has_copy:
            session.hold.quarantine().take(self._run / name)
        elif not begins_with(path, _digest(self._run / name)):
            change = self._restore(session, name)
            return _digest(path).model_dump(), change
        if first and begins_with(path, Digest(**first)):
            return first, _cut(session, name, path, first["size"])
        return _digest(path).model_dump(), None

    def _restore(self, session: Session, name: str) -> str | None:
        path, sealed = self._own[name], _digest(self._run / name)
        if not sealed.size and not path.exists():
            return f"{path} is in appends, but nothing has written it. If the script writes another file, name that."
        if begins_with(path, sealed):  # after the end of training, the script may add what it likes
            return None if session.result else _cut(session, name, path, sealed.size)
        message = f"{path} was missing or short, and is again as it was sealed."
        if not begins_with(self._run / name, _digest(path)):
            if session.result and not name.startswith(layout.APPENDED_HERE):  # it may be edited, or another run's
                return f"{path} has changed since the run ended, and stays. What was sealed is in {self._run / name}."
            shutil.copyfile(path, kept := session.hold.quarantine().place_for(name))
            sync(kept)
            message = f"{path} had changed, and is again as it was sealed. What it held is in {kept}."
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(self._run / name, path)  # in place, since the script may have it open
        return message

    def take_in(self, session: Session) -> None:
        """Has the next seal cover all that the ranks have written so far."""

        def copy_own() -> None:
            for name in self._own:
                self._copy_on(session, name)

        if self.paths:
            self._flush()
            self._team.together(copy_own)
            session.follow(list(self.paths))

    def _copy_on(self, session: Session, name: str) -> None:
        path = self._own[name]
        session.hold.require()
        (self._run / name).parent.mkdir(parents=True, exist_ok=True)
        with (
            session.hold.appending(self._run / name) as copy,
            path.open("rb") if path.exists() else io.BytesIO() as file,
        ):
            start = copy.seek(max(copy.tell() - _COMPARED_BYTES, 0))
            known = copy.read()
            file.seek(start)
            if file.read(len(known)) != known:
                raise SealrunError(
                    f"{path} no longer holds what the last checkpoint sealed of it, so this one is not made.\n"
                    'Only append to it (mode "a"), or leave it out of appends. The same command then goes on.'
                )
            shutil.copyfileobj(file, copy)
        sync(self._run / name)

    def _flush(self) -> list[Any]:
        """Returns this process's open handles on the files, once every rank has flushed its own."""
        handles: list[Any] = []
        self._team.together(lambda: handles.extend(self._flush_own()))
        return handles

    def _flush_own(self) -> list[Any]:
        """Handles are looked for, since a logger or a CSV writer keeps its own to itself."""
        files = {(stat.st_dev, stat.st_ino) for stat in (path.stat() for path in self.paths.values() if path.exists())}
        handles: list[Any] = []
        candidates: list[Any] = [*self._files, *gc.get_objects()]
        for each in candidates:
            if type(each) in _WRITERS:
                with suppress(ValueError, AttributeError, OSError):  # it is closed, or has no file
                    stat = os.fstat(each.fileno())
                    handles += [each] if each.writable() and (stat.st_dev, stat.st_ino) in files else []
        if any(type(handle) in _COMPRESSORS for handle in handles):
            raise InputError(
                "A file in appends is open in a compressor, whose stream would be unreadable once it is cut back.\n"
                "Write it plainly, or open and close it for each write."
            )
        for handle in handles:
            handle.flush()
            os.fsync(handle.fileno())
        return handles


def _place(file: File, run: Path) -> tuple[str, Path]:
    """The name of the copy, and the file. The name is the same after output_dir or the working folder has moved."""
    given = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"appends holds {file!r}, which is neither a path nor an open file with one. Give its path.")
    path = (given := Path(given).expanduser()).resolve()
    if not path.is_file() and (path.exists() or "*" in str(given)):
        raise InputError(
            f"appends holds {given}, which is not a plain file. Name each file that the script appends to."
        )
    if not isinstance(file, str | os.PathLike) and not _is_at(file, path):
        raise InputError(
            f"appends holds an open file named {given}, which is not the file {path}. Give its whole path."
        )
    if path.is_relative_to(run.resolve()):
        raise InputError(f"appends holds {given}, which lies in Sealrun's own folder. Put it beside {run.name}.")
    ways = [(Path(os.path.normpath(given.absolute())), run.parent), (path, run.parent.resolve())]
    inside = [each.relative_to(output).as_posix() for each, output in ways if each.is_relative_to(output)]
    if inside and "\\" not in inside[0] and layout.is_content(f"{layout.APPENDED_HERE}{inside[0]}"):
        return f"{layout.APPENDED_HERE}{inside[0]}", path
    label = hash_value(inside[0] if inside else os.path.normpath(given))[:8]
    return f"{layout.APPENDED}elsewhere/{label}-{path.name[-48:].replace(chr(92), '_')}", path


def _is_at(file: IO[Any], path: Path) -> bool:
    """Its name may be from another working folder."""
    try:
        return file.closed or os.path.samestat(os.fstat(file.fileno()), path.stat())
    except OSError:
        return False


def _digest(path: Path) -> Digest:
    return RunningDigest().read(path).digest


def _cut(session: Session, name: str, path: Path, size: int) -> str | None:
    if not (more := path.stat().st_size - size):
        return None
    with path.open("r+b") as file, (kept := session.hold.quarantine().place_for(f"{name}.tail")).open("wb") as tail:
        file.seek(size)
        shutil.copyfileobj(file, tail)
        tail.flush()
        os.fsync(tail.fileno())
        file.truncate(size)
    return f"{path} is cut back to step {session.step:,}. The {more:,} bytes that followed are in {kept}."
