"""Joins the cells of several work directories."""

import dataclasses
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
from etils import epath

from capo_jax import storage
from capo_jax.console import log
from capo_jax.errors import CapoError, Damaged
from capo_jax.steps import leases, outputs
from capo_jax.workdir import tables, views
from capo_jax.workdir.cells import Cell
from capo_jax.workdir.folder import Workdir
from capo_jax.workdir.views import CellRows, View


def join(folder: Workdir, parts: Sequence[View]) -> tuple[View, list[tuple[Cell, Cell]]]:
    """What `folder` will show, and each (cell of a part, its place in `folder`) that it gains."""
    own = views.view(folder)
    merged = dataclasses.replace(own.workdir, name=folder.name or parts[0].workdir.name, is_run=False)
    rows, origins = dict(own.rows), {cell.id: cell for cell in own.cells}
    for part in parts:
        for cell in part.workdir.cells:
            if cell.id not in part.rows:
                merged = merged.adding([Cell(folder.root, 0, cell.settings_id, cell.settings)])
                continue
            cell_id, new = merged.id_of(cell, cell.fingerprints or {}), part.rows[cell.id]
            if cell_id in rows:
                _check_same(origins[cell_id], rows[cell_id], cell, new)
                if _worth(cell, new) <= _worth(origins[cell_id], rows[cell_id]):
                    continue
            merged = merged.including(dataclasses.replace(cell, root=folder.root, id=cell_id))
            own_cells = (
                dataclasses.replace(cell, id=c.id, number=c.number) if c.id == cell_id else c for c in merged.cells
            )
            merged = merged.having(own_cells)
            rows[cell_id], origins[cell_id] = new, cell
    if not rows:
        raise CapoError("No cell of these work directories has finished, so there is nothing to merge.")
    brought = ((origins[cell.id], cell) for cell in merged.cells if cell.id in origins)
    return View(merged, rows), [(old, new) for old, new in brought if old.root != new.root]


def copy_cell(source: Cell, target: Cell, rows: CellRows) -> None:
    """With its finished steps, but for their optimizer state. Markers and the record come last."""
    if not ((record := source.whole_record()) and source.has_scores(record)):
        views.keep_copy(target, rows, has_steps=False)
        return
    named = list(outputs.named_in(record))
    for stage in (f"stages/{key}" for key in record.get("stages", []) if re.fullmatch(outputs.KEY, key)):
        try:
            inside = [path.removeprefix(f"{stage}/") for path in named if path.startswith(f"{stage}/")]
            _copy_step(source.root / stage, target.root / stage, inside)
        except Damaged as error:
            log.warning("%s It is left out of the merge.", error)
    for name in storage.sizes(source.folder / "tokenizer"):
        storage.copy(source.folder / "tokenizer" / name, target.folder / "tokenizer" / name)
    target.finish(record)


def _copy_step(source: epath.Path, target: epath.Path, named: Sequence[str]) -> None:
    """Two machines may each have done it, in attempts of different numbers. Both cells must find what they name."""
    done = outputs.marker(source)
    if leases.is_held(target):
        raise CapoError(f"A worker is at work in {target}. Merge when it has finished.")
    is_done = (target / outputs.MARKER).exists()
    own = outputs.files(target, outputs.marker(target)) if is_done else {}
    wanted = {*named} if is_done else {*named, *map(outputs.containing, outputs.files(source, done))}
    found = storage.sizes(source)
    for output in sorted(wanted - set(map(outputs.containing, own))):
        storage.remove(target / output)  # The files of two checkpoints must not mix.
        for path in (p for p in found if outputs.containing(p) == output and not p.startswith(f"{output}/optimizer/")):
            storage.copy(source / path, target / path)
    if not is_done:
        storage.write_json(target / outputs.MARKER, done)


def _worth(cell: Cell, rows: CellRows) -> tuple:
    """Of two copies, the one with more metrics counts, and then the one with models."""
    return sum(map(len, rows.tables.values())), cell.whole_record() is not None, len(cell.fingerprints or {})


def _check_same(first: Cell, ours: CellRows, second: Cell, theirs: CellRows) -> None:
    """On the figures that both have, since a later release may add metrics."""
    for name in (name for name in views.COLUMNS if len(ours.tables.get(name, ())) and len(theirs.tables.get(name, ()))):
        one, other = _figures(ours, name).align(_figures(theirs, name), join="inner")
        differs = (one != other) & one.notna() & other.notna()
        for row, column in np.argwhere(differs.to_numpy())[:1]:
            place = " ".join(map(str, one.index[row]))
            raise CapoError(
                f"Cell {first.number} of {first.root} and cell {second.number} of {second.root} have the same settings "
                f"and data, but their values differ. In {name}, {one.columns[column]} of {place} is "
                f"{one.iat[row, column]} and {other.iat[row, column]}. Nothing was merged. Leave one of them out."
            )


def _figures(rows: CellRows, name: str) -> pd.DataFrame:
    keys = [key for key in views.COLUMNS[name] if key in tables.TEXTS | {"temperature"}]
    keys = [key for key in keys if key not in ("dataset", "model", "family")]
    return rows.tables[name].set_index(keys).select_dtypes("number").groupby(level=keys).first()
