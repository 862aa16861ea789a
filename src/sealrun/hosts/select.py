"""Finds out where this process runs."""

import os

from sealrun.hosts.slurm import SlurmHost
from sealrun.runs.host import Host
from sealrun.runs.job import Job


def choose_host(job: Job) -> Host:
    return SlurmHost() if "SLURM_JOB_ID" in os.environ else Host()
