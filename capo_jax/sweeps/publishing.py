"""Brings finished cells into a work directory's list, and writes all of its tables anew."""

import dataclasses
from collections.abc import Sequence

from etils import epath

from capo_jax import storage
from capo_jax.console import log
from capo_jax.report.comparisons import compare
from capo_jax.steps.leases import Lease
from capo_jax.workdir import merging, migration, tables, versions, views
from capo_jax.workdir.cells import IMPORTED_FILE, RECORD_FILE, STATUS_FILE, Cell, is_running
from capo_jax.workdir.folder import PUBLISHED_LIST, Workdir, locked
from capo_jax.workdir.results import Results

COMPARISONS = "comparisons.csv"


def publish(workdir: Workdir) -> Results:
    """A copy of the top-level files alone is left as it is."""
    if not (workdir.root / "cells").exists():
        return Results.read(workdir)
    with locked(workdir.root) as lock:
        return _write(lock, views.view(Workdir.open(workdir.root)))


def publish_cells(planned: Workdir, finished: Sequence[Cell], replace: bool = False) -> Results:
    """Brings in the cells that a command has `finished`. With `replace`, only the command's cells stay."""
    with locked(planned.root) as lock:
        folder = Workdir.open_or_new(planned.root)
        view = views.view(_listing(folder, planned, finished, replace))
        results = _write(lock, dataclasses.replace(view, workdir=_as_latest(view.workdir, finished)))
        if replace:
            _drop_others(folder, view.workdir)
        return results


def merge(sources: Sequence[epath.PathLike], out: epath.PathLike) -> Results:
    """`out` gains the cells of `sources`, with their steps if they have any."""
    parts = [views.view(Workdir.open(source)) for source in sources]
    merging.join(Workdir.open_or_new(out), parts)  # So that a merge which is refused makes no folder.
    with locked(storage.absolute(out)) as lock:
        view, gained = merging.join(Workdir.open_or_new(out), parts)
        for source, target in gained:
            merging.copy_cell(source, target, view.rows[target.id])
        return _write(lock, view)


def _listing(folder: Workdir, planned: Workdir, finished: Sequence[Cell], replace: bool) -> Workdir:
    is_replaced = not folder.cells or (planned.is_run and folder.is_run and _can_be_had_back(folder.cells[0]))
    listed = folder.adding(planned.cells)
    for cell in finished:
        listed = listed.including(cell)
    if not (replace or is_replaced):
        return dataclasses.replace(listed, is_run=False)
    ran = {cell.id for cell in finished}
    kept = [max(listed.versions_of(cell), key=lambda c: (c.id in ran, c.turn, c.number)) for cell in planned.cells]
    if is_replaced and planned.is_run:
        kept = [dataclasses.replace(kept[0], number=folder.cells[0].number if folder.cells else 0)]
    return planned.having(sorted(kept, key=lambda cell: cell.number))


def _can_be_had_back(cell: Cell) -> bool:
    if record := cell.whole_record():
        return cell.has_scores(record) and not migration.is_old(record.get("fingerprints"))
    return not cell.is_finished


def _as_latest(workdir: Workdir, finished: Sequence[Cell]) -> Workdir:
    """What has just run is not stale, though it be an old cell whose data have come back."""
    superseded, turn = versions.superseded(workdir.cells), max(cell.turn for cell in workdir.cells) + 1
    ran = {cell.id for cell in finished}
    if not any(cell.id in ran and cell.number in superseded for cell in workdir.cells):
        return workdir
    return workdir.having(dataclasses.replace(cell, turn=turn) if cell.id in ran else cell for cell in workdir.cells)


def _drop_others(before: Workdir, after: Workdir) -> None:
    """Their steps stay until `capo clean`."""
    for cell in (cell for cell in before.cells if not after.find(cell.id)):
        log.warning("Dropped cell %d (%s).", cell.number, cell.label)
    for folder in (folder for folder in after.unlisted() if not is_running(folder)):
        if not before.find(folder.name) and (folder / RECORD_FILE).exists():
            log.warning("Dropped the earlier run %s.", folder.name)
        for name in RECORD_FILE, IMPORTED_FILE, STATUS_FILE:
            storage.remove(folder / name)


def _write(lock: Lease, view: views.View) -> Results:
    """The list is the record. What a kill leaves of the tables, the next command writes again."""
    workdir, results = view.workdir, Results.of(view)
    for cell in (cell for cell in view.cells if view.rows[cell.id].are_copied):
        if not (cell.folder / IMPORTED_FILE).exists():
            views.keep_copy(cell, view.rows[cell.id], has_steps=(workdir.root / "stages").exists())
    workdir.write(lock)
    for name, table in (view.tables | {COMPARISONS: tables.of(compare(results))}).items():
        if len(table) or name not in (views.TEMPERATURES, views.TUNING):
            storage.write_bytes(workdir.root / name, tables.as_csv(table))
        else:
            storage.remove(workdir.root / name)
    storage.write_json(workdir.root / views.RECEIPTS, {"cells": view.receipts})
    rows = {name: len(table) for name, table in view.tables.items()}
    storage.write_text(workdir.root / PUBLISHED_LIST, dataclasses.replace(workdir, rows=rows).as_json())
    migration.tidy(workdir.root)
    return results
