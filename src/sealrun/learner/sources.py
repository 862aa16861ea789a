"""Gets rows from the user's generator or from the teacher."""

import itertools
import sys
from contextlib import redirect_stdout
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from sealrun.errors import InputError, SealrunError
from sealrun.learner.curation import Arrival, Curator
from sealrun.learner.settings import Snapshot
from sealrun.learner.teacher import ask_teacher
from sealrun.storage import Json, derive_seed
from sealrun.usercode import UserFunction


@dataclass(frozen=True)
class Delivery:
    arrivals: list[Arrival]
    source: str
    model: Json | None = None
    tokens: int = 0


def fetch_rows(snapshot: Snapshot, origin: str, count: int, batch: int) -> Delivery:
    """`batch` is the number that the batch is expected to get, so that each call can differ from the last."""
    settings, curator, seed = snapshot.settings, Curator(snapshot), derive_seed(snapshot.recipe.seed, batch) % 2**31
    if origin == "teacher" and settings.teacher and snapshot.tools:
        lesson = ask_teacher(settings.teacher, snapshot.tools, count, seed)
        unreadable = [Arrival("teacher", text, "the teacher's reply holds no example") for text in lesson.unreadable]
        model = {"name": settings.teacher.model, "url": settings.teacher.url}
        return Delivery(curator.parse(lesson.records, origin) + unreadable, model["name"], model, lesson.tokens)
    if origin == "generator" and settings.generator:
        name = settings.generator.function
        snapshot.require_same_code(name)
        arguments = {"count": count, "batch": batch, "seed": seed, "tools": deepcopy(snapshot.tools)}
        return Delivery(curator.parse(_generate(UserFunction.named(name), arguments), origin), name)
    raise InputError(f"The learner file has no {origin} section. Add one, or give a file of rows.")


def _generate(generator: UserFunction, arguments: Json) -> list[Any]:
    loaded = generator.load()
    try:
        with redirect_stdout(sys.stderr):
            rows = loaded.function(**loaded.accepted(arguments))
            # Copies, since a generator may yield one object again and again.
            return [deepcopy(row) for row in itertools.islice(rows, arguments["count"])]
    except (Exception, SystemExit) as error:
        raise SealrunError(
            f"The generator {generator} raised {generator.describe(error)}\nCorrect it; it must yield or return rows."
        ) from error
