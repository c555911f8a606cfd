"""What a work directory's bytes are for, and which of them can go."""

import collections
import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from etils import epath

from capo_jax import storage
from capo_jax.errors import Damaged, RunError
from capo_jax.steps import leases, outputs
from capo_jax.storage import Record
from capo_jax.workdir.cells import IMPORTED_FILE, RECORD_FILE, STATUS_FILE, is_running
from capo_jax.workdir.folder import Workdir, locked

_STEP = re.compile(r"/step-\d+$")
_WHOLE = ("commit_success.txt", "weights/adapter.safetensors")  # A checkpoint has one, once it is written.
_LEFT_OVER = re.compile(r"/(damaged-|\.)|-tmp")  # Set aside, or half written.


class Waste(NamedTuple):
    kind: str
    path: str  # From the work directory.
    size: int


@dataclasses.dataclass
class Usage:
    workdir: Workdir

    @functools.cached_property
    def total(self) -> int:
        return sum(self._files.values())

    def of_cell(self, cell_id: str) -> int:
        """With all its steps, also those that it shares."""
        folders = [f"cells/{cell_id}", *(f"stages/{key}" for key in self._needs.get(cell_id) or ())]
        return sum(sum(self._folders.get(folder, {}).values()) for folder in folders)

    @property
    def unknown(self) -> list[str]:
        """The cells that do not say which steps they need. While there is one, every step is kept."""
        return [cell_id for cell_id, needed in self._needs.items() if needed is None]

    @functools.cached_property
    def waste(self) -> list[Waste]:
        needed = {key for keys in self._needs.values() for key in keys or ()}
        found = []
        for folder, files in self._folders.items():
            area, _, name = folder.partition("/")
            if area == "cells":
                is_dropped = name not in self._needs and not self.workdir.find(name)
                own = [("dropped cells", "")] if is_dropped else []
            elif name in needed or self.unknown:
                own = list(self._within(folder, files))
            else:
                own = [("steps of no cell", "")]
            if own and not _is_in_use(self.workdir.root / folder):
                found += [Waste(kind, f"{folder}/{path}".rstrip("/"), _size(files, path)) for kind, path in own]
        return found

    @functools.cached_property
    def _files(self) -> dict[str, int]:
        return storage.sizes(self.workdir.root)

    @functools.cached_property
    def _folders(self) -> dict[str, dict[str, int]]:
        """The files of each cell and step."""
        folders: dict[str, dict[str, int]] = collections.defaultdict(dict)
        for path, size in sorted(self._files.items()):
            if match := re.fullmatch(rf"((?:cells|stages)/{outputs.KEY})/(.+)", path):
                folders[match[1]][match[2]] = size
        return dict(folders)

    @functools.cached_property
    def _records(self) -> dict[str, list[Record]]:
        """By cell, listed or not: its record and its status. One that is damaged is empty."""

        def read(path: epath.Path) -> Record:
            with contextlib.suppress(Damaged):
                return storage.read_json(path)
            return {}

        cells = ((folder, files) for folder, files in self._folders.items() if folder.startswith("cells/"))
        return {
            folder.removeprefix("cells/"): [read(self.workdir.root / folder / name) for name in names]
            for folder, files in cells
            if (names := [name for name in (RECORD_FILE, IMPORTED_FILE, STATUS_FILE) if name in files])
        }

    @functools.cached_property
    def _needs(self) -> dict[str, set[str] | None]:
        def needs(first: Record, *others: Record) -> set[str] | None:
            if "stages" not in first or first.get("state") == "done":  # Or done, and its record is gone.
                return None
            return {key for record in (first, *others) for key in record.get("stages", [])}

        has_steps = any(folder.startswith("stages/") for folder in self._folders)
        lost = [cell.id for cell in self.workdir.cells if cell.fingerprints is not None and has_steps]
        return dict.fromkeys(lost) | {cell_id: needs(*records) for cell_id, records in self._records.items()}

    @functools.cached_property
    def _named(self) -> set[str]:
        return set(outputs.named_in(self._records))

    @functools.cached_property
    def _choosing(self) -> set[str]:
        """The steps of cells that keep their best checkpoint, which need not be their newest."""
        records = (record for own in self._records.values() for record in own)
        choosing = (record for record in records if record.get("settings", {}).get("train.keep") == "best")
        return {f"stages/{key}" for record in choosing for key in record.get("stages", [])}

    def _within(self, stage: str, files: Mapping[str, int]) -> Iterator[tuple[str, str]]:
        """The kind and path of what can go from a step that stays."""
        parts = list(dict.fromkeys(outputs.containing(path) for path in files if path.startswith("attempt-")))
        named = {part for part in parts if f"{stage}/{part}" in self._named}
        if outputs.MARKER in files:
            with contextlib.suppress(Damaged):
                yield from _of_finished(parts, named, outputs.marker(self.workdir.root / stage), files)
            return
        yield from (("dead attempts", part) for part in parts if _LEFT_OVER.search(part))
        whole = [part for part in parts if _STEP.search(part) and any(f"{part}/{name}" in files for name in _WHOLE)]
        older = sorted(whole, key=lambda part: int(part.rpartition("-")[2]))[:-1]
        yield from (("older checkpoints", part) for part in older if part not in named and stage not in self._choosing)


def _of_finished(
    parts: list[str], named: set[str], done: Record, files: Mapping[str, int]
) -> Iterator[tuple[str, str]]:
    for part in parts:
        if part in named or part == done.get("checkpoint"):
            if _size(files, f"{part}/optimizer"):
                yield "optimizer state", f"{part}/optimizer"
        elif _LEFT_OVER.search(part) or not part.startswith(f"{done['attempt']}/"):
            yield "dead attempts", part
        elif _STEP.search(part):
            yield "older checkpoints", part


def clean(workdir: Workdir) -> Usage:
    """Frees the waste, and returns the usage as it was. No cell can start meanwhile."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(RunError):  # On a full disk there is no room for a lock, nor can a cell start.
            stack.enter_context(locked(workdir.root))
        usage = Usage(Workdir.open(workdir.root))
        for waste in usage.waste:
            path = workdir.root / waste.path
            if not _is_in_use(workdir.root.joinpath(*waste.path.split("/")[:2])):
                try:
                    if waste.kind == "steps of no cell":
                        storage.remove(path / outputs.MARKER)  # First, so that half a step never counts as done.
                    storage.remove(path)
                except OSError as error:
                    raise RunError(f"Cannot delete {path}: {error.strerror or error}.") from error
        return usage


def _is_in_use(folder: epath.Path) -> bool:
    return leases.is_held(folder) or is_running(folder)


def _size(files: Mapping[str, int], inside: str) -> int:
    return sum(size for path, size in files.items() if not inside or f"{path}/".startswith(f"{inside}/"))
