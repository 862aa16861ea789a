"""The one way to name, hash and load a user's function, written file.py:function."""

import ast
import inspect
import os
import re
import symtable
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, Self

from sealrun.errors import InputError, SealrunError, near_miss
from sealrun.usersources import PACKAGE_PREFIX, Sources, read_sources
from sealrun.watchdog import watched

_LIMIT = "SEALRUN_FUNCTION_SECONDS"
_EXIT_SECONDS = 5


@dataclass
class Calls:
    """Of users' functions, in this process."""

    began: float | None = None
    """The monotonic time of the one that is running."""
    broke_off: bool = False
    """Whether one did not return, and so may have left threads that never end."""
    longest: float = 0.0
    """The seconds of the longest one that returned."""


calls = Calls()


@contextmanager
def own_process() -> Iterator[None]:
    """Around all that a process of ours does. At its exit, Python would wait for a function's threads for ever."""
    status = 0
    try:
        yield
    except BaseException as ending:
        status = ending.code if isinstance(ending, SystemExit) and isinstance(ending.code, int) else 1
        raise
    finally:
        if calls.broke_off:
            sys.stdout.flush()
            timer = threading.Timer(_EXIT_SECONDS, os._exit, [status])
            timer.daemon = True
            timer.start()


@contextmanager
def running(overdue: Callable[[float], SealrunError | None]) -> Iterator[None]:
    """Around a wait for the user's code, which a stop of the run may then cut short. `overdue` is as for `watched`."""
    calls.began = time.monotonic()
    try:
        with watched(overdue, foreign=True):
            yield
    except BaseException:
        calls.broke_off = True
        raise
    finally:
        calls.began = None


def function_seconds() -> float:
    """How long a function may take whose failure stops the run."""
    text = os.environ.get(_LIMIT) or "1800"
    if not re.fullmatch(r"[0-9]*\.?[0-9]+", text) or not (limit := float(text)):
        raise InputError(f'{_LIMIT} is "{text}". Set it to a number of seconds above 0, or unset it.')
    return limit


@dataclass(frozen=True)
class UserFunction:
    file: Path
    name: str

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """None for any other text, such as the name of a built-in."""
        stem, separator, name = text.rpartition(".py:")
        return cls(Path(f"{stem}.py"), name) if separator else None

    @classmethod
    def named(cls, text: str) -> Self:
        if function := cls.parse(text):
            return function
        raise InputError(f'"{text}" names no function in a file. Write it as file.py:function.')

    def __str__(self) -> str:
        return f"{self.file}:{self.name}"

    def hash(self) -> str:
        """The `sha256` that `load` will give. Checks the files without executing them."""
        return self.sources().sha256

    def sources(self) -> Sources:
        """The file and what it imports from beside it, once they are seen to parse and to bind the name."""
        sources = read_sources(self.file)
        tree = ast.parse(sources.files[self.file.name])
        symbols = symtable.symtable(ast.unparse(tree), str(self.file), "exec").get_symbols()
        bound = [symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()]
        if self.name not in bound:
            hint = near_miss(self.name, bound) if bound else "Define it there."
            raise InputError(f'{self.file} defines no function "{self.name}". {hint}')
        return sources

    def load(
        self, failure: type[SealrunError] = InputError, modules: dict[Any, ModuleType] | None = None
    ) -> "LoadedFunction":
        """Executes the file, unless `modules` has it from an earlier call, and raises `failure` if that raises."""
        sources, modules = self.sources(), {} if modules is None else modules
        key = self.file, sources.sha256
        with self.in_time(), redirect_stdout(sys.stderr):  # stdout belongs to --json
            try:
                module = modules[key] = modules.get(key) or sources.execute()
            except (Exception, SystemExit) as error:
                raise failure(f"Loading {self} raised {self.describe(error)}. Correct the file.") from error
        if not callable(function := vars(module).get(self.name)):
            raise InputError(
                f'{self.file}: "{self.name}" is not a function. Name a function at the top level of the file.'
            )
        return LoadedFunction(function, sources.sha256)

    @contextmanager
    def in_time(self, place: str = "") -> Iterator[None]:
        """Around a call, and outside any `except` for what the function raises. `place` is what it works on."""
        limit = function_seconds()

        def overdue(seconds: float) -> SealrunError | None:
            if seconds < limit:
                return None
            where = _last_own_line(reversed(list(traceback.walk_stack(sys._current_frames()[caller]))))
            return SealrunError(
                f"{place}{': ' if place else ''}{self} gave no answer in {limit:g} seconds, and was stopped{where}.\n"
                f"Run the same command again: a training run resumes. If the function needs longer, set {_LIMIT}."
            )

        caller, began = threading.get_ident(), time.monotonic()
        with running(overdue):
            yield
        calls.longest = max(calls.longest, time.monotonic() - began)

    def describe(self, error: BaseException) -> str:
        """The error, with the last line of the user's code that it passed through."""
        return f"{type(error).__name__}{_last_own_line(traceback.walk_tb(error.__traceback__))}: {error}"


def _last_own_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    own = [(frame, line) for frame, line in frames if frame.f_globals.get("__name__", "").startswith(PACKAGE_PREFIX)]
    return f" at {own[-1][0].f_code.co_filename}, line {own[-1][1]}" if own else ""


@dataclass(frozen=True)
class LoadedFunction:
    function: Callable[..., Any]
    sha256: str
    """Of the source that runs."""

    def accepted(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Those that the function names, or all of them if it takes **kwargs."""
        parameters = inspect.signature(self.function).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        return {key: value for key, value in arguments.items() if takes_all or key in parameters}


def bare_name(text: str) -> str:
    """A function's name without its file, which is no part of any id. A built-in's name stays as it is."""
    parsed = UserFunction.parse(text)
    return parsed.name if parsed else text
