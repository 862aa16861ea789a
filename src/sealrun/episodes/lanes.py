"""A thread for each episode, in the tools' process."""

import asyncio
import ctypes
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from sealrun.scoring.awaiting import event_loop

Job = Callable[[], Any]


class _Abandoned(BaseException):
    """Passes a tool's `except Exception`."""


class Lane:
    """One episode's thread. What an environment opens in `reset`, such as an SQLite file, may be bound to it."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._jobs: SimpleQueue[tuple[Job, Future[Any]] | None] = SimpleQueue()
        self._running: Future[Any] | None = None
        self._awaited: Future[Any] | None = None

    def submit(self, job: Job) -> Future[Any]:
        if self._thread is None:
            self._jobs = SimpleQueue()
            self._thread = threading.Thread(target=_serve, args=[self._jobs], name="sealrun-episode", daemon=True)
            self._thread.start()
        self._running = Future()
        self._jobs.put((job, self._running))
        return self._running

    def result_of(self, value: Any) -> Any:
        """For a job: waits for what an async function has returned."""
        if not inspect.iscoroutine(value):
            return value
        self._awaited = asyncio.run_coroutine_threadsafe(value, event_loop())
        return self._awaited.result()

    def leave(self) -> None:
        """A job that is still running is interrupted as soon as it runs Python again. The next gets a new thread."""
        if (thread := self._thread) and self._running and not self._running.done():
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(_Abandoned))
            if self._awaited:
                self._awaited.cancel()
        self._jobs.put(None)
        self._thread = None


def _serve(jobs: SimpleQueue[tuple[Job, Future[Any]] | None]) -> None:
    with suppress(_Abandoned):
        for job, future in iter(jobs.get, None):
            try:
                value = job()
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(value)
