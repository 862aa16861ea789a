"""Runs the user's code for many episodes side by side, and gives up on a call that takes too long."""

import asyncio
import ctypes
import inspect
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import redirect_stdout, suppress
from queue import SimpleQueue
from typing import Any

from sealrun.scoring.functions import event_loop
from sealrun.usercode import calls
from sealrun.watchdog import Clock

Job = Callable[[], Any]
_TICK = 0.02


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
            calls.broke_off = True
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


def side_by_side(
    work: Sequence[tuple[Lane, Sequence[Job]]], seconds: float, most: int
) -> list[list[Future[Any] | None]]:
    """A lane does its jobs in order, and at `most` so many run at once. None stands for one that ran out of time."""
    done: list[list[Future[Any] | None]] = [[] for _ in work]
    waiting, clock = deque(number for number, (_, jobs) in enumerate(work) if jobs), Clock()
    running: dict[Future[Any], tuple[int, float]] = {}
    with redirect_stdout(sys.stderr):  # stdout belongs to --json
        while waiting or running:
            while waiting and len(running) < most:
                lane, jobs = work[number := waiting.popleft()]
                running[lane.submit(jobs[len(done[number])])] = number, clock.now() + seconds
            wait(running, _TICK, FIRST_COMPLETED)
            now = clock.now()
            for future, (number, deadline) in list(running.items()):
                if (returned := future.done()) or now >= deadline:
                    lane, jobs = work[number]
                    del running[future]
                    done[number].append(future if returned else None)
                    if not returned:
                        lane.leave()
                    if len(done[number]) < len(jobs):
                        waiting.appendleft(number)
    return done
