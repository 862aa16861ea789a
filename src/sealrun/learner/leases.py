"""Tells live workers from dead ones."""

import socket
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from filelock import FileLock, Timeout

from sealrun.learner.store import WORKERS, Store, Unreachable, now


class Lease:
    def __init__(self, store: Store, seconds: float) -> None:
        self.store, self.seconds = store, seconds
        # New at each start: under a shared id, DBOS would take another process's live work for its own lost work.
        self.worker = uuid.uuid4().hex[:12]

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._lock(self.worker):
            self.renew()
            try:
                yield
            finally:
                with suppress(Unreachable):  # then it expires
                    self.forget(self.worker)

    def renew(self) -> None:
        with self.store.explained(), self.store.engine.begin() as db:
            values = {"host": socket.gethostname(), "expires": now(db) + self.seconds}
            if not db.execute(WORKERS.update().where(WORKERS.c.id == self.worker).values(values)).rowcount:
                db.execute(WORKERS.insert().values(id=self.worker, **values))

    def living(self) -> dict[str, float]:
        """When each live worker's lease ends. The death of one on this machine shows at once, by its free lock."""
        with self.store.reading() as db:
            leases = db.execute(WORKERS.select().where(WORKERS.c.expires > now(db))).all()
        return {
            lease.id: lease.expires
            for lease in leases
            if lease.id == self.worker or lease.host != socket.gethostname() or self._is_locked(lease.id)
        }

    def forget(self, worker: str) -> None:
        with self.store.explained(), self.store.engine.begin() as db:
            db.execute(WORKERS.delete().where(WORKERS.c.id == worker))
        if worker == self.worker:
            (self.store.home.folder / "workers" / worker).unlink(missing_ok=True)

    def _is_locked(self, worker: str) -> bool:
        try:
            with self._lock(worker):
                return False
        except Timeout:
            return True

    def _lock(self, worker: str) -> FileLock:
        return FileLock(self.store.home.folder / "workers" / worker, timeout=0, mode=0o600)
