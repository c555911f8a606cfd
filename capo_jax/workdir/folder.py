"""A work directory's list of cells, which is sweep.json. Nothing here needs JAX."""

import contextlib
import dataclasses
import functools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from etils import epath

from capo_jax import storage
from capo_jax.console import log, warn_once
from capo_jax.errors import CapoError, Damaged
from capo_jax.settings.config import DEFAULTS, Settings, flatten, make_config, result_settings
from capo_jax.steps import leases
from capo_jax.storage import Record
from capo_jax.workdir import fingerprints, transactions
from capo_jax.workdir.cells import FIRST_DEFAULTS, RECORD_FILE, STATUS_FILE, Cell, settings_id
from capo_jax.workdir.fingerprints import Fingerprints, at_odds

LIST_FILE = "sweep.json"
INDEX_FILE = "tables.json"  # What the tables were made from, with a copy of the list. It can be deleted.

_OPTIONAL = {"fingerprints": None, "commit": None, "turn": 0}


@dataclasses.dataclass(frozen=True)
class Workdir:
    """The cells that a folder has, or those that a command plans for it.

    Attributes:
        is_run: Made by `capo run` alone, so the next run takes its cell's place.
        rows: How many each table has, by which one that was cut short is known.
    """

    root: epath.Path
    name: str
    cells: tuple[Cell, ...] = ()
    is_run: bool = False
    rows: Mapping[str, int] = dataclasses.field(default_factory=dict)

    @classmethod
    def plan(cls, path: epath.PathLike, name: str, cells: Sequence[Mapping[str, Any]]) -> Self:
        """From each cell's settings. Cells that would give the same results become one."""
        root, unique = storage.absolute(path), dict[str, Settings]()
        for settings in (flatten(make_config(cell)) for cell in cells):
            unique.setdefault(settings_id(settings), settings)
        return cls(root, name).having(Cell(root, 0, cell_id, settings) for cell_id, settings in unique.items())

    @classmethod
    def open(cls, path: epath.PathLike) -> Self:
        if not (found := cls.open_or_new(path)).cells:
            raise CapoError(f"{path} is not a work directory of `capo run` or `capo sweep`: it has no {LIST_FILE}.")
        return found

    @classmethod
    def open_or_new(cls, path: epath.PathLike) -> Self:
        root = storage.absolute(path)
        if (stored := _read_list(root)) is None:
            return cls(root, "")
        try:
            cells = [_listed_cell(root, entry) for entry in stored["cells"]]
        except (KeyError, TypeError, AttributeError) as error:
            raise _lost_list(root, f"{root / LIST_FILE} is damaged: {error!r} in one of its cells.") from error
        if "is_run" not in stored:  # The list of release 0.1.0 says neither that nor which cells have results.
            return cls(root, stored["name"], is_run=len(cells) == 1).having(_as_published(root, cells))
        return cls(root, stored["name"], is_run=stored["is_run"], rows=stored.get("rows", {})).having(cells)

    def having(self, cells: Iterable[Cell]) -> Self:
        """With `cells` in the place of its own, numbered in their order."""
        own = list(cells)
        varied = [key for key in result_settings(DEFAULTS) if len({cell.settings[key] for cell in own}) > 1]
        placed = (
            dataclasses.replace(cell, root=self.root, index=index, varied={key: cell.settings[key] for key in varied})
            for index, cell in enumerate(own)
        )
        return dataclasses.replace(self, cells=tuple(placed))

    def refreshed(self) -> Self:
        return dataclasses.replace(self, cells=tuple(cell.refreshed() for cell in self.cells))

    def as_json(self) -> str:
        def entry(cell: Cell) -> Record:
            known = {name: value for name, default in _OPTIONAL.items() if (value := getattr(cell, name)) != default}
            return {"id": cell.id, "settings": cell.settings, **known}

        cells = list(map(entry, self.cells))
        return storage.as_json({"name": self.name, "is_run": self.is_run, "rows": self.rows, "cells": cells})

    def cell(self, index: int | None) -> Cell:
        """`index` may be left out if there is one cell."""
        if index is None and len(self.cells) > 1:
            lister = "status" if (self.root / LIST_FILE).exists() else "sweep --dry-run"
            raise CapoError(
                f"{self.name} has {len(self.cells)} cells. Choose one with --cell; `capo {lister}` lists them."
            )
        if not 0 <= (index or 0) < len(self.cells):
            raise CapoError(f"There is no cell {index}: {self.name} has cells 0 to {len(self.cells) - 1}.")
        return self.cells[index or 0]

    def finished(self, index: int | None) -> tuple[Cell, Record]:
        cell = self.cell(index)
        if record := cell.record():
            return cell, record
        if cell.is_finished:
            raise CapoError(
                f"Cell {cell.index} of {self.root} has only its results: there is no {cell.folder / RECORD_FILE}. "
                "Run it again, here if its stages are here, and otherwise in a new work directory."
            )
        raise CapoError(f"Cell {cell.index} of {self.root} is {cell.status().state}. Run it to its end first.")

    def find(self, cell_id: str) -> Cell | None:
        return next((cell for cell in self.cells if cell.id == cell_id), None)

    def versions_of(self, cell: Cell) -> list[Cell]:
        """The listed cells that have its settings."""
        return [own for own in self.cells if own.settings_id == cell.settings_id]

    def id_of(self, cell: Cell, own: Fingerprints) -> str:
        """The id that a cell's settings have in this folder, on the data and all else that `own` describes."""
        own = fingerprints.identity(own)
        first, later = cell.settings_id, f"{cell.settings_id}-{storage.digest(own)}"
        unlisted = [Cell(self.root, 0, name, cell.settings) for name in (later, first) if not self.find(name)]
        known = {each.id: each.refreshed().fingerprints for each in self.versions_of(cell) + unlisted}
        same = (name for name, theirs in known.items() if theirs is not None and not at_odds(own, theirs))
        return next(same, first if known[first] is None else later)

    def adding(self, cells: Iterable[Cell]) -> Self:
        """With those whose settings it does not have."""
        known = {cell.settings_id for cell in self.cells}
        return self.having([*self.cells, *(cell for cell in cells if cell.settings_id not in known)])

    def including(self, cell: Cell) -> Self:
        """With this very cell. It takes the place of a version of itself that was left unfinished."""
        if self.find(cell.id):
            return self
        left = (own.index for own in self.versions_of(cell) if not own.is_finished and not leases.is_held(own.folder))
        place = next(left, len(self.cells))
        return self.having([*self.cells[:place], cell, *self.cells[place + 1 :]])

    def unlisted(self) -> list[epath.Path]:
        """The folders of cells that are not in the tables: earlier runs, and runs that have not finished."""
        folders = sorted((self.root / "cells").iterdir()) if (self.root / "cells").exists() else []
        return [folder for folder in folders if folder.is_dir() and not self.find(folder.name)]

    def save(self) -> None:
        """Adds these planned cells to the folder's list."""
        with self.saving():
            pass

    @contextlib.contextmanager
    def saving(self, cell: Cell | None = None) -> Iterator["Workdir"]:
        """`save`, with `cell` as the version of one of them. Yields the folder's list, and keeps it locked."""
        with transactions.locked(self.root) as lock:
            folder = after = Workdir.open_or_new(self.root)
            self._warn_of_changed_defaults(cell)
            if folder.holds_nothing or (folder.is_run and not folder.cells[0].is_finished):
                after = self.including(cell) if cell else self
            elif not self.is_run:  # A run joins a list only when it has finished.
                after = dataclasses.replace(folder.adding(self.cells), is_run=False)
                after = after.including(cell) if cell else after
            if after != folder:
                transactions.write(lock, {LIST_FILE: after.as_json().encode()})
            yield after

    @property
    def holds_nothing(self) -> bool:
        """Nothing but failures, as after a mistyped first command, so that the next one may start the list anew."""
        return all(cell.status().state == "failed" for cell in self.cells)

    def _warn_of_changed_defaults(self, starting: Cell | None) -> None:
        for key, first in FIRST_DEFAULTS.items():
            cells = [starting] if starting else self.cells
            new = [c for c in cells if c.settings[key] == DEFAULTS[key] and not (c.folder / STATUS_FILE).exists()]
            twins = {settings_id({**cell.settings, key: first}) for cell in new} - {cell.id for cell in self.cells}
            if any((self.root / "cells" / twin).exists() for twin in twins):
                log.warning(
                    "%s",
                    f"{self.root} has this run at {key}={first}, which was the default. That is now {DEFAULTS[key]}, "
                    f"so the stages that read it run anew. To get the earlier run back, add --config.{key}={first}.",
                )


