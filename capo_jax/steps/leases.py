"""One worker at a time in a folder, with no server and no lock that outlives its owner.

Leases are numbered files, and the highest number holds the folder. A worker takes over by creating
the next number exclusively, so of two that try, one wins.
"""

import bisect
import contextlib
import math
import os
import socket
import threading
import time
from typing import Self

import psutil
from etils import epath

from capo_jax import storage
from capo_jax.errors import CapoError, Damaged


def timeout_seconds() -> float:
    """How long a silent owner keeps its lease. Clocks of workers must agree to well within this."""
    text = os.environ.get("CAPO_LEASE_SECONDS") or "120"
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise CapoError(f"CAPO_LEASE_SECONDS must be a number of seconds, such as 120, and not {text!r}.")


class LeaseLost(Exception):
    """Another worker took the folder while this one was silent."""


class Lease:
    def __init__(self, folder: epath.Path, number: int) -> None:
        self.folder, self.number = folder, number
        self._released, self._period = threading.Event(), timeout_seconds() / 6
        self._write(exclusive=True)
        self._heart = threading.Thread(target=self._beat, daemon=True)
        self._heart.start()

    @classmethod
    def take(cls, folder: epath.Path) -> Self | None:
        """The folder's lease, or None while a live worker has it."""
        while not _is_live(folder, latest := _latest(folder)):
            try:
                lease = cls(folder, latest + 1)
            except FileExistsError:
                return None
            if not lease.lost:
                return lease
            lease.release()  # It has only filled the gap that a deleted file left.
        return None

    @property
    def lost(self) -> bool:
        return _latest(self.folder) != self.number

    def release(self) -> None:
        self._released.set()
        self._heart.join()
        with contextlib.suppress(CapoError):  # A lease that cannot be written runs out by itself.
            self._write()

    def _beat(self) -> None:
        while not self._released.wait(self._period):
            with contextlib.suppress(CapoError):
                self._write()

    def _write(self, exclusive: bool = False) -> None:
        record = {"host": _host(), "pid": os.getpid(), "heartbeat": time.time(), "released": self._released.is_set()}
        storage.write_json(_path(self.folder, self.number), record, exclusive=exclusive)


def is_held(folder: epath.Path) -> bool:
    return _is_live(folder, _latest(folder))


def _path(folder: epath.Path, number: int) -> epath.Path:
    return folder / f"lease-{number}.json"


def _latest(folder: epath.Path) -> int:
    # Asked for by name, since buckets and network disks may serve a stale listing.
    beyond = 1
    while _path(folder, beyond).exists():
        beyond *= 2
    return bisect.bisect(range(1, beyond), False, lo=beyond // 2, key=lambda n: not _path(folder, n).exists())


def _host() -> str:
    """Names the space in which our process id means something: containers can share a host name."""
    namespace = "/proc/self/ns/pid"
    return f"{socket.gethostname()} {os.readlink(namespace) if os.path.exists(namespace) else ''}".strip()


def _is_live(folder: epath.Path, number: int) -> bool:
    if number == 0:
        return False
    try:
        owner = storage.read_json(_path(folder, number), "host", "pid", "heartbeat", "released")
    except Damaged:
        return False  # Should its owner live, it finds that it has lost the lease.
    if owner["released"] or time.time() - owner["heartbeat"] > timeout_seconds():
        return False
    try:
        return owner["host"] != _host() or psutil.Process(owner["pid"]).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
