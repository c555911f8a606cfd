"""Stages: folders named by a hash of all that determines their result.

A worker writes only into an attempt folder of its own, and `done.json`, created last and exclusively,
names the attempt that counts. So a worker that stalls, loses its lease and wakes can spoil nothing.
"""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from etils import epath

from capo_jax import storage
from capo_jax.console import log
from capo_jax.leases import Lease, LeaseLost
from capo_jax.storage import Record
from capo_jax.training import hosts

# Raise one whenever a change of code alters what that kind of stage gives.
VERSIONS = {"train": 1, "reference": 1, "predict": 1, "features": 1, "classify": 1, "label": 1, "score": 2}

_POLL_SECONDS = 1.0


@dataclasses.dataclass(frozen=True)
class Stage:
    workdir: epath.Path
    kind: str
    name: str
    inputs: Mapping[str, Any]

    @functools.cached_property
    def key(self) -> str:
        return f"{self.name}-{storage.digest([VERSIONS[self.kind], self.inputs])}"

    @property
    def folder(self) -> epath.Path:
        return self.workdir / "stages" / self.key

    @property
    def marker(self) -> epath.Path:
        return self.folder / "done.json"

    def record(self) -> Record:
        """What the worker that finished it said. Paths in it are relative to `folder`."""
        return hosts.on_leader(lambda: storage.read_json(self.marker))

    def output(self, name: str) -> epath.Path:
        return self.folder / self.record()["attempt"] / name


class Hold:
    """A lease that all processes of one worker share. The first of them keeps it alive."""

    def __init__(self, folder: epath.Path) -> None:
        self.folder = folder
        self.number = 0
        self._lease: Lease | None = None

    def take(self) -> bool:
        def take() -> int:
            self._lease = Lease.take(self.folder)
            return self._lease.number if self._lease else 0

        self.number = hosts.on_leader(take)
        return self.number > 0

    def wait(self, what: str, unless: Callable[[], bool] = lambda: False) -> bool:
        """Takes the lease when it is free, or gives up, with False, once `unless` holds."""
        announced = False
        while not hosts.on_leader(unless):
            if self.take():
                return True
            if not announced:
                log.info("Waiting for another worker, which has %s", what)
                announced = True
            hosts.stop_if_asked()
            time.sleep(_POLL_SECONDS)
        return False

    def is_kept(self) -> bool:
        """Only the first process knows."""
        return self._lease is not None and not self._lease.lost

    def check(self) -> None:
        if not hosts.on_leader(self.is_kept):
            raise LeaseLost(self.folder)

    def release(self) -> None:
        if self._lease:
            self._lease.release()


@dataclasses.dataclass(frozen=True)
class Attempt:
    stage: Stage
    hold: Hold

    @property
    def folder(self) -> epath.Path:
        return self.stage.folder / f"attempt-{self.hold.number}"

    @property
    def earlier(self) -> list[epath.Path]:
        return [self.stage.folder / f"attempt-{number}" for number in range(1, self.hold.number)]

    def finish(self, record: Record) -> None:
        self.hold.check()

        def mark() -> None:
            content = {"attempt": self.folder.name, **record, "inputs": self.stage.inputs}
            with contextlib.suppress(FileExistsError):  # Another's result stands, and is the same.
                storage.write_json(self.stage.marker, content, exclusive=True)

        hosts.on_leader(mark)


def complete(stages: Sequence[Stage], work: Callable[[Sequence[Attempt]], Sequence[Record]]) -> None:
    """Returns when all `stages` are done. `work` gets those that no other worker has done, and describes each."""
    while True:
        with _claim(stages) as attempts:
            if not attempts:
                return
            hosts.stop_if_asked()
            try:
                start = time.monotonic()
                records = work(attempts)
                seconds = round((time.monotonic() - start) / len(attempts), 2)
                for attempt, record in zip(attempts, records, strict=True):
                    attempt.finish({**record, "seconds": seconds})
                return
            except Exception as error:
                # With several processes the others may not have failed, so they cannot be asked.
                alone = jax.process_count() == 1
                if not (isinstance(error, LeaseLost) or (alone and not all(a.hold.is_kept() for a in attempts))):
                    raise
                log.warning("Another worker took over %s while this one was silent.", attempts[0].stage.key)


def complete_one(stage: Stage, work: Callable[[Attempt], Record]) -> None:
    complete([stage], lambda attempts: [work(attempts[0])])


@contextlib.contextmanager
def _claim(stages: Sequence[Stage]) -> Iterator[list[Attempt]]:
    holds: dict[str, Hold] = {}
    with contextlib.ExitStack() as stack:
        for stage in sorted(stages, key=lambda stage: stage.key):  # One order for all, so no deadlock.
            hold = Hold(stage.folder)
            stack.callback(hold.release)
            if hold.wait(stage.key, unless=stage.marker.exists) and not hosts.on_leader(stage.marker.exists):
                holds[stage.key] = hold
        yield [Attempt(stage, holds[stage.key]) for stage in stages if stage.key in holds]
