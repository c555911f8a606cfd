"""Stages: folders named by a hash of all that determines their result.

A worker writes only into an attempt folder of its own, and `done.json`, created last and exclusively,
names the attempt that counts. So a worker that stalls, loses its lease and wakes can spoil nothing.
"""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
from etils import epath

from capo_jax import storage
from capo_jax.console import log
from capo_jax.errors import Damaged
from capo_jax.steps.leases import Lease, LeaseLost
from capo_jax.storage import Record
from capo_jax.training import hosts
from capo_jax.workdir import outputs

# Raise one whenever a change of code alters what that kind of stage gives.
VERSIONS = {"train": 1, "reference": 1, "predict": 3, "features": 1, "classify": 1, "label": 1, "match": 1, "score": 5}
CURVE_FILE = "metrics.jsonl"

_POLL_SECONDS = 1.0
_REDO_FILE = "redo.json"


@dataclasses.dataclass(frozen=True)
class Stage:
    """`inputs` are all that determines its result. `owner` is the annotator or member that it works for."""

    workdir: epath.Path
    kind: str
    name: str
    inputs: Mapping[str, Any]
    owner: str = ""

    @functools.cached_property
    def key(self) -> str:
        return f"{self.name}-{storage.digest([VERSIONS[self.kind], self.inputs])}"

    @property
    def folder(self) -> epath.Path:
        return self.workdir / "stages" / self.key

    @property
    def marker(self) -> epath.Path:
        return self.folder / outputs.MARKER

    def is_done(self) -> bool:
        """And whole, as far as the sizes of its files tell."""
        try:
            return self.marker.exists() and not outputs.faults(self.folder)
        except Damaged:
            return False

    def record(self) -> Record:
        """What the worker that finished it said. Paths in it are relative to `folder`."""
        return hosts.on_leader(lambda: outputs.marker(self.folder))

    def output(self, name: str) -> epath.Path:
        return self.folder / self.record()["attempt"] / name

    def relative(self, name: str) -> str:
        """An output's path from the work directory."""
        return self.output(name).relative_to(self.workdir).as_posix()

    @property
    def checkpoint(self) -> epath.Path:
        return self.folder / self.record()["checkpoint"]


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
    listener: Callable[[list[Record]], None]  # Hears of its curve as that grows.

    @property
    def folder(self) -> epath.Path:
        return self.stage.folder / f"attempt-{self.hold.number}"

    @property
    def earlier(self) -> list[epath.Path]:
        """The attempts that it may resume from."""
        path, first = self.stage.folder / _REDO_FILE, 1
        with contextlib.suppress(Damaged):
            first = storage.read_json(path, "attempt")["attempt"]
        return [self.stage.folder / f"attempt-{number}" for number in range(first, self.hold.number)]

    def finish(self, record: Record) -> None:
        self.hold.check()

        def mark() -> None:
            content = {"attempt": self.folder.name, **record, "inputs": self.stage.inputs}
            content["files"] = outputs.files(self.stage.folder, content)
            with contextlib.suppress(FileExistsError):  # Another's result stands, and is the same.
                storage.write_json(self.stage.marker, content, exclusive=True)

        hosts.on_leader(mark)


Listener = Callable[[Stage, list[Record]], None]
Work = Callable[[Sequence[Attempt]], Iterable[Record]]


@dataclasses.dataclass(frozen=True)
class Job:
    """Stages that are done together.

    Attributes:
        work: Gets those that no other worker has done, and describes each.
        cost: A stage's steps, tokens and FLOPs, counted ahead with no weights.
    """

    stages: Sequence[Stage]
    work: Work
    cost: Callable[[Stage], Record] | None = None

    @classmethod
    def of(cls, stage: Stage, work: Callable[[Attempt], Record]) -> Self:
        return cls([stage], lambda attempts: map(work, attempts))

    @classmethod
    def in_groups(cls, stages: Sequence[Stage], work: Work, size: int, cost: Any = None) -> list[Self]:
        return [cls(stages[start : start + size], work, cost) for start in range(0, len(stages), size)]

    @property
    def title(self) -> str:
        inputs = self.stages[0].inputs
        return f"{inputs['method']} on {inputs['split']}" if "split" in inputs else self.stages[0].name

    def complete(self, listener: Listener = lambda *_: None) -> None:
        """Returns when all stages are done, and `listener` has their curves, whoever trained them."""
        while not self._try(listener):
            log.warning("Another worker took over %s while this one was silent.", self.stages[0].key)
        for stage in self.stages:
            if "checkpoint" in stage.record():
                listener(stage, storage.read_records(stage.output(CURVE_FILE)))

    def _try(self, listener: Listener) -> bool:
        with _claim(self.stages, listener) as attempts:
            if not attempts:
                return True
            hosts.stop_if_asked()
            try:
                start = time.monotonic()
                records = list(self.work(attempts))
                seconds = round((time.monotonic() - start) / len(attempts), 2)
                for attempt, record in zip(attempts, records, strict=True):
                    attempt.finish({**record, "seconds": seconds})
                return True
            except Exception as error:
                # With several processes the others may not have failed, so they cannot be asked.
                alone = jax.process_count() == 1
                if not (isinstance(error, LeaseLost) or (alone and not all(a.hold.is_kept() for a in attempts))):
                    raise
                return False


def _reopen(stage: Stage, attempt: int) -> None:
    """If it was done and is damaged. What is left of it stays, for the cells that name it, until `capo clean`."""
    if stage.marker.exists():
        try:
            path = outputs.faults(stage.folder)[0]
            storage.write_json(stage.folder / _REDO_FILE, {"attempt": attempt})
        except Damaged:
            path = stage.marker
        log.warning("%s is missing or damaged, so its stage is done again.", path)
        stage.marker.unlink()


@contextlib.contextmanager
def _claim(stages: Sequence[Stage], listener: Listener) -> Iterator[list[Attempt]]:
    holds: dict[str, Hold] = {}
    with contextlib.ExitStack() as stack:
        for stage in sorted(stages, key=lambda stage: stage.key):  # One order for all, so no deadlock.
            hold = Hold(stage.folder)
            stack.callback(hold.release)
            if hold.wait(stage.key, unless=stage.is_done) and not hosts.on_leader(stage.is_done):
                hosts.on_leader(functools.partial(_reopen, stage, hold.number))
                holds[stage.key] = hold
        yield [Attempt(s, holds[s.key], functools.partial(listener, s)) for s in stages if s.key in holds]
