"""One cell's graph: the steps of its methods, and those that score them."""

import collections
import dataclasses
import functools
import textwrap
from collections.abc import Iterator, Sequence

from ml_collections import ConfigDict

from capo_jax.console import listed
from capo_jax.errors import CapoError
from capo_jax.evaluation.item_scores import HUMAN
from capo_jax.evaluation.metrics import style
from capo_jax.methods.backbone import Backbone, Model, execution_of
from capo_jax.methods.decoder.decoding import Decoding, at_temperature, without_text
from capo_jax.methods.decoder.trained import POOLED
from capo_jax.methods.inputs import Inputs
from capo_jax.methods.method import Method
from capo_jax.methods.scoring import Fitting, LabelItems, Predict, Score, ScoreAnswers, ScoreFloors, ScorePoint
from capo_jax.methods.table import METHODS
from capo_jax.settings import registry, validation
from capo_jax.steps.executor import Graph
from capo_jax.steps.step import Step, with_needs
from capo_jax.training import meshes
from capo_jax.training.execution import Execution
from capo_jax.workdir.cells import Cell


def validate(config: ConfigDict) -> None:
    validation.validate(config, METHODS)
    if config.eval.curves and not config.eval.temperatures:
        raise CapoError("eval.curves is set, so eval.temperatures must give the points of the curves.")
    tempering = [name for name in config.methods if METHODS[name].tempers]
    if others := [name for name in config.eval.curves if name not in tempering]:
        possible = ", ".join(tempering) or "none"
        raise CapoError(f"eval.curves names {listed(others)}. Of the run's methods, these can have one: {possible}.")