def has_fingerprint(root: epath.Path, fingerprint: str) -> bool:
    cells = Workdir.open_or_new(root).refreshed().cells
    return any(fingerprint in (cell.fingerprints or {}).values() for cell in cells)


def read_index(root: epath.Path) -> Record:
    try:
        return storage.parse_stored(transactions.read(root, INDEX_FILE) or b"", INDEX_FILE, "list", "files", "cells")
    except Damaged:
        return {"list": "", "files": {}, "cells": {}}


def read_receipts(root: epath.Path) -> dict[int, Record]:
    """By cell. A cell that has none gets one when it is run again."""
    content = transactions.read(root, "receipt.json")
    stored = [] if content is None else storage.parse_stored(content, root / "receipt.json", "cells")["cells"]
    return {receipt.pop("cell"): receipt for receipt in stored}


def _read_list(root: epath.Path) -> Record | None:
    path, content = root / LIST_FILE, transactions.read(root, LIST_FILE)
    if content is None and not (root / "results.csv").exists():
        return None
    try:
        return storage.parse_stored(content or b"", path, "name", "cells")
    except Damaged as error:
        cause = f"{path} is {'missing' if content is None else 'damaged'}"
        if not (copy := read_index(root)["list"]):
            raise _lost_list(root, f"{cause}, and it alone says which cell is which in results.csv.") from error
    warn_once(f"{cause}. Until it is next written, the copy in {INDEX_FILE} is used.")
    return storage.parse_stored(copy.encode(), root / INDEX_FILE, "name", "cells")


