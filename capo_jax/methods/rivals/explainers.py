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
from capo_jax.data.pipeline import RowStream
from capo_jax.errors import CapoError
from capo_jax.evaluation.evaluator import LabelPredictions
from capo_jax.evaluation.item_scores import EVERYONE
from capo_jax.evaluation.metrics.soft_labels import LabelPrediction
from capo_jax.evaluation.predictions import Likelihood, Output, Prediction
from capo_jax.methods import adapter_runs
from capo_jax.methods.decoder.prediction import Decoding, sampling
from capo_jax.methods.decoder.trained import Trained
from capo_jax.methods.rivals.label_models import PASSPORT
from capo_jax.methods.rivals.labellers import personal_labels, rival_record
from capo_jax.methods.setup import Setup
from capo_jax.models import axes
from capo_jax.models.adapters import Policy
from capo_jax.models.axes import Tree
from capo_jax.models.transformer import check_bounds, count_parameters
from capo_jax.rivals import explainers
from capo_jax.rivals.explainers import BridgedPolicy, JointObjective
from capo_jax.storage import Record
from capo_jax.training import meshes
from capo_jax.training.inference import Runner
from capo_jax.training.objectives import Objective
from capo_jax.workdir.stages import Attempt, Job, Stage


@dataclasses.dataclass(frozen=True, kw_only=True)
class Explainer(Decoding):
    """Explains User Passport's label, or as an `oracle` the true one."""

    bridged: bool = False
    oracle: bool = False
    tempers = False

    @property
    def needs(self) -> set[str]:
        return {"decoder", "encoder"}

    def check(self, setup: Setup) -> None:
        if not any(a.explanation for item in setup.corpus.splits["train"] for a in item.annotations):
            raise CapoError(f"{self.name} needs explanations, and {setup.corpus.name} has none.")
        PASSPORT.check(setup.label_inputs)

    def stage(self, setup: Setup) -> Stage:
        """It has SFT's settings, but for the fairness term. An oracle shares its twin's."""
        stage = Trained("prefix_bridge" if self.bridged else "posthoc", pooled=True).stage(setup, EVERYONE)
        bridge = {"bridge": [PASSPORT.stage(setup.label_inputs).key, setup.config.prefix_bridge.joint]}
        inputs = {**stage.inputs, "data": setup.corpus.digests["train"], **(bridge if self.bridged else {})}
        inputs.pop("fairness", None)
        return dataclasses.replace(stage, inputs=inputs)

    def training(self, setup: Setup) -> list[Job]:
        return [*PASSPORT.jobs(setup.label_inputs), Job.of(self.stage(setup), _Decoder(setup, self).train)]

    def model_inputs(self, setup: Setup, annotator: str) -> Record:
        return {"model": [self.stage(setup).key, PASSPORT.stage(setup.label_inputs).key, setup.corpus.digests["dev"]]}

    def predict(self, setup: Setup, annotators: Sequence[str], split: str) -> Iterator[tuple[list[Prediction], Record]]:
        decoder = _Decoder(setup, self)
        return ((decoder.predict(annotator, split), {}) for annotator in annotators)

    def answer(self, setup: Setup, annotator: str, greedy: bool) -> list[Record]:
        if self.oracle:
            raise CapoError(f"{self.name} needs the true label. Use {self.name.removesuffix('_oracle')}.")
        predictions = _Decoder(setup, self).predict(annotator, NEW)
        return [(own.greedy if greedy else own.samples[0])._asdict() for own in predictions]

    def record(self, setup: Setup) -> Record:
        stage, trainable = self.stage(setup), count_parameters(_Decoder(setup, self).policy.declare())
        flops = PASSPORT.flops(setup.label_inputs) + stage.record()["flops"]
        about = rival_record([stage], setup.backbone.parameters, trainable, flops)
        return super().record(setup) | {"rivals": {self.name: about}}

    def receipt(self, setup: Setup) -> Record:
        backbone = f"{setup.config.model.name}, with labels from {setup.label_inputs.description}"
        return {"backbone": backbone, "labels_given": "gold (an oracle)" if self.oracle else "predicted"}


