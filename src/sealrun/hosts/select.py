"""Finds out where this process runs, and where its run keeps a copy."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from sealrun.hosts.determined import DeterminedHost, published_plan
from sealrun.hosts.places import open_store
from sealrun.hosts.remote import RemoteHost
from sealrun.hosts.slurm import SlurmHost
from sealrun.hosts.trials import in_trial
from sealrun.plans.plan import Plan, read_plan
from sealrun.runs.host import Host
from sealrun.runs.interfaces import Notify, Update
from sealrun.runs.job import Job
from sealrun.runs.layout import PLAN
from sealrun.runs.lock import Hold
from sealrun.runs.results import Result
from sealrun.storage import Json


def choose_host(job: Job, *, determined: bool = True) -> Host:
    hosts: list[Host] = [SlurmHost()] if "SLURM_JOB_ID" in os.environ else []
    hosts += [DeterminedHost(job)] if determined and in_trial() else []
    hosts += [RemoteHost(job)] if job.checkpoint.remote else []
    return Several(hosts)


def copied_plan(run: Path, remote: str | None) -> Plan | None:
    """The plan of a run's copy. Whatever is wrong with a store is left for the restore to report."""
    if in_trial():
        with suppress(Exception):  # each store's client has errors of its own
            if plan := published_plan():
                return plan
    if remote:
        with suppress(Exception), TemporaryDirectory() as folder:
            open_store(remote, run).get(PLAN, Path(folder, PLAN))
            return read_plan(Path(folder))
    return None


class Several(Host):
    def __init__(self, hosts: list[Host]) -> None:
        self._hosts = hosts

    def open(self, notify: Notify, hold: Hold) -> None:
        for host in self._hosts:
            host.open(notify, hold)

    def upload_seconds(self) -> float:
        return max((host.upload_seconds() for host in self._hosts), default=0.0)

    def describe(self) -> Json:
        return {key: value for host in self._hosts for key, value in host.describe().items()}

    def restore(self, step: int | None) -> int | None:
        restored = None
        for host in self._hosts:
            restored = host.restore(restored or step) or restored
        return restored

    def pause_reason(self) -> str | None:
        return next(filter(None, (host.pause_reason() for host in self._hosts)), None)

    def report(self, step: int, update: Update) -> None:
        for host in self._hosts:
            host.report(step, update)

    def publish(self) -> None:
        for host in self._hosts:
            host.publish()

    @contextmanager
    def reading(self) -> Iterator[set[int]]:
        with ExitStack() as held:
            yield {step for host in self._hosts for step in held.enter_context(host.reading())}

    def flush(self) -> None:
        for host in self._hosts:
            host.flush()

    def settle(self, result: Result) -> Json:
        return {key: value for host in self._hosts for key, value in host.settle(result).items()}

    def close(self) -> None:
        for host in self._hosts:
            host.close()
