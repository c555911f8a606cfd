"""The tables as a view of the cells. A cell's rows are derived from its finished steps.

Only a cell whose steps are not in the folder, as in a copy of published results, is read from the tables.
"""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import pandas as pd
from etils import epath

from capo_jax import storage
from capo_jax.console import log
from capo_jax.errors import Damaged
from capo_jax.evaluation import item_scores
from capo_jax.evaluation.item_scores import EVERYONE
from capo_jax.storage import Record
from capo_jax.workdir import migration, tables
from capo_jax.workdir.cells import IMPORTED_FILE, Cell, read_scores
from capo_jax.workdir.folder import Workdir, read_published

_SIZES = ("non_embedding_parameters", "trainable_parameters", "training_flops")
_PLACE = ("method", "annotator", "seed", "split", "metric")
TOTALS, SCORES, MATRICES, TEMPERATURES = "results.csv", "scores.csv", "matrices.csv", "temperatures.csv"
TUNING, RECEIPTS = "tuning.csv", "receipt.json"
COLUMNS = {
    TOTALS: ("cell", "dataset", "model", "family", "parameters", *_PLACE, "value", *_SIZES),
    SCORES: ("cell", *item_scores.KEYS),
    MATRICES: ("cell", "method", "split", "matrix", "row", "column", "value"),
    TEMPERATURES: ("cell", *item_scores.KEYS, "temperature", "attribution", "nll", "tokens"),
    TUNING: ("cell", "method", "key", "setting", "value", "chosen", "trial", "state"),
}


class CellRows(NamedTuple):
    """One cell's part of each table, without its number. Those that `are_copied` came from a table."""

    tables: Mapping[str, pd.DataFrame]
    receipt: Record | None
    are_copied: bool = False


@dataclasses.dataclass(frozen=True)
class View:
    """`rows` are by the id of each cell that has results."""

    workdir: Workdir
    rows: Mapping[str, CellRows]

    @functools.cached_property
    def cells(self) -> list[Cell]:
        return [cell for cell in self.workdir.cells if cell.id in self.rows]

    @functools.cached_property
    def tables(self) -> dict[str, pd.DataFrame]:
        def parts(name: str) -> Iterable[pd.DataFrame]:
            for cell in self.cells:
                if len(part := self.rows[cell.id].tables.get(name, ())):
                    yield pd.DataFrame(part).assign(cell=cell.number)

        return {name: tables.joined(list(parts(name)), columns) for name, columns in COLUMNS.items()}

    @property
    def receipts(self) -> list[Record]:
        return [{"cell": cell.number, **receipt} for cell in self.cells if (receipt := self.rows[cell.id].receipt)]


def view(workdir: Workdir) -> View:
    published, rows, cells = _Published(workdir.root), dict[str, CellRows](), []
    for cell in workdir.cells:
        if own := _derived(cell) or _imported(cell) or published.rows(cell):
            rows[cell.id] = own
        cells.append(cell.refreshed() if own else dataclasses.replace(cell, fingerprints=None))
    return View(workdir.having(cells), rows)


def keep_copy(cell: Cell, rows: CellRows, has_steps: bool) -> None:
    """So that no table need be read for it again. Unless it `has_steps` here, `capo clean` spares none for it."""
    columns = {name: own.to_dict("list") for name, own in rows.tables.items()}
    needs: Record = {} if has_steps else {"stages": []}
    storage.write_json(cell.folder / IMPORTED_FILE, {**needs, "tables": columns, "receipt": rows.receipt})


def rows_of(record: Record, scores: Record) -> CellRows:
    """`scores` are those that `read_scores` gives."""
    about = functools.cache(functools.partial(_about, record))
    totals = [row | about(row["method"], row["annotator"]) for row in scores["totals"]]
    lists = {TOTALS: totals, SCORES: scores["items"], MATRICES: scores["matrices"], TEMPERATURES: scores["curves"]}
    lists[TUNING] = record.get("tuning", [])
    return CellRows({name: tables.of(own) for name, own in lists.items()}, record.get("receipt"))


def _about(record: Record, method: str, annotator: str) -> Record:
    settings, rival = record["settings"], record.get("rivals", {}).get(method, {})
    model = record["model"]["name"] if record["model"].get("is_encoder") else settings["model.name"]
    parameters = rival.get("parameters", record["parameters"])
    models = {EVERYONE: rival} if rival else record["models"].get(method, {})
    flops = {name: model["flops"] for name, model in models.items()}
    return {
        "dataset": settings["data.source"],
        "model": rival.get("model", model),
        "family": rival.get("family", record["model"]["family"]),
        "seed": settings["seed"],
        "parameters": parameters["total"],
        "non_embedding_parameters": parameters["non_embedding"],
        "trainable_parameters": parameters["trainable"] if flops else 0,
        "training_flops": flops.get(annotator, sum(flops.values())),
    }


def _derived(cell: Cell) -> CellRows | None:
    try:
        record = cell.record()
        return rows_of(record, read_scores(cell.root, record)) if record and cell.has_scores(record) else None
    except Damaged as error:
        log.warning("%s Cell %d keeps the rows that the tables have.", error, cell.number)
        return None


def _imported(cell: Cell) -> CellRows | None:
    try:
        stored = storage.read_json(cell.folder / IMPORTED_FILE, "tables", "receipt")
    except Damaged:
        return None
    return CellRows({name: tables.of(own) for name, own in stored["tables"].items()}, stored["receipt"])


class _Published:
    """The tables as they were last written. They are read only if a cell needs them."""

    def __init__(self, root: epath.Path) -> None:
        self._root = root

    def rows(self, cell: Cell) -> CellRows | None:
        if cell.fingerprints is None:
            return None
        listed = self._listing.find(cell.id)
        number = listed.number if listed and listed.fingerprints is not None else -1
        parts = {name: own[number] for name, own in self._tables.items() if number in own}
        for path in (self._root / name for name in (TOTALS, SCORES) if name not in parts):
            cause = f"has no rows of cell {cell.number}" if path.exists() else "is missing"
            raise storage.damaged(path, f"{path} {cause}, and that cell's scores are not in the folder.")
        return CellRows(parts, self._receipts.get(number), are_copied=True)

    @functools.cached_property
    def _listing(self) -> Workdir:
        return read_published(self._root)

    @functools.cached_property
    def _receipts(self) -> dict[int, Record]:
        content = migration.published(self._root, RECEIPTS)
        stored = [] if content is None else storage.parse_stored(content, self._root / RECEIPTS, "cells")["cells"]
        return {receipt.pop("cell"): receipt for receipt in stored}

    @functools.cached_property
    def _tables(self) -> dict[str, dict[int, pd.DataFrame]]:
        """By name, and then by cell."""
        contents = {name: migration.published(self._root, name) for name in COLUMNS}
        return {name: self._split(name, content) for name, content in contents.items() if content is not None}

    def _split(self, name: str, content: bytes) -> dict[int, pd.DataFrame]:
        path = self._root / name
        frame = tables.parse(content, path, COLUMNS[name][:5])
        if len(frame) != (written := self._listing.rows.get(name, len(frame))):
            raise storage.damaged(path, f"{path} is damaged: it has {len(frame)} rows, and had {written}.")
        return {number: own.drop(columns="cell") for number, own in frame.groupby("cell")}
