"""The one Slurm cluster that the tests share."""

import tempfile
from pathlib import Path

from filelock import FileLock


def whole_cluster():
    """Hold it while a test has jobs: they would queue behind another test's, or be preempted by its urgent one."""
    return FileLock(Path(tempfile.gettempdir(), "sealrun-test-slurm.lock"))
