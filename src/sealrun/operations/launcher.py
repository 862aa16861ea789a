"""Runs a function on several worker processes of this machine. None of them outlives the caller."""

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

from sealrun.errors import InputError, SealrunError
from sealrun.hosts.rendezvous import Rendezvous
from sealrun.plans.environment import PACKAGE
from sealrun.processes import end_with_parent
from sealrun.runs.interfaces import Progress, Update
from sealrun.runs.signals import PAUSE_SIGNALS, Signals, catch_signals
from sealrun.storage import Json

Work = Callable[[Rendezvous | None, Progress], Json]
_GRACE_SECONDS = 10
"""For the others to notice that a worker has died, and for the leader to record it."""
_BOOT = "import sys; sys.path[:] = sys.argv[2:]; from sealrun.operations.launcher import serve; serve(int(sys.argv[1]))"


def on_workers(count: int, work: Work, progress: Progress) -> Json:
    """Returns rank 0's result, or raises its error."""
    workers: list[tuple[subprocess.Popen[bytes], Connection]] = []
    with catch_signals() as signals, tempfile.TemporaryDirectory() as meeting_place:
        try:
            for rank in range(count):
                workers.append(_start(count))
                workers[-1][1].send((work, Rendezvous(rank, count, rank, file=f"{meeting_place}/store")))
            return _watch([process for process, _ in workers], workers[0][1], signals, progress)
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


def _watch(processes: list[subprocess.Popen[bytes]], leader: Connection, signals: Signals, progress: Progress) -> Json:
    forwarded, give_up = False, None
    dead: list[subprocess.Popen[bytes]] = []
    with suppress(EOFError, ConnectionError):
        while give_up is None or time.monotonic() < give_up:
            if signals.received and not forwarded:
                forwarded = True
                for process in processes:
                    process.send_signal(signal.Signals[signals.received])
            if not dead and (dead := [process for process in processes if process.poll()]):
                give_up = time.monotonic() + _GRACE_SECONDS
            if not leader.poll(0.05):
                continue
            kind, *values = leader.recv()
            if kind == "result":
                return dict(values[0])
            if kind == "error":
                raise (InputError if values[0] else SealrunError)(values[1])
            getattr(progress, kind)(*values)
    process = dead[0] if dead else processes[0]
    status = process.wait()
    fate = f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
    raise SealrunError(f"Worker {processes.index(process)} {fate}. The same command goes on from the last checkpoint.")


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
    with catch_signals():
        signal.pthread_sigmask(signal.SIG_UNBLOCK, PAUSE_SIGNALS)
        try:
            relay.send("result", work(rendezvous, relay if rendezvous.rank == 0 else Progress()))
        except SealrunError as error:
            relay.send("error", isinstance(error, InputError), str(error))
            if isinstance(error, InputError) and rendezvous.rank:
                print(f"Worker {rendezvous.rank}: {error}", file=sys.stderr, flush=True)
            os._exit(error.exit_status)
    os._exit(0)
