"""Has the user's tools run in a process of their own, side by side, and outlives a call that jams or ends it.

Only another process can time out code that keeps Python's lock. It is then replaced, and its environments are rebuilt.
"""

import itertools
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from sealrun.episodes.serving import Answer, Key
from sealrun.errors import SealrunError
from sealrun.usercode import function_seconds
from sealrun.usersources import Sources
from sealrun.watchdog import Clock

_TICK = 0.02
_JAMMED_SECONDS = 2
"""How long the process may be silent, once it has been told to give up a call."""
_EXIT_SECONDS = 5
_PROGRAM = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop()); "
    "from sealrun.episodes.serving import main; main(int(sys.argv.pop()))"
)


class Request(NamedTuple):
    kind: str
    arguments: tuple[Any, ...]
    seconds: float
    builds: bool = False
    """Whether an environment's state rests on it."""


@dataclass
class _History:
    """The requests that made an environment what it is, with their answers."""

    steps: list[tuple[Request, Answer]] = field(default_factory=list)
    held: int = 0
    """How many of them the present process has done."""


class _Sent(NamedTuple):
    key: Key
    request: Request
    deadline: float
    given_up: bool = False


class _Child:
    """Threads do the writing and reading, since a jammed process leaves either half done."""

    def __init__(self) -> None:
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            command = [sys.executable, "-u", "-P", "-c", _PROGRAM, str(theirs.fileno()), json.dumps(sys.path)]
            self.process = subprocess.Popen(  # stdout belongs to --json
                command, stdin=subprocess.PIPE, stdout=2, pass_fds=[theirs.fileno()], start_new_session=True
            )
        self.requests: SimpleQueue[Any] = SimpleQueue()
        self.answers: SimpleQueue[tuple[int, Answer]] = SimpleQueue()
        self._owner = os.getpid()
        for job in (self._write, self._read):
            threading.Thread(target=job, args=[ours], name="sealrun-tools", daemon=True).start()

    def _write(self, line: Connection) -> None:
        with suppress(OSError):
            for request in iter(self.requests.get, None):
                line.send(request)
            line.send(None)

    def _read(self, line: Connection) -> None:
        with suppress(EOFError, OSError):
            while True:
                self.answers.put(line.recv())

    def end(self, seconds: float) -> None:
        """It has so long for the user's exit handlers. What the tools started ends with it."""
        if self._owner != os.getpid():
            return
        self.requests.put(None)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        with suppress(ProcessLookupError, PermissionError), self.process:
            os.killpg(self.process.pid, signal.SIGKILL)

    def fate(self) -> str:
        status = self.process.returncode
        return signal.strsignal(-status) or "" if status < 0 else f"exit status {status}"


