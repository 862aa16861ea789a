"""Runs a function on several worker processes of this machine. None of them outlives the caller."""

import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from sealrun.errors import InputError, SealrunError, Stopped
from sealrun.hosts.rendezvous import Rendezvous, find_rendezvous
from sealrun.plans.environment import PACKAGE
from sealrun.processes import end_with_parent
from sealrun.runs.interfaces import Progress, Update, WorkerLost
from sealrun.runs.signals import PAUSE_SIGNALS, Signals, catch_signals
from sealrun.storage import Json, write_text
from sealrun.watchdog import Clock, farewell

Work = Callable[[Rendezvous | None, Progress], Json]
_OUT_OF_MEMORY = ", which is also how a machine that is out of memory ends a process"
_GRACE_SECONDS = 15
"""For the others to notice that a worker has died, and for the leader to record it."""
_BOOT = "import sys; sys.path[:] = sys.argv[2:]; from sealrun.operations.launcher import serve; serve(int(sys.argv[1]))"


def launched_with(workers: int | None) -> Rendezvous | None:
    """Where to meet the others, if another launcher has started this process. `workers` is the count asked for."""
    rendezvous = find_rendezvous()
    if rendezvous and workers not in (None, rendezvous.size):
        raise InputError(f"--workers is {workers}, and torchrun or srun started {rendezvous.size}. Leave it out.")
    return rendezvous


def on_workers(count: int, work: Work, progress: Progress, patience: float) -> Json:
    """Returns rank 0's result, or raises its error. A worker may stay frozen for `patience` seconds."""
    workers: list[tuple[subprocess.Popen[bytes], Connection]] = []
    with catch_signals() as signals, signals.relaying(), tempfile.TemporaryDirectory() as meeting_place:
        fate = Path(meeting_place, "fate")
        try:
            for rank in range(count):
                workers.append(_start(count))
                workers[-1][1].send((work, Rendezvous(rank, count, rank, file=f"{meeting_place}/store", fate=fate)))
            return _watch(_Workers([each for each, _ in workers], fate, patience), workers[0][1], signals, progress)
        finally:
            for process, line in workers:
                line.close()
                process.kill()
                process.wait()


def threads_for(processes: int) -> int:
    """Each one's share of the cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // processes)


def _start(count: int) -> tuple[subprocess.Popen[bytes], Connection]:
    ours, theirs = Pipe()
    defaults = {"OMP_NUM_THREADS": str(threads_for(count))}
    # The worker inherits the mask, so that a signal waits until it has handlers.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, PAUSE_SIGNALS)
    try:
        process = subprocess.Popen(
            [sys.executable, "-c", _BOOT, str(theirs.fileno()), str(PACKAGE.parent), *sys.path],
            env=defaults | os.environ,
            stdin=subprocess.DEVNULL,
            stdout=2,
            pass_fds=[theirs.fileno()],
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        theirs.close()
    return process, ours


def _watch(workers: "_Workers", leader: Connection, signals: Signals, progress: Progress) -> Json:
    forwarded, give_up = None, math.inf
    with suppress(EOFError, ConnectionError):
        while time.monotonic() < give_up:
            if signals.received and forwarded != signals.insisted:  # the first, and a second Ctrl-C
                forwarded = signals.insisted
                for process in workers.processes:
                    process.send_signal(signal.Signals[signals.received])
            if workers.look() or signals.insisted:
                give_up = min(give_up, time.monotonic() + _GRACE_SECONDS)
            if not leader.poll(0.05):
                continue
            kind, *values = leader.recv()
            if kind == "result":
                return dict(values[0])
            if kind == "error":
                raise (InputError if values[0] else SealrunError)(values[1])
            getattr(progress, kind)(*values)
    if signals.insisted:
        raise Stopped("SIGINT")
    if not workers.look():
        workers.processes[0].wait()
    raise WorkerLost(workers.look() or "Worker 0 ended without a result")


class _Workers:
    """Sees the first worker end or freeze, and writes that into the file `fate` for the others."""

    def __init__(self, processes: list[subprocess.Popen[bytes]], fate: Path, patience: float) -> None:
        self.processes, self._fate, self._patience, self._clock = processes, fate, patience, Clock()
        self._moved_at = [0.0] * len(processes)
        self._found: str | None = None

    def look(self) -> str | None:
        for rank in range(len(self.processes)):
            if not self._found and (how := self._end_of(rank)):
                self._found = f"Worker {rank} {how}"
                with suppress(OSError):
                    write_text(self._fate, self._found)
                self.processes[rank].kill()  # whoever waits for a frozen one then learns that it has gone
        return self._found

    def _end_of(self, rank: int) -> str | None:
        process, now = self.processes[rank], self._clock.now()
        if (status := process.poll()) is not None:
            if status < 0:
                return f"was ended by {_name(-status)}" + (_OUT_OF_MEMORY if status == -signal.SIGKILL else "")
            return f"exited with status {status}" if status else None
        if not hasattr(os, "waitid"):  # macOS, before Python 3.13
            return None
        state = os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if not state or state.si_code != os.CLD_STOPPED:
            self._moved_at[rank] = now
        elif now - self._moved_at[rank] >= self._patience:
            return f"was frozen by {_name(state.si_status)} for {self._patience:g} seconds"
        return None


def _name(number: int) -> str:
    return {each.value: each.name for each in signal.Signals}.get(number, f"signal {number}")


class _Relay(Progress):
    def __init__(self, line: Connection) -> None:
        self._line, self._lock = line, threading.Lock()

    def send(self, *message: object) -> None:
        with self._lock:
            self._line.send(message)

    def begin(self, step: int, total: int) -> None:
        self.send("begin", step, total)

    def advance(self, step: int, update: Update, seconds: float) -> None:
        self.send("advance", step, update, seconds)

    def say(self, message: str) -> None:
        self.send("say", message)

    def end(self) -> None:
        self.send("end")


def serve(descriptor: int) -> None:
    """The life of a worker."""
    line = Connection(descriptor)
    work, rendezvous = line.recv()
    relay = _Relay(line)
    end_with_parent(line)

    def report(error: SealrunError) -> None:
        if isinstance(error, Stopped):
            relay.send("result", error.result)
            os._exit(0)
        relay.send("error", isinstance(error, InputError), str(error))
        if isinstance(error, InputError) and rendezvous.rank:
            print(f"Worker {rendezvous.rank}: {error}", file=sys.stderr, flush=True)
        os._exit(error.exit_status)

    with catch_signals(), farewell(report):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, PAUSE_SIGNALS)
        try:
            relay.send("result", work(rendezvous, relay if rendezvous.rank == 0 else Progress()))
        except SealrunError as error:
            report(error)
    os._exit(0)
