"""What a sweep will train and in which groups, counted from its data with no weights loaded."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

from etils import epath

from capo_jax.console import warn_once
from capo_jax.errors import CapoError
from capo_jax.methods.backbone import presets
from capo_jax.methods.experiment import Experiment, by_model, graph_of
from capo_jax.methods.inputs import Inputs, Library
from capo_jax.settings.config import Settings, make_config
from capo_jax.steps import executor
from capo_jax.steps.step import Step
from capo_jax.steps.store import Context, Store
from capo_jax.workdir.cells import Cell

_NOWHERE = Store(epath.Path())


class Cost(NamedTuple):
    steps: int = 0  # Of one adapter. Adapters that train together take theirs at once.
    tokens: int = 0
    flops: int = 0


def total(costs: Sequence[Cost | None]) -> Cost:
    return Cost(*map(sum, zip(*filter(None, costs), strict=True)))


def dry_experiment(settings: Settings, library: Library | None = None) -> Experiment:
    """Where the hub refuses a known model, its preset stands in, with a tokenizer trained on the corpus."""
    name, library = settings["model.name"], library or Library(dry=True)
    try:
        _ = library.source(name, settings["model.revision"]).config
    except CapoError as error:
        if name not in presets().SHAPES:
            raise
        stand_in = presets().SHAPES[name]
        warn_once(f"{error} Counting with the preset {stand_in}, so tokens are approximate.")
        settings = settings | {"model.name": stand_in, "model.revision": "", "model.chat_template": False}
    return Experiment(Inputs(make_config(settings), library))


def context_of(experiment: Experiment) -> Context:
    """For steps that are only counted or timed."""
    return Context(_NOWHERE, experiment.execution, is_dry=True)


def step_costs(
    experiment: Experiment, known: dict[Step, Cost | None], context: Context | None = None
) -> dict[Step, Cost | None]:
    """None for a step that cannot be counted. `known` saves counting twice, and a shared `context` packing twice."""
    context = context or context_of(experiment)
    for step in (step for step in experiment.own_steps if step not in known):
        known[step] = None if (cost := step.cost(context)) is None else Cost(**cost)
    return {step: known[step] for step in experiment.own_steps if known[step] != Cost()}


@dataclasses.dataclass(frozen=True)
class CellForecast:
    """
    Attributes:
        cost: Of the steps that no earlier cell has.
        shared: For each kind of step that an earlier cell has, that cell.
    """

    cell: Cell
    parameters: int
    cost: Cost
    shared: dict[str, int]
    is_whole: bool


class Group(NamedTuple):
    steps: list[Step]
    cells: list[int]


def forecast(cells: Sequence[Cell]) -> tuple[list[CellForecast], list[Group]]:
    library, known, owners, forecasts = Library(dry=True), dict[Step, Cost | None](), dict[Step, int](), []
    experiments = {cell.number: dry_experiment(cell.settings, library) for cell in cells}
    shared_context = functools.lru_cache(1)(lambda model, execution: Context(_NOWHERE, execution, is_dry=True))
    for cell in cells:
        own, number = experiments[cell.number], cell.number
        costs = step_costs(own, known, shared_context(cell.settings["model.name"], own.execution))
        shared = {step.title: owners[step] for step in costs if owners.setdefault(step, number) != number}
        cost = total([each for step, each in costs.items() if owners[step] == number])
        parameters = experiments[number].subject.parameters["total"]
        forecasts.append(CellForecast(cell, parameters, cost, shared, None not in costs.values()))
    having = {number: set(experiment.steps) for number, experiment in experiments.items()}
    groups = [
        Group(steps, [number for number, own in having.items() if own.intersection(steps)])
        for alike in by_model(cells)
        for steps in executor.groups(graph_of([experiments[cell.number] for cell in alike]), _NOWHERE)
    ]
    return forecasts, groups
