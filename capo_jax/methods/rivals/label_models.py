"""The classifiers that label methods read, trained on the usual loop. Methods may share one."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from capo_jax import seeds, storage
from capo_jax.data.pipeline import RowStream
from capo_jax.errors import CapoError
from capo_jax.evaluation.item_scores import EVERYONE
from capo_jax.evaluation.metrics import soft_labels
from capo_jax.methods import adapter_runs
from capo_jax.methods.rivals.inputs import LabelInputs
from capo_jax.models import axes
from capo_jax.models.axes import Tree
from capo_jax.models.transformer import count_parameters
from capo_jax.rivals import blocks, losses
from capo_jax.rivals.blocks import Block
from capo_jax.rivals.classifier import Classifier, Head, LabelObjective, Reading, SoftLabelLoss
from capo_jax.settings.config import Reads, section
from capo_jax.storage import Record
from capo_jax.training.loop import AdapterRun
from capo_jax.training.step import Recipe
from capo_jax.workdir.stages import Attempt, Job, Stage

_TRAINING = Reads(
    "optimizer.schedule",
    "encoder.pair",
    seed="seed",
    classifier=section("classifier", "hidden", "batch", "epochs", "learning_rate", "weight_decay"),
    optimizer=["optimizer.warmup", "optimizer.clip_norm"],
)


@dataclasses.dataclass(frozen=True)
class LabelModel:
    """Learns the items' soft labels. A subclass overrides some of the methods before `stage`."""

    name: str
    loss: Callable[[jax.Array, jax.Array], jax.Array] = losses.soft_ce

    def check(self, data: LabelInputs) -> None:
        _ = data.checked

    def members(self, data: LabelInputs) -> list[str]:
        return [EVERYONE]

    def inputs(self, data: LabelInputs) -> Record:
        """What it reads that others do not."""
        return {}

    def table(self, data: LabelInputs, member: str) -> Block:
        return data.table("train").anonymous()

    def head(self, data: LabelInputs) -> Head:
        return Head(data.config.classifier.hidden, len(data.corpus.task.labels), 0)

    def objective(self, data: LabelInputs) -> Callable[[jax.Array, Block], jax.Array]:
        return SoftLabelLoss(self.loss)

    def first_logits(self, data: LabelInputs, mean_C: np.ndarray) -> jax.Array:
        """It starts by predicting the mean of its targets."""
        return jnp.log(mean_C)

    def activate(self, data: LabelInputs, logits_NSO: jax.Array) -> jax.Array:
        return jax.nn.softmax(logits_NSO)

    def stage(self, data: LabelInputs, member: str = EVERYONE) -> Stage:
        inputs = {
            "encoder": [data.encoder_identity, data.config.encoder.learning_rate],
            "features": None if data.fine_tunes else data.feature_stages["train"].key,
            "data": data.corpus.digests["train"],
            "member": member,
        }
        return Stage(data.workdir, "classify", self.name, inputs | _TRAINING(data.config) | self.inputs(data), member)

    def stages(self, data: LabelInputs) -> list[Stage]:
        return [self.stage(data, member) for member in self.members(data)]

    def jobs(self, data: LabelInputs) -> Iterator[Job]:
        yield from data.feature_jobs
        stages = self.stages(data)
        yield from Job.in_groups(stages, functools.partial(self._train, data), 1 if data.fine_tunes else len(stages))

    def classifier(self, data: LabelInputs) -> Classifier:
        config, bert = data.config, data.encoder.policy.model
        if not data.fine_tunes:
            return Classifier(self.head(data), data.table("train").inputs.shape[1], data.panel.trait_count)
        pace = config.encoder.learning_rate / config.classifier.learning_rate
        return Classifier(self.head(data), bert.arch.width, data.panel.trait_count, bert, pace)

    def weights(self, data: LabelInputs, member: str = EVERYONE) -> Tree:
        return adapter_runs.read_weights(self.stage(data, member).checkpoint, self.classifier(data), data.encoder.mesh)

    def read(self, data: LabelInputs, weights: Tree, split: str) -> Reading:
        return self.classifier(data).read(weights, data.table(split), data.config.classifier.batch, data.encoder.mesh)

    def probabilities(self, data: LabelInputs, weights: Tree, split: str) -> np.ndarray:
        """[items, slots, labels]. A model that is blind to annotators gives each slot the same."""
        found = self.activate(data, jnp.asarray(self.read(data, weights, split).logits_NSO))
        return np.broadcast_to(np.asarray(found), data.table(split).given.shape)

    def held_out(self, data: LabelInputs) -> dict[str, np.ndarray]:
        """By split, the probabilities of all members."""
        if self.name not in data.probabilities:
            members = (self.weights(data, member) for member in self.members(data))
            found = [{split: self.probabilities(data, own, split) for split in data.splits[1:]} for own in members]
            data.probabilities[self.name] = {split: np.stack([own[split] for own in found]) for split in found[0]}
        return data.probabilities[self.name]

    def flops(self, data: LabelInputs) -> int:
        features = [stage for split, stage in data.feature_stages.items() if split == "train"]
        return sum(stage.record()["flops"] for stage in features + self.stages(data))

    def _train(self, data: LabelInputs, attempts: Sequence[Attempt]) -> Iterator[Record]:
        config, classifier, objective = data.config, self.classifier(data), LabelObjective(self.objective(data))
        recipe = Recipe(classifier, objective, 1, 1, config.optimizer.clip_norm, config.classifier.weight_decay)
        runs = [self._run(data, attempt) for attempt in attempts]
        trainer = data.encoder.trainer(recipe, {}, config.classifier.learning_rate)
        head, encoder = count_parameters(classifier.declare()["head"]), data.encoder.parameters["non_embedding"]
        for record, stream in zip(adapter_runs.train(trainer, attempts, runs), (r.stream for r in runs), strict=True):
            items = round(sum(int(block.is_target.sum()) for block in stream.rows) * stream.epochs)
            tokens = round(sum(int(block.lengths.sum()) for block in stream.rows) * stream.epochs)
            yield record | {"steps": stream.steps, "tokens": tokens, "flops": 6 * (head * items + encoder * tokens)}

    def _run(self, data: LabelInputs, attempt: Attempt) -> AdapterRun:
        config, classifier, member = data.config, self.classifier(data), attempt.stage.owner
        table, seed = self.table(data, member), seeds.derive(config.seed, "classifier", member)
        shuffled = table.take(np.random.default_rng(seed).permutation(len(table.inputs)))
        rows = classifier.cut(shuffled, config.classifier.batch)

        def initial() -> Tree:
            logits_O = self.first_logits(data, np.clip(table.shares.mean(axis=0), 1e-3, 1 - 1e-3))
            weights = {"head": classifier.initial_head(seed, logits_O)}
            weights |= {"encoder": data.encoder.load(np.float32)} if data.fine_tunes else {}
            return axes.as_adapter(weights, classifier.declare(), data.encoder.mesh)

        def dev_cross_entropy(weights: Tree) -> float:
            dev = data.table("dev")
            predicted_NC = (self.probabilities(data, weights, "dev") * dev.given.any(axis=-1, keepdims=True)).sum(1)
            pair = (shares / shares.sum(axis=-1, keepdims=True) for shares in (predicted_NC, dev.shares))
            return float(soft_labels.cross_entropy(*pair).mean())

        stream = RowStream(rows, seed, config.classifier.epochs, 1)
        return adapter_runs.make_run(attempt, stream, initial, dev_cross_entropy)


