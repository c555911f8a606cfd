"""What a sweep needs from outside: data, models and hardware. Found before anything is submitted or rented."""

import contextlib
import uuid
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from etils import epath

from capo_jax import storage
from capo_jax.compute.planning import smallest_fitting
from capo_jax.compute.topologies import Topology, find_topologies
from capo_jax.console import log, warn_once
from capo_jax.errors import CapoError
from capo_jax.methods.backbone import find_source
from capo_jax.methods.experiment import Experiment
from capo_jax.methods.inputs import Inputs
from capo_jax.models.sources import Source
from capo_jax.settings.config import Settings, make_config
from capo_jax.workdir.cells import Cell


class Hardware(NamedTuple):
    """The `hardware.*` keys, with the devices worked out."""

    topology: Topology | None
    per_node: int
    cpus: int
    memory_gib: int
    partition: str


def by_hardware(cells: Sequence[Cell], devices: str | None = None) -> dict[Hardware, list[Cell]]:
    """`devices` stands for each cell's `hardware.devices`. A chip without a count gets the fewest that fit the cell."""
    groups: dict[Hardware, list[Cell]] = {}
    planned: dict[str, Topology] = {}
    for cell in cells:
        own = dict(make_config(cell.settings).hardware)
        name, key = own.pop("devices"), storage.digest(cell.settings | {"seed": 0})
        if (name := name if devices is None else devices) and key not in planned:
            planned[key] = smallest_fitting(cell.settings, find_topologies(name))
            _warn_of_idle_chips(cell.settings, planned[key])
        groups.setdefault(Hardware(planned.get(key), **own), []).append(cell)
    return groups


def _warn_of_idle_chips(settings: Settings, topology: Topology) -> None:
    """A job has one cell, whose annotators train together. Data in a bucket is not read for this."""
    shards, rows = topology.chips // settings["mesh.tensor"], settings["batch.rows"]
    if shards <= rows or storage.is_remote(settings["data.source"]):
        return
    adapters = len(Inputs(make_config(settings)).annotators) if settings["lora.rank"] else 1
    if (busy := min(adapters, settings["batch.adapters"] or adapters) * rows) < shards:
        warn_once(
            f"A step of {settings['model.name']} has {busy} row(s) for the {topology.chips} chips of {topology.name}, "
            "so some would be empty. Ask for fewer chips, or raise batch.rows."
        )


def models_of(cells: Sequence[Cell]) -> list[Source]:
    """Those that have files, each once."""
    sources = (source for cell in cells for source in _models(cell.settings) if source.preset is None)
    return list({source.title: source for source in sources}.values())


def weight_bytes(cells: Sequence[Cell]) -> int:
    """Of the files of their models. One that the hub does not show is not counted."""
    total = 0
    for source in models_of(cells):
        with contextlib.suppress(CapoError):
            total += source.stored_bytes
    return total


def _models(settings: Settings) -> Iterator[Source]:
    experiment = Experiment(Inputs(make_config(settings)))
    if "decoder" in experiment.needs:
        yield find_source(settings["model.name"], settings["model.revision"])
    if "encoder" in experiment.needs:
        yield experiment.inputs.encoder.source
    if experiment.text_encoder:
        yield experiment.text_encoder.source


def check_models(cells: Sequence[Cell], token: str | bool | None = None) -> None:
    """Names all that cannot be had, and not only the first."""
    faults = []
    for source in models_of(cells):
        try:
            source.check_access(token)
        except CapoError as error:
            faults.append(str(error))
    if faults:
        raise CapoError("\n".join(faults))


def check_writable(workdir: epath.Path) -> None:
    probe = workdir / f".probe-{uuid.uuid4().hex}"
    try:
        storage.write_bytes(probe, b"")
    except CapoError as error:
        raise CapoError(
            f"The work directory cannot be written. {error} Mend its permissions, or choose another."
        ) from error
    probe.unlink()


def fetch(cells: Sequence[Cell]) -> list[Source]:
    """Puts their data and models into the caches, and returns the models."""
    check_models(cells)
    for settings in {storage.digest(_of_data(cell.settings)): cell.settings for cell in cells}.values():
        log.info("Fetching %s", settings["data.source"])
        _ = Inputs(make_config(settings)).whole_corpus
    sources = models_of(cells)
    for source in sources:
        log.info("Fetching %s", source.title)
        _ = source.config, source.fingerprint, source.load_tokenizer()
    return sources


def _of_data(settings: Settings) -> Settings:
    return {key: value for key, value in settings.items() if key.startswith(("data.", "eval.source"))}
