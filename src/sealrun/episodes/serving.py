"""The tools' process. It holds the user's modules and environments, and answers each request on its episode's thread.

It imports little, since it is started anew whenever a call has jammed or ended it.
"""

import atexit
import inspect
import json
import math
import numbers
import os
import random
import reprlib
import signal
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any, NamedTuple

from sealrun.episodes.lanes import Lane
from sealrun.episodes.references import Exports
from sealrun.scoring.awaiting import event_loop
from sealrun.usercode import LoadedFunction, UserFunction
from sealrun.usersources import Sources

Key = tuple[int, ...]
_chance: ContextVar[random.Random] = ContextVar("chance")


class Answer(NamedTuple):
    value: Any = None
    """With a failure, what went wrong."""
    failure: Any = None
    """As a `Call` names it."""


class _Unfit(Exception):
    """What the user's code returned."""


class _Server:
    """`reset`, `call`, `get_reward` and `reach` are the requests."""

    def __init__(self, line: Connection) -> None:
        self._line, self._sending = line, threading.Lock()
        self._lanes: dict[Key, Lane] = defaultdict(Lane)
        self._environments: dict[Key, Any] = {}
        self._chances: dict[Key, random.Random] = {}
        self._exports = Exports(self._environments)
        self._functions: dict[str, Callable[..., Any]] = {}

    def load(self, code: dict[str, Sources], environment: str | None) -> Answer:
        """Runs each file once, so the tools of one file share its globals."""
        modules: dict[Any, ModuleType] = {}
        for name, sources in code.items():
            source = UserFunction.named(name)
            try:
                modules[source.file] = modules.get(source.file) or sources.execute()
            except (Exception, SystemExit) as error:
                return Answer(f"Loading {source} raised {source.describe(error)}", "raised")
            self._functions[source.name] = vars(modules[source.file])[source.name]
            if name == environment:
                self._source, self._make = source, self._functions.pop(source.name)
        return Answer()

    def serve(self) -> None:
        for number, key, kind, arguments in iter(self._line.recv, None):
            if kind == "leave":  # the answer shows that neither Python's lock nor the event loop is jammed
                self._lanes[key].leave()
                event_loop().call_soon_threadsafe(self.send, number, Answer())
            elif kind == "forget":
                for lane in self._lanes.values():
                    lane.leave()
                for held in (self._lanes, self._environments, self._chances, self._exports):
                    held.clear()
            else:
                job = partial(getattr(self, kind), key, *arguments)
                self._lanes[key].submit(job).add_done_callback(partial(self._done, number, kind))

    def send(self, number: int, answer: Answer) -> None:
        with self._sending, suppress(OSError):
            self._line.send((number, answer))

    def _done(self, number: int, kind: str, job: Future[Answer]) -> None:
        if (error := job.exception()) is None:
            answer = job.result()
        elif kind == "call":
            answer = Answer(f"{type(error).__name__}: {error}", "raised")
        else:
            answer = Answer(
                str(error) if isinstance(error, _Unfit) else f"raised {self._source.describe(error)}", "raised"
            )
        self.send(number, answer)

    def _draw_for(self, key: Key, seed: int) -> None:
        _chance.set(self._chances.setdefault(key, random.Random(repr((seed, key)))))

    def reset(self, key: Key, row: dict[str, Any], seed: int) -> Answer:
        self._draw_for(key, seed)
        self._environments[key] = environment = self._make()
        value = self._lanes[key].result_of(environment.reset(**LoadedFunction(environment.reset, "").accepted(row)))
        if not isinstance(value, str | None):
            raise _Unfit(f"returned {reprlib.repr(value)}, which is neither a string nor None")
        return Answer(None if value is None else _as_text(value))

    def call(self, key: Key, name: str, arguments: dict[str, Any], seed: int, longest: int) -> Answer:
        self._draw_for(key, seed)
        tool = self._functions.get(name) or getattr(self._environments[key], name)
        text = _as_text(self._lanes[key].result_of(tool(**arguments, **{"seed": seed} if takes_seed(tool) else {})))
        if len(text) > longest:
            return Answer(f"The result has {len(text):,} characters, and the limit is {longest:,}.", "too_long")
        return Answer(text)

    def get_reward(self, key: Key) -> Answer:
        reward = self._lanes[key].result_of(self._environments[key].get_reward())
        value = reward.tolist() if hasattr(reward, "tolist") else reward
        if value is not None and not (isinstance(value, numbers.Real) and math.isfinite(value)):
            raise _Unfit(f"returned {reprlib.repr(value)}, which is neither a finite number nor None")
        return Answer(None if value is None else float(value))

    def reach(self, key: Key, request: bytes) -> Answer:
        return Answer(self._exports.answer(request, self._lanes[key].result_of))


def takes_seed(tool: Callable[..., Any]) -> bool:
    """A keyword-only `seed` is the episode's, and hidden from the model."""
    seed = inspect.signature(tool).parameters.get("seed")
    return seed is not None and seed.kind is seed.KEYWORD_ONLY


def _as_text(result: Any) -> str:
    """Objects and lists are JSON, as a server would show them."""
    if isinstance(result, dict | list | tuple):
        with suppress(TypeError, ValueError):  # a key that is no text, or a circle
            return json.dumps(result, ensure_ascii=False, default=str)
    return "".join([str(result), ""])  # of no subclass


def _split_random() -> None:
    """Gives each episode a stream of its own behind the `random` module, so that it can be rebuilt and resumed."""

    def drawn(name: str, shared: Any, /, *arguments: Any, **keywords: Any) -> Any:
        return getattr(_chance.get(shared), name)(*arguments, **keywords)

    for name in random.__all__:
        if isinstance(shared := getattr(getattr(random, name), "__self__", None), random.Random):
            setattr(random, name, partial(drawn, name, shared))


def main(descriptor: int) -> None:
    """It leads a process group, which ends when standard input does."""
    # A scheduler signals every process of a job, and the run may yet finish its update.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    if not os.fork():  # a thread could not do this while a tool keeps Python's lock
        os.close(descriptor)
        os.read(0, 1)
        os.killpg(0, signal.SIGKILL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.set_inheritable(descriptor, False)
    _split_random()
    line = Connection(descriptor)
    with suppress(EOFError, OSError):
        server = _Server(line)
        server.send(0, server.load(*line.recv()))
        server.serve()
    atexit._run_exitfuncs()  # a plain exit would first wait for the threads of calls that hang
    sys.stdout.flush()
    os._exit(0)
