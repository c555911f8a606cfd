"""A cell of a work directory: its name, its state and its record."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable
from typing import NamedTuple, Self

from etils import epath

from capo_jax import storage
from capo_jax.errors import Damaged
from capo_jax.settings.config import Settings, result_settings, shown
from capo_jax.steps import leases
from capo_jax.storage import Record
from capo_jax.workdir import fingerprints, migration
from capo_jax.workdir.fingerprints import Facts, Fingerprints

RECORD_FILE, STATUS_FILE = "cell.json", "status.json"
IMPORTED_FILE = "imported.json"  # The rows of a cell that came without its steps.

_SCORES = ("totals", "items", "matrices", "curves", "generations")


def settings_id(settings: Settings) -> str:
    return storage.digest(result_settings(settings))


def read_scores(root: epath.Path, record: Record) -> Record:
    """The rows of all of a cell's steps that score."""
    parts = [storage.read_json(root / path, "totals", "items", "matrices") for path in record["scores"]]
    return {name: [row for part in parts for row in part.get(name, ())] for name in _SCORES}


def is_running(folder: epath.Path) -> bool:
    """Whether a live worker has the cell in `folder`, or one of its steps."""
    try:
        stored, root = storage.read_json(folder / STATUS_FILE, "state"), folder.parent.parent
    except Damaged:
        return False
    held = [f"lock/{stored.get('worker')}", *(f"stages/{name}" for name in stored.get("stages", ()))]
    return stored["state"] == "running" and any(leases.is_held(root / place) for place in held)


class Status(NamedTuple):
    state: str  # pending, running, interrupted, failed, damaged or done
    reason: str = ""


@dataclasses.dataclass(frozen=True)
class Cell:
    """One experiment: its settings, on one version of the data, weights and functions that they name.

    Attributes:
        number: The one that it has for every command, and in the tables.
        id: Names its folder.
        varied: The settings that tell it from the other cells.
        fingerprints: None until it has results.
        commit: Of the code that made them.
        turn: Of cells whose fingerprints are at odds, the one with the higher turn, and then number, ran last.
    """

    root: epath.Path
    number: int
    id: str
    settings: Settings
    varied: Settings = dataclasses.field(default_factory=dict)
    fingerprints: Fingerprints | None = None
    commit: str | None = None
    turn: int = 0

    @property
    def folder(self) -> epath.Path:
        return self.root / "cells" / self.id

    @property
    def title(self) -> str:
        return " ".join(f"{key}={shown(value)}" for key, value in self.varied.items())

    @property
    def label(self) -> str:
        return f"{self.title}, {self.id}" if self.title else self.id

    @functools.cached_property
    def settings_id(self) -> str:
        return settings_id(self.settings)

    @property
    def is_running(self) -> bool:
        return is_running(self.folder)

    @functools.cached_property
    def facts(self) -> Facts:
        return fingerprints.facts(self.settings, self.fingerprints or {})

    @property
    def is_finished(self) -> bool:
        """Nothing that goes wrong later undoes that."""
        return self.fingerprints is not None or (self.folder / RECORD_FILE).exists()

    def status(self) -> Status:
        try:
            if self.is_finished:
                return Status("done", "" if self.record() else "Only its results are here.")
            if not (self.folder / STATUS_FILE).exists():
                return Status("pending")
            stored = storage.read_json(self.folder / STATUS_FILE, "state", "reason")
        except Damaged as error:
            return Status("damaged", str(error))
        if stored["state"] not in ("running", "done"):
            return Status(stored["state"], stored["reason"])
        if not any((self.root / "stages" / name).exists() for name in stored.get("stages", ())):
            return Status("pending")
        if self.is_running:
            return Status("running")
        return Status("interrupted", "Its worker died. Run the sweep again to continue.")

    def steps(self) -> list[str]:
        """The names of those that it last had."""
        for name in STATUS_FILE, RECORD_FILE:
            with contextlib.suppress(Damaged):
                if found := storage.read_json(self.folder / name, "stages")["stages"]:
                    return found
        return []

    def set_status(self, state: str, reason: str = "", steps: Iterable[str] = (), worker: str = "") -> None:
        """Unless it is done, it keeps the `steps` that it was given before, and `capo clean` spares them."""
        needed = [] if state == "done" else list(steps) or self.steps()
        about = {"state": state, "reason": reason, "worker": worker, "stages": needed, "settings": self.settings}
        storage.write_json(self.folder / STATUS_FILE, about)

    def record(self) -> Record | None:
        """What the cell ran and what that cost, once it is done."""
        if not (path := self.folder / RECORD_FILE).exists():
            return None
        return migration.record(storage.read_json(path, "settings", "model", "parameters", "scores"))

    def has_scores(self, record: Record) -> bool:
        return all((self.root / path).exists() for path in record["scores"])

    def whole_record(self) -> Record | None:
        """None too if it is damaged."""
        try:
            return self.record()
        except Damaged:
            return None

    def tokenizer_files(self) -> dict[str, bytes]:
        """Those of a model from scratch."""
        folder, files = self.folder / "tokenizer", {}
        for name in sorted({"tokenizer.json", "tokenizer_config.json", *storage.sizes(folder)}):
            with storage.reading_stored(folder / name):
                files[name] = storage.read_bytes(folder / name)
                if name.endswith(".json"):
                    storage.parse_json(files[name], str(folder / name))
        return files

    def finish(self, record: Record) -> None:
        storage.write_json(self.folder / RECORD_FILE, record)
        self.set_status("done")
        storage.remove(self.folder / IMPORTED_FILE)

    def refreshed(self) -> Self:
        """With what its record says, which the folder's list may not have yet."""
        if record := self.whole_record():
            return dataclasses.replace(self, fingerprints=record.get("fingerprints", {}), commit=record.get("commit"))
        return self
