"""A work directory's list of cells, which gives each its number. Nothing here needs JAX."""

import contextlib
import dataclasses
import functools
import json
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from etils import epath

from capo_jax import storage
from capo_jax.console import listed, warn_once
from capo_jax.data import given
from capo_jax.errors import CapoError, Damaged, RunError
from capo_jax.settings import registry
from capo_jax.settings.config import DEFAULTS, Settings, flatten, make_config, result_settings
from capo_jax.steps.leases import Lease
from capo_jax.storage import Record
from capo_jax.workdir import fingerprints, migration, versions
from capo_jax.workdir.cells import RECORD_FILE, Cell, settings_id
from capo_jax.workdir.fingerprints import Fingerprints, at_odds

LIST_FILE = "cells/list.json"
PUBLISHED_LIST = "sweep.json"  # The list as it was when the tables were written.
GIVEN_FOLDER = "given"  # Annotations that came from a program, and so are in no file of the user's.

_OPTIONAL = {"fingerprints": None, "commit": None, "turn": 0}
_POLL_SECONDS = 0.2


@dataclasses.dataclass(frozen=True)
class Workdir:
    """The cells that a folder has, or those that a command plans for it.

    Attributes:
        is_run: Made by `capo run` alone, so the next run takes its cell's place.
        rows: How many each published table has, by which one that was cut short is known.
    """

    root: epath.Path
    name: str
    cells: tuple[Cell, ...] = ()
    is_run: bool = False
    rows: Mapping[str, int] = dataclasses.field(default_factory=dict)

    @classmethod
    def plan(cls, path: epath.PathLike, name: str, cells: Sequence[Mapping[str, Any]]) -> Self:
        """From each cell's settings, numbered as in a new folder. Cells that would give the same results become one."""
        root, unique = storage.absolute(path), dict[str, Settings]()
        for settings in (flatten(make_config(cell)) for cell in cells):
            unique.setdefault(settings_id(settings), settings)
        return cls(root, name).having(Cell(root, number, *own) for number, own in enumerate(unique.items()))

    @classmethod
    def open(cls, path: epath.PathLike) -> "Workdir":
        if not (found := cls.open_or_new(path)).cells:
            raise CapoError(
                f"{path} is not a work directory of `capo run` or `capo sweep`: it has no {PUBLISHED_LIST}."
            )
        return found

    @classmethod
    def open_or_new(cls, path: epath.PathLike) -> "Workdir":
        root = storage.absolute(path)
        if (root / LIST_FILE).exists():
            try:
                return _parsed(root, storage.read_json(root / LIST_FILE, "name", "cells"), LIST_FILE)
            except Damaged:
                warn_once(f"{root / LIST_FILE} is damaged. Until it is next written, {PUBLISHED_LIST} is used.")
        return dataclasses.replace(read_published(root), rows={})

    def having(self, cells: Iterable[Cell]) -> Self:
        """With `cells` in the place of its own."""
        own = list(cells)
        keys = result_settings(DEFAULTS | {key: None for cell in own for key in cell.settings})
        varied = [key for key in keys if len({cell.settings.get(key) for cell in own}) > 1]
        placed = (dataclasses.replace(c, root=self.root, varied={k: c.settings.get(k) for k in varied}) for c in own)
        return dataclasses.replace(self, cells=tuple(placed))

    def refreshed(self) -> Self:
        return dataclasses.replace(self, cells=tuple(cell.refreshed() for cell in self.cells))

    def as_json(self) -> str:
        def entry(cell: Cell) -> Record:
            known = {name: value for name, default in _OPTIONAL.items() if (value := getattr(cell, name)) != default}
            return {"number": cell.number, "id": cell.id, "settings": cell.settings, **known}

        cells = list(map(entry, self.cells))
        return storage.as_json({"name": self.name, "is_run": self.is_run, "rows": self.rows, "cells": cells})

    def cell(self, number: int | None) -> Cell:
        """`number` may be left out if there is one cell, or only one that no other has replaced."""
        if number is None:
            replaced = versions.superseded(self.cells)
            current = [cell for cell in self.cells if cell.number not in replaced]
            if len(current) == 1 and len(self.versions_of(current[0])) == len(self.cells):
                return current[0]
            lister = "status" if self.root.joinpath("cells").exists() else "sweep --dry-run"
            raise CapoError(
                f"{self.name} has {len(self.cells)} cells. Choose one with --cell; `capo {lister}` lists them."
            )
        if found := next((cell for cell in self.cells if cell.number == number), None):
            return found
        raise CapoError(f"There is no cell {number}: {self.name} has {listed([str(c.number) for c in self.cells])}.")

    def finished(self, number: int | None) -> tuple[Cell, Record]:
        cell = self.cell(number)
        if record := cell.record():
            registry.recall(record.get("receipt", {}))
            return cell, record
        if cell.is_finished:
            raise CapoError(
                f"Cell {cell.number} of {self.root} has only its results: there is no {cell.folder / RECORD_FILE}. "
                "Run it again, here if its steps are here, and otherwise in a new work directory."
            )
        raise CapoError(f"Cell {cell.number} of {self.root} is {cell.status().state}. Run it to its end first.")

    def find(self, cell_id: str) -> Cell | None:
        return next((cell for cell in self.cells if cell.id == cell_id), None)

    def versions_of(self, cell: Cell) -> list[Cell]:
        """The listed cells that have its settings. The one that ran last, or is still to finish, comes last."""
        own = (each for each in self.cells if each.settings_id == cell.settings_id)
        return sorted(own, key=lambda each: (each.fingerprints is None, each.turn, each.number))

    def id_of(self, cell: Cell, own: Fingerprints) -> str:
        """The id that a cell's settings have in this folder, on the data and all else that `own` describes."""
        own = fingerprints.identity(own)
        first, later = cell.settings_id, f"{cell.settings_id}-{storage.digest(own)}"
        unlisted = [Cell(self.root, 0, name, cell.settings) for name in (later, first) if not self.find(name)]
        known = {each.id: each.refreshed().fingerprints for each in self.versions_of(cell) + unlisted}
        same = (name for name, theirs in known.items() if theirs is not None and not at_odds(own, theirs))
        return next(same, first if known.get(first, ()) is None else later)

    def adding(self, cells: Iterable[Cell]) -> Self:
        """With those whose settings it does not have, under the next numbers."""
        known = {cell.settings_id for cell in self.cells}
        new = enumerate((cell for cell in cells if cell.settings_id not in known), start=self._next_number)
        return self.having([*self.cells, *(dataclasses.replace(cell, number=number) for number, cell in new)])

    def including(self, cell: Cell) -> Self:
        """With this very cell. It takes the place and number of a version of itself that was left unfinished."""
        if self.find(cell.id):
            return self
        left = (own.number for own in self.versions_of(cell) if not own.is_finished and not own.is_running)
        placed = dataclasses.replace(cell, number=next(left, self._next_number))
        cells = {own.number: own for own in (*self.cells, placed)}
        return self.having(cells.values())

    def unlisted(self) -> list[epath.Path]:
        """The folders of cells that are not in the tables: earlier runs, and runs that have not finished."""
        folders = sorted((self.root / "cells").iterdir()) if (self.root / "cells").exists() else []
        return [folder for folder in folders if folder.is_dir() and not self.find(folder.name)]

    def joining(self, folder: "Workdir") -> "Workdir":
        """The folder's list, once these planned cells have started. A run joins a list only when it has finished."""
        is_new = len(folder.adding(self.cells).cells) > len(folder.cells)
        if is_new and (folder.holds_nothing or (folder.is_run and not folder.cells[0].is_finished)):
            return self
        return folder if self.is_run else dataclasses.replace(folder.adding(self.cells), is_run=False)

    def numbered_in(self, folder: "Workdir") -> Self:
        """These planned cells, with the numbers that they have or will have in the folder."""
        after = self.joining(folder)
        return self.having(
            dataclasses.replace(cell, number=own[-1].number) if (own := after.versions_of(cell)) else cell
            for cell in self.cells
        )

    def chosen(self, names: Iterable[int | str], folder: "Workdir") -> list[Cell]:
        """Those of these planned cells that have the folder's numbers, or the ids, in `names`."""
        after, own = self.joining(folder), {cell.settings_id: cell for cell in self.numbered_in(folder).cells}
        found = {}
        for name in names:
            wanted = name if isinstance(name, str) else after.cell(name).settings_id
            if wanted not in own:
                numbers = listed([str(cell.number) for cell in own.values()])
                raise CapoError(f"Cell {name} of {self.root} is not in this config, whose cells are {numbers}.")
            found[wanted] = own[wanted]
        return list(found.values())

    def save(self) -> "Workdir":
        """Adds these planned cells to the folder's list, and returns that."""
        with self.saving() as folder:
            return folder

    @contextlib.contextmanager
    def saving(self, cell: Cell | None = None) -> Iterator["Workdir"]:
        """`save`, with `cell` as the version of one of them. It keeps the list locked."""
        with locked(self.root) as lock:
            folder = Workdir.open_or_new(self.root)
            after = self.joining(folder)
            if cell and (not self.is_run or not any(own.is_finished for own in after.cells)):
                after = after.including(cell)
            if after != folder or not (self.root / LIST_FILE).exists():
                after.write(lock)
            yield after

    def write(self, lock: Lease) -> None:
        if lock.lost:
            raise RunError(f"Another worker took over {self.root} while this one was silent. Run the command again.")
        given.keep(_sources(self.cells), self.root / GIVEN_FOLDER)
        storage.write_text(self.root / LIST_FILE, self.as_json())

    @property
    def holds_nothing(self) -> bool:
        """Nothing but failures, as after a mistyped first command, so that the next one may start the list anew."""
        return all(cell.status().state == "failed" for cell in self.cells)

    @property
    def _next_number(self) -> int:
        return max((cell.number for cell in self.cells), default=-1) + 1


