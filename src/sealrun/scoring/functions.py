"""Users' scorers, named file.py:function, with the signature of TRL's reward functions."""

import asyncio
import copy
import inspect
import json
import math
import reprlib
import sys
import traceback
from collections.abc import Callable, Coroutine, Iterable
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sealrun.data.rows import Row
from sealrun.errors import InputError, SealrunError
from sealrun.scoring.awaiting import event_loop
from sealrun.scoring.replies import Reply
from sealrun.scoring.scores import Score, Scorer, logged_means, reference
from sealrun.storage import Json
from sealrun.usercode import LoadedFunction, UserFunction


@dataclass(frozen=True)
class _InMemory(UserFunction):
    function: Callable[..., Any]

    def __str__(self) -> str:
        return self.name

    def load(self, failure: type[SealrunError] = InputError, modules: Any = None) -> LoadedFunction:
        return LoadedFunction(self.function, "")

    def describe(self, error: BaseException) -> str:
        last = traceback.extract_tb(error.__traceback__)[-1]
        where = "" if last.filename == __file__ else f" at {last.filename}, line {last.lineno}"
        return f"{type(error).__name__}{where}: {error}"


def scorer_of(function: Callable[..., Any]) -> "FunctionScorer":
    """For a function that has no file to hash, and so can be part of no plan."""
    return FunctionScorer(_InMemory(Path(), getattr(function, "__name__", type(function).__name__), function))


class FunctionScorer(Scorer):
    def __init__(self, source: UserFunction) -> None:
        self.source, self.loaded = source, source.load()
        self.name, self.sha256 = source.name, self.loaded.sha256

    def __call__(self, rows: list[Row], replies: list[Reply], trainer_state: Any) -> list[Score]:
        if not rows:
            return []
        log = _Log()
        arguments = _arguments(rows, replies) | {"trainer_state": trainer_state, **log.functions()}
        with self.source.in_time(_batch(rows)):
            try:
                values = self._call(arguments)
            except (Exception, SystemExit) as error:
                place, cause = self._find_failing_row(rows, arguments, error)
                raise self._failure(place, f"raised {self.source.describe(cause)}") from cause
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple) or len(values) != len(rows):
            problem = f"returned {reprlib.repr(values)}, not a list with one score for each of {len(rows)} completions"
            raise self._failure(_batch(rows), problem)
        for name, column in log.columns.items():
            if len(column) != len(rows):
                problem = (
                    f'gave log_extra {len(column)} values of "{name}", not one for each of {len(rows)} completions'
                )
                raise self._failure(_batch(rows), problem)
        logged = logged_means(log.metrics)
        return [
            Score(self._value(row, value), False, logged, {name: column[n] for name, column in log.columns.items()})
            for n, (row, value) in enumerate(zip(rows, values, strict=True))
        ]

    def _call(self, arguments: Json) -> Any:
        # Copies keep the function from changing rows that are still to be trained on; stdout belongs to --json.
        with redirect_stdout(sys.stderr):
            itself = {id(each): each for each in arguments.get("environments", ()) if not isinstance(each, list | dict)}
            values = self.loaded.function(**copy.deepcopy(self.loaded.accepted(arguments), itself))
            return _awaited(values) if inspect.iscoroutine(values) else values

    def _find_failing_row(self, rows: list[Row], arguments: Json, error: BaseException) -> tuple[str, BaseException]:
        for index, row in enumerate(rows):
            try:
                self._call({key: [one[index]] if isinstance(one, list) else one for key, one in arguments.items()})
            except (Exception, SystemExit) as single:
                if type(single) is type(error):
                    return row.place, single
        return _batch(rows), error

    def _value(self, row: Row, value: Any) -> float | None:
        if value is None:
            return None
        with suppress(TypeError, ValueError, OverflowError):
            if math.isfinite(value):
                return float(value)
        raise self._failure(row.place, f"returned {reprlib.repr(value)}, which is neither a finite number nor None")

    def _failure(self, place: str, problem: str) -> SealrunError:
        return SealrunError(
            f"{place}: the scorer {self.source} {problem}.\n"
            "After a passing fault, run the same command again: a training run resumes. Otherwise correct the function "
            "or the row. For a training run, that makes another plan, which needs a new output_dir. "
            "A function may return None for a completion that it cannot score."
        )


class _Log:
    """What a function reports beside its scores. It ends up in JSON, which has no NaN."""

    def __init__(self) -> None:
        self.metrics: list[dict[str, float]] = []
        self.columns: dict[str, list[Any]] = {}

    def functions(self) -> Json:
        """Not methods, since a copy of a method would write to a copy of the log."""

        def log_metric(name: str, value: float) -> None:
            if math.isfinite(value):
                self.metrics.append({str(name): float(value)})

        def log_extra(column: str, values: Iterable[Any]) -> None:
            text = json.dumps(list(values), default=lambda one: one.tolist() if hasattr(one, "tolist") else str(one))
            self.columns.setdefault(str(column), []).extend(json.loads(text, parse_constant=lambda _: None))

        return {"log_metric": log_metric, "log_extra": log_extra}


def _awaited(coroutine: Coroutine[Any, Any, Any]) -> Any:
    future = asyncio.run_coroutine_threadsafe(coroutine, event_loop())
    try:
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C, the function must not go on in the background


def _batch(rows: list[Row]) -> str:
    return rows[0].place if len(rows) == 1 else f"The batch that starts at {rows[0].place}"


def _arguments(rows: list[Row], replies: list[Reply]) -> Json:
    names = dict.fromkeys(name for row in rows for name in row.columns)
    arguments: Json = {name: [row.columns.get(name) for row in rows] for name in names}
    if any(row.tools for row in rows):
        arguments["tools"] = [row.tools for row in rows]
    if replies[0].environment is not None:
        arguments["environments"] = [reply.environment for reply in replies]
    # An episode is a conversation, however its prompt was written.
    pairs = [(row, reply, row.as_text and not reply.messages) for row, reply in zip(rows, replies, strict=True)]
    return arguments | {
        "solution": [reference(row) for row in rows],
        "prompts": [row.prompt[-1]["content"] if as_text else row.prompt for row, _, as_text in pairs],
        "completions": [
            reply.unframed if as_text else reply.messages or [reply.message()] for _, reply, as_text in pairs
        ],
        "completion_ids": [reply.ids for reply in replies],
    }
