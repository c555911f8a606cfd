"""The classifiers that label methods read, trained on the usual loop. Methods may share one."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from capo_jax import seeds
from capo_jax.errors import CapoError
from capo_jax.evaluation.item_scores import EVERYONE
from capo_jax.evaluation.metrics import soft_labels
from capo_jax.methods import adapter_runs
from capo_jax.methods.adapter_runs import Optimizer
from capo_jax.methods.backbone import Backbone
from capo_jax.methods.inputs import Inputs
from capo_jax.models import axes
from capo_jax.models.axes import Tree
from capo_jax.models.transformer import count_parameters
from capo_jax.rivals import blocks, losses
from capo_jax.rivals.blocks import Block
from capo_jax.rivals.classifier import Classifier, Head, LabelObjective, Reading, SoftLabelLoss
from capo_jax.rivals.encoding import Encoded
from capo_jax.rivals.passport import Passport
from capo_jax.steps.step import Step
from capo_jax.steps.store import Attempt, Context, Store
from capo_jax.storage import Record
from capo_jax.training.loop import AdapterRun
from capo_jax.training.step import Recipe


class Classify(Step):
    """Learns the items' soft labels. A subclass overrides some of the methods before `group`.

    Attributes:
        encoder_pace: The encoder's learning rate, as a share of the head's.
    """

    train: Encoded
    dev: Encoded
    optimizer: Optimizer
    hidden: int
    batch: int
    encoder_pace: float
    loss: Callable[[jax.Array, jax.Array], jax.Array] = losses.soft_ce

    @classmethod
    def of(cls, cell: Inputs, title: str, member: str = EVERYONE, **fields: Any) -> Self:
        config, own = cell.config, cell.config.classifier
        optimizer = Optimizer.of(config, own.learning_rate, own.epochs, seeds.derive(config.seed, "classifier", member))
        optimizer = dataclasses.replace(optimizer, rows=1, weight_decay=own.weight_decay)
        data, pace = (
            (Encoded.of(cell, "train"), Encoded.of(cell, "dev")),
            config.encoder.learning_rate / own.learning_rate,
        )
        return cls(title, member, *data, optimizer, own.hidden, own.batch, pace, **fields)

    def table(self, context: Context) -> Block:
        return self.train.table(context).anonymous()

    def head(self, context: Context) -> Head:
        return Head(self.hidden, len(self.train.reader.task.labels), 0)

    def objective(self, context: Context) -> Callable[[jax.Array, Block], jax.Array]:
        return SoftLabelLoss(self.loss)

    def first_logits(self, context: Context, mean_C: np.ndarray) -> jax.Array:
        """It starts by predicting the mean of its targets."""
        return jnp.log(mean_C)

    def activate(self, context: Context, logits_NSO: jax.Array) -> jax.Array:
        return jax.nn.softmax(logits_NSO)

    @functools.cached_property
    def group(self) -> Hashable:
        return self.title, self.train, self.optimizer.compiled, self.hidden, self.batch, self.encoder_pace

    def group_size(self, context: Context) -> int:
        return 1 if self.train.reader.fine_tunes else context.execution.adapters or 64

    def cost(self, context: Context) -> None:
        return None

    def encoder(self, context: Context) -> Backbone:
        return self.train.reader.encoder.on(context)

    def classifier(self, context: Context) -> Classifier:
        head, traits = self.head(context), self.train.panel.trait_count
        if not self.train.reader.fine_tunes:
            return Classifier(head, self.train.table(context).inputs.shape[1], traits)
        bert = self.encoder(context).policy.model
        return Classifier(head, bert.arch.width, traits, bert, self.encoder_pace)

    def weights(self, context: Context) -> Tree:
        place = context.store[self].checkpoint, self.classifier(context), self.encoder(context).mesh
        return adapter_runs.read_weights(*place)

    def read(self, context: Context, weights: Tree, items: Encoded) -> Reading:
        return self.classifier(context).read(weights, items.table(context), self.batch, self.encoder(context).mesh)

    def probabilities(self, context: Context, weights: Tree, items: Encoded) -> np.ndarray:
        """[items, slots, labels]. A model that is blind to annotators gives each slot the same."""
        found = self.activate(context, jnp.asarray(self.read(context, weights, items).logits_NSO))
        return np.broadcast_to(np.asarray(found), items.table(context).given.shape)

    @classmethod
    def run(cls, attempts: Sequence[Attempt["Classify"]], context: Context) -> Iterator[Record | CapoError]:
        first, runs = attempts[0].step, [attempt.step._run(attempt, context, len(attempts)) for attempt in attempts]
        classifier, encoder, fixed = first.classifier(context), first.encoder(context), first.optimizer.compiled
        recipe = Recipe(classifier, LabelObjective(first.objective(context)), fixed[0], 1, *fixed[1:])
        head, body, records = count_parameters(classifier.declare()["head"]), encoder.parameters["non_embedding"], []
        for stream in (run.stream for run in runs):
            items = round(sum(int(block.is_target.sum()) for block in stream.rows) * stream.epochs)
            tokens = round(sum(int(block.lengths.sum()) for block in stream.rows) * stream.epochs)
            own = {"steps": stream.steps, "tokens": tokens, "flops": 6 * (head * items + body * tokens)}
            records.append(own | {"trainable": count_parameters(classifier.declare())})
        return adapter_runs.train(encoder.trainer(recipe, {}), attempts, runs, records)

    def _run(self, attempt: Attempt, context: Context, together: int) -> AdapterRun:
        classifier, encoder, table = self.classifier(context), self.encoder(context), self.table(context)
        shuffled = table.take(np.random.default_rng(self.optimizer.seed).permutation(len(table.inputs)))

        def initial() -> Tree:
            logits_O = self.first_logits(context, np.clip(table.shares.mean(axis=0), 1e-3, 1 - 1e-3))
            weights = {"head": classifier.initial_head(self.optimizer.seed, logits_O)}
            weights |= {"encoder": encoder.load(np.float32)} if classifier.encoder else {}
            return axes.as_adapter(weights, classifier.declare(), encoder.mesh)

        def dev_cross_entropy(weights: Tree) -> float:
            dev = self.dev.table(context)
            found_NSC = self.probabilities(context, weights, self.dev) * dev.given.any(axis=-1, keepdims=True)
            pair = (shares / shares.sum(axis=-1, keepdims=True) for shares in (found_NSC.sum(axis=1), dev.shares))
            return float(soft_labels.cross_entropy(*pair).mean())

        rows, every = classifier.cut(shuffled, self.batch), context.execution.eval_every
        is_light = together > adapter_runs.LARGE_GROUP
        return self.optimizer.run(attempt, rows, initial, dev_cross_entropy, every, is_light=is_light)


class ClassifySigmoid(Classify):
    """Has a sigmoid for each label, and can weigh votes by their intensity."""

    by_intensity: bool = False

    def table(self, context: Context) -> Block:
        table, task = super().table(context), self.train.reader.task
        return table._replace(shares=blocks.intensity_shares(task, self.train.items)) if self.by_intensity else table

    def first_logits(self, context: Context, mean_C: np.ndarray) -> jax.Array:
        return jnp.log(mean_C / (1 - mean_C))

    def activate(self, context: Context, logits_NSO: jax.Array) -> jax.Array:
        return jax.nn.sigmoid(logits_NSO)


class ClassifyDraw(Classify):
    """Learns one annotation of each item, which `draw` chooses."""

    draw: int = 0

    def table(self, context: Context) -> Block:
        ids = [item.id for item in self.train.items]
        return blocks.one_random_annotation(self.train.table(context), ids, self.draw).anonymous()


class ClassifyAnnotator(Classify):
    """Learns its owner's labels alone."""

    def table(self, context: Context) -> Block:
        return blocks.one_annotator(self.train.table(context), self.train.panel.indices[self.owner]).anonymous()


