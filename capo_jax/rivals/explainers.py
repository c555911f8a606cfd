"""The explainers: one decoder for all annotators, trained after the classifier whose labels it gets."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from capo_jax import seeds
from capo_jax.data.corpus import NEW, Annotation, Item, annotators_of
from capo_jax.data.encoding import Ids
from capo_jax.data.packing import ResponseGroup
from capo_jax.errors import CapoError
from capo_jax.evaluation.evaluator import LabelPredictions
from capo_jax.evaluation.item_scores import EVERYONE
from capo_jax.evaluation.metrics.soft_labels import LabelPrediction
from capo_jax.evaluation.predictions import Likelihood, Output, Prediction
from capo_jax.methods import adapter_runs
from capo_jax.methods.adapter_runs import Optimizer
from capo_jax.methods.backbone import Backbone, LanguageModel
from capo_jax.methods.decoder.decoding import Decoding, Sampling
from capo_jax.methods.inputs import Inputs, Items, once_a_cell
from capo_jax.methods.scoring import Predict
from capo_jax.models import axes
from capo_jax.models.adapters import Policy
from capo_jax.models.axes import Tree
from capo_jax.models.transformer import check_bounds, count_parameters
from capo_jax.rivals import bridge, label_models
from capo_jax.rivals.bridge import BridgedPolicy, JointObjective
from capo_jax.rivals.encoding import Encoded, check_encoding
from capo_jax.rivals.label_models import ClassifyPassport
from capo_jax.rivals.labellers import personal_labels, rival_record
from capo_jax.steps.step import Step
from capo_jax.steps.store import Attempt, Context, Store
from capo_jax.storage import Record
from capo_jax.training import meshes
from capo_jax.training.inference import Runner
from capo_jax.training.objectives import Objective


class TrainExplainer(Step):
    """With a `passport`, its cue is that classifier's bridge, and else the annotator's name."""

    model: LanguageModel
    train: Items
    dev: Items
    optimizer: Optimizer
    seed: int
    row_length: int
    passport: ClassifyPassport | None = None
    joint: bool = False

    def cost(self, context: Context) -> None:
        return None

    @classmethod
    def run(cls, attempts: Sequence[Attempt["TrainExplainer"]], context: Context) -> Iterator[Record | CapoError]:
        (attempt,), self = attempts, attempts[0].step
        backbone, policy = self.model.on(context), self.policy(context)
        train, dev = (Cues(self, context, getattr(self.passport, split, None)) for split in ("train", "dev"))
        rows = bridge.training_rows(map(train.group, self.train), self.row_length)
        longest = max(int(row.positions.max()) + 1 for row in rows)
        check_bounds(policy.model.arch, np.array([row.tokens for row in rows]), longest)

        def dev_nll(adapter: Tree) -> float | None:
            return adapter_runs.mean_nll(dev.runner(adapter, interruptible=False), list(map(dev.group, self.dev)))

        objective = JointObjective(passport=self.passport.objective(context)) if self.passport and self.joint else None
        recipe = backbone.recipe(objective or Objective(), 1, *self.optimizer.compiled)
        run = self.optimizer.run(attempt, rows, lambda: self._initial(context), dev_nll, context.execution.eval_every)
        record = adapter_runs.cost(backbone.policy, run.stream) | {"trainable": count_parameters(policy.declare())}
        trainer = backbone.trainer(dataclasses.replace(recipe, policy=policy), train.base)
        return adapter_runs.train(trainer, attempts, [run], [record])

    def policy(self, context: Context) -> Policy:
        plain = self.model.on(context).policy
        if not self.passport:
            return plain
        head = dataclasses.replace(self.passport.classifier(context), encoder=None)
        return BridgedPolicy(**vars(plain), classifier=head, joint=self.joint)

    def weights(self, context: Context) -> Tree:
        place = context.store[self].checkpoint, self.policy(context), self.model.on(context).mesh
        return context.once((self, "weights"), lambda: adapter_runs.read_weights(*place))

    def _initial(self, context: Context) -> Tree:
        backbone, policy = self.model.on(context), self.policy(context)
        adapter = backbone.initial_adapter(seeds.derive(self.seed, "lora", EVERYONE))
        if self.passport and isinstance(policy, BridgedPolicy):
            own = policy.initial_bridge(seeds.derive(self.seed, "bridge"))
            adapter |= {"bridge": axes.as_adapter(own, policy.declare()["bridge"], backbone.mesh)}
            adapter |= {"head": jax.tree.map(jnp.copy, self.passport.weights(context)["head"])}
        return adapter


@dataclasses.dataclass(frozen=True)
class Cues:
    """How an explainer is told who answers, on one split. A bridge reads that split's `encoded` items."""

    explainer: TrainExplainer
    context: Context
    encoded: Encoded | None

    def cue(self, item: Item, annotator: str) -> Ids:
        if not self.encoded:
            return bridge.name_cue(self.explainer.model.codec, annotator)
        table, slot = self.encoded.table(self.context), annotators_of([item]).index(annotator)
        return bridge.prefix_cue(table, self._rows[item.id], slot)

    def group(self, item: Item, cued: str = "") -> ResponseGroup:
        """Each annotation after the cue of its own author, or of the annotator `cued`."""
        codec, cues = self.explainer.model.codec, [self.cue(item, cued or a.annotator) for a in item.annotations]
        return bridge.cued_responses(codec, codec.prompt(item.inputs).ids, cues, item.annotations)

    @functools.cached_property
    def base(self) -> Tree:
        context, passport, backbone = self.context, self.explainer.passport, self.explainer.model.on(self.context)
        if not (passport and self.encoded):
            return backbone.frozen
        vectors_NF = passport.read(context, passport.weights(context), self.encoded).vectors_NF
        items = self.encoded.table(context)._replace(inputs=vectors_NF)
        return {"decoder": backbone.frozen, "items": meshes.put_replicated(items, backbone.mesh)}

    def runner(self, adapter: Tree, interruptible: bool = True) -> Runner:
        plain = self.explainer.model.on(self.context).runner(adapter, interruptible)
        return dataclasses.replace(plain, policy=self.explainer.policy(self.context), base=self.base)

    @functools.cached_property
    def _rows(self) -> dict[str, int]:
        return {item.id: row for row, item in enumerate(self.encoded.items if self.encoded else ())}


