"""Sweeps: a grid of cells in one work directory. An experiment is a sweep of one cell."""

import contextlib
import dataclasses
import time
import traceback
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import pandas as pd
from etils import epath
from ml_collections import ConfigDict

from capo_jax import storage
from capo_jax.console import log
from capo_jax.errors import CapoError, Damaged, Preempted, RunError
from capo_jax.settings.config import ConfigFile, flatten, make_config
from capo_jax.steps import leases
from capo_jax.sweeps import summaries
from capo_jax.sweeps.cells import describe, run_cell
from capo_jax.sweeps.experiment import validate
from capo_jax.sweeps.publishing import publish_cells
from capo_jax.training import hosts
from capo_jax.workdir.cells import Cell
from capo_jax.workdir.folder import Workdir
from capo_jax.workdir.results import Results

_SECONDS_BETWEEN_TABLES = 120


def plan_sweep(file: ConfigFile, overrides: Mapping[str, Any], path: epath.PathLike) -> Workdir:
    """Checks every cell and writes nothing. An override wins over an axis, which it thus narrows."""
    workdir = Workdir.plan(path, file.name, [{**file.settings, **cell, **overrides} for cell in file.cells])
    for cell in workdir.cells:
        try:
            validate(make_config(cell.settings))
        except CapoError as error:
            if len(workdir.cells) == 1:
                raise
            raise CapoError(f"Cell {cell.index} ({cell.title}): {error}") from error
    return workdir


def run(config: ConfigDict, workdir: epath.PathLike, replace: bool = False) -> pd.DataFrame:
    """Trains and evaluates what is unfinished. Returns the table that it writes to `workdir`/results.csv."""
    return run_experiment(config, workdir, "run", replace)[0].totals


def sweep(
    config: ConfigDict, cells: Iterable[Mapping[str, Any]], workdir: epath.PathLike, replace: bool = False
) -> pd.DataFrame:
    """Runs what is unfinished of `cells`, each of which changes some keys of `config`. Returns results.csv."""
    planned = plan_sweep(ConfigFile("sweep", flatten(config), list(map(flatten, cells))), {}, workdir)
    if not planned.cells:
        raise CapoError("The sweep has no cells.")
    worker = Worker(planned)
    worker.run(planned.cells)
    found = worker.publish(replace)
    if hosts.is_leader():
        summaries.log_sweep(planned, found)
    worker.raise_if_failed()
    return found.totals


def run_experiment(
    config: ConfigDict, workdir: epath.PathLike, name: str, replace: bool = False, **given: Any
) -> tuple[Results, Cell]:
    """The folder's results, and this run's cell among them. `given` are fields of its `Setup`."""
    planned = plan_sweep(ConfigFile(name, flatten(config), [{}]), {}, workdir)
    worker = Worker(dataclasses.replace(planned, is_run=True))
    with hosts.deferring_sigterm():
        worker.run_cell(planned.cells[0], wait=True, **given)
    found = worker.publish(replace)
    return found, worker.finished_in(found)[0]


@dataclasses.dataclass
class Worker:
    """One command's work on the cells that it plans. These are numbered as in its config, not as in the folder."""

    planned: Workdir
    finished: list[Cell] = dataclasses.field(default_factory=list)
    failed: list[tuple[Cell, str]] = dataclasses.field(default_factory=list)
    _published: float = dataclasses.field(default_factory=time.monotonic)

    def run(self, cells: Sequence[Cell]) -> None:
        """Cells that other workers have are left till last, and then waited for, or taken over."""
        hosts.on_leader(lambda: bool(Workdir.open_or_new(self.planned.root)))  # Refuses a damaged list once.
        left = list(cells)
        with hosts.deferring_sigterm():
            for wait in (False, True):
                left = [cell for cell in left if not self._try_cell(cell, wait, is_last=cell is left[-1])]

    def run_cell(self, cell: Cell, wait: bool, **given: Any) -> bool:
        """Returns False if another worker has the cell and `wait` is off. A failure is recorded, and raised."""
        try:
            done = run_cell(self.planned, cell, wait, **given)
        except Exception as error:
            if not isinstance(error, Preempted):
                self.failed.append((cell, describe(error)))
                self._record_failures(self.failed[-1:])
            raise
        self.finished += [done] if done else []
        return done is not None

    def publish(self, replace: bool = False) -> Results:
        """Raises, and changes no result, if every cell failed."""
        if not self.finished:
            self.raise_if_failed()
        found: list[Results] = []
        hosts.on_leader(lambda: found.append(publish_cells(self.planned, self.finished, replace)))
        self._record_failures(self.failed)
        self._published = time.monotonic()
        return found[0] if found else Results.read(self.planned)

    def finished_in(self, results: Results) -> list[Cell]:
        """Its finished cells, with the numbers that they have in the tables."""
        return [own for cell in sorted(self.finished, key=lambda c: c.index) if (own := results.workdir.find(cell.id))]

    def raise_if_failed(self) -> None:
        if self.failed:
            numbers = ", ".join(str(cell.index) for cell, _ in self.failed)
            total = len(self.failed) + len(self.finished)
            raise RunError(f"{len(self.failed)} of {total} cells failed ({numbers}). The first: {self.failed[0][1]}")

    def _try_cell(self, cell: Cell, wait: bool, is_last: bool) -> bool:
        log.info("Cell %d of %d%s", cell.index, len(self.planned.cells), cell.title and f": {cell.title}")
        try:
            is_done = self.run_cell(cell, wait)
        except Exception as error:
            # Only a CapoError is sure to reach all processes alike. After any other they are out of step.
            if isinstance(error, Preempted) or (jax.process_count() > 1 and not isinstance(error, CapoError)):
                raise
            if not isinstance(error, CapoError) and not storage.is_full_disk(error):
                traceback.print_exc()
            log.error("Cell %d failed. %s", cell.index, describe(error))
            return True
        is_due = hosts.on_leader(lambda: time.monotonic() - self._published > _SECONDS_BETWEEN_TABLES)
        if is_done and is_due and not is_last:
            with contextlib.suppress(Damaged):  # The cells to come may mend it. If not, the end says so.
                self.publish()
        return is_done

    def _record_failures(self, failures: Sequence[tuple[Cell, str]]) -> None:
        """For `capo status`. A cell that was refused joins no list that holds anything."""
        if not failures or not hosts.is_leader():
            return
        with contextlib.suppress(CapoError):  # The failure itself is what the user needs to hear.
            if Workdir.open_or_new(self.planned.root).holds_nothing:
                self.planned.save()
            folder = Workdir.open(self.planned.root)
            for cell, reason in failures:
                if (own := folder.find(cell.id)) and not own.is_finished and not leases.is_held(own.folder):
                    own.set_status("failed", reason)
