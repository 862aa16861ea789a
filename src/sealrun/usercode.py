"""The one way to name, hash and load a user's function, written file.py:function."""

import ast
import hashlib
import inspect
import symtable
import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from sealrun.errors import InputError, SealrunError, near_miss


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
        """The `sha256` that `load` will give. Checks the file without executing it."""
        return hashlib.sha256(self._source()).hexdigest()

    def load(self, failure: type[SealrunError] = InputError) -> "LoadedFunction":
        """Executes the file, and raises `failure` if that raises."""
        source = self._source()
        sha256 = hashlib.sha256(source).hexdigest()
        # Compiled from the hashed bytes: an import could pick up a stale .pyc or a later edit.
        module = ModuleType(f"sealrun_usercode_{sha256[:16]}")
        module.__file__ = str(self.file)
        sys.modules[module.__name__] = module
        try:
            with redirect_stdout(sys.stderr):  # stdout belongs to --json
                exec(compile(source, str(self.file), "exec", dont_inherit=True), vars(module))
        except (Exception, SystemExit) as error:
            raise failure(f"Loading {self} raised {self.describe(error)}. Correct the file.") from error
        if not callable(function := vars(module).get(self.name)):
            raise InputError(
                f'{self.file}: "{self.name}" is not a function. Name a function at the top level of the file.'
            )
        return LoadedFunction(function, sha256)

    def describe(self, error: BaseException) -> str:
        """The error, with the last line of the user's file that it passed through."""
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(self.file)]
        where = f" at {self.file}, line {lines[-1]}" if lines else ""
        return f"{type(error).__name__}{where}: {error}"

    def _source(self) -> bytes:
        """The file's bytes, once they are seen to parse and to bind the name."""
        try:
            source = self.file.read_bytes()
            tree = ast.parse(source, str(self.file))
            symbols = symtable.symtable(ast.unparse(tree), str(self.file), "exec").get_symbols()
        except OSError as error:
            raise InputError(f"{self.file}: {error.strerror}. Check the path.") from error
        except (SyntaxError, ValueError) as error:
            raise InputError(f"{self.file} is not valid Python: {error}. Correct the file.") from error
        bound = [symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()]
        if self.name not in bound:
            hint = near_miss(self.name, bound) if bound else "Define it there."
            raise InputError(f'{self.file} defines no function "{self.name}". {hint}')
        return source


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
