"""What a sweep will train, counted from its data with no weights loaded."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from capo_jax.console import warn_once
from capo_jax.errors import CapoError
from capo_jax.methods.backbone import find_source, presets
from capo_jax.settings.config import Settings, make_config
from capo_jax.sweeps.experiment import Experiment
from capo_jax.workdir.folder import Cell, Workdir


class Cost(NamedTuple):
    steps: int = 0  # Of one adapter. Adapters that train together take theirs at once.
    tokens: int = 0
    flops: int = 0


def total(costs: list[Cost]) -> Cost:
    return Cost(*map(sum, zip(*costs, strict=True)))


def dry_experiment(settings: Settings) -> Experiment:
    """Where the hub refuses a known model, its preset stands in, with a tokenizer trained on the corpus."""
    name = settings["model.name"]
    try:
        _ = find_source(name, settings["model.revision"]).config
    except CapoError as error:
        if name not in presets().SHAPES:
            raise
        stand_in = presets().SHAPES[name]
        warn_once(f"{error} Counting with the preset {stand_in}, so tokens are approximate.")
        settings = settings | {"model.name": stand_in, "model.revision": "", "model.chat_template": False}
    return Experiment(make_config(settings), dry=True)


def stage_costs(experiment: Experiment, known: dict[str, Cost]) -> Iterator[tuple[str, str, Cost]]:
    """(name, key, cost) of each stage of training, and of each reference pass. `known` saves counting twice."""
    for job in experiment.training:
        for stage in job.stages:
            if job.cost and stage.key not in known:
                known[stage.key] = Cost(**job.cost(stage))
            if job.cost:
                yield stage.name, stage.key, known[stage.key]


def is_whole(experiment: Experiment) -> bool:
    """Whether all of its training is counted. Matching a baseline trains nothing."""
    return all(job.cost or job.stages[0].kind == "match" for job in experiment.training)


@dataclasses.dataclass(frozen=True)
class CellForecast:
    """
    Attributes:
        cost: Of the stages that no earlier cell has.
        shared: For each kind of stage that an earlier cell has, that cell.
    """

    cell: Cell
    parameters: int
    cost: Cost
    shared: dict[str, int]
    is_whole: bool


def forecast(workdir: Workdir) -> list[CellForecast]:
    known: dict[str, Cost] = {}
    owners: dict[str, int] = {}
    forecasts = []
    for cell in workdir.cells:
        experiment = dry_experiment(cell.settings)
        stages = {key: name for name, key, _ in stage_costs(experiment, known)}
        shared = {name: owners[key] for key, name in stages.items() if owners.setdefault(key, cell.index) != cell.index}
        cost = total([known[key] for key in stages if owners[key] == cell.index])
        forecasts.append(CellForecast(cell, experiment.subject.parameters["total"], cost, shared, is_whole(experiment)))
    return forecasts