class _Decoder:
    def __init__(self, setup: Setup, method: Explainer) -> None:
        self.setup, self.method, self.data, self.codec = setup, method, setup.label_inputs, setup.codec

    def predict(self, annotator: str, split: str) -> list[Prediction]:
        """A response's likelihood is the classifier's probability of its label, times the decoder's of the rest."""
        codec, items, runner = self.codec, self.setup.held_out(split, annotator), self._runner(self._adapter, split)
        predicted, title = self._labels(split), f"{self.method.name} {annotator} on {split}"
        given = [predicted[item.id][annotator] for item in items]
        labels = [i.by(annotator)[0].label for i in items] if self.method.oracle else [own.labels[0] for own in given]
        prompts = [
            codec.prompt(item.inputs).ids + self._cue(split, item, annotator) + codec.label(label)
            for item, label in zip(items, labels, strict=True)
        ]
        limit = codec.max_response_tokens - min(len(codec.label(label)) for label in codec.task.labels)
        texts = runner.generate(
            prompts, *sampling(self.setup, annotator, split), limit, codec.eos, f"{title}, decoding"
        )
        scores = runner.score([self._group(split, item, annotator) for item in items], f"{title}, likelihoods")

        predictions = []
        for item, own, label, own_texts, own_scores in zip(items, given, labels, texts, scores, strict=True):
            start = codec.task.label_line(label)
            greedy, *samples = (Output.parse(codec.task, start + codec.text(t.ids), t.stopped) for t in own_texts)
            likelihoods = [self._likelihood(a, own, s) for a, s in zip(item.annotations, own_scores, strict=True)]
            predictions.append(Prediction(item.id, greedy, samples, list(own.probabilities), likelihoods))
        return predictions

    def train(self, attempt: Attempt) -> Record:
        config, backbone = self.setup.config, self.setup.backbone
        groups = [self._group("train", item) for item in self.setup.corpus.splits["train"]]
        dev = [self._group("dev", item) for item in self.setup.held_out("dev", EVERYONE)]
        rows = explainers.training_rows(groups, config.batch.row_length)
        longest = max(int(row.positions.max()) + 1 for row in rows)
        check_bounds(self.policy.model.arch, np.array([row.tokens for row in rows]), longest)
        stream = RowStream(rows, seeds.derive(config.seed, "explainer"), config.sft.epochs, config.batch.rows)

        def initial() -> Tree:
            adapter = backbone.initial_adapter(seeds.derive(config.seed, "lora", EVERYONE))
            if isinstance(self.policy, BridgedPolicy):
                bridge = self.policy.initial_bridge(seeds.derive(config.seed, "bridge"))
                adapter |= {"bridge": axes.as_adapter(bridge, self.policy.declare()["bridge"], backbone.mesh)}
                adapter |= {"head": jax.tree.map(jnp.copy, self._passport["head"])}  # The step donates its state.
            return adapter

        def dev_nll(adapter: Tree) -> float | None:
            return adapter_runs.mean_nll(self._runner(adapter, "dev", interruptible=False), dev)

        is_joint = self.method.bridged and config.prefix_bridge.joint
        objective = JointObjective(passport=self.data.passport) if is_joint else Objective()
        recipe = dataclasses.replace(backbone.recipe(objective, adapters=1), policy=self.policy)
        trainer = backbone.trainer(recipe, self._base("train"), config.sft.learning_rate)
        (record,) = adapter_runs.train(trainer, [attempt], [adapter_runs.make_run(attempt, stream, initial, dev_nll)])
        return record | adapter_runs.cost(backbone.policy, stream)

    @functools.cached_property
    def policy(self) -> Policy:
        plain = self.setup.backbone.policy
        if not self.method.bridged:
            return plain
        head = dataclasses.replace(PASSPORT.classifier(self.data), encoder=None)
        return BridgedPolicy(**vars(plain), classifier=head, joint=self.setup.config.prefix_bridge.joint)

    @functools.cached_property
    def _passport(self) -> Tree:
        return PASSPORT.weights(self.data)

    @functools.cached_property
    def _adapter(self) -> Tree:
        return adapter_runs.read_weights(
            self.method.stage(self.setup).checkpoint, self.policy, self.setup.backbone.mesh
        )

    def _labels(self, split: str) -> LabelPredictions:
        """A bridge has its own copy of the classifier's head, which joint training has changed."""
        data, weights = self.data, self._passport | ({"head": self._adapter["head"]} if self.method.bridged else {})
        dev, own = (PASSPORT.probabilities(data, weights, name) for name in ("dev", split))
        return personal_labels(data.corpus, split, own, data.passport.thresholds(dev, data.table("dev").given))

    def _likelihood(self, annotation: Annotation, given: LabelPrediction, logprob: float) -> Likelihood:
        share = given.probabilities[self.codec.task.labels.index(annotation.label)] / sum(given.probabilities)
        of_label, response = math.log(max(share, 1e-12)), self.codec.response(annotation)
        size = len(self.codec.text(response.text_ids).encode())
        return Likelihood(of_label + logprob, of_label, len(response.ids), response.label_length, size)

    @functools.cached_property
    def _rows(self) -> dict[tuple[str, str], int]:
        splits = self.setup.corpus.splits
        return {(split, item.id): row for split, items in splits.items() for row, item in enumerate(items)}

    def _cue(self, split: str, item: Item, annotator: str) -> Ids:
        if not self.method.bridged:
            return explainers.name_cue(self.codec, annotator)
        row, slot = self._rows[split, item.id], annotators_of([item]).index(annotator)
        return explainers.prefix_cue(self.data.table(split), row, slot)

    def _group(self, split: str, item: Item, cued: str = "") -> ResponseGroup:
        """Each annotation after the cue of its own author, or of the annotator `cued`."""
        cues = [self._cue(split, item, cued or a.annotator) for a in item.annotations]
        return explainers.cued_responses(self.codec, self.codec.prompt(item.inputs).ids, cues, item.annotations)

    def _base(self, split: str) -> Tree:
        backbone = self.setup.backbone
        if not self.method.bridged:
            return backbone.frozen
        items = self.data.table(split)._replace(inputs=PASSPORT.read(self.data, self._passport, split).vectors_NF)
        return {"decoder": backbone.frozen, "items": meshes.put_replicated(items, backbone.mesh)}

    def _runner(self, adapter: Tree, split: str, interruptible: bool = True) -> Runner:
        plain = self.setup.backbone.runner(adapter, interruptible)
        return dataclasses.replace(plain, policy=self.policy, base=self._base(split))
