"""Builds an entry of the cache with all the workers of a run, so that none repeats what another does."""

import pickle
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import TypeVar

from sealrun.cache import unwritable
from sealrun.data.problems import Problems
from sealrun.errors import SealrunError
from sealrun.plans.cache import cached, found_cached
from sealrun.runs.interfaces import Alone, Team
from sealrun.storage import Json, cache_folder

Job = TypeVar("Job")
Done = TypeVar("Done")
ALONE = Alone()
_ROWS_A_JOB = 128


def slices(count: int, team: Team) -> Iterator[range]:
    """Jobs of row numbers, small enough for every worker to get some."""
    size = max(min(_ROWS_A_JOB, count // team.size), 1)
    return (range(start, min(start + size, count)) for start in range(0, count, size))


def refuse_rows(found: Iterable[tuple[str, str]]) -> None:
    """Takes the place and the problem of each bad row."""
    problems = Problems()
    for place, problem in found:
        problems.add(place, problem)
    problems.refuse()


def in_turns(team: Team, jobs: Iterable[Job], work: Callable[[Job], Done]) -> Iterator[Done]:
    """What each job gives, in order and on every worker. Every worker must take them all."""
    waiting = iter(jobs)
    while turn := list(islice(waiting, team.size)):
        own: Sequence[Done] | SealrunError
        try:
            own = list(map(work, turn[team.rank : team.rank + 1]))
        except SealrunError as error:
            own = error
        for done in team.gather(own):
            if isinstance(done, SealrunError):
                raise done
            yield from done


def built_together(
    team: Team,
    kind: str,
    key: str,
    jobs: Callable[[], Iterable[Job]],
    work: Callable[[Job], Done],
    write: Callable[[Path, Iterable[Done]], Json],
) -> tuple[Path, Json, Callable[[], Path]]:
    """As `cached`, and a way to mend the entry without the others. Its content must not depend on the team."""

    def build(done: Callable[[], Iterable[Done]]) -> tuple[Path, Json]:
        return cached(kind, [key], lambda folder: write(folder, done()))

    alone = partial(build, lambda: map(work, jobs()))
    entry = found_cached(kind, [key]) if team.size > 1 else alone()
    lacking = team.gather(None if entry else (socket.gethostname(), cache_folder(kind)))
    if any(lacking):
        # One worker writes for each machine. It takes the entry's lock only when no other waits for its messages.
        writes = not entry and lacking.index(lacking[team.rank]) == team.rank
        with unwritable(kind), TemporaryFile(dir=cache_folder(kind)) as spool:
            count = 0
            for done in in_turns(team, jobs(), work):
                if writes:
                    pickle.dump(done, spool)
                    count += 1
            spool.seek(0)
            spooled = (pickle.load(spool) for _ in range(count))
            list(in_turns(team, range(team.size), lambda _: writes and bool(build(lambda: spooled))))
    folder, index = entry or alone()
    return folder, index, lambda: alone()[0]
