"""Runs one cell from start to end, and writes down what it ran."""

import dataclasses
import functools
import gc
import tempfile
from typing import Any

from etils import epath

from capo_jax import storage
from capo_jax.console import log
from capo_jax.data import crowds
from capo_jax.data.builders import NAMES
from capo_jax.data.corpus import content
from capo_jax.errors import CapoError, Preempted
from capo_jax.methods.backbone import find_source
from capo_jax.settings import registry
from capo_jax.settings.config import flatten, make_config
from capo_jax.steps import leases
from capo_jax.steps.leases import LeaseLost
from capo_jax.storage import Record
from capo_jax.sweeps import summaries
from capo_jax.sweeps.experiment import Experiment
from capo_jax.sweeps.record import family, make_record
from capo_jax.training import hosts
from capo_jax.training.tracking import Tracker
from capo_jax.workdir import fingerprints, outputs
from capo_jax.workdir.cells import RECORD_FILE, Cell
from capo_jax.workdir.fingerprints import Fingerprints
from capo_jax.workdir.folder import Workdir
from capo_jax.workdir.stages import Hold, Stage

_GENERATIONS_IN_WANDB = 1000


def run_cell(planned: Workdir, cell: Cell, wait: bool = True, **given: Any) -> Cell | None:
    """Returns it with the id that it has on today's data, or None if another worker has it and `wait` is off.

    Nothing is written until its data and model have been found and checked. `given` are fields of its `Setup`.
    """
    if not wait and hosts.on_leader(lambda: leases.is_held(cell.folder)):
        return None
    experiment = Experiment(make_config(cell.settings), cell.root, **given)
    own = hosts.everywhere(functools.partial(_gather, experiment))
    while True:
        cell_id, is_finished = hosts.on_leader(functools.partial(_look_up, cell, experiment, own))
        cell = dataclasses.replace(cell, id=cell_id)
        if is_finished:
            return cell
        hold = Hold(cell.folder)
        if not (hold.wait(f"cell {cell.index}") if wait else hold.take()):
            return None
        try:
            # Another worker may have finished it meanwhile, and even on other data.
            if hosts.on_leader(functools.partial(_look_up, cell, experiment, own)) == [cell_id, False]:
                _run(planned, cell, experiment, own, hold)
                return cell
        except LeaseLost:
            if not wait:
                return None
        except Exception as error:
            if hosts.is_leader() and hold.is_kept():
                cell.set_status("interrupted" if isinstance(error, Preempted) else "failed", describe(error))
            raise
        finally:
            hold.release()


def _gather(experiment: Experiment) -> dict[str, str]:
    """Checks it, and fetches all that it reads. Returns its fingerprints."""
    with hosts.interruptible():
        experiment.check()
        experiment.stages()
        return fingerprints_of(experiment)


def describe(error: Exception) -> str:
    if isinstance(error, CapoError):
        return str(error)
    if storage.is_full_disk(error):
        return f"The disk is full: {error}. {storage.FULL_DISK}"
    if "RESOURCE_EXHAUSTED" in str(error):
        return (
            "The device is out of memory. Set model.remat, raise batch.microbatches or lower batch.adapters; "
            "`capo plan` says what fits."
        )
    return f"{type(error).__name__}: {error}"


def fingerprints_of(experiment: Experiment) -> dict[str, str]:
    """Those that its record will have."""
    settings, whole, needs = flatten(experiment.config), experiment.whole_corpus, experiment.needs
    items = [item for split in whole.splits.values() for item in split]
    if settings["data.folds"]:  # The same in every fold.
        items.sort(key=lambda item: item.id)
    intensities = [annotation.intensity for item in items for annotation in item.annotations]
    held = content(items) if settings["data.folds"] else whole.digests
    found = {"corpus": storage.digest([held, intensities, whole.traits])}
    if needs:
        found["dtype"] = experiment.subject.dtype
    if "decoder" in needs and not experiment.backbone.source.preset:
        found |= {name: experiment.model_identity[name] for name in ("weights", "tokenizer")}
    if "encoder" in needs:
        found["encoder"] = experiment.label_inputs.encoder.source.fingerprint
    if settings["eval.encoder"] and any(method.answers for method in experiment.methods):
        found["eval.encoder"] = find_source(settings["eval.encoder"]).fingerprint
    if experiment.swaps:
        found["swaps"] = experiment.swaps.digest
    files = [key for key in fingerprints.SOURCE_KEYS if settings[key] not in ("", *NAMES)]
    record = {"data": experiment.corpus.digests, "receipt": {"registered": registry.describe(settings)}}
    return fingerprints.of_record(record) | found | fingerprints.of_sources(settings, files)