class Explain(Predict):
    """Explains the label that `passport` gives, or as an `oracle` the true one. `encoded` is the whole split."""

    explainer: TrainExplainer
    passport: ClassifyPassport
    encoded: Encoded
    sampling: Sampling
    oracle: bool

    def group_size(self, context: Context) -> int:
        return adapter_runs.LARGE_GROUP

    def run_alone(self, attempt: Attempt, context: Context) -> Record:
        self.save(attempt, self.predictions(context))
        return {}

    def predictions(self, context: Context) -> Iterator[Prediction]:
        """A response's likelihood is the classifier's probability of its label, times the decoder's of the rest."""
        explainer, items, annotator, codec = self.explainer, self.items, self.owner, self.explainer.model.codec
        cues, predicted = context.once((explainer, self.passport, self.encoded), lambda: self._of_split(context))
        runner, title = cues.runner(explainer.weights(context)), f"{self.role} {annotator}"
        given = [predicted[item.id][annotator] for item in items]
        labels = [i.by(annotator)[0].label for i in items] if self.oracle else [own.labels[0] for own in given]
        prompts = [
            codec.prompt(item.inputs).ids + cues.cue(item, annotator) + codec.label(label)
            for item, label in zip(items, labels, strict=True)
        ]
        limit = codec.max_response_tokens - min(len(codec.label(label)) for label in codec.task.labels)
        texts: list[list] = [[] for _ in prompts]
        if self.sampling.samples:
            texts = runner.generate(prompts, *self.sampling.noise(self), limit, codec.eos, f"{title}, decoding")
        scores = runner.score([cues.group(item, annotator) for item in items], f"{title}, likelihoods")
        for item, own, label, own_texts, own_scores in zip(items, given, labels, texts, scores, strict=True):
            start = codec.task.label_line(label)
            outputs = [Output.parse(codec.task, start + codec.text(t.ids), t.stopped) for t in own_texts]
            likelihoods = [self._likelihood(a, own, s) for a, s in zip(item.annotations, own_scores, strict=True)]
            yield Prediction(
                item.id, outputs[0] if outputs else None, outputs[1:], list(own.probabilities), likelihoods
            )

    def _of_split(self, context: Context) -> tuple[Cues, LabelPredictions]:
        """A bridge has its own copy of the classifier's head, which joint training has changed."""
        passport, is_bridged, task = self.passport, bool(self.explainer.passport), self.encoded.reader.task
        weights = passport.weights(context) | ({"head": self.explainer.weights(context)["head"]} if is_bridged else {})
        dev, own = (passport.probabilities(context, weights, items) for items in (passport.dev, self.encoded))
        thresholds_C = passport.objective(context).thresholds(dev, passport.dev.table(context).given)
        cues = Cues(self.explainer, context, self.encoded if is_bridged else None)
        return cues, personal_labels(task, self.encoded.items, own, thresholds_C)

    def _likelihood(self, annotation: Annotation, given: LabelPrediction, logprob: float) -> Likelihood:
        codec = self.explainer.model.codec
        share = given.probabilities[codec.task.labels.index(annotation.label)] / sum(given.probabilities)
        of_label, response = math.log(max(share, 1e-12)), codec.response(annotation)
        size = len(codec.text(response.text_ids).encode())
        return Likelihood(of_label + logprob, of_label, len(response.ids), response.label_length, size)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Explainer(Decoding):
    """Explains User Passport's label, or as an `oracle` the true one."""

    bridged: bool = False
    oracle: bool = False
    tempers = False

    @property
    def needs(self) -> set[str]:
        return {"decoder", "encoder"}

    def check(self, cell: Inputs) -> None:
        if not any(a.explanation for item in cell.corpus.splits["train"] for a in item.annotations):
            raise CapoError(f"{self.name} needs explanations, and {cell.corpus.name} has none.")
        if cell.corpus.task.explains_first:
            raise CapoError(f"{self.name} explains a label that it is given, so data.order must be label_first.")
        check_encoding(cell)

    @once_a_cell
    def training(self, cell: Inputs) -> tuple[ClassifyPassport, TrainExplainer]:
        """It has SFT's settings, but for the fairness term. An oracle shares its twin's steps."""
        config, (passport,) = cell.config, label_models.passport(cell)
        order = seeds.derive(config.seed, "explainer")
        optimizer = Optimizer.of(config, config.sft.learning_rate, config.sft.epochs, order)
        data = cell.language_model, cell.splits["train"], cell.held_out("dev")
        plain = TrainExplainer("posthoc", EVERYONE, *data, optimizer, config.seed, config.batch.row_length)
        bridged = dataclasses.replace(plain, title="prefix_bridge", passport=passport, joint=config.prefix_bridge.joint)
        return passport, bridged if self.bridged else plain

    def prediction(self, cell: Inputs, annotator: str, split: str) -> Explain:
        (passport, explainer), sampling = self.training(cell), Sampling.of(cell.config)
        place = self.place(cell, annotator, split)
        return Explain(*place, explainer, passport, Encoded.of(cell, split), sampling, self.oracle)

    def answer(self, cell: Inputs, context: Context, items: Items, annotator: str, temperature: float) -> list[Record]:
        if self.oracle:
            raise CapoError(f"{self.name} needs the true label. Use {self.name.removesuffix('_oracle')}.")
        (passport, explainer), sampling = self.training(cell), Sampling(cell.config.seed, 1, temperature)
        place = "predict", annotator, self.name, NEW, items
        step = Explain(*place, explainer, passport, Encoded.of(cell, NEW, items), sampling, self.oracle)
        return [(own.samples if temperature else own.outputs)[0]._asdict() for own in step.predictions(context)]

    def record(self, cell: Inputs, store: Store) -> Record:
        passport, explainer = self.training(cell)
        flops = label_models.flops([passport], store) + store[explainer].record["flops"]
        about = rival_record([explainer], store, Backbone(cell.model).parameters, flops)
        return super().record(cell, store) | {"rivals": {self.name: about}}

    def receipt(self, cell: Inputs, store: Store) -> Record:
        backbone = f"{cell.config.model.name}, with labels from {Encoded.of(cell, 'train').reader.title}"
        return {"backbone": backbone, "labels_given": "gold (an oracle)" if self.oracle else "predicted"}
