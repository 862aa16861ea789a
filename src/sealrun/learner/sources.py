"""Gets rows from the user's generator or from the teacher."""

import inspect
import itertools
import sys
from contextlib import redirect_stdout
from copy import deepcopy
from dataclasses import replace
from typing import Any

from sealrun.errors import SealrunError
from sealrun.learner import pool
from sealrun.learner.chat import Server
from sealrun.learner.curation import Curator, Delivery
from sealrun.learner.settings import Holdouts, Snapshot
from sealrun.learner.store import Store
from sealrun.learner.teacher import ask_teacher
from sealrun.storage import Json, derive_seed
from sealrun.usercode import LoadedFunction, UserFunction


def fetch_rows(store: Store, snapshot: Snapshot, origin: str, count: int) -> Delivery:
    """Each call differs from the last by the number that its batch is expected to get."""
    with store.reading() as db:
        batch = pool.last_batch(db) + 1
    settings, curator, seed = snapshot.settings, Curator(snapshot), derive_seed(snapshot.recipe.seed, batch) % 2**31
    if origin == "teacher" and settings.teacher and snapshot.tools:
        server = Server(store.home.address(origin, settings.teacher.url), settings.teacher.api_key_env)
        return ask_teacher(server, settings.teacher, snapshot.tools, count, seed, curator)
    assert origin == "generator" and settings.generator
    name = settings.generator.function
    snapshot.require_same_code(name)
    generator, arrivals = UserFunction.named(name), []
    loaded = generator.load(SealrunError)
    arguments = {"count": count, "batch": batch, "seed": seed, "tools": deepcopy(snapshot.tools), "split": "any"}
    if "split" not in inspect.signature(loaded.function).parameters:
        return Delivery(curator.parse(_generate(generator, loaded, arguments), origin), name)
    for split, rows in _splits(store, settings.holdouts, count).items():
        own = {"count": rows, "seed": derive_seed(seed, split) % 2**31, "split": split}
        records = _generate(generator, loaded, deepcopy(arguments) | own)
        arrivals += [replace(row, split=split) for row in curator.parse(records, f"{origin} ({split})")]
    return Delivery(arrivals, name)


def _splits(store: Store, sizes: Holdouts, count: int) -> dict[str, int]:
    """The rows to ask for. Until the baseline, what the dev and test sets lack comes on top, and first."""
    with store.reading() as db:
        waiting = {} if pool.is_frozen(db) else pool.WAITING
        wanted = {name: getattr(sizes, name) - len(pool.usable(db, part)) for name, part in waiting.items()}
    reserve = round(count * sizes.reserve_share)
    return {
        split: rows for split, rows in (wanted | {"reserve": reserve, "train": count - reserve}).items() if rows > 0
    }


def _generate(generator: UserFunction, loaded: LoadedFunction, arguments: Json) -> list[Any]:
    with generator.in_time(), redirect_stdout(sys.stderr):
        try:
            rows = loaded.function(**loaded.accepted(arguments))
            # Copies, since a generator may yield one object again and again.
            return [deepcopy(row) for row in itertools.islice(rows, arguments["count"])]
        except (Exception, SystemExit) as error:
            problem = f"The generator {generator} raised {generator.describe(error)}"
            raise SealrunError(f"{problem}\nCorrect it; it must yield or return rows.") from error
