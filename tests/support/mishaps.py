"""What the soak does to a run. Each mishap starts it, strikes, and returns when its processes have ended."""

import os
import shutil
import signal
import subprocess
import time
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from random import Random

from support.processes import Command, start_ranks


@dataclass
class Victim:
    recipe: Path
    workers: int
    """The most. Each start draws its own count."""
    env: dict
    draw: Random
    counts: Counter
    excuses: tuple = ()
    """Words of the errors with which a start may end by itself."""
    last_count: int | None = None

    @property
    def run(self):
        return self.recipe.with_suffix("")

    def start(self, least=1):
        arguments, count = ("train", self.recipe, "--json"), self.draw.randint(least, self.workers)
        if self.last_count not in (None, count):
            self.counts["changes of the worker count"] += 1
        self.last_count = count
        if count > 1:
            return start_ranks(count, *arguments, env=self.env)
        return [Command(*arguments, env=self.env)]

    def saves(self):
        return set(self.run.glob("checkpoints/.*.partial"))

    def start_until(self, moment, least=1):
        """Returns at a random time while the run starts, in an update or in a save."""

        def seals():
            return set(self.run.glob("checkpoints/step-*"))

        sealed, saving, ranks = seals(), self.saves(), self.start(least)
        if moment != "start":
            ranks[0].wait_until(lambda: self.saves() - saving if moment == "save" else seals() - sealed)
        time.sleep(self.draw.uniform(0, {"start": 0.3, "update": 0.05, "save": 0.002}[moment]))
        return ranks

    def ended(self, ranks, *excuses):
        """Whether the run finished. Any other end must be a kill, or an error that gives one of the causes."""
        said = "\n".join(rank.wait().stderr for rank in ranks)
        statuses = {rank.status for rank in ranks}
        excused = -signal.SIGKILL in statuses or any(words in said for words in (*excuses, *self.excuses))
        assert "Traceback" not in said and (statuses == {0} or (excused and statuses <= {0, 1, 2, -9})), (
            statuses,
            said,
        )
        return statuses == {0}


def kill(victim, meanwhile=lambda ranks: None, *excuses):
    saving, moment = victim.saves(), victim.draw.choice(["start", "update", "update", "save", "save"])
    ranks = victim.start_until(moment)
    meanwhile(ranks)
    struck = victim.draw.choice(ranks)
    # Workers that have not met yet wait for each other, until their launcher ends them.
    for rank in ranks if moment == "start" or victim.draw.random() < 0.5 else [struck]:
        rank.send(signal.SIGKILL)
    finished = victim.ended(ranks, *excuses)
    if any(rank.status == -signal.SIGKILL for rank in ranks):
        victim.counts.update(["kills", *(["kills during a save"] if victim.saves() - saving else [])])
    return finished


def suspend(victim):
    def for_a_moment(ranks):
        rank = victim.draw.choice(ranks)
        for sent in (signal.SIGSTOP, signal.SIGCONT):
            rank.send(sent)
            time.sleep(victim.draw.uniform(0, 0.1))
        victim.counts["suspensions"] += rank.status is None

    return kill(victim, for_a_moment)


def freeze(victim):
    """The others must end by themselves."""
    ranks = victim.start_until("update", least=2)
    frozen = victim.draw.choice(ranks)
    frozen.send(signal.SIGSTOP)
    try:
        others = [rank.wait() for rank in ranks if rank is not frozen]
    finally:
        frozen.send(signal.SIGKILL)
    if any(rank.status for rank in others):
        assert f"Worker {ranks.index(frozen)} gave no sign of life" in others[0].stderr, others[0].stderr
        victim.counts["frozen workers"] += 1
    return victim.ended(ranks)


def fill_disk(victim):
    ranks, ballast = victim.start_until(victim.draw.choice(["update", "save"])), victim.run.with_name("ballast")
    with ballast.open("wb", buffering=0) as file:
        with suppress(OSError):
            while True:
                file.write(bytes(2**20))
        file.truncate(max(0, file.tell() - victim.draw.choice([0, 0, 2**12, 2**14])))
    finished = victim.ended(ranks, "disk is full")
    ballast.unlink()
    victim.counts["full disks"] += not finished
    return finished


def damage_cache(victim):
    def under_the_run(_):
        files = [path for path in Path(victim.env["SEALRUN_CACHE"]).rglob("*") if path.suffix != ".lock"]
        with suppress(OSError, IndexError, ValueError):  # the run may be replacing it
            spoil(victim.draw.choice(sorted(filter(Path.is_file, files))), victim.draw)
            victim.counts["damaged caches"] += 1
        time.sleep(0.1)

    return kill(victim, under_the_run, "damaged", "cache")


def lose_machine(victim):
    finished = kill(victim)
    shutil.rmtree(victim.run, ignore_errors=True)
    victim.counts["lost machines"] += 1
    return finished


def spoil(file, draw):
    """In place, as a failing disk would."""
    how, size = draw.choice(["flip", "cut", "remove"]), file.stat().st_size
    if how == "remove":
        file.unlink()
    elif how == "cut":
        os.truncate(file, draw.randrange(size - 1))
    else:
        with file.open("r+b") as opened:
            place = draw.randrange(size)
            os.pwrite(opened.fileno(), bytes([os.pread(opened.fileno(), 1, place)[0] ^ 1 << draw.randrange(8)]), place)


@contextmanager
def small_disk(folder):
    """Makes an empty folder a file system of its own. That needs root, and it yields whether it could.

    It has room for all the damaged checkpoints that one run puts in quarantine.
    """
    mounted = not subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=128m", "soak", folder], capture_output=True
    ).returncode
    try:
        yield mounted
    finally:
        if mounted:
            subprocess.run(["umount", "--lazy", folder], check=True)
