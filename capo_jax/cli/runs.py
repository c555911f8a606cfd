"""capo run, sweep, merge and report."""

from __future__ import annotations

import pathlib
import shlex
from typing import TYPE_CHECKING, Annotated

from typer import Option

from capo_jax.cli.options import CellNumbers, Config, DryRun, NewWorkdir, Overrides, StoredWorkdir
from capo_jax.console import log, print_paragraphs
from capo_jax.errors import CapoError

if TYPE_CHECKING:
    from capo_jax.workdir.cells import Cell
    from capo_jax.workdir.folder import Workdir
    from capo_jax.workdir.results import Results


Replace = Annotated[bool, Option("--replace", help="Drop the folder's cells that this command does not name.")]


def run(config: Config, overrides: Overrides, workdir: NewWorkdir, replace: Replace = False) -> None:
    """Train and evaluate one experiment."""
    from capo_jax.cli.configs import config_of
    from capo_jax.sweeps.sweeps import run_experiment
    from capo_jax.training import hosts

    settings = config_of(config, overrides)
    hosts.connect()
    found, cell = run_experiment(settings, workdir, pathlib.Path(config).stem, replace)
    if hosts.is_leader():
        _print_results(found, [cell])
        _report(found)


def sweep(
    config: Config,
    overrides: Overrides,
    workdir: Annotated[str | None, Option(help="Where all files go. Only a dry run can do without.")] = None,
    numbers: CellNumbers = None,
    replace: Replace = False,
    dry_run: DryRun = False,
) -> None:
    """Run every cell of a grid."""
    from capo_jax.cli.configs import choose
    from capo_jax.sweeps.worker import Worker
    from capo_jax.training import hosts
    from capo_jax.workdir.results import Results

    if not (workdir or dry_run):
        raise CapoError("Give --workdir. Only a dry run can do without.")
    planned, cells = choose(config, overrides, workdir, numbers)
    if dry_run:
        from capo_jax.cli.forecast import print_forecast

        print_forecast(cells)
        if replace and workdir:
            _print_dropped(planned)
        return
    hosts.connect()
    worker = Worker(planned)
    worker.run(cells)
    found = worker.publish(replace) if worker.finished else None
    if hosts.is_leader() and numbers:
        if found:
            _print_results(found, worker.finished_in(found))
        if _has_ended(planned):  # Of the workers that each take some cells, the last to end writes the report.
            _conclude(planned, Results.read(planned))
        elif found:
            command = shlex.join(["capo", "report", str(workdir)])
            print_paragraphs("Other cells are still to run. For a verdict on those so far:", command)
    elif hosts.is_leader() and found:
        _conclude(planned, found)
    worker.raise_if_failed()


def _print_results(found: Results, cells: list[Cell]) -> None:
    from capo_jax.report.table import print_results

    for cell in cells:
        print_results(found, cell)


def _conclude(planned: Workdir, found: Results) -> None:
    from capo_jax.sweeps import summaries

    _report(found)
    summaries.log_sweep(planned, found, sorted(planned.root.glob("report/figures/*.png")))


def _has_ended(planned: Workdir) -> bool:
    """The folder has results, and each planned cell has failed or has its own on today's data."""
    from capo_jax.workdir import versions
    from capo_jax.workdir.folder import Workdir

    folder = Workdir.open_or_new(planned.root)
    scored = {cell.number for cell in folder.cells if cell.fingerprints is not None}
    ended = {cell.number for cell in folder.cells if cell.number not in scored and cell.status().state == "failed"}
    ended |= scored - set(versions.stale(folder.cells))
    return bool(scored) and all(any(own.number in ended for own in folder.versions_of(cell)) for cell in planned.cells)


def merge(
    workdirs: list[str],
    out: Annotated[str, Option(help="A new folder, or a work directory that gains their cells.")],
) -> None:
    """Join work directories, or folders of results."""
    from capo_jax.sweeps import publishing

    found = publishing.merge(workdirs, out)
    for number, reason in found.stale.items():
        log.warning("Cell %d is stale. %s", number, reason)
    finished, listed = found.totals.cell.nunique(), len(found.workdir.cells)
    print(f"{found.workdir.root} has results for {finished} of its {listed} cells. `capo report` writes their report.")


def report(
    workdir: StoredWorkdir,
    select: Annotated[str, Option(help="The dev metric that chooses settings (default: NLL).")] = "",
    predict: Annotated[str, Option(help="Sizes that the laws predict for, as in 1e9,12e9.")] = "",
) -> None:
    """Write the report again."""
    from capo_jax.report.laws import predicted_sizes
    from capo_jax.sweeps import publishing
    from capo_jax.workdir.folder import Workdir

    sizes, folder = predicted_sizes(predict.split(",") if predict else ()), Workdir.open(workdir)
    _report(publishing.publish(folder), select, sizes)


def _report(found: Results, selection: str = "", sizes: tuple[float, ...] = ()) -> None:
    from capo_jax.report.page import write_report
    from capo_jax.report.table import print_ladder

    path, sentences, datasets = write_report(found, selection, sizes)
    for findings in datasets:
        for ladder in findings.ladders:
            print_ladder(findings, ladder)
    print_paragraphs(*sentences, f"The report is {path}")


def _print_dropped(planned: Workdir) -> None:
    from capo_jax.workdir import versions
    from capo_jax.workdir.folder import Workdir

    folder = Workdir.open_or_new(planned.root)
    stale = versions.stale(folder.cells)
    for cell in folder.cells:
        if cell.number in stale or not planned.versions_of(cell):
            print(f"--replace would drop cell {cell.number} ({cell.label}).")
