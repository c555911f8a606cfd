"""One cell's search: each trained method on its own, from the winners of those that it goes on from.

What it tries is a function of what earlier trials gave, so a search that is killed takes the same course again.
"""

import dataclasses
import math
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import NamedTuple

from capo_jax import storage
from capo_jax.console import listed, log
from capo_jax.errors import CapoError, Diverged, Hopeless, RunError, unknown
from capo_jax.evaluation.item_scores import EVERYONE
from capo_jax.evaluation.metrics.table import METRICS
from capo_jax.methods.decoder.train import Train
from capo_jax.methods.decoder.trained import Trained
from capo_jax.methods.experiment import Experiment
from capo_jax.methods.inputs import Inputs
from capo_jax.methods.scoring import SCORES_FILE
from capo_jax.methods.table import METHODS
from capo_jax.methods.tuning import lattice
from capo_jax.methods.tuning.lattice import Point
from capo_jax.settings import registry
from capo_jax.settings.config import Settings, flatten, make_config
from capo_jax.settings.validation import tunable
from capo_jax.steps.executor import Executor
from capo_jax.steps.step import Step, with_needs
from capo_jax.steps.store import CURVE_FILE, Attempt, Context
from capo_jax.storage import Record

_CONTROL_RATE = "sft_continued.learning_rate"

Trials = list[list[Step]]  # For each, the steps that give its figure.


class Choice(Step):
    """Its owner's best settings. Once it is done, the losers are not needed.

    Attributes:
        centre: The names of the steps of a trial at the config's values and seed 0, so that all seeds share it.
        trials: The least and the most.
        search: What makes it, whose code is thus part of its name.
    """

    centre: tuple[str, ...]
    keys: tuple[str, ...]
    metric: str
    trials: tuple[int, int]
    search: Callable
    found: Record = dataclasses.field(default_factory=dict, compare=False)

    def run_alone(self, attempt: Attempt, context: Context) -> Record:
        return self.found


class _Trial(NamedTuple):
    settings: Settings
    steps: list[Step]
    value: float | None
    loss: float
    error: Exception | None


def tuned_keys(experiment: Experiment) -> dict[Trained, tuple[str, ...]]:
    """In the order of their searches. If a method has any key, its control has its learning rate."""
    cell, keys, found = experiment.inputs, experiment.config.tune["keys"], {}
    titles = dict.fromkeys(step.title for step in experiment.own_steps if isinstance(step, Train))
    methods = [method for title in titles if isinstance(method := METHODS[title], Trained)]

    def reads(method: Trained, key: str) -> bool:
        other = cell.having({method.name: {key: 2 * _start(cell, key)}})
        owner = method.steps(cell)[0].owner
        return method.step(other, owner) != method.step(cell, owner)

    for method in sorted(methods, key=lambda method: method.prefers):
        found[method] = tuple(key for key in keys if reads(method, key))
    if unread := [key for key in keys if not any(key in own for own in found.values())]:
        raise CapoError(f"tune.keys names {listed(unread)}, which the training of none of the methods reads.")
    for control in (method for method in methods if method.start and not method.prefers):
        if found[control] or any(own for method, own in found.items() if method.control == control):
            found[control] = (_CONTROL_RATE, *(key for key in found[control] if not key.endswith("learning_rate")))
    if strangers := [name for name in cell.config.tune.annotators if name not in cell.annotators]:
        raise unknown("target in tune.annotators", strangers[0], cell.annotators)
    if not cell.held_out("dev"):
        raise CapoError(f"tune.keys needs dev items, and {cell.corpus.name} has none. Set data.folds=10.")
    return {method: own for method, own in found.items() if own}


