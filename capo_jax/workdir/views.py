"""The tables as a view of the cells. A cell's rows come from its scores, or else stay as the tables have them."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import pyarrow as pa
from etils import epath

import capo_jax
from capo_jax import storage
from capo_jax.console import log
from capo_jax.errors import Damaged
from capo_jax.evaluation import item_scores
from capo_jax.evaluation.item_scores import EVERYONE
from capo_jax.storage import Record
from capo_jax.workdir import tables, transactions
from capo_jax.workdir.cells import Cell
from capo_jax.workdir.folder import Workdir, read_index, read_receipts

_SIZES = ("non_embedding_parameters", "trainable_parameters", "training_flops")
_PLACE = ("method", "annotator", "seed", "split", "metric")
TOTALS, SCORES, MATRICES, TEMPERATURES = "results.csv", "scores.csv", "matrices.csv", "temperatures.csv"
COLUMNS = {
    TOTALS: ("cell", "dataset", "model", "family", "parameters", *_PLACE, "value", *_SIZES),
    SCORES: ("cell", *item_scores.KEYS),
    MATRICES: ("cell", "method", "split", "matrix", "row", "column", "value"),
    TEMPERATURES: ("cell", *item_scores.KEYS, "temperature", "attribution", "nll", "tokens"),
}
TEXTS = {"dataset", "model", "family", "method", "annotator", "split", "metric", "item", "matrix", "row", "column"}


class Rows(NamedTuple):
    """One cell's part of each table, without its number. `stamp` names what they were made from."""

    tables: Mapping[str, pa.Table]
    receipt: Record | None
    stamp: str = ""


@dataclasses.dataclass(frozen=True)
class View:
    """
    Attributes:
        rows: By the id of each cell that has results.
        is_as_written: The folder's tables are as they were last written, so what is in them can be used again.
    """

    workdir: Workdir
    rows: Mapping[str, Rows]
    is_as_written: bool = False

    @functools.cached_property
    def cells(self) -> list[Cell]:
        return [cell for cell in self.workdir.cells if cell.id in self.rows]

    @functools.cached_property
    def tables(self) -> dict[str, pa.Table]:
        def parts(name: str) -> Iterable[pa.Table]:
            for cell in self.cells:
                if part := self.rows[cell.id].tables.get(name):
                    yield part.append_column("cell", tables.constant(cell.index, len(part)))

        return {name: tables.joined(list(parts(name)), columns) for name, columns in COLUMNS.items()}

    @property
    def receipts(self) -> list[Record]:
        return [{"cell": cell.index, **receipt} for cell in self.cells if (receipt := self.rows[cell.id].receipt)]


def view(folder: Workdir, wanted: Workdir | None = None, anew: bool = False) -> View:
    """Of `wanted`, which by default is the folder's own list. Unless `anew`, only changed cells' scores are read."""
    published, rows, cells = _Published(folder), dict[str, Rows](), []
    for cell in (wanted or folder).cells:
        if own := _scored(cell, published, anew) or published.rows(cell):
            rows[cell.id] = own
        cells.append(cell.refreshed() if own else dataclasses.replace(cell, fingerprints=None))
    return View((wanted or folder).having(cells), rows, not anew and published.is_as_written)


def read(root: epath.PathLike) -> View:
    """It takes no lock, so tables that seem damaged may only be newer than the list that it read."""
    while True:
        folder = Workdir.open(root)
        try:
            return view(folder)
        except Damaged:
            if Workdir.open(root) == folder:
                raise


def checksum(content: bytes | None) -> str:
    return hashlib.sha256(content or b"").hexdigest()[:16]


def rows_of(record: Record, scores: Record, stamp: str = "") -> Rows:
    """`scores` is the content of the score stage's file."""
    totals = tables.of_rows(scores["totals"])
    about = functools.cache(functools.partial(_about, record))
    described = [about(row["method"], row["annotator"]) for row in scores["totals"]]
    for name in described[0] if described else ():
        totals = totals.append_column(name, pa.array([own[name] for own in described], pa.string()))
    lists = {SCORES: scores["items"], MATRICES: scores["matrices"], TEMPERATURES: scores.get("curves", [])}
    parts = {TOTALS: totals} | {name: tables.of_rows(own) for name, own in lists.items()}
    return Rows(parts, record.get("receipt"), stamp)


def _about(record: Record, method: str, annotator: str) -> dict[str, str | None]:
    settings, rival = record["settings"], record.get("rivals", {}).get(method, {})
    model = record["model"]["name"] if record["model"].get("is_encoder") else settings["model.name"]
    parameters = rival.get("parameters", record["parameters"])
    models = {EVERYONE: rival} if rival else record["models"].get(method, {})
    flops = {name: model["flops"] for name, model in models.items()}
    found = {
        "dataset": settings["data.source"],
        "model": rival.get("model", model),
        "family": rival.get("family", record["model"]["family"]),
        "seed": settings["seed"],
        "parameters": parameters["total"],
        "non_embedding_parameters": parameters["non_embedding"],
        "trainable_parameters": parameters["trainable"] if flops else 0,
        "training_flops": flops.get(annotator, sum(flops.values())),
    }
    return {name: tables.text(value) for name, value in found.items()}


def _scored(cell: Cell, published: "_Published", anew: bool) -> Rows | None:
    try:
        if not (record := cell.record()) or not (path := cell.root / record["scores"]).exists():
            return None
        about = path.stat()
        stamp = storage.digest([capo_jax.__version__, record, about.length, about.mtime])
        if not anew and published.index["cells"].get(cell.id) == stamp and published.is_as_written:
            return published.rows(cell)
        return rows_of(record, storage.read_json(path, "totals", "items", "matrices"), stamp)
    except Damaged as error:
        log.warning("%s Cell %d keeps the rows that the tables have.", error, cell.index)
        return None


class _Published:
    """The tables as they are. They are read only if a cell needs them."""

    def __init__(self, folder: Workdir) -> None:
        self._folder, self.index = folder, read_index(folder.root)
        self._content = functools.cache(functools.partial(transactions.read, folder.root))
        self._numbers = {cell.id: cell.index for cell in folder.cells if cell.fingerprints is not None}

    @functools.cached_property
    def is_as_written(self) -> bool:
        return all(checksum(self._content(name)) == known for name, known in self.index["files"].items())

    def rows(self, cell: Cell) -> Rows | None:
        if (number := self._numbers.get(cell.id)) is None:
            return None
        parts = {name: own[str(number)] for name, own in self._tables.items() if str(number) in own}
        for path in (self._folder.root / name for name in (TOTALS, SCORES) if name not in parts):
            cause = f"has no rows of cell {number}" if path.exists() else "is missing"
            raise storage.damaged(path, f"{path} {cause}, and that cell's scores are not in the folder.")
        return Rows(parts, self._receipts.get(number), self.index["cells"].get(cell.id, ""))

    @functools.cached_property
    def _receipts(self) -> dict[int, Record]:
        return read_receipts(self._folder.root)

    @functools.cached_property
    def _tables(self) -> dict[str, dict[str, pa.Table]]:
        """By name, and then by cell."""
        return {name: self._split(name, own) for name in COLUMNS if (own := self._content(name)) is not None}

    def _split(self, name: str, content: bytes) -> dict[str, pa.Table]:
        path = self._folder.root / name
        table = tables.parse(content, path, COLUMNS[name][:5])
        if len(table) != (written := self._folder.rows.get(name, len(table))):
            raise storage.damaged(path, f"{path} is damaged: it has {len(table)} rows, and had {written}.")
        return {cell: own.drop_columns("cell") for cell, own in tables.split(table, "cell").items()}