def _look_up(cell: Cell, experiment: Experiment, own: Fingerprints) -> list:
    """Its id, and whether nothing is left to do."""
    folder = Workdir.open_or_new(cell.root)
    cell = dataclasses.replace(cell, id=folder.id_of(cell, own))
    listed, stages = folder.find(cell.id), experiment.stages()
    if record := cell.whole_record():
        is_same = set(record.get("stages", ())) == {stage.key for stage in stages} and record.get("fingerprints") == own
        if is_finished := is_same and all(stage.is_done() for stage in stages) and _names_what_counts(cell, record):
            _save_tokenizer(experiment, cell)
        return [cell.id, is_finished]
    # To train it anew could change the results that were brought here without their stages.
    is_copy = listed and listed.fingerprints is not None and not (cell.folder / RECORD_FILE).exists()
    if is_finished := bool(is_copy and not all(stage.is_done() for stage in stages[:-1])):
        log.info("Its results are here, without its models. To train those, use a new work directory.")
    return [cell.id, is_finished]


def _names_what_counts(cell: Cell, record: Record) -> bool:
    """It does not, once another cell has redone a damaged stage of both."""

    def counts(path: str) -> bool:
        _, stage, inside = path.split("/", 2)
        done = outputs.marker(cell.root / "stages" / stage)
        return inside == done.get("checkpoint") or inside.rpartition("/")[0] == done["attempt"]

    return all(map(counts, outputs.named_in(record)))


def _start(planned: Workdir, cell: Cell, stages: list[str]) -> int:
    """Returns its number in the folder."""
    with planned.saving(cell) as folder:
        cell.set_status("running", stages=stages)  # Under the lock, so that `capo clean` knows of them.
    return (folder.find(cell.id) or cell).index


def _run(planned: Workdir, cell: Cell, experiment: Experiment, own: Fingerprints, hold: Hold) -> None:
    number = hosts.on_leader(lambda: _start(planned, cell, [stage.key for stage in experiment.stages()]))
    if number != cell.index:
        log.info("In the work directory it is cell %d.", number)
    gc.collect()  # Frees the last cell's weights before this one loads its own.
    mode = experiment.config.wandb.mode
    counts = {f"parameters.{name}": count for name, count in experiment.subject.parameters.items()}
    about = {**cell.settings, **counts, "cell": number, "family": family(experiment)}
    names = summaries.names(cell.settings, planned.name)
    tracker = Tracker(cell.folder, mode, about, name=cell.title or planned.name, **names)
    unshown = set(experiment.annotators[crowds.CROWD :])

    def track(stage: Stage, points: list[Record]) -> None:
        if stage.owner not in unshown:
            tracker.curve(f"{stage.name}/{stage.owner}", stage.key, points)

    try:
        scores = experiment.run(track)
        with hosts.interruptible():
            record = make_record(experiment, scores) | {"fingerprints": own}
        hold.check()
        if mode != "disabled":
            summary = summaries.summary(cell, record, scores, unshown)
            tracker.results(summary, scores["generations"][:_GENERATIONS_IN_WANDB])
    except BaseException as error:
        tracker.close(failed=not isinstance(error, Preempted | LeaseLost))
        raise
    tracker.close()
    hosts.on_leader(lambda: _save_tokenizer(experiment, cell))
    hosts.on_leader(functools.partial(cell.finish, record))


def _save_tokenizer(experiment: Experiment, cell: Cell) -> None:
    """That of a model from scratch, unless the cell has it whole."""
    if "decoder" not in experiment.needs or experiment.subject.source.preset is None:
        return
    with tempfile.TemporaryDirectory() as local:
        experiment.codec.tokenizer.save_pretrained(local)
        for path in epath.Path(local).iterdir():
            kept = cell.folder / "tokenizer" / path.name
            if not kept.exists() or kept.read_bytes() != path.read_bytes():
                storage.write_bytes(kept, path.read_bytes())
