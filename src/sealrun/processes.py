"""The one way in which a child process ends with its parent, even when that is killed."""

import multiprocessing
import os
import signal
import threading
from multiprocessing.connection import Connection, wait


def end_with_parent(line: Connection | None = None) -> None:
    """Ends this process when its parent has gone, and with it the process group that it leads, if any.

    A child that multiprocessing did not start gives a `line` to its parent, on which nothing more will be sent.
    """
    parent = multiprocessing.parent_process()
    lifeline = parent.sentinel if parent and not line else line
    assert lifeline is not None

    def watch() -> None:
        wait([lifeline])
        if os.getpgrp() == os.getpid():
            os.killpg(os.getpid(), signal.SIGKILL)
        os._exit(1)

    threading.Thread(target=watch, name="sealrun-death-watch", daemon=True).start()
