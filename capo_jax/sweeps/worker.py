"""One command's work on a sweep, which is the union of its cells' graphs."""

import contextlib
import dataclasses
import functools
import gc
import time
import traceback
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from capo_jax import progress, storage
from capo_jax.console import duration, log
from capo_jax.errors import CapoError, Damaged, Hopeless, Preempted, RunError
from capo_jax.methods.experiment import Experiment, by_model, graph_of
from capo_jax.methods.inputs import Inputs, Library
from capo_jax.methods.tuning.search import Search
from capo_jax.settings.config import make_config
from capo_jax.steps import code, leases
from capo_jax.steps.executor import Executor, Graph, reaches_all_hosts
from capo_jax.steps.leases import Lease
from capo_jax.steps.step import Step
from capo_jax.steps.store import Store
from capo_jax.storage import Record
from capo_jax.sweeps.cells import OpenCell
from capo_jax.sweeps.meter import Meter
from capo_jax.sweeps.publishing import publish_cells
from capo_jax.sweeps.record import fingerprints_of
from capo_jax.sweeps.searches import Searches
from capo_jax.training import hosts, tracking
from capo_jax.workdir.cells import Cell
from capo_jax.workdir.folder import Workdir
from capo_jax.workdir.results import Results

_SECONDS_BETWEEN_TABLES = 120
_POLL_SECONDS = 1.0


def describe(error: Exception) -> str:
    if isinstance(error, CapoError):
        return str(error)
    if storage.is_full_disk(error):
        return f"The disk is full: {error}. {storage.FULL_DISK}"
    if "RESOURCE_EXHAUSTED" in str(error):
        return (
            "The device is out of memory. Lower batch.adapters or raise batch.microbatches; `capo plan` says what fits."
        )
    return f"{type(error).__name__}: {error}"


