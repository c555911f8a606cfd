"""A cell while a worker has it: whether anything is left to do, what is redone and why, and its end."""

import collections
import dataclasses
import functools
import tempfile
from collections.abc import Collection, Iterator

from etils import epath

from capo_jax import storage
from capo_jax.console import listed, log, warn_once
from capo_jax.data import crowds
from capo_jax.methods.experiment import Experiment
from capo_jax.methods.tuning.search import Search
from capo_jax.steps import outputs
from capo_jax.steps.leases import Lease
from capo_jax.steps.step import Step
from capo_jax.steps.store import CURVE_FILE, Store
from capo_jax.storage import Record
from capo_jax.sweeps import summaries
from capo_jax.sweeps.record import family, make_record
from capo_jax.training import hosts
from capo_jax.training.tracking import Tracker
from capo_jax.workdir import migration
from capo_jax.workdir.cells import RECORD_FILE, Cell
from capo_jax.workdir.fingerprints import Fingerprints
from capo_jax.workdir.folder import Workdir

_GENERATIONS_IN_WANDB = 1000


@dataclasses.dataclass(eq=False)
class OpenCell:
    """Any worker may run its steps. The one that has its lease speaks for it to W&B, and writes its record.

    While it has a `search`, its steps are that search's, and its experiment is still untuned.
    """

    cell: Cell
    experiment: Experiment
    fingerprints: Fingerprints
    sweep_name: str
    search: Search | None = None
    searched: int = 0  # How many of the search's steps its status names.
    _lease: Lease | None = None
    _tracker: Tracker | None = None
    _speaks: bool | None = None

    @functools.cached_property
    def names(self) -> frozenset[str]:
        return frozenset(() if self.search else (step.name for step in self.experiment.steps))

    def list_steps(self, worker: str) -> None:
        """Marks it as running, with the steps that `capo clean` must spare."""
        steps = self.search.steps if self.search else self.experiment.steps
        self.cell.set_status("running", "", [step.name for step in steps], worker)

    def look_up(self, done: Collection[str]) -> tuple[str, bool]:
        """Its id on today's data, and whether nothing is left to do."""
        folder = Workdir.open_or_new(self.cell.root)
        cell = dataclasses.replace(self.cell, id=folder.id_of(self.cell, self.fingerprints))
        if record := cell.whole_record():
            is_same = set(record.get("stages", ())) == self.names and record.get("fingerprints") == self.fingerprints
            if is_finished := is_same and all(name in done for name in self.names) and _names_what_counts(cell, record):
                self._save_tokenizer(cell)
            return cell.id, is_finished
        # To train it anew could change the results that were brought here without their steps.
        is_copy = (own := folder.find(cell.id)) and own.is_finished and not (cell.folder / RECORD_FILE).exists()
        if is_finished := bool(is_copy and not all(step.name in done for step in self.experiment.own_steps)):
            log.info("Cell %d has its results here, without its models. To train those, use a new folder.", cell.number)
        return cell.id, is_finished

    def redone(self, done: Collection[str]) -> Iterator[str]:
        """Which steps take the place of ones that it had before, or that the run which it replaces had, and why."""
        folder = Workdir.open_or_new(self.cell.root)
        earlier = [self.cell, *folder.versions_of(self.cell)[::-1], *(folder.cells if folder.is_run else ())]
        names = next(filter(None, (cell.steps() for cell in earlier)), [])
        markers = migration.markers(self.cell.root, names) if set(names) - self.names else {}
        before = {(own["role"], own["owner"]): own for name, own in markers.items() if name not in self.names}
        owners = collections.defaultdict[tuple[str, str], list[str]](list)
        for step in (step for step in self.experiment.steps if step.name not in done):
            if own := before.get((step.role, step.owner)):
                owners[step.role, step.change_from(own)] += filter(None, [step.owner])
        for (role, reason), own_names in owners.items():
            yield f"Redoing {role}{f' for {listed(own_names)}' if own_names else ''}: {reason}."

    def take(self) -> bool:
        """Whether this worker has its lease. Only the first process may ask."""
        if not self._lease or self._lease.lost:
            self.close()
            self._lease = Lease.take(self.cell.folder)
        return self._lease is not None

    def speaks(self) -> bool:
        """`take`, for a curve that grows: it is asked at every step, so the files are asked only once."""
        if self._speaks is None:
            self._speaks = self.take()
        return self._speaks and self._lease is not None

    def track(self, step: Step, points: list[Record]) -> None:
        if step.owner not in self._unshown:
            self._tracking().curve(f"{step.title}/{step.owner}", step.name, points)

    def finish(self, store: Store) -> None:
        """With its lease, once all its steps are done."""
        with hosts.interruptible():
            record, scores = make_record(self.experiment, store)
        record["fingerprints"] = self.fingerprints
        for warning in (text for text in record["receipt"]["warnings"] if text not in self.experiment.style_notes):
            warn_once(warning)
        if self.cell.settings["wandb.mode"] != "disabled" and hosts.is_leader():
            for step in (step for step in self.experiment.steps if "checkpoint" in store[step].record):
                self.track(step, storage.read_records(store[step].path(CURVE_FILE)))
            summary = summaries.summary(self.cell, record, scores, self._unshown)
            self._tracking().results(summary, scores["generations"][:_GENERATIONS_IN_WANDB])
            self._tracking().close()
            self._tracker = None
        hosts.on_leader(lambda: self._save_tokenizer(self.cell))
        hosts.on_leader(lambda: self.cell.finish(record))

    def close(self, state: str = "done") -> None:
        if self._tracker:
            self._tracker.close(state)
        if self._lease:
            self._lease.release()
        self._lease = self._tracker = None

    @functools.cached_property
    def _unshown(self) -> set[str]:
        return set(self.experiment.inputs.annotators[crowds.CROWD :])

    def _tracking(self) -> Tracker:
        if not self._tracker:
            cell, experiment = self.cell, self.experiment
            counts = {f"parameters.{name}": count for name, count in experiment.subject.parameters.items()}
            about = {**cell.settings, **counts, "cell": cell.number, "family": family(experiment)}
            names = summaries.names(cell.settings, self.sweep_name) | {"name": cell.title or self.sweep_name}
            self._tracker = Tracker(cell.folder, cell.settings["wandb.mode"], about, **names)
        return self._tracker

    def _save_tokenizer(self, cell: Cell) -> None:
        """That of a model from scratch, unless the cell has it whole."""
        if "decoder" not in self.experiment.needs or self.experiment.subject.source.preset is None:
            return
        with tempfile.TemporaryDirectory() as local:
            self.experiment.inputs.language_model.codec.tokenizer.save_pretrained(local)
            for path in epath.Path(local).iterdir():
                kept = cell.folder / "tokenizer" / path.name
                if not kept.exists() or kept.read_bytes() != path.read_bytes():
                    storage.write_bytes(kept, path.read_bytes())


def _names_what_counts(cell: Cell, record: Record) -> bool:
    """It does not, once another cell has redone a damaged step of both."""

    def counts(path: str) -> bool:
        _, name, inside = path.split("/", 2)
        done = outputs.marker(cell.root / "stages" / name)
        return inside == done.get("checkpoint") or inside.rpartition("/")[0] == done["attempt"]

    return all(map(counts, outputs.named_in(record)))
