"""The base of every section of a recipe, a sweep file or a learner file."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationInfo

from sealrun.usercode import UserFunction

STEP_CHOICE = re.compile(r"best|last|[0-9]{1,18}")
"""What may follow RUN@."""


class Section(BaseModel):
    """Strict and frozen: no unknown keys, no booleans or NaN for numbers, no coerced strings."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, defer_build=True, hide_input_in_errors=True
    )


def absolute(path: Path) -> Path:
    """Follows links, but a file keeps its own name, which gives its format: in a cache it may link to a hash."""
    return path.parent.resolve() / path.name if path.is_file() else path.resolve()


def beside_document(value: str, info: ValidationInfo) -> str:
    """Makes a path absolute, from the folder of the file that names it (context key "base")."""
    context: dict[str, Any] = info.context or {}
    try:
        return str(absolute(Path(context.get("base", ".")) / Path(value).expanduser()))
    except (OSError, RuntimeError) as error:  # an unknown ~user, or a loop of links
        raise ValueError(f"the path cannot be followed ({error}). Correct it.") from error


def split_step(name: str) -> tuple[Path, str] | None:
    """The run and what follows it, of an absolute RUN@…. A folder that really has such a name is only itself."""
    run, at, choice = name.rpartition("@")
    if at and run.startswith("/") and "/" not in choice and not Path(name).exists():
        return (Path(run), choice) if STEP_CHOICE.fullmatch(choice) or Path(run).is_dir() else None
    return None


def _folder_or_hub_name(value: str, info: ValidationInfo) -> str:
    if info.context is None:  # read back from a plan, where this was settled
        return value
    path = beside_document(value, info)
    is_path = value.startswith((".", "/", "~")) or value.count("/") > 1
    return path if is_path or Path(path).exists() or split_step(path) else value


def _code_beside_document(value: str, info: ValidationInfo) -> str:
    function = UserFunction.parse(value)
    return str(UserFunction(Path(beside_document(str(function.file), info)), function.name)) if function else value


Text = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$")]
LocalPath = Annotated[Text, AfterValidator(beside_document)]
ModelName = Annotated[Text, AfterValidator(_folder_or_hub_name)]
"""An absolute path, or else a name on the Hub."""
CodeName = Annotated[Text, AfterValidator(_code_beside_document)]
"""A built-in name, or file.py:function."""
