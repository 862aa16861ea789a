"""The event loop on which users' async functions run."""

import asyncio
import functools
import os
import threading
from contextlib import suppress


def event_loop() -> asyncio.AbstractEventLoop:
    return _event_loop(os.getpid())


@functools.cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """One for each process, since a client is bound to the loop that first used it and a fork inherits no threads.

    It has a thread of its own, since in a notebook the caller's thread is running a loop already.
    """
    loop = asyncio.new_event_loop()

    def serve() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # these stop the loop, and the caller is yet to get them
                loop.run_forever()

    threading.Thread(target=serve, name="sealrun-scorers", daemon=True).start()
    return loop