class Search:
    """Says which steps it `wants`, and goes on when the executor has done them.

    It starts from the winners of the search for the next `smaller` model, if there is one.
    """

    def __init__(self, experiment: Experiment, executor: Executor, smaller: "Search | None" = None) -> None:
        self.experiment, self._executor, self._smaller = experiment, executor, smaller
        self._keys, cell = tuned_keys(experiment), experiment.inputs
        self._unseeded = Inputs(make_config(flatten(cell.config) | {"seed": 0}, is_stored=True), cell.library)
        self.tuned: dict[str, Settings] = {}
        self.choices: list[Choice] = []
        self.steps: list[Step] = []  # All that it has asked for.
        self.is_over = False
        self.error: Exception | None = None
        self._course, self._trials = self._all(), Trials()

    @property
    def wants(self) -> list[Step]:
        return with_needs(step for trial in self._trials if not self._error(trial) for step in trial)

    @property
    def shares(self) -> dict[str, float]:
        """Of each method's search, roughly: one that goes on after a round is taken to be half done."""
        begun = {step.title for step in self.steps if step.name in self._executor.done}
        return {own.name: 1.0 if own.name in self.tuned else 0.5 * (own.name in begun) for own in self._keys}

    def advance(self) -> None:
        """As far as it can without the executor. Raises what has ended it, each time that it is asked."""
        try:
            while not self.is_over and all(step.name in self._executor.done for step in self.wants):
                if not (trials := next(self._course, None)):
                    self._trials, self.is_over = [], trials is None
                    break
                self._trials = trials
                self.steps = with_needs([*self.steps, *(step for trial in trials for step in trial)])
                self._executor.look(self.steps)
        except Exception as error:
            self._trials, self.is_over, self.error = [], True, error
        if self.error:
            raise self.error

    def applied_to(self, cell: Inputs) -> Experiment:
        return Experiment(cell.having(self.tuned), tuple(self.choices))

    def _all(self) -> Generator[Trials, None, None]:
        while self._smaller and not self._smaller.is_over:
            yield []
        most, counts = self.experiment.config.tune.max_trials, dict[Trained, int]()
        for method in self._keys:
            counts[method] = yield from self._choose(method, counts.get(method.control or method, 0), most)
        for control, count in counts.items():
            if (fair := max(counts[own] for own in counts if control in (own, own.control))) > count:
                yield from self._choose(control, fair, fair)

    def _choose(self, method: Trained, least: int, most: int) -> Generator[Trials, None, int]:
        """Returns the number of its trials."""
        centre = self._steps(method, self._unseeded.having(self.tuned | {method.name: {}}))
        names, metric = tuple(step.name for step in centre), self._metric(method)
        choice = Choice("choice", method.name, names, self._keys[method], metric, (least, most), Search)
        self._executor.look([choice])
        if choice.name not in self._executor.done:
            if method.name in self.tuned:
                log.info("Tuning %s further, since a control gets as many trials as its method: %d", method.name, least)
            trials = yield from self._try(method, least, most)
            yield [[dataclasses.replace(choice, found=self._conclusion(method, trials))]]
            if error := self._error([choice]):
                raise error
        found = self._executor.store[choice].record
        self.tuned[method.name] = found["settings"]
        self.choices.append(choice)
        return len({row["trial"] for row in found["trials"]})

    def _try(self, method: Trained, least: int, most: int) -> Generator[Trials, None, Mapping[Point, _Trial]]:
        cell, keys, trials = self.experiment.inputs, self._keys[method], dict[Point, _Trial]()
        before = self._smaller.tuned.get(method.name, {}) if self._smaller else {}
        start = tuple(
            round(2 * math.log(before[k] / _start(cell, k), tunable()[k])) if k in before else 0 for k in keys
        )
        while points := lattice.next_points(losses := {p: t.loss for p, t in trials.items()}, start, least, most):
            settings = [{key: _value(cell, key, own) for key, own in zip(keys, p, strict=True)} for p in points]
            log.info("Tuning %s: %s", method.name, "; ".join(map(_shown, settings)))
            leader = trials[lattice.best(losses)] if trials else None
            steps = [self._steps(method, cell.having(self.tuned | {method.name: own})) for own in settings]
            yield [self._racing(own, leader) for own in steps]
            trials |= {point: self._outcome(method, settings[i], steps[i]) for i, point in enumerate(points)}
        return trials

    def _metric(self, method: Trained) -> str:
        """A model that others only start from is chosen by its NLL."""
        return self.experiment.config.tune.metric if method in self.experiment.methods else "nll"

    def _steps(self, method: Trained, cell: Inputs) -> list[Step]:
        return _tried(method, cell) if self._metric(method) == "nll" else [Experiment(cell).score_of(method, "dev")]

    def _racing(self, steps: list[Step], leader: _Trial | None) -> list[Step]:
        """Each adapter is told the curve of the leader's adapter of the same annotator."""

        def told(step: Step, ahead: Step) -> Step:
            done = self._executor.store[ahead]
            points = (point for point in storage.read_records(done.path(CURVE_FILE)) if "dev_nll" in point)
            curve = tuple((point["step"] / max(done.record["steps"], 1), point["dev_nll"]) for point in points)
            return dataclasses.replace(step, leader=curve) if isinstance(step, Train) else step

        is_race = leader and not leader.error and isinstance(steps[0], Train)
        return list(map(told, steps, leader.steps)) if leader and is_race else steps

    def _error(self, steps: list[Step]) -> Exception | None:
        failed = self._executor.failed
        return next((failed[step.name] for step in with_needs(steps) if step.name in failed), None) if failed else None

    def _outcome(self, method: Trained, settings: Settings, steps: list[Step]) -> _Trial:
        if error := self._error(steps):
            if not isinstance(error, Diverged):
                raise error
            return _Trial(settings, steps, None, math.inf, error)
        metric, done = self._metric(method), [self._executor.store[step] for step in steps]
        if metric == "nll":
            parts = [(own.record["dev_nll"] or 0, own.record["dev_tokens"]) for own in done]
            values = [sum(nll * tokens for nll, tokens in parts) / total] if (total := sum(n for _, n in parts)) else []
        else:
            totals = storage.read_json(done[0].path(SCORES_FILE), "totals")["totals"]
            values = [row["value"] for row in totals if (row["annotator"], row["metric"]) == (EVERYONE, metric)]
        if not values:
            raise CapoError(f"tune.metric is {metric}, which {method.name} does not have on dev with these settings.")
        better = own.about["better"] if (own := registry.find("metric", metric)) else METRICS[metric].better
        loss = {"lower": values[0], "higher": -values[0], "zero": abs(values[0])}[better]
        return _Trial(settings, steps, values[0], loss, None)

    def _conclusion(self, method: Trained, trials: Mapping[Point, _Trial]) -> Record:
        """The winner's settings, and the rows of tuning.csv."""
        winner = trials[lattice.best({point: trial.loss for point, trial in trials.items()})]
        if winner.error:
            raise RunError(f"All {len(trials)} trials of {method.name} failed. The lowest: {winner.error}")
        edges = [
            key
            for key, value in winner.settings.items()
            if value in (min(own := [trial.settings[key] for trial in trials.values()]), max(own))
        ]
        note = f" {listed(edges)} is on the edge of what tune.max_trials allowed." if edges else ""
        log.info("Chose for %s, of %d trials: %s.%s", method.name, len(trials), _shown(winner.settings), note)
        rows = [
            {"method": method.name, "key": key, "setting": setting, "value": trial.value, "chosen": trial is winner}
            | {"trial": number, "state": _state(trial.error)}
            for number, trial in enumerate(trials.values())
            for key, setting in trial.settings.items()
        ]
        return {"settings": winner.settings, "trials": rows}


