"""What a cell will train, counted from its data with no weights loaded."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from etils import epath

from capo_jax.console import warn_once
from capo_jax.errors import CapoError
from capo_jax.methods.backbone import presets
from capo_jax.methods.experiment import Experiment
from capo_jax.methods.inputs import Inputs, Library
from capo_jax.settings.config import Settings, make_config
from capo_jax.steps.step import Step
from capo_jax.steps.store import Context, Store

NOWHERE = Store(epath.Path())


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


def context_of(experiment: Experiment, described: tuple[Any, float | None] | None = None) -> Context:
    """For steps that are only counted or timed. `described` is as in `Execution`."""
    return Context(NOWHERE, experiment.execution._replace(described=described), is_dry=True)


def step_costs(experiment: Experiment, context: Context | None = None) -> dict[Step, Cost | None]:
    """None for a step that cannot be counted. A shared `context` saves packing twice."""
    context = context or context_of(experiment)
    found = {step: step.cost(context) for step in experiment.own_steps}
    return {step: None if cost is None else Cost(**cost) for step, cost in found.items() if cost != {}}
