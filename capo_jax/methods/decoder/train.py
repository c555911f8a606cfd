"""The step that trains a language model: SFT, CAPO, and all that differs from them only in its fields."""

import dataclasses
import functools
from collections.abc import Hashable, Iterator, Sequence

from capo_jax.console import log
from capo_jax.data import packing
from capo_jax.data.packing import Rows
from capo_jax.errors import CapoError
from capo_jax.evaluation.item_scores import EVERYONE
from capo_jax.methods import adapter_runs
from capo_jax.methods.adapter_runs import Optimizer
from capo_jax.methods.backbone import LanguageModel
from capo_jax.methods.decoder.examples import CUTS, Examples
from capo_jax.methods.decoder.reference import Reference
from capo_jax.methods.decoder.speakers import Adapter
from capo_jax.models.adapters import Policy
from capo_jax.models.axes import Tree
from capo_jax.steps.step import Step
from capo_jax.steps.store import Attempt, Context
from capo_jax.storage import Record
from capo_jax.training.inference import Runner
from capo_jax.training.loop import AdapterRun
from capo_jax.training.step import Loss, Recipe

_WATCHED = 512  # The most dev examples for a curve. All of them at every turn would grow with the data's square.
_WORTH_TRIMMING = 2e11  # Token slots x parameters.


class Train(Step):
    """
    Attributes:
        reference: With one, it sees the contrasts of its examples too.
        best_of_every: It ends with the lowest dev NLL of those measured every so many steps. With 0, with its last.
    """

    start: Adapter
    examples: Examples
    objective: Loss
    optimizer: Optimizer
    dev: Examples
    reference: Reference | None = None
    best_of_every: int = 0

    @property
    def model(self) -> LanguageModel:
        return self.examples.model

    @property
    def embeddings(self) -> int:
        return self.start.embeddings

    def policy(self, context: Context) -> Policy:
        return dataclasses.replace(self.model.on(context).policy, annotators=self.embeddings)

    def weights(self, context: Context) -> Tree:
        """A whole model is read each time, since the step that starts from it overwrites it."""
        place = context.store[self].checkpoint, self.policy(context), self.model.on(context).mesh
        read = functools.partial(adapter_runs.read_weights, *place)
        return context.once((self, "weights"), read) if self.model.model.rank else read()

    def runner(self, context: Context) -> Runner:
        return self.model.on(context).runner(self.weights(context))

    @functools.cached_property
    def group(self) -> Hashable:
        """A model of everyone has many times the steps of the others, so they do not wait for it."""
        shape = self.embeddings, self.examples.row_length, self.optimizer.compiled, bool(self.reference)
        return self.model, self.objective.split()[0], shape, self.owner == EVERYONE

    def group_size(self, context: Context) -> int:
        return self.model.on(context).adapters_at_once(self.optimizer.rows)

    def recipe(self, context: Context, adapters: int) -> Recipe:
        recipe = self.model.on(context).recipe(self.objective, adapters, *self.optimizer.compiled)
        return dataclasses.replace(recipe, policy=self.policy(context))

    def rows(self, context: Context, with_reference: bool = True) -> list[Rows]:
        reference = self.reference if with_reference else None

        def make() -> list[Rows]:
            return self.examples.rows(context, bool(self.reference), reference.read(context) if reference else None)

        return context.once((self.examples, reference, bool(self.reference)), make)

    def counts(self, context: Context) -> dict[str, int]:
        counts = self.examples.checked(context)[1]
        if self.reference or not self.examples.contrasts:
            return counts
        return dataclasses.replace(self.examples, contrasts=None).checked(context)[1]  # It never sees its contrasts.

    def cost(self, context: Context) -> Record:
        stream = self.optimizer.stream(self.rows(context, with_reference=False))
        return adapter_runs.cost(self.model.on(context).policy, stream)

    @classmethod
    def run(cls, attempts: Sequence[Attempt["Train"]], context: Context) -> Iterator[Record | CapoError]:
        steps = [attempt.step for attempt in attempts]
        backbone, is_light = steps[0].model.on(context), len(steps) > adapter_runs.LARGE_GROUP
        _warn_of_cuts(steps, context)
        rows = trimmed_rows(steps, context)
        runs = [each.step._run(each, own, context, is_light) for each, own in zip(attempts, rows, strict=True)]
        records = [
            {"counts": step.counts(context)} | adapter_runs.cost(backbone.policy, run.stream)
            for step, run in zip(steps, runs, strict=True)
        ]
        trainer = backbone.trainer(steps[0].recipe(context, len(steps)), backbone.frozen)
        return adapter_runs.train(trainer, attempts, runs, records)

    def _run(self, attempt: Attempt, rows: list[Rows], context: Context, is_light: bool) -> AdapterRun:
        backbone, dev = self.model.on(context), self.dev.groups(context)
        dev = dev if self.best_of_every else dev[:: -(-len(dev) // _WATCHED) or 1]
        return self.optimizer.run(
            attempt,
            rows,
            initial=lambda: self.start.weights(context),
            dev_nll=lambda weights: adapter_runs.mean_nll(backbone.runner(weights, interruptible=False), dev),
            eval_every=self.best_of_every or context.execution.eval_every,
            numbers=self.objective.split()[1],
            keeps_best=bool(self.best_of_every),
            is_light=is_light,
        )


def trimmed_rows(steps: Sequence[Train], context: Context, with_reference: bool = True) -> list[list[Rows]]:
    """The rows of each, without the padding that all have, if that is worth a compile. A control's have much."""
    rows, first = [step.rows(context, with_reference) for step in steps], steps[0]
    length = -(-max(int(packing.used_slots(row)) for own in rows for row in own) // 64) * 64
    visits = sum(len(own) * step.optimizer.epochs for step, own in zip(steps, rows, strict=True))
    spared = (first.examples.row_length - length) * visits
    if spared * first.model.on(context).parameters["non_embedding"] < _WORTH_TRIMMING:
        return rows
    return [[packing.shorten(row, length) for row in own] for own in rows]


def _warn_of_cuts(steps: Sequence[Train], context: Context) -> None:
    for title in dict.fromkeys(step.title for step in steps):
        counts = {step.owner: step.counts(context) for step in steps if step.title == title}.values()
        for name, text in CUTS.items():
            if total := sum(own.get(name, 0) for own in counts):
                log.warning("%s: %d %s.", title, total, text)
