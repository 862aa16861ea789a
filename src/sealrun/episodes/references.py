"""How a reward function reaches an environment, which lives in the tools' process.

Data is copied to it. The environment itself, its methods, and what cannot be copied are used where they are.
"""

import inspect
import io
import operator
import pickle
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

_FORWARDED: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in (getattr, setattr, len, iter, next, repr, hash, dir)},
    **{kind.__name__: kind for kind in (bool, str, int, float)},
    **{name: getattr(operator, name) for name in ("call", "getitem", "contains", "eq", "lt", "le", "gt", "ge")},
}


class Reference:
    __slots__ = ("_sealrun_ask", "_sealrun_number")
    _sealrun_number: Any

    def __init__(self, ask: Callable[[bytes], bytes], number: Any) -> None:
        """`number` is an episode's key for its environment, and otherwise one that `Exports` gave."""
        object.__setattr__(self, "_sealrun_ask", ask)
        object.__setattr__(self, "_sealrun_number", number)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """For `isinstance`."""
        return _forward("getattr")(self, "__class__")

    def __deepcopy__(self, memo: Any) -> "Reference":
        return self


def _forward(name: str) -> Callable[..., Any]:
    def method(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        def number(value: Any) -> Any:
            return value._sealrun_number if type(value) is Reference else None

        answer = self._sealrun_ask(_dumps((name, (self, *arguments), keywords), number))
        kind, value = _loads(answer, lambda number: Reference(self._sealrun_ask, number))
        if kind == "raised":
            raise value
        return _ready(value) if kind == "awaited" else value

    return method


async def _ready(value: Any) -> Any:
    return value


for _name in _FORWARDED:
    setattr(Reference, f"__{_name}__", _forward(_name))


class Exports(dict[int, Any]):
    """The other end: the objects that references stand for."""

    def __init__(self, environments: Mapping[Any, Any]) -> None:
        self._environments = environments

    def answer(self, request: bytes, result_of: Callable[[Any], Any]) -> bytes:
        try:
            name, arguments, keywords = _loads(request, lambda n: self[n] if n in self else self._environments[n])
            value = _FORWARDED[name](*arguments, **keywords)
            kind, value = "awaited" if inspect.iscoroutine(value) else "returned", result_of(value)
        except Exception as error:
            with suppress(Exception):
                pickle.loads(copied := pickle.dumps(("raised", error)))
                return copied
            return pickle.dumps(("raised", RuntimeError(f"{type(error).__name__}: {error}")))
        environments = set(map(id, self._environments.values()))

        def stays(part: Any) -> int | None:
            """A copy of an object with a finaliser would release what the original holds."""
            is_bound = id(part) in environments or hasattr(type(part), "__del__")
            return self._kept(part) if is_bound else None

        with suppress(Exception):
            if not inspect.isroutine(value):
                return _dumps((kind, value), stays)
        return _dumps((kind, value), lambda part: self._kept(part) if part is value else None)

    def _kept(self, value: Any) -> int:
        self[id(value)] = value
        return id(value)


def _dumps(value: Any, number: Callable[[Any], Any]) -> bytes:
    class Pickler(pickle.Pickler):
        persistent_id = staticmethod(number)

    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def _loads(data: bytes, find: Callable[[Any], Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        persistent_load = staticmethod(find)

    return Unpickler(io.BytesIO(data)).load()
