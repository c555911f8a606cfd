"""Writes a work directory's list and tables, which always change together."""

import concurrent.futures
import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence

import pyarrow as pa
from etils import epath

import capo_jax
from capo_jax import storage
from capo_jax.console import log
from capo_jax.report.comparisons import COLUMNS, compare
from capo_jax.steps import leases
from capo_jax.steps.leases import Lease
from capo_jax.workdir import merging, tables, transactions, versions, views
from capo_jax.workdir.cells import RECORD_FILE, STATUS_FILE, Cell
from capo_jax.workdir.folder import INDEX_FILE, LIST_FILE, Workdir, read_index
from capo_jax.workdir.results import Results

COMPARISONS = "comparisons.csv"

_THREADS = min(4, os.cpu_count() or 1)


def publish(workdir: Workdir) -> Results:
    """Writes all tables from the cells that are done, and compares them all anew."""
    with transactions.locked(workdir.root) as lock:
        return _write(lock, views.view(Workdir.open(workdir.root)))


def publish_cells(planned: Workdir, finished: Sequence[Cell], replace: bool = False) -> Results:
    """Brings in the cells that a command has `finished`. With `replace`, the list becomes that of the command."""
    with transactions.locked(planned.root) as lock:
        folder = Workdir.open_or_new(planned.root)
        wanted = _listing(folder, planned, finished, replace)
        only_gains = all(wanted.find(cell.id) for cell in folder.cells)
        view = views.view(folder, wanted, anew=not only_gains)
        view = dataclasses.replace(view, workdir=_as_latest(view.workdir, finished))
        results = _write(lock, view, reuse=True)
        if replace:
            _drop_others(folder, wanted)
        return results


def merge(sources: Sequence[epath.PathLike], out: epath.PathLike) -> Results:
    """`out` gains the cells of `sources`, with their stages if they have any."""
    parts = [views.read(source) for source in sources]
    merging.join(Workdir.open_or_new(out), parts)  # So that a merge which is refused makes no folder.
    with transactions.locked(storage.absolute(out)) as lock:
        view, copies = merging.join(Workdir.open_or_new(out), parts)
        for source, target in copies:
            merging.copy_cell(source, target)
        return _write(lock, view)


def _listing(folder: Workdir, planned: Workdir, finished: Sequence[Cell], replace: bool) -> Workdir:
    if not folder.cells or (planned.is_run and folder.is_run and _can_be_had_back(folder.cells[0])):
        folder, replace = dataclasses.replace(folder, name=planned.name), True
    listed = folder.adding(planned.cells)
    for cell in finished:
        listed = listed.including(cell)
    if not replace:
        return dataclasses.replace(listed, is_run=False)
    ran = {cell.id for cell in finished}
    kept = (max(listed.versions_of(cell), key=lambda c: (c.id in ran, c.turn, c.index)) for cell in planned.cells)
    return planned.having(kept)


def _can_be_had_back(cell: Cell) -> bool:
    record = cell.whole_record()
    return (cell.root / record["scores"]).exists() if record else not cell.is_finished


def _as_latest(workdir: Workdir, finished: Sequence[Cell]) -> Workdir:
    """What has just run is not stale, though it be an old cell whose data have come back."""
    superseded, turn = versions.superseded(workdir.cells), max(cell.turn for cell in workdir.cells) + 1
    again = {cell.id for cell in workdir.cells if cell.index in superseded} & {cell.id for cell in finished}
    return workdir.having(dataclasses.replace(c, turn=turn) if c.id in again else c for c in workdir.cells)


def _drop_others(before: Workdir, after: Workdir) -> None:
    """Their stages stay until `capo clean`."""
    for cell in (cell for cell in before.cells if not after.find(cell.id)):
        log.warning("Dropped cell %d (%s).", cell.index, cell.label)
    for cell in after.cells:
        if (old := before.find(cell.id)) and old.fingerprints is not None and old.index != cell.index:
            log.warning("Cell %d (%s) is now cell %d.", old.index, cell.id, cell.index)
    for folder in (folder for folder in after.unlisted() if not leases.is_held(folder)):
        if not before.find(folder.name) and (folder / RECORD_FILE).exists():
            log.warning("Dropped the earlier run %s.", folder.name)
        for name in RECORD_FILE, STATUS_FILE:
            storage.remove(folder / name)


def _write(lock: Lease, view: views.View, reuse: bool = False) -> Results:
    """With `reuse`, only groups that have changed are compared again, and if none has, nothing is written."""
    workdir = dataclasses.replace(view.workdir, rows={name: len(table) for name, table in view.tables.items()})
    results, listed = Results.of(view), workdir.as_json()
    groups = {" ".join(str(cell.index) for cell in cells): cells for cells in results.replicates}
    stamps = {cell_id: own.stamp for cell_id, own in view.rows.items()}
    made_from = {
        name: storage.digest([capo_jax.__version__, COLUMNS, [(cell.id, stamps[cell.id]) for cell in cells]])
        for name, cells in groups.items()
    }
    index = {"list": listed, "cells": stamps, "groups": made_from}
    stored = read_index(workdir.root) if reuse and view.is_as_written else {}
    if index.items() <= stored.items() and transactions.read(workdir.root, LIST_FILE) == listed.encode():
        return results
    same = [name for name in groups if stored.get("groups", {}).get(name) == made_from[name]]
    shown = view.tables | {COMPARISONS: _comparisons(results, groups, same)}
    files = {name: tables.as_csv(own) if own or name != views.TEMPERATURES else b"" for name, own in shown.items()}
    files |= {"receipt.json": storage.as_json({"cells": view.receipts}).encode()}
    index["files"] = {name: views.checksum(content) for name, content in files.items()}
    transactions.write(lock, files | {LIST_FILE: listed.encode(), INDEX_FILE: storage.as_json(index).encode()})
    return results


def _comparisons(results: Results, groups: Mapping[str, list[Cell]], same: Sequence[str]) -> pa.Table:
    """The groups that are the `same` keep the rows that they have."""
    path, changed = results.workdir.root / COMPARISONS, [cells for name, cells in groups.items() if name not in same]
    earlier = tables.split(tables.parse(storage.read_bytes(path), path, COLUMNS), "cells") if same else {}
    parts = {name: earlier[name] for name in same if name in earlier}
    shares = [changed[start::_THREADS] for start in range(min(_THREADS, len(changed)))]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        for frame in pool.map(functools.partial(compare, results), shares):
            parts |= tables.split(tables.of_frame(frame), "cells")
    return tables.joined([parts[name] for name in groups if name in parts], COLUMNS)
