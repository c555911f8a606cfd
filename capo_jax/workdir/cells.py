"""A cell of a work directory: its name, its state and its record."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable
from typing import NamedTuple, Self

from etils import epath

from capo_jax import storage
from capo_jax.errors import Damaged
from capo_jax.settings.config import DEFAULTS, Settings, result_settings, shown
from capo_jax.steps import leases
from capo_jax.storage import Record
from capo_jax.workdir import fingerprints
from capo_jax.workdir.fingerprints import Facts, Fingerprints

RECORD_FILE, STATUS_FILE = "cell.json", "status.json"
# Where a default has changed, what it was when its key was first released.
FIRST_DEFAULTS = {"capo.learning_rate": 1e-4, "model.chat_template": False}


def settings_id(settings: Settings) -> str:
    """Of what differs from the first defaults, so a release with new keys or new defaults finds the same cells."""
    first = DEFAULTS | FIRST_DEFAULTS
    return storage.digest({key: value for key, value in result_settings(settings).items() if value != first[key]})


class Status(NamedTuple):
    state: str  # pending, running, interrupted, failed, damaged or done
    reason: str = ""


@dataclasses.dataclass(frozen=True)
class Cell:
    """One experiment: its settings, on one version of the data, weights and functions that they name.

    Attributes:
        index: Its place in the folder's list, and its number in the tables.
        id: A hash of its settings. One that ran after another with those settings adds a hash of its fingerprints.
        varied: The settings that tell it from the other cells.
        fingerprints: None until it has results.
        commit: Of the code that made them.
        turn: Of cells whose fingerprints are at odds, the one with the higher turn, and then index, ran last.
    """

    root: epath.Path
    index: int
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

    @property
    def settings_id(self) -> str:
        return self.id.partition("-")[0]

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
        if stored["state"] == "done" or (stored["state"] == "running" and not leases.is_held(self.folder)):
            return Status("interrupted", "Its worker died. Run the sweep again to continue.")
        return Status(stored["state"], stored["reason"])

    def set_status(self, state: str, reason: str = "", stages: Iterable[str] = ()) -> None:
        """It keeps the `stages` that it was given before, unless it is done, and `capo clean` spares them."""
        path, needed = self.folder / STATUS_FILE, set(stages)
        with contextlib.suppress(Damaged):
            needed |= set() if needed or state == "done" else set(storage.read_json(path, "stages")["stages"])
        storage.write_json(
            path, {"state": state, "reason": reason, "stages": sorted(needed), "settings": self.settings}
        )

    def record(self) -> Record | None:
        """What the cell ran and what that cost, once it is done."""
        path = self.folder / RECORD_FILE
        return storage.read_json(path, "settings", "model", "parameters", "scores") if path.exists() else None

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

    def refreshed(self) -> Self:
        """With what its record says, which the folder's list may not have yet."""
        if record := self.whole_record():
            return dataclasses.replace(self, fingerprints=fingerprints.of_record(record), commit=record.get("commit"))
        return self
