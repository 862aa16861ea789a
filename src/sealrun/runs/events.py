"""Tells the user what happens to a run, and records it in events.jsonl."""

import threading
from contextlib import suppress
from pathlib import Path

from sealrun.runs.interfaces import Progress
from sealrun.runs.layout import RECORD
from sealrun.runs.logs import append_event


class Events:
    """Events wait until the folder is known to be ours. Those of a refused start are never written."""

    def __init__(self, run: Path, progress: Progress) -> None:
        self._run, self._progress = run, progress
        self._waiting: list[tuple[str, str, dict[str, object]]] = []
        self._recording = False
        self._lock = threading.Lock()
        self.step = 0

    def notify(self, kind: str, message: str, /, **details: object) -> None:
        self._progress.say(message)
        self.write(kind, message, **details)

    def write(self, kind: str, message: str, /, **details: object) -> None:
        with self._lock:
            if not self._recording:
                self._waiting.append((kind, message, details))
            elif (self._run / RECORD).exists():
                with suppress(OSError):  # a full disk must not hide the error that we are reporting
                    append_event(self._run, kind, message, {"step": self.step, **details})

    def start_recording(self) -> None:
        self._recording = True
        while self._waiting:
            kind, message, details = self._waiting.pop(0)
            self.write(kind, message, **details)

    def stop_recording(self) -> None:
        self._recording = False