class ToolProcess:
    """It starts with the first request, and serves one batch of episodes at a time."""

    def __init__(self, code: dict[str, Sources], environment: str | None) -> None:
        self._code, self._numbers = (code, environment), itertools.count(1)
        self._child: _Child | None = None
        self._histories: dict[Key, _History] = {}
        self.strayed: set[Key] = set()
        """The episodes whose environments gave other answers when they were rebuilt."""

    def run(self, work: Mapping[Key, Sequence[Request]], most: int) -> dict[Key, list[Answer]]:
        """An episode's requests are done in order, and at `most` so many run at once."""
        answers: dict[Key, list[Answer]] = {key: [] for key in work}
        if self._child and self._child.process.poll() is not None:
            self._stop()
        try:
            suspects: list[Key] = []
            while due := [key for key in work if self._next(key, work, answers)]:
                # Any of the calls that were running may be to blame, so each is tried alone.
                alone = [suspects.pop(0)] if suspects else []
                suspects += self._attempt(alone or due, work, answers, most)
        except BaseException:
            self._stop()
            raise
        return answers

    def forget(self) -> None:
        """Ends the batch."""
        self._histories, self.strayed = {}, set()
        if self._child:
            self._child.requests.put((0, (), "forget", ()))

    def _next(
        self, key: Key, work: Mapping[Key, Sequence[Request]], answers: dict[Key, list[Answer]]
    ) -> Request | None:
        history = self._histories.setdefault(key, _History())
        if history.held < len(history.steps):
            return history.steps[history.held][0]
        return work[key][len(answers[key])] if len(answers[key]) < len(work[key]) else None

    def _take(self, sent: _Sent, answer: Answer, answers: list[Answer], *, returned: bool) -> None:
        history = self._histories[sent.key]
        if history.held < len(history.steps):
            if answer != history.steps[history.held][1]:
                self.strayed.add(sent.key)
            if not returned:
                del history.steps[history.held]
        else:
            answers.append(answer)
            history.steps += [(sent.request, answer)] if returned and sent.request.builds else []
        history.held += returned and sent.request.builds

    def _attempt(
        self, keys: list[Key], work: Mapping[Key, Sequence[Request]], answers: dict[Key, list[Answer]], most: int
    ) -> list[Key]:
        """Works until all is done or the process is lost. Gives the episodes that may have caused that, if several."""
        child, clock, waiting = self._child or self._start(), Clock(), deque(keys)
        running: dict[int, _Sent] = {}
        heard = clock.now()

        def send(sent: _Sent, kind: str, arguments: tuple[Any, ...]) -> None:
            running[number := next(self._numbers)] = sent
            child.requests.put((number, sent.key, kind, arguments))

        while waiting or running:
            while waiting and len(running) < most:
                if request := self._next(key := waiting.popleft(), work, answers):
                    send(_Sent(key, request, clock.now() + request.seconds), request.kind, request.arguments)
            with suppress(Empty):
                number, answer = child.answers.get(timeout=_TICK if running else 0)
                heard = clock.now()
                if sent := running.pop(number, None):
                    self._take(
                        sent, _late(sent) if sent.given_up else answer, answers[sent.key], returned=not sent.given_up
                    )
                    waiting.appendleft(sent.key)
                continue
            now, has_ended = clock.now(), child.process.poll() is not None
            overdue = [number for number, sent in running.items() if now >= sent.deadline]
            late = [number for number in overdue if not running[number].given_up]
            if has_ended or (late != overdue and now - heard >= _JAMMED_SECONDS):
                self._stop_after(running, answers, f"The tool ended its process ({child.fate()})." if has_ended else "")
                return [sent.key for sent in running.values()] if len(running) > 1 else []
            for number in late:
                send(running.pop(number)._replace(deadline=now + _JAMMED_SECONDS, given_up=True), "leave", ())
        return []

    def _stop_after(self, running: dict[int, _Sent], answers: dict[Key, list[Answer]], crash: str) -> None:
        if len(running) == 1:
            (sent,) = running.values()
            self._take(sent, Answer(crash, "raised") if crash else _late(sent), answers[sent.key], returned=False)
        self._stop()

    def _start(self) -> _Child:
        self._child = child = _Child()
        self._ending = weakref.finalize(self, child.end, _EXIT_SECONDS)
        child.requests.put(self._code)
        clock, limit, problem = Clock(), function_seconds(), None
        while not problem:
            try:
                if not (problem := child.answers.get(timeout=_TICK)[1].value):
                    return child
            except Empty:
                if child.process.poll() is not None:
                    problem = f"Loading the tools ended it ({child.fate()})"
                elif clock.now() > limit:
                    problem = f"Loading the tools took more than {limit:g} seconds"
        raise SealrunError(
            f"The tools' process did not start. {problem}.\nAfter a passing fault, run the same command again. "
            "Otherwise correct the file: its top level runs in more than one process."
        )

    def _stop(self) -> None:
        if self._child:
            self._ending.detach()
            self._child.end(0)
        self._child = None
        for history in self._histories.values():
            history.held = 0


def _late(sent: _Sent) -> Answer:
    return Answer(f"The tool gave no answer in {sent.request.seconds:g} seconds.", "timed_out")
