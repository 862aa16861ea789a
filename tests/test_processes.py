import os
import select
import subprocess
import sys

import pytest

FAMILY = """
import multiprocessing, os, subprocess, sys, time
from sealrun.processes import end_with_parent

def child(line, parents_end):
    parents_end.close()
    if sys.argv[1] == "group":
        os.setpgid(0, 0)
        subprocess.Popen(["sleep", "100"])
    end_with_parent(line if sys.argv[1] == "line" else None)
    print("ready", flush=True)
    time.sleep(100)

ends = multiprocessing.Pipe()
multiprocessing.get_context("fork").Process(target=child, args=ends).start()
time.sleep(100)
"""


@pytest.mark.parametrize("kind", ["fork", "line", "group"])
def test_a_child_and_its_group_end_with_a_killed_parent(kind):
    """All of them hold the pipe of standard output, which ends when the last one does."""
    with subprocess.Popen([sys.executable, "-c", FAMILY, kind], stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"ready\n"
        parent.kill()
        assert select.select([parent.stdout], [], [], 30)[0] and os.read(parent.stdout.fileno(), 1) == b""
