"""The user's tools and environment, loaded, with the schemas that their signatures give."""

import inspect
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, Self

from transformers.utils.chat_template_utils import get_json_schema, parse_google_format_docstring

from sealrun.episodes.process import ToolProcess
from sealrun.episodes.serving import takes_seed
from sealrun.errors import InputError
from sealrun.plans.plan import Plan
from sealrun.storage import Json
from sealrun.usercode import UserFunction
from sealrun.usersources import Sources

_UNDESCRIBED = "Zq7Undescribed"


class Toolkit:
    def __init__(self, tools: Sequence[str], environment: str | None, pinned: Mapping[str, str] | None = None) -> None:
        """Runs each file for its schemas. The calls go to `process`. `pinned` has the hashes that the files need."""
        modules: dict[Any, ModuleType] = {}
        code: dict[str, Sources] = {}

        def load(name: str) -> Callable[..., Any]:
            source = UserFunction.named(name)
            code[name] = source.sources()
            if pinned is not None and code[name].sha256 != pinned.get(name):
                raise InputError(
                    f"{name} changed after planning. Put the code back, or plan again with a new output_dir."
                )
            return source.load(modules=modules).function

        self.functions = {UserFunction.named(name).name for name in tools}
        self.schemas: list[Json] = []
        for name in tools:
            if inspect.isclass(function := load(name)):
                raise InputError(f"tools: {name} is a class. Name it under the key environment.")
            self.schemas.append(_schema(UserFunction.named(name).name, function, name))
        self.source = UserFunction.named(environment) if environment else None
        self.environment: Any = load(environment) if environment else None
        if environment:
            self.schemas += [_schema(*method, f"{environment}.{method[0]}") for method in self._methods()]
        names = [schema["function"]["name"] for schema in self.schemas]
        if len(set(names)) < len(names):
            twice = max(names, key=names.count)
            raise InputError(f'Two tools have the name "{twice}", and a model calls a tool by its name. Rename one.')
        self.process = ToolProcess(code, environment)

    @classmethod
    def of(cls, plan: Plan) -> Self:
        return cls(plan.recipe.tools or (), plan.recipe.environment, plan.code)

    @property
    def has_reward(self) -> bool:
        return callable(getattr(self.environment, "get_reward", None))

    def _methods(self) -> Iterator[tuple[str, Callable[..., Any]]]:
        """In TRL's order. No object is made, since that may be costly."""
        if not inspect.isclass(self.environment) or not callable(getattr(self.environment, "reset", None)):
            raise InputError(
                f"environment: {self.source} is not a class with a method reset. Give it one, or list plain "
                "functions under tools."
            )
        for name, method in inspect.getmembers(
            self.environment, lambda m: inspect.isfunction(m) or inspect.ismethod(m)
        ):
            if name not in ("reset", "get_reward") and not name.startswith("_"):
                is_bound = isinstance(inspect.getattr_static(self.environment, name), staticmethod | classmethod)
                yield name, method if is_bound else method.__get__(self.environment)


def _schema(name: str, tool: Callable[..., Any], where: str) -> Json:
    """As transformers writes it, and so as TRL does. But a docstring may leave out any argument, or be missing."""
    try:
        shown = [
            parameter
            for parameter in inspect.signature(tool).parameters.values()
            if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            and not (parameter.name == "seed" and takes_seed(tool))
        ]
        hints = typing.get_type_hints(tool)
        text, described, returned = parse_google_format_docstring((inspect.getdoc(tool) or _UNDESCRIBED).strip())

        def stand_in() -> None: ...

        lines = [f"    {each.name}: {(described or {}).get(each.name) or _UNDESCRIBED}" for each in shown]
        sections = [text or _UNDESCRIBED, "\n".join(["Args:", *lines]) if lines else None]
        stand_in.__doc__ = "\n\n".join(filter(None, [*sections, returned and f"Returns:\n    {returned}"]))
        stand_in.__name__, stand_in.__annotations__ = name, hints
        vars(stand_in)["__signature__"] = inspect.Signature(shown)
        schema: Json = get_json_schema(stand_in)
    except Exception as error:  # a hint is the user's expression, and can fail in any way
        raise InputError(
            f"{where} gives no schema: {str(error).rstrip('.')}.\n"
            "Write a tool as a function whose arguments have hints, such as str, int, float, bool or list[str]."
        ) from error
    function = schema["function"]
    for part in (function, *function["parameters"]["properties"].values()):
        if part["description"] == _UNDESCRIBED:
            part["description"] = ""
    return schema