class SigmoidModel(LabelModel):
    """Has a sigmoid for each label, and can weigh votes by their intensity."""

    def check(self, data: LabelInputs) -> None:
        super().check(data)
        if self.inputs(data) and not any(self._intensities(data)):
            raise CapoError(
                f"soft_bce.shares is intensity, but {data.corpus.name} has none. Set data.intensity_column."
            )

    def inputs(self, data: LabelInputs) -> Record:
        is_weighed = data.config.soft_bce.shares == "intensity"
        return {"intensities": storage.digest(self._intensities(data))} if is_weighed else {}

    def table(self, data: LabelInputs, member: str) -> Block:
        table, task, items = super().table(data, member), data.corpus.task, data.corpus.splits["train"]
        return table._replace(shares=blocks.intensity_shares(task, items)) if self.inputs(data) else table

    def first_logits(self, data: LabelInputs, mean_C: np.ndarray) -> jax.Array:
        return jnp.log(mean_C / (1 - mean_C))

    def activate(self, data: LabelInputs, logits_NSO: jax.Array) -> jax.Array:
        return jax.nn.sigmoid(logits_NSO)

    def _intensities(self, data: LabelInputs) -> list[str]:
        return [annotation.intensity for item in data.corpus.splits["train"] for annotation in item.annotations]


class RandomMembers(LabelModel):
    def members(self, data: LabelInputs) -> list[str]:
        return [f"draw {number}" for number in range(1, data.config.edo.members + 1)]

    def table(self, data: LabelInputs, member: str) -> Block:
        ids, seed = [item.id for item in data.corpus.splits["train"]], seeds.derive(data.config.seed, member)
        return blocks.one_random_annotation(data.table("train"), ids, seed).anonymous()


class AnnotatorMembers(LabelModel):
    def members(self, data: LabelInputs) -> list[str]:
        labelled = data.corpus.items_labelled
        return sorted(sorted(labelled, key=lambda name: -labelled[name])[: data.config.edo.members])

    def table(self, data: LabelInputs, member: str) -> Block:
        return blocks.one_annotator(data.table("train"), data.panel.indices[member]).anonymous()


@dataclasses.dataclass(frozen=True)
class PassportModel(LabelModel):
    """Learns each annotator's labels."""

    blind: bool = False

    def inputs(self, data: LabelInputs) -> Record:
        options = Reads(options=section("passport", "gamma", "soft_weight", "bandwidth"))(data.config)["options"]
        return {"passport": [options, storage.digest(data.corpus.traits)]}

    def table(self, data: LabelInputs, member: str) -> Block:
        return data.table("train")

    def head(self, data: LabelInputs) -> Head:
        return Head(data.config.classifier.hidden, data.passport.outputs, 0 if self.blind else len(data.panel.names))

    def objective(self, data: LabelInputs) -> Callable[[jax.Array, Block], jax.Array]:
        return data.passport

    def first_logits(self, data: LabelInputs, mean_C: np.ndarray) -> jax.Array:
        return jnp.zeros(data.passport.outputs)

    def activate(self, data: LabelInputs, logits_NSO: jax.Array) -> jax.Array:
        return data.passport.probabilities(logits_NSO)


PASSPORT = PassportModel("passport")