def _lost_list(root: epath.Path, cause: str) -> Damaged:
    return Damaged(
        f"{cause} Restore it from a copy. Or move it and results.csv out of {root} and run the cells again, "
        "which trains nothing that is in stages/."
    )


def _listed_cell(root: epath.Path, entry: Record) -> Cell:
    if not re.fullmatch(r"[\w-]+", entry["id"]):
        raise KeyError(entry["id"])
    settings = dict(_resolved(json.dumps(entry["settings"])))
    return Cell(root, 0, entry["id"], settings, **{name: entry[name] for name in _OPTIONAL if name in entry})


@functools.cache
def _resolved(settings: str) -> Settings:
    """A sweep reads the list again for each of its cells."""
    return flatten(make_config(json.loads(settings)))


def _as_published(root: epath.Path, cells: Sequence[Cell]) -> Iterator[Cell]:
    """Gives fingerprints to the cells that the tables have, unless such a cell is known never to have finished."""
    receipts: dict[int, Record] = {}
    with contextlib.suppress(Damaged):
        receipts = read_receipts(root)
    numbers = {*map(int, re.findall(rb"^(\d+),", transactions.read(root, "results.csv") or b"", re.M)), *receipts}
    for index, cell in enumerate(cells):
        has_results = index in numbers and (cell.is_finished or not _is_unfinished(cell))
        known = fingerprints.of_record({"receipt": receipts.get(index, {})}) if has_results else None
        yield dataclasses.replace(cell, fingerprints=known)


def _is_unfinished(cell: Cell) -> bool:
    try:
        return storage.read_json(cell.folder / STATUS_FILE, "state")["state"] != "done"
    except Damaged:
        return False