class Worker:
    """A cell that fails stops no other. `origin` is that of `Inputs`."""

    def __init__(self, planned: Workdir, library: Library | None = None, origin: Any = None) -> None:
        self.planned, self._library, self._origin = planned, library or Library(), origin
        self.finished: list[Cell] = []
        self.failed: list[tuple[Cell, Exception]] = []
        self._open: list[OpenCell] = []
        self._executor = Executor(Store(planned.root), self._track)
        self._searches = Searches(planned, self._library, self._executor)
        self._presence: Lease | None = None  # By which others know that its cells are running.
        self._published, self._in_tables, self._said = time.monotonic(), 0, set[str]()
        self._unedited: set[str] = set()

    def run(self, cells: Sequence[Cell]) -> None:
        """Steps that other workers have are waited for, or taken over."""
        hosts.on_leader(lambda: bool(Workdir.open_or_new(self.planned.root)))  # Refuses a damaged list once.
        waiting, meter, start = by_model(cells), Meter(cells), time.monotonic()
        with hosts.deferring_sigterm(), self._leaving(), progress.showing(meter.task, meter.write):
            while waiting or self._open:
                has_closed = self._close_ended()
                meter.folder = self._presence.folder if self._presence else None
                meter.update(self._open, [*self.finished, *(cell for cell, _ in self.failed)], self._executor.done)
                if has_closed or self._executor.advance(self._graph(), has_more=bool(waiting)):
                    self._publish_if_due(has_more=bool(waiting or self._open))
                elif waiting:
                    gc.collect()  # Frees the last model's weights before the next loads its own.
                    for cell in waiting.pop(0):
                        self._admit(cell)
                else:
                    self._say("Waiting for other workers, which have all the steps that are ready")
                    hosts.stop_if_asked()
                    time.sleep(_POLL_SECONDS)
        if self.finished:
            log.info("%d of %d cell(s) done, in %s", len(self.finished), len(cells), duration(time.monotonic() - start))

    def publish(self, replace: bool = False) -> Results:
        """Raises, and changes no result, if every cell failed."""
        if not self.finished:
            self.raise_if_failed()
        found: list[Results] = []
        hosts.on_leader(lambda: found.append(publish_cells(self.planned, self.finished, replace)))
        self._record_failures(self.failed)
        self._published, self._in_tables = time.monotonic(), len(self.finished)
        return found[0] if found else Results.read(self.planned)

    def finished_in(self, results: Results) -> list[Cell]:
        """Its finished cells, as the tables have them."""
        finished = {cell.id for cell in self.finished}
        return [cell for cell in results.workdir.cells if cell.id in finished]

    def raise_if_failed(self) -> None:
        if self.failed:
            numbers, first = ", ".join(str(cell.number) for cell, _ in self.failed), describe(self.failed[0][1])
            total = len(self.failed) + len(self.finished)
            raise RunError(f"{len(self.failed)} of {total} cells failed ({numbers}). The first: {first}")

    def _graph(self) -> Graph:
        """A search's steps come last, so that one which a cell needs for itself is never given up."""
        graph = dict(graph_of([own.experiment for own in self._open if not own.search]))
        for search in dict.fromkeys(own.search for own in self._open if own.search):
            graph |= {step: search.experiment.execution for step in search.wants if step not in graph}
        return graph

    def _admit(self, cell: Cell, is_new: bool = True) -> None:
        """Nothing is written until its data and model have been found and checked."""
        with self._failing(cell):
            experiment, search = Experiment(Inputs(make_config(cell.settings), self._library, self._origin)), None
            fingerprints = hosts.everywhere(functools.partial(self._gather, experiment))
            if cell.settings["tune.keys"]:
                (search := self._searches.of(cell.settings)).advance()
                if search.is_over:
                    experiment, search = search.applied_to(experiment.inputs), None
            own = OpenCell(cell, experiment, fingerprints, self.planned.name, search)
            self._executor.look(experiment.steps)
            cell_id, is_finished = hosts.on_leader(lambda: own.look_up(self._executor.done))
            own.cell = dataclasses.replace(cell, id=cell_id)
            if is_finished:
                self.finished.append(own.cell)
                return
            own.cell = dataclasses.replace(own.cell, number=hosts.on_leader(lambda: self._start(own, is_new)))
            self._open.append(own)

    def _gather(self, experiment: Experiment) -> dict[str, str]:
        """Checks it, and fetches all that it reads. Returns its fingerprints."""
        with hosts.interruptible():
            experiment.check()
            found = fingerprints_of(experiment)
        code.check_unedited(self._unedited)
        return found

    def _start(self, own: OpenCell, is_new: bool) -> int:
        """Returns its number in the folder."""
        root, cell = self.planned.root, own.cell
        redone = list(own.redone(self._executor.done)) if is_new and not own.search else []
        with self.planned.saving(cell) as folder:  # Under the lock, so that `capo clean` knows of its steps.
            if not self._presence:
                for gone in (path for path in (root / "lock").glob("worker-*") if not leases.is_held(path)):
                    storage.remove(gone)
                self._presence = Lease(root / "lock" / f"worker-{uuid.uuid4().hex}", 1)
            own.list_steps(self._presence.folder.name)
        number = (folder.find(cell.id) or cell).number
        if is_new and not self.planned.is_run:
            was = f" (cell {cell.number} ran on another version, and stays)" * (number != cell.number)
            log.info("Cell %d%s%s", number, cell.title and f": {cell.title}", was)
        self._say(own.experiment.example)
        for warning in own.experiment.warnings():
            self._say(warning, is_warning=True)
        for line in redone:
            self._say(line)
        return number

    def _close_ended(self) -> bool:
        """Fails the cells that have a failed step, and finishes those whose steps are all done."""
        before, executor = list(self._open), self._executor
        for own in before:
            with self._failing(own.cell, own):
                for name in own.names.intersection(executor.failed):
                    if isinstance(executor.failed[name], Hopeless):  # As a candidate. This cell wants it whole.
                        del executor.failed[name]
                if failed := [error for name, error in executor.failed.items() if name in own.names]:
                    raise failed[0]
                if own.search:
                    self._follow(own, own.search)
                elif own.names <= executor.done and hosts.on_leader(own.take):
                    self._finish(own)
        return self._open != before

    def _follow(self, own: OpenCell, search: Search) -> None:
        search.advance()
        if search.is_over:
            self._open.remove(own)
            self._admit(own.cell, is_new=False)
        elif own.searched != len(search.steps):
            own.searched = len(search.steps)
            hosts.on_leader(lambda: own.list_steps(self._presence.folder.name) if self._presence else None)

    def _finish(self, own: OpenCell) -> None:
        """Another worker may have finished it meanwhile, and even on other data."""
        cell_id, is_finished = hosts.on_leader(lambda: own.look_up(self._executor.done))
        if is_same := cell_id == own.cell.id:
            if is_finished:
                hosts.on_leader(lambda: own.cell.set_status("done"))
            else:
                own.finish(self._executor.store)
            self.finished.append(own.cell)
        own.close()
        self._open.remove(own)
        if not is_same:
            self._admit(own.cell)

    @contextlib.contextmanager
    def _failing(self, cell: Cell, own: OpenCell | None = None) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, Preempted) or not reaches_all_hosts(error):
                raise
            self.failed.append((cell, error))
            if own in self._open:
                self._open.remove(own)
                self._leave(own, "failed", describe(error))
            self._record_failures([] if own else self.failed[-1:])
            if not self.planned.is_run:
                if not isinstance(error, CapoError) and not storage.is_full_disk(error):
                    traceback.print_exc()
                log.error("Cell %d failed. %s", cell.number, describe(error))

    @contextlib.contextmanager
    def _leaving(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            state = "interrupted" if isinstance(error, Preempted | KeyboardInterrupt) else "failed"
            for own in self._open:
                self._leave(own, state, describe(error) if isinstance(error, Exception) else "")
            tracking.end_agents_run(state)
            raise
        else:
            tracking.end_agents_run("failed" if self.failed else "done")
        finally:
            self._executor.collect()
            if self._presence:
                self._presence.release()
                with contextlib.suppress(OSError):
                    storage.remove(self._presence.folder)

    def _leave(self, own: OpenCell, state: str, reason: str) -> None:
        if hosts.is_leader():
            with contextlib.suppress(CapoError):  # The failure itself is what the user needs to hear.
                own.cell.set_status(state, reason)
        own.close(state)

    def _track(self, step: Step, points: list[Record]) -> None:
        """The first cell that has the step gets its curve as it grows, and the others when they end."""
        own = next((own for own in self._open if step.name in own.names), None)
        if own and own.cell.settings["wandb.mode"] != "disabled" and hosts.is_leader() and own.speaks():
            own.track(step, points)

    def _publish_if_due(self, has_more: bool) -> None:
        is_due = hosts.on_leader(lambda: time.monotonic() - self._published > _SECONDS_BETWEEN_TABLES)
        if is_due and has_more and len(self.finished) > self._in_tables:
            with contextlib.suppress(Damaged):  # The cells to come may mend it. If not, the end says so.
                self.publish()

    def _record_failures(self, failures: Sequence[tuple[Cell, Exception]]) -> None:
        """For `capo status`. A cell that was refused joins no list that holds anything."""
        if not failures or not hosts.is_leader():
            return
        with contextlib.suppress(CapoError):
            if Workdir.open_or_new(self.planned.root).holds_nothing:
                self.planned.save()
            folder = Workdir.open(self.planned.root)
            for cell, error in failures:
                if (own := folder.find(cell.id)) and not own.is_finished and not own.is_running:
                    own.set_status("failed", describe(error))

    def _say(self, text: str, is_warning: bool = False) -> None:
        """Once, however many cells have it to say."""
        if text not in self._said:
            self._said.add(text)
            (log.warning if is_warning else log.info)("%s", text)
