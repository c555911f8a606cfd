"""The step that trains a language model: SFT, CAPO, and all that differs from them only in its fields."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from capo_jax.console import warn_once
from capo_jax.data import packing
from capo_jax.data.packing import ResponseGroup, Rows
from capo_jax.errors import CapoError, Diverged
from capo_jax.evaluation.item_scores import EVERYONE
from capo_jax.methods import adapter_runs
from capo_jax.methods.adapter_runs import Optimizer
from capo_jax.methods.backbone import LanguageModel
from capo_jax.methods.decoder import limits
from capo_jax.methods.decoder.examples import CUTS, Examples
from capo_jax.methods.decoder.reference import Reference
from capo_jax.methods.decoder.speakers import Adapter
from capo_jax.models.adapters import Policy
from capo_jax.models.axes import Tree
from capo_jax.steps.step import Step, title_of
from capo_jax.steps.store import Attempt, Context
from capo_jax.storage import Record
from capo_jax.training import costs, meshes
from capo_jax.training.checkpoints import Checkpoints
from capo_jax.training.inference import Runner
from capo_jax.training.loop import AdapterRun
from capo_jax.training.step import Loss, Recipe

_WATCHED = 512  # The most dev examples for a curve. All of them at every turn would grow with the data's square.
_MEASURES = 2, 20  # The fewest and the most times that a run's dev NLL is measured.
_PROBED = 32  # Training examples on which a model is checked for collapse.
_BEHIND = 0.25  # Nats a token, by which a candidate must trail the leader to be given up.
_WORTH_TRIMMING = 2e11  # Token slots x parameters.


class Train(Step):
    """
    Attributes:
        prefers: It sees the contrasts of its examples too.
        keeps_equal: And among them, those that equal their target.
        best_of_every: It ends with the lowest dev NLL of those measured every so many steps. With 0, with its last.
        patience: If not 0, it is measured after each epoch, and ends when so many have not improved on the best. Its
            start counts among them.
        control: Its dev NLL ends at most `max_cost` above this one's.
        leader: In a search, the dev NLL of the best candidate so far, at each share of its steps. It can stop this
            one, and cannot change its result.
    """

    start: Adapter
    examples: Examples
    objective: Loss
    optimizer: Optimizer
    dev: Examples
    prefers: bool = False
    keeps_equal: bool = False
    reference: Reference | None = None
    best_of_every: int = 0
    patience: int = 0
    control: "Train | None" = None
    max_cost: float = 0.0
    leader: tuple[tuple[float, float], ...] = dataclasses.field(default=(), compare=False)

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
        shape = self.embeddings, self.examples.row_length, self.optimizer.compiled, self.prefers
        return self.model, self.objective.split()[0], shape, self.owner == EVERYONE

    def group_size(self, context: Context) -> int:
        return self.model.on(context).adapters_at_once(self.optimizer.rows)

    def recipe(self, context: Context, adapters: int) -> Recipe:
        recipe = self.model.on(context).recipe(self.objective, adapters, *self.optimizer.compiled)
        return dataclasses.replace(recipe, policy=dataclasses.replace(recipe.policy, annotators=self.embeddings))

    def rows(self, context: Context) -> list[Rows]:
        reference = None if context.is_dry else self.reference

        def make() -> list[Rows]:
            logprobs = reference.read(context) if reference else None
            return self.examples.rows(context, self.prefers, logprobs, self.keeps_equal)

        layout = self.prefers, self.keeps_equal, context.execution.contrast_slots
        return context.once((self.examples.text_digest, reference, *layout), make, is_of_text=True)

    def counts(self, context: Context) -> dict[str, int]:
        counts = self.examples.checked(context)[1]
        if self.prefers or not self.examples.contrasts:
            return counts
        return dataclasses.replace(self.examples, contrasts=None, samples=None).checked(context)[1]

    def cost(self, context: Context) -> Record:
        stream, policy = self.optimizer.stream(self.rows(context)), self.model.on(context).policy
        key = "work", id(stream.rows), stream.epochs % 1 and stream.seed, stream.epochs  # Whole epochs see every row.
        work = context.once(key, lambda: costs.measure(stream.visited()), is_of_text=True)
        return context.once((key, stream.steps, policy), lambda: adapter_runs.cost(policy, stream, work))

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
        for attempt, run, own in zip(attempts, runs, adapter_runs.train(trainer, attempts, runs, records), strict=True):
            yield own if isinstance(own, CapoError) else attempt.step._concluded(attempt, run, own, context)

    def watched(self, context: Context) -> list[ResponseGroup]:
        return _spread(self.dev.groups(context), _WATCHED)

    def _nll(self, weights: Tree, groups: Sequence[ResponseGroup], context: Context) -> Any:
        return adapter_runs.mean_nll(self.model.on(context).runner(weights, interruptible=False), groups)

    def measured_every(self, rows: Sequence[Rows], context: Context) -> int:
        """The steps between two measurements of dev NLL."""
        if self.patience:
            return math.ceil(len(rows) / self.optimizer.rows)
        often, seldom = (math.ceil(self.optimizer.stream(rows).steps / count) or 1 for count in _MEASURES[::-1])
        return min(max(self.best_of_every or context.execution.eval_every, often), seldom)

    def _run(self, attempt: Attempt, rows: list[Rows], context: Context, is_light: bool) -> AdapterRun:
        dev, every = self.watched(context), self.measured_every(rows, context)
        run = self.optimizer.run(
            attempt,
            rows,
            initial=lambda: self.start.weights(context),
            dev_nll=lambda weights: self._nll(weights, dev, context),
            eval_every=every,
            numbers=self.objective.split()[1],
            keeps_best=bool(self.best_of_every or self.patience),
            is_light=is_light,
        )
        return dataclasses.replace(run, patience=self.patience * every, is_hopeless=self._is_hopeless)

    def _is_hopeless(self, share: float, nll: float) -> bool:
        if not self.leader or share < 1 / 3:
            return False
        shares, nlls = zip(*self.leader, strict=True)
        return bool(nll > _BEHIND + np.interp(share, shares, nlls))

    def _concluded(self, attempt: Attempt, run: AdapterRun, record: Record, context: Context) -> Record | Diverged:
        """Holds the weights that are kept to their limits, and adds their dev NLL."""
        place = attempt.home / record["checkpoint"], self.policy(context), self.model.on(context).mesh
        weights, watched = functools.cache(lambda: adapter_runs.read_weights(*place)), self.watched(context)
        nll = run.measured.get(run.stream.steps if run.best_step is None else run.best_step)
        if error := self._collapse(weights, nll, run, context):
            return error
        if self.control and (dev := self.dev.groups(context)):
            of_dev = functools.partial(self._nll, groups=dev, context=context)
            capped = limits.capped(weights(), self.control.weights(context), of_dev, self.max_cost)
            nll = self._nll(capped or weights(), watched, context)
            if capped:
                saves, backbone = Checkpoints(attempt.folder, attempt.earlier), self.model.on(context)
                saves.save_final(run.stream.steps, backbone.trainer(self.recipe(context, 1), {}).start([capped]))
                record |= adapter_runs.kept(saves)
        return record | {"dev_nll": nll, "dev_tokens": adapter_runs.scored_tokens(watched)}

    def _collapse(
        self, weights: Callable[[], Tree], dev_nll: float | None, run: AdapterRun, context: Context
    ) -> Diverged | None:
        uniform = math.log(self.policy(context).model.arch.vocab_size)
        collapse = limits.Collapse(uniform, self.optimizer.learning_rate * run.stream.steps)
        curve = [point["nll"] for point in run.curve.points if "nll" in point]
        if not curve or run.best_step == 0 or not collapse.is_possible(curve[0], dev_nll or curve[-1]):
            return None
        targets = dataclasses.replace(self.examples, contrasts=None, swaps=None, samples=None)
        groups = _spread(targets.groups(context), _PROBED)
        before, after = (self._nll(each(), groups, context) for each in (lambda: self.start.weights(context), weights))
        if not collapse.has_happened(before, after):
            return None
        return Diverged(
            f"{title_of([self])} has collapsed: its NLL on its own training text went from {before:.2f} to "
            f"{after:.2f}, where a uniform guess has {uniform:.2f}. Try a lower learning rate."
        )


def _spread(groups: list[ResponseGroup], most: int) -> list[ResponseGroup]:
    return groups[:: -(-len(groups) // most) or 1]


def trimmed_length(steps: Sequence[Train], context: Context) -> int:
    """Without the padding that all their rows have, as a control's do. On a CPU that must be worth a compile."""
    rows, first = [step.rows(context) for step in steps], steps[0]
    longest = max(context.once(id(own), functools.partial(_longest, own)) for own in rows)
    length = min(-(-longest // 32) * 32, first.examples.row_length)
    visits = sum(len(own) * step.optimizer.epochs for step, own in zip(steps, rows, strict=True))
    spared = (first.examples.row_length - length) * visits * first.model.on(context).parameters["non_embedding"]
    is_cpu = meshes.is_cpu(first.model.on(context).mesh)
    return first.examples.row_length if is_cpu and spared < _WORTH_TRIMMING else length


def _longest(rows: Sequence[Rows]) -> int:
    return max(int(packing.used_slots(row)) for row in rows)


def trimmed_rows(steps: Sequence[Train], context: Context) -> list[list[Rows]]:
    length = trimmed_length(steps, context)
    return [[packing.shorten(row, length) for row in step.rows(context)] for step in steps]


def _warn_of_cuts(steps: Sequence[Train], context: Context) -> None:
    for name, text in CUTS.items():
        if any(step.counts(context).get(name) for step in steps):
            warn_once(f"Some {text}. The report counts them.")
