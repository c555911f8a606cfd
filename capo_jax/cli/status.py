"""capo status and capo clean. They import no JAX, so they are quick on a login node."""

from __future__ import annotations

import collections
import contextlib
import json
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from typer import Option

from capo_jax import storage
from capo_jax.cli.options import AsJson, StoredWorkdir
from capo_jax.console import duration, log, plain, print_table
from capo_jax.errors import CapoError
from capo_jax.storage import Record

if TYPE_CHECKING:
    from capo_jax.workdir.cells import Cell
    from capo_jax.workdir.folder import Workdir


Watch = Annotated[bool, Option("--watch", help="Show the workers again and again, until every cell has ended.")]

_ENDED = {"done", "failed", "damaged"}
_FIGURES = {"loss": "{:.3f}".format, "dev_nll": "{:.3f}".format, "tokens_per_second": "{:,.0f}".format}


def status(workdir: StoredWorkdir, as_json: AsJson = False, watch: Watch = False) -> None:
    """The state of each cell, and what each worker is doing."""
    from rich.filesize import decimal

    from capo_jax.workdir import cleaning, versions
    from capo_jax.workdir.folder import Workdir
    from capo_jax.workdir.workers import progress_of_workers

    if watch and as_json:
        raise CapoError("--watch is for people. For JSON, call `capo status --json` again.")
    if watch and not _watch(workdir):
        return
    stored = Workdir.open(workdir).refreshed()
    workers = list(progress_of_workers(stored.root))
    usage, stale = cleaning.Usage(stored), versions.stale(stored.cells)

    def about(cell: Cell) -> Record:
        state, reason = cell.status()
        found = {"cell": cell.number, "settings": cell.varied, "state": state, "reason": reason}
        if state == "done" and cell.number in stale:
            found |= {"reason": stale[cell.number], "stale": True}
        if state == "running":
            found["workers"] = [own for own in workers if cell.settings_id in own["cells"]]
        return found | {"id": cell.id, "bytes": usage.of_cell(cell.id)}

    cells = list(map(about, stored.cells))
    if as_json:
        print(json.dumps(cells, indent=2))
        return
    rows = [
        [cell.number, "stale" if "stale" in own else own["state"], decimal(own["bytes"]), cell.title, own["reason"]]
        for cell, own in zip(stored.cells, cells, strict=True)
    ]
    print_table(["cell", "state", "disk", "settings", "reason"], rows, text_columns=5)
    if others := stored.having([*stored.cells, *_unlisted(stored)]).cells[len(cells) :]:
        print("\nNot in the tables. Run one again to bring it in; --replace drops them.\n")
        rows = [[c.id, (own := c.status()).state, decimal(usage.of_cell(c.id)), c.title, own.reason] for c in others]
        print_table(["id", "state", "disk", "settings", "reason"], rows, text_columns=5)
    spare = decimal(sum(waste.size for waste in usage.waste))
    print(f"\nDisk use: {decimal(usage.total)}, of which `capo clean` would free {spare}. Cells share steps.")
    _print_workers(stored, [own["state"] for own in cells], workers)


def _watch(workdir: str) -> bool:
    """Returns whether every cell has ended. Otherwise the person has stopped it."""
    from rich.console import Console

    from capo_jax.workdir.folder import Workdir
    from capo_jax.workdir.workers import progress_of_workers

    with contextlib.suppress(KeyboardInterrupt):
        while True:
            stored = Workdir.open(workdir)
            states = [cell.status().state for cell in stored.cells]
            Console().clear()
            if set(states) <= _ENDED:
                return True
            _print_workers(stored, states, list(progress_of_workers(stored.root)))
            sys.stdout.flush()
            time.sleep(2 if sys.stdout.isatty() else 8)
    return False


def _print_workers(workdir: Workdir, states: list[str], workers: list[Record]) -> None:
    counts = ", ".join(f"{count} {state}" for state, count in collections.Counter(states).items())
    print(f"\nCells: {counts}." + _time_left(workdir, states, workers))
    for own in workers:
        print(f"\nWorker {own['worker']}, {own['share']:.0%} through its cells: {plain(own.get('group', 'no group'))}")
        if own.get("steps"):
            formats = _FIGURES | {"seconds_left": duration}
            row = [shown(own[name]) if own.get(name) is not None else "-" for name, shown in formats.items()]
            print_table(["step", "loss", "dev NLL", "tokens/s", "left"], [[f"{own['step']}/{own['steps']}", *row]])


def _time_left(workdir: Workdir, states: list[str], workers: list[Record]) -> str:
    left = [own["sweep_seconds_left"] for own in workers]
    if not left or None in left:  # The pace is not known until a group has ended.
        least = max((own.get("seconds_left") or 0 for own in workers), default=0)
        return f" At least {duration(least)} left." if least else ""
    unfinished = (cell for cell, state in zip(workdir.cells, states, strict=True) if state not in _ENDED)
    untaken = sum(all(cell.settings_id not in own["cells"] for own in workers) for cell in unfinished)
    others = f" That leaves out {untaken} cell(s) that no worker was asked to run." * bool(untaken)
    return f" About {duration(max(left))} left.{others}"


def _unlisted(workdir: Workdir) -> Iterator[Cell]:
    from capo_jax.settings.config import flatten, make_config
    from capo_jax.workdir.cells import RECORD_FILE, STATUS_FILE, Cell

    for folder in workdir.unlisted():
        with contextlib.suppress(CapoError):
            path = folder / (RECORD_FILE if (folder / RECORD_FILE).exists() else STATUS_FILE)
            settings = flatten(make_config(storage.read_json(path, "settings")["settings"], is_stored=True))
            yield Cell(workdir.root, 0, folder.name, settings)


def clean(workdir: StoredWorkdir, yes: Annotated[bool, Option("--yes", help="Delete them.")] = False) -> None:
    """List the files that no result needs."""
    from rich.filesize import decimal

    from capo_jax.workdir import cleaning
    from capo_jax.workdir.folder import Workdir

    stored = Workdir.open(workdir)
    usage = cleaning.clean(stored) if yes else cleaning.Usage(stored)
    for cell_id in usage.unknown:
        log.warning("cells/%s does not say which steps it needs, so all are kept. Run it again, or drop it.", cell_id)
    if not usage.waste:
        print(f"There is nothing to free, of {decimal(usage.total)}.")
        return
    rows = [[waste.kind, waste.path, decimal(waste.size)] for waste in sorted(usage.waste)]
    sizes: collections.Counter[str] = collections.Counter()
    for waste in usage.waste:
        sizes[waste.kind] += waste.size
    rows += [[kind, "in all", decimal(size)] for kind, size in sorted(sizes.items())]
    print_table(["what", "where", "size"], rows, text_columns=2)
    share = f"{decimal(sizes.total())} of {decimal(usage.total)}"
    print(f"\nFreed {share}." if yes else f"\nThis would free {share}. Add --yes to do so.")