def likely_rounds(experiment: Experiment) -> Iterator[list[Step]]:
    """For a forecast: the trials of searches that widen once along each key, and end where they began."""
    cell, most = experiment.inputs, experiment.config.tune.max_trials
    for method, keys in tuned_keys(experiment).items():
        first = lattice.next_points({}, (0,) * len(keys), 0, most)
        wider = [tuple(2 * part for part in point) for point in first[1:]][: most - len(first)]
        for points in filter(None, (first, wider)):
            settings = ({key: _value(cell, key, own) for key, own in zip(keys, p, strict=True)} for p in points)
            yield with_needs(step for own in settings for step in _tried(method, cell.having({method.name: own})))


def is_tried(step: Step, cell: Inputs) -> bool:
    """Trials train the models of `tune.annotators`, and that of everyone."""
    return not (names := cell.config.tune.annotators) or step.owner in (*names, EVERYONE)


def _tried(method: Trained, cell: Inputs) -> list[Step]:
    if not (steps := [step for step in method.steps(cell) if is_tried(step, cell)]):
        raise CapoError(f"{method.name} has a model for none of tune.annotators.")
    return list(steps)


def _start(cell: Inputs, key: str) -> float:
    return cell.config[key] or cell.config.capo.learning_rate  # Only the control's rate can be 0.


def _value(cell: Inputs, key: str, half_steps: int) -> float:
    value = _start(cell, key) * tunable()[key] ** (half_steps / 2)
    return float(f"{value:.3g}") if half_steps else value


def _shown(settings: Settings) -> str:
    return ", ".join(f"{key}={value:g}" for key, value in settings.items())


def _state(error: Exception | None) -> str:
    return "stopped" if isinstance(error, Hopeless) else "diverged" if error else "finished"
