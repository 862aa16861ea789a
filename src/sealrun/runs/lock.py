"""One writer for each run. The operating system frees the lock when its holder dies."""

import fcntl
from contextlib import AbstractContextManager
from pathlib import Path

from filelock import FileLock, Timeout

from sealrun.errors import InputError
from sealrun.runs.layout import LOCK


def take_lock(run: Path) -> AbstractContextManager[object]:
    run.mkdir(parents=True, exist_ok=True)
    try:
        return FileLock(run / LOCK, thread_local=False).acquire(timeout=0.5)  # `is_live` holds it for an instant
    except Timeout:
        raise InputError(
            f"{run} is in use: another process is running it. Wait for that one, stop it, or choose another output_dir."
        ) from None


def is_live(run: Path) -> bool:
    """Whether a process holds the lock. Unlike taking it, this writes nothing."""
    try:
        with (run / LOCK).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