@contextlib.contextmanager
def locked(root: epath.Path) -> Iterator[Lease]:
    """The list and the tables are written by one worker at a time."""
    if root.exists() and not root.is_dir():
        raise CapoError(f"The work directory {root} is a file.")
    while not (lock := Lease.take(root / "lock")):
        time.sleep(_POLL_SECONDS)
    try:
        yield lock
    finally:
        lock.release()


def read_published(root: epath.Path) -> Workdir:
    path, content = root / PUBLISHED_LIST, migration.published(root, PUBLISHED_LIST)
    if content is None and not (root / "results.csv").exists():
        return Workdir(root, "")
    try:
        return _parsed(root, storage.parse_stored(content or b"", path, "name", "cells"), PUBLISHED_LIST)
    except Damaged as error:
        raise Damaged(
            f"{path} is {'missing' if content is None else 'damaged'}, and it alone says which cell is which in "
            f"results.csv. Restore it from a copy. Or move it and results.csv out of {root} and run the cells again, "
            "which trains nothing that is in stages/."
        ) from error


def _parsed(root: epath.Path, stored: Record, name: str) -> Workdir:
    try:
        stored = migration.listing(root, stored)
        cells = [_listed_cell(root, entry) for entry in stored["cells"]]
        given.recall(_sources(cells), root / GIVEN_FOLDER)
        return Workdir(root, stored["name"], is_run=stored["is_run"], rows=stored.get("rows", {})).having(cells)
    except (KeyError, TypeError, AttributeError) as error:
        raise Damaged(f"{root / name} is damaged: {error!r} in one of its cells.") from error


def _sources(cells: Iterable[Cell]) -> set[str]:
    return {cell.settings[key] for cell in cells for key in fingerprints.SOURCE_KEYS}


def _listed_cell(root: epath.Path, entry: Record) -> Cell:
    if not re.fullmatch(r"[\w-]+", entry["id"]):
        raise KeyError(entry["id"])
    settings, known = dict(_resolved(json.dumps(entry["settings"]))), entry.keys() & _OPTIONAL
    return Cell(root, int(entry["number"]), entry["id"], settings, **{name: entry[name] for name in known})


@functools.cache
def _resolved(settings: str) -> Settings:
    """A sweep reads the list again for each of its cells."""
    return flatten(make_config(json.loads(settings), is_stored=True))
