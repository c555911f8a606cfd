"""Sweeps: a grid of cells in one work directory. An experiment is a sweep of one cell."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd
from etils import epath
from ml_collections import ConfigDict

from capo_jax.console import log, show_logs
from capo_jax.errors import CapoError
from capo_jax.methods.experiment import validate
from capo_jax.methods.inputs import Library
from capo_jax.settings.config import ConfigFile, flatten, make_config
from capo_jax.sweeps import summaries
from capo_jax.sweeps.worker import Worker
from capo_jax.training import hosts
from capo_jax.workdir.cells import Cell
from capo_jax.workdir.folder import Workdir
from capo_jax.workdir.results import Results


def plan_sweep(file: ConfigFile, overrides: Mapping[str, Any], path: epath.PathLike) -> Workdir:
    """Checks every cell, and neither reads nor writes the folder. An override wins over an axis, which it narrows."""
    workdir = Workdir.plan(path, file.name, [{**file.settings, **cell, **overrides} for cell in file.cells])
    for cell in workdir.cells:
        try:
            validate(make_config(cell.settings))
        except CapoError as error:
            if len(workdir.cells) == 1:
                raise
            raise CapoError(f"The cell with {cell.title}: {error}") from error
    return workdir


def run(config: ConfigDict, workdir: epath.PathLike, replace: bool = False) -> pd.DataFrame:
    """Trains and evaluates what is unfinished. Returns the table that it writes to `workdir`/results.csv."""
    _show_progress()
    found, _ = run_experiment(config, workdir, "run", replace)
    return found.with_settings(found.totals)


def sweep(
    config: ConfigDict, cells: Iterable[Mapping[str, Any]], workdir: epath.PathLike, replace: bool = False
) -> pd.DataFrame:
    """Runs what is unfinished of `cells`, each of which changes some keys of `config`. Returns results.csv."""
    _show_progress()
    planned = plan_sweep(ConfigFile("sweep", flatten(config), list(map(flatten, cells))), {}, workdir)
    if not planned.cells:
        raise CapoError("The sweep has no cells.")
    worker = Worker(planned)
    worker.run(planned.numbered_in(Workdir.open_or_new(workdir)).cells)
    found = worker.publish(replace)
    if hosts.is_leader():
        summaries.log_sweep(planned, found)
    worker.raise_if_failed()
    return found.with_settings(found.totals)


def _show_progress() -> None:
    """Unless the caller has set up logging, which then decides."""
    if not log.hasHandlers():
        show_logs()


def run_experiment(
    config: ConfigDict,
    workdir: epath.PathLike,
    name: str,
    replace: bool = False,
    library: Library | None = None,
    origin: Any = None,
) -> tuple[Results, Cell]:
    """The folder's results, and this run's cell among them. `origin` is that of `Inputs`."""
    planned = plan_sweep(ConfigFile(name, flatten(config), [{}]), {}, workdir)
    worker = Worker(dataclasses.replace(planned, is_run=True), library, origin)
    worker.run(planned.cells)
    for _, error in worker.failed:
        raise error
    found = worker.publish(replace)
    return found, worker.finished_in(found)[0]
