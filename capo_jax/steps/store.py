"""Where steps leave their results: a folder for each, under `stages/`.

A worker writes only into an attempt folder of its own, and `done.json`, created last and exclusively, names the
attempt that counts. So a worker that stalls, loses its lease and wakes can spoil nothing.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

from etils import epath

from capo_jax import storage
from capo_jax.console import log
from capo_jax.errors import Damaged
from capo_jax.steps import outputs
from capo_jax.steps.leases import Lease, LeaseLost
from capo_jax.steps.step import Step
from capo_jax.storage import Record
from capo_jax.training import hosts
from capo_jax.training.execution import Execution

T = TypeVar("T")
S = TypeVar("S", bound=Step, covariant=True)

CURVE_FILE = "metrics.jsonl"

_REDO_FILE = "redo.json"


class Finished(NamedTuple):
    """A step's folder, and what the worker that finished it said."""

    folder: epath.Path
    record: Record

    def path(self, name: str) -> epath.Path:
        return self.folder / self.record["attempt"] / name

    @property
    def checkpoint(self) -> epath.Path:
        return self.folder / self.record["checkpoint"]

    def relative(self, name: str) -> str:
        """An output's path from the work directory."""
        return f"stages/{self.folder.name}/{self.record['attempt']}/{name}"

    @property
    def files(self) -> Record:
        """Where a trained model's weights and curve are, from the work directory."""
        checkpoint = f"stages/{self.folder.name}/{self.record['checkpoint']}"
        return {"checkpoint": checkpoint, "curve": self.relative(CURVE_FILE)}


@dataclasses.dataclass(frozen=True)
class Store:
    """`pinned` gives, by role and owner, the folders that a finished cell used, whatever the code has become since."""

    root: epath.Path
    pinned: Mapping[tuple[str, str], str] = dataclasses.field(default_factory=dict)
    _finished: dict[str, Finished] = dataclasses.field(default_factory=dict, init=False)

    def folder(self, step: Step) -> epath.Path:
        return self.root / "stages" / (self.pinned.get((step.role, step.owner)) or step.name)

    def is_done(self, step: Step) -> bool:
        """And whole, as far as the sizes of its files tell."""
        try:
            return (self.folder(step) / outputs.MARKER).exists() and not outputs.faults(self.folder(step))
        except Damaged:
            return False

    def __getitem__(self, step: Step) -> Finished:
        if step.name not in self._finished:
            folder = self.folder(step)
            self._finished[step.name] = Finished(folder, hosts.on_leader(lambda: outputs.marker(folder)))
        return self._finished[step.name]

    def reopen(self, step: Step, attempt: int) -> None:
        """If it was done and is damaged. What is left of it stays, for the cells that name it, until `capo clean`."""
        folder = self.folder(step)
        if (marker := folder / outputs.MARKER).exists():
            try:
                path = outputs.faults(folder)[0]
                storage.write_json(folder / _REDO_FILE, {"attempt": attempt})
            except Damaged:
                path = marker
            log.warning("%s is missing or damaged, so its step is done again.", path)
            marker.unlink()


@dataclasses.dataclass(frozen=True)
class Context:
    """All that a group of steps is given: the finished steps, and how to use the machine.

    In one that `is_dry`, steps are only counted or timed, and none has finished. `of_text` keeps what depends on no
    model but through its tokenizer, so a forecast shares it among sizes.
    """

    store: Store
    execution: Execution
    is_dry: bool = False
    of_text: dict[Hashable, Any] = dataclasses.field(default_factory=dict)
    _kept: dict[Hashable, Any] = dataclasses.field(default_factory=dict, init=False)

    def once(self, key: Hashable, make: Callable[[], T], is_of_text: bool = False) -> T:
        """For what several steps of the group would each read or work out."""
        kept = self.of_text if is_of_text else self._kept
        if key not in kept:
            kept[key] = make()
        return kept[key]


@dataclasses.dataclass(frozen=True)
class Attempt(Generic[S]):
    """One worker's turn at a step. All its processes call these methods, and the first has the lease and writes."""

    step: S
    home: epath.Path
    number: int
    lease: Lease | None
    listener: Callable[[list[Record]], None]  # Hears of its curve as that grows.

    @property
    def folder(self) -> epath.Path:
        return self.home / f"attempt-{self.number}"

    @property
    def earlier(self) -> list[epath.Path]:
        """The attempts that it may resume from."""
        first = 1
        with contextlib.suppress(Damaged):
            first = storage.read_json(self.home / _REDO_FILE, "attempt")["attempt"]
        return [self.home / f"attempt-{number}" for number in range(first, self.number)]

    def write(self, name: str, content: bytes) -> None:
        hosts.on_leader(lambda: storage.write_bytes(self.folder / name, content))

    def write_records(self, name: str, records: Iterable[Record]) -> None:
        hosts.on_leader(lambda: storage.write_records(self.folder / name, records))

    def check(self) -> None:
        if hosts.on_leader(lambda: self.lease is None or self.lease.lost):
            raise LeaseLost(self.home)

    def finish(self, record: Record) -> None:
        def mark() -> None:
            content = {"attempt": self.folder.name, **record, **self.step.about()}
            content["files"] = outputs.files(self.home, content)
            with contextlib.suppress(FileExistsError):  # Another's result stands, and is the same.
                storage.write_json(self.home / outputs.MARKER, content, exclusive=True)

        self.check()
        hosts.on_leader(mark)