class ClassifyPassport(Classify):
    """Learns each annotator's labels. `options` are those of `Passport`."""

    options: Mapping[str, float] = dataclasses.field(default_factory=dict)
    blind: bool = False

    @functools.cached_property
    def group(self) -> Hashable:
        return super().group, tuple(self.options.items())

    def table(self, context: Context) -> Block:
        return self.train.table(context)

    def head(self, context: Context) -> Head:
        return Head(self.hidden, self.objective(context).outputs, 0 if self.blind else len(self.train.panel.names))

    def objective(self, context: Context) -> Passport:
        task = self.train.reader.task
        return context.once((self, Passport), lambda: Passport.of(task, self.train.table(context), **self.options))

    def first_logits(self, context: Context, mean_C: np.ndarray) -> jax.Array:
        return jnp.zeros(self.objective(context).outputs)

    def activate(self, context: Context, logits_NSO: jax.Array) -> jax.Array:
        return self.objective(context).probabilities(logits_NSO)


LabelModel = Callable[[Inputs], Sequence[Classify]]  # Gives its members.


def soft(title: str, loss: Callable[[jax.Array, jax.Array], jax.Array]) -> LabelModel:
    return lambda cell: [Classify.of(cell, title, loss=loss)]


def soft_bce(cell: Inputs) -> list[Classify]:
    by_intensity = cell.config.soft_bce.shares == "intensity"
    if by_intensity and not any(a.intensity for item in cell.splits["train"] for a in item.annotations):
        raise CapoError(f"soft_bce.shares is intensity, but {cell.corpus.name} has none. Set data.intensity_column.")
    return [ClassifySigmoid.of(cell, "soft_bce", loss=losses.soft_bce, by_intensity=by_intensity)]


def random(cell: Inputs) -> list[Classify]:
    members = [f"draw {number}" for number in range(1, cell.config.edo.members + 1)]
    return [ClassifyDraw.of(cell, "random", name, draw=seeds.derive(cell.config.seed, name)) for name in members]


def per_annotator(cell: Inputs) -> list[Classify]:
    labelled = cell.corpus.items_labelled
    members = sorted(sorted(labelled, key=lambda name: -labelled[name])[: cell.config.edo.members])
    return [ClassifyAnnotator.of(cell, "per_annotator", name) for name in members]


def passport(cell: Inputs, blind: bool = False) -> list[ClassifyPassport]:
    return [ClassifyPassport.of(cell, "passport" + "_blind" * blind, options=dict(cell.config.passport), blind=blind)]


def flops(members: Sequence[Classify], store: Store) -> int:
    return sum(store[step].record["flops"] for step in (*members[0].train.features, *members))