@dataclasses.dataclass(frozen=True)
class Experiment:
    """`choices` are the steps that chose the inputs' tuned settings."""

    inputs: Inputs
    choices: tuple[Step, ...] = ()

    @property
    def config(self) -> ConfigDict:
        return self.inputs.config

    @functools.cached_property
    def execution(self) -> Execution:
        return execution_of(self.config)

    @functools.cached_property
    def methods(self) -> list[Method]:
        return [METHODS[name] for name in self.config.methods]

    @property
    def needs(self) -> set[str]:
        return {model for method in self.methods for model in method.needs}

    @functools.cached_property
    def subject(self) -> Backbone:
        """The model that the cell's results are named for: the encoder, if no method needs a decoder."""
        cell, needs = self.inputs, self.needs
        is_encoder = "decoder" not in needs and ("encoder" in needs or cell.model.source.is_encoder)
        return Backbone(cell.encoder if is_encoder else cell.model, self.execution)

    @property
    def text_encoder(self) -> Model | None:
        """Of the embedding metrics."""
        is_used = self.config.eval.encoder and any(method.answers for method in self.methods)
        return self.inputs.library.encoder(self.config.eval.encoder) if is_used else None

    def check(self) -> None:
        """Finds what the data makes impossible before any weights load, and not after hours of SFT."""
        cell, corpus = self.inputs, self.inputs.corpus
        _ = cell.annotators, cell.contrast_policy, meshes.make_mesh(**self.config.mesh)
        for method in self.methods:
            method.check(cell)
        for split in self.config.eval.splits:
            if not self.label_items(split).evaluator(split).scored:
                raise CapoError(
                    f"{corpus.name} has no {split} item by the annotators to train. "
                    "Change eval.splits, or split all items anew with data.folds=10."
                )
        items = (item for own in corpus.splits.values() for item in own)
        if cell.swaps and not cell.origin and not any(cell.swaps.twin(item.inputs) for item in items):
            raise CapoError(f"No item of {corpus.name} has a term of {self.config.fairness.swaps}.")

    @property
    def example(self) -> str:
        return f"One prompt and response:\n{textwrap.indent(self.inputs.corpus.example(), '    ')}"

    def warnings(self) -> Iterator[str]:
        yield from (*self.inputs.corpus.notes.get("warnings", []), *self.style_notes)
        for lack, (methods, names) in self.skipped.items():
            count = f"{len(names):,} of {len(self.inputs.annotators):,} annotators"
            yield f"{count} have {lack}, and are skipped by {', '.join(methods)}: {listed(names)}."

    @functools.cached_property
    def skipped(self) -> dict[str, tuple[list[str], list[str]]]:
        """By what they lack: the methods that skip some targets, and those targets."""
        found: dict[str, tuple[list[str], list[str]]] = {}
        for method in self.methods:
            for lack, names in method.skipped(self.inputs).items():
                methods, known = found.get(lack, ([], []))
                found[lack] = [*methods, method.name], sorted({*known, *names})
        return found

    @functools.cached_property
    def style_notes(self) -> list[str]:
        train = self.inputs.whole_corpus.splits["train"]
        return style.notes(style.features_of(a.explanation for i in train for a in i.annotations if a.explanation))

    @functools.cached_property
    def own_steps(self) -> list[Step]:
        """Those of its methods, up to their predictions."""
        cell, splits = self.inputs, self.config.eval.splits
        training = [step for method in self.methods for step in method.training(cell)]
        return with_needs(
            [*training, *(s for m in self.methods for split in splits for s in m.predictions(cell, split))]
        )

    @functools.cached_property
    def scores(self) -> list[Score]:
        """In the order of the tables' rows."""
        return [step for split in self.config.eval.splits for step in self._scores(split)]

    @functools.cached_property
    def steps(self) -> list[Step]:
        """Each after those that it needs, and scoring last."""
        scored = (step for score in self.scores for step in score.needs)
        return with_needs([*self.choices, *self.own_steps, *scored, *self.scores])

    @functools.cached_property
    def served(self) -> tuple[str, ...]:
        """The targets whom some method serves."""
        names = {name for method in self.methods for name in method.targets(self.inputs)}
        return tuple(name for name in self.inputs.annotators if name in names)

    def label_items(self, split: str) -> LabelItems:
        """Annotators whom training never saw are scored only if every method of the run can answer for them."""
        cell = self.inputs
        targets = self.served if any(method.answers for method in self.methods) else self.config.data.annotators
        return LabelItems(cell.corpus.task, cell.held_out(split), tuple(targets))

    def score_of(self, method: Method, split: str) -> ScoreAnswers:
        cell = self.inputs
        own, figures = tuple(method.predictions(cell, split)), tuple(method.figures(cell))
        pooled = self._pooled(split) if isinstance(method, Decoding) and method is not POOLED else ()
        return ScoreAnswers("score", "", method.name, split, *self._judging(split), own, figures=figures, pooled=pooled)

    def _pooled(self, split: str) -> tuple[Predict, ...]:
        """The pooled model's likelihoods, if the cell trains that model."""
        cell = self.inputs
        if POOLED in self.methods:
            return tuple(POOLED.predictions(cell, split))
        if not any(step.title == POOLED.name for step in self.own_steps):
            return ()
        return tuple(without_text(POOLED.prediction(cell, n, split)) for n in self.served if cell.held_out(split, n))

    def _judging(self, split: str) -> tuple[Fitting, tuple, frozenset[str]]:
        absent = frozenset(name for _, names in self.skipped.values() for name in names)
        metrics = tuple(
            filter(None, (registry.bound("metric", name, self.config) for name in self.config.eval.metrics))
        )
        read = {name: own for name, own in self.inputs.judged_splits.items() if name != "test" or split == "test"}
        return Fitting(self.inputs.corpus.task, read, self.text_encoder), metrics, absent

    def _scores(self, split: str) -> Iterator[Score]:
        cell, options = self.inputs, self.config.eval
        if answers := {method: own for method in self.methods if (own := tuple(method.predictions(cell, split)))}:
            judged, human = (split, *self._judging(split)), {name: cell.held_out(split, name) for name in self.served}
            if options.samples or not all(isinstance(method, Decoding) for method in answers):  # There is text.
                yield ScoreAnswers("score", "", HUMAN, *judged, human=human)
            yield from (self.score_of(method, split) for method in answers)
            for method, own in answers.items():
                has_curve = options.temperatures and method.tempers and method.name in (options.curves or [method.name])
                for temperature in sorted({1.0, *options.temperatures}) if has_curve else ():
                    tempered = tuple(at_temperature(step, temperature) for step in own)
                    yield ScorePoint("score", "", method.name, *judged, tempered, temperature=temperature)
        yield ScoreFloors("score", "", HUMAN, split, scored := self.label_items(split))
        yield from filter(None, (method.label_score(cell, split, scored) for method in self.methods))


def by_model(cells: Sequence[Cell]) -> list[list[Cell]]:
    """Only cells of one model can share a group, so the next model is not even fetched until this one is under way."""
    found = collections.defaultdict(list)
    for cell in cells:
        found[cell.settings["model.name"], cell.settings["model.revision"]].append(cell)
    return list(found.values())


def graph_of(experiments: Sequence[Experiment]) -> Graph:
    graph: dict = {}
    for experiment in experiments:
        graph |= {step: experiment.execution for step in experiment.steps if step not in graph}
    return graph
