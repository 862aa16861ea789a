"""Finds out where this process runs."""

from sealrun.runs.host import Host
from sealrun.runs.job import Job


def choose_host(job: Job) -> Host:
    return Host()
