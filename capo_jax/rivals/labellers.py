"""Methods that give labels and no text, after fitting on dev what they have to."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from capo_jax import storage
from capo_jax.console import log
from capo_jax.data.corpus import NEW, Item, annotators_of
from capo_jax.data.tasks import Task
from capo_jax.errors import CapoError
from capo_jax.evaluation.evaluator import LabelPredictions, Scores, shared_labels
from capo_jax.evaluation.item_scores import EVERYONE
from capo_jax.evaluation.metrics.labels import mean_soft_label
from capo_jax.evaluation.metrics.soft_labels import LabelPrediction, chosen_labels
from capo_jax.evaluation.predictions import Output
from capo_jax.methods.backbone import Backbone, family_of
from capo_jax.methods.inputs import Inputs, Items, once_a_cell
from capo_jax.methods.method import Method
from capo_jax.methods.scoring import LabelItems, Score
from capo_jax.rivals import label_models
from capo_jax.rivals.encoding import Encoded, check_encoding
from capo_jax.rivals.ensembles import Evidence, Options, Weighting
from capo_jax.rivals.label_models import Classify, ClassifyPassport, LabelModel
from capo_jax.steps.step import Step
from capo_jax.steps.store import Attempt, Context, Store
from capo_jax.storage import Record

_LABELS_FILE = "guesses.jsonl"

Decision = tuple[dict[str, LabelPredictions], Record]  # Labels by split, and what was fitted.


class Label(Step):
    """One serves all splits, so that what is fitted on dev is fitted once. Its owner is its method."""

    def decide(self, context: Context) -> Decision:
        raise NotImplementedError

    def group_size(self, context: Context) -> int:
        return 16

    def run_alone(self, attempt: Attempt, context: Context) -> Record:
        log.info("Predicting with %s", self.owner)
        predicted, about = self.decide(context)
        records = [
            {"split": split, "item": item, "guesses": {name: each._asdict() for name, each in own.items()}}
            for split, items in predicted.items()
            for item, own in items.items()
        ]
        attempt.write_records(_LABELS_FILE, records)
        return {"about": about}

    def labels(self, context: Context, split: str) -> LabelPredictions:
        records = storage.read_records(context.store[self].path(_LABELS_FILE))
        stored = {record["item"]: record["guesses"] for record in records if record["split"] == split}
        return {item: {name: LabelPrediction(**each) for name, each in own.items()} for item, own in stored.items()}


class LabelByMean(Label):
    task: Task
    train: Items
    splits: Mapping[str, Items]

    def decide(self, context: Context) -> Decision:
        mean_C = mean_soft_label(self.task, self.train)
        return {split: shared_labels(self.task, items, mean_C) for split, items in self.splits.items()}, {}


class LabelByModel(Label):
    """Gives its only member's soft labels."""

    members: tuple[Classify, ...]
    splits: Mapping[str, Encoded]

    def probabilities(self, context: Context, items: Encoded) -> np.ndarray:
        """[members, items, slots, labels]"""

        def read() -> np.ndarray:
            return np.stack([each.probabilities(context, each.weights(context), items) for each in self.members])

        return context.once((self.members, items), read)

    def mixed(self, context: Context, weights_K: np.ndarray) -> dict[str, LabelPredictions]:
        def of_split(own: Encoded) -> LabelPredictions:
            shares_NC = np.tensordot(weights_K, self.probabilities(context, own)[:, :, 0], 1)
            return shared_labels(own.reader.task, own.items, shares_NC)

        return {split: of_split(own) for split, own in self.splits.items()}

    def decide(self, context: Context) -> Decision:
        return self.mixed(context, np.ones(1, np.float32)), {}


class LabelEachPerson(LabelByModel):
    def decide(self, context: Context) -> Decision:
        (model,) = self.members
        assert isinstance(model, ClassifyPassport)
        passport, task = model.objective(context), model.dev.reader.task
        thresholds_C = passport.thresholds(self.probabilities(context, model.dev)[0], model.dev.table(context).given)
        named = {"thresholds": dict(zip(task.labels, thresholds_C.tolist(), strict=True))}
        predicted = {
            split: personal_labels(task, own.items, self.probabilities(context, own)[0], thresholds_C)
            for split, own in self.splits.items()
        }
        return predicted, {} if passport.ordinal else named


class LabelByEnsemble(LabelByModel):
    weigh: Callable[[Evidence, Options], Weighting]
    options: Options

    def decide(self, context: Context) -> Decision:
        dev = self.members[0].dev
        evidence = Evidence.of(self.probabilities(context, dev)[:, :, 0], dev.table(context).shares)
        weights_K, about = self.weigh(evidence, self.options)
        if not np.isfinite(weights_K).all():
            raise CapoError(f"The weights of {self.owner} are not finite. Lower edo.l2 or edo.coefficient.")
        about |= {
            "members": dict(zip((member.owner for member in self.members), weights_K.tolist(), strict=True)),
            "size": int(np.count_nonzero(weights_K)),
            "effective_size": float(1 / np.square(weights_K).sum()),
        }
        return self.mixed(context, weights_K), about


class ScoreLabels(Score):
    scored: LabelItems
    labels: Label

    def add_to(self, scores: Scores, context: Context) -> None:
        self.scored.evaluator(self.split).score(self.labels.labels(context, self.split), self.method, scores)


@dataclasses.dataclass(frozen=True)
class Labeller(Method):
    """Gives its model's soft labels, or with no model their training mean."""

    model: LabelModel | None = None
    _: dataclasses.KW_ONLY
    baselines: tuple[str, ...] = ("train_mean",)
    metric: str = "cross_entropy"
    answers: ClassVar[bool] = False

    @property
    def needs(self) -> set[str]:
        return {"encoder"} if self.model else set()

    def label(self, cell: Inputs, *fields: Any) -> Label:
        """Its step, from the fields of a `LabelByModel`."""
        return LabelByModel(*fields)

    def check(self, cell: Inputs) -> None:
        if self.model:
            check_encoding(cell)
            self.training(cell)

    @once_a_cell
    def training(self, cell: Inputs) -> tuple[Classify, ...]:
        return tuple(self.model(cell)) if self.model else ()

    def step(self, cell: Inputs, asked: Items | None = None) -> Label:
        splits = {NEW: asked} if asked else {split: cell.splits[split] for split in sorted(cell.config.eval.splits)}
        if not self.model:
            return LabelByMean("label", self.name, cell.corpus.task, cell.splits["train"], splits)
        encoded = {split: Encoded.of(cell, split, asked) for split in splits}
        return self.label(cell, "label", self.name, self.training(cell), encoded)

    def label_score(self, cell: Inputs, split: str, scored: LabelItems) -> Score:
        return ScoreLabels("score", "", self.name, split, scored, self.step(cell))

    def answer(self, cell: Inputs, context: Context, items: Items, annotator: str, temperature: float) -> list[Record]:
        if temperature:
            raise CapoError(f"{self.name} takes no temperature. It gives the probability of each label.")
        task, answers = cell.corpus.task, []
        for own in self.step(cell, items).decide(context)[0][NEW].values():
            labels, probabilities = own.get(annotator) or own[EVERYONE]
            shares = dict(zip(task.labels, probabilities, strict=True))
            output = Output(task.label_line(labels[0]), labels[0], "")
            answers.append(output._asdict() | {"labels": list(labels), "probabilities": shares})
        return answers

    def record(self, cell: Inputs, store: Store) -> Record:
        record: Record = {"guesses": {self.name: store[self.step(cell)].relative(_LABELS_FILE)}}
        if members := self.training(cell):
            name, flops = cell.encoder.source.name, label_models.flops(members, store)
            about = rival_record(members, store, Backbone(cell.encoder).parameters, flops)
            record["rivals"] = {self.name: {"model": name, "family": family_of(name), **about}}
        return record

    def receipt(self, cell: Inputs, store: Store) -> Record:
        backbone = Encoded.of(cell, "train").reader.title if self.model else None
        return {"backbone": backbone, **store[self.step(cell)].record["about"]}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Personal(Labeller):
    """Gives each annotator labels of their own."""

    metric: str = "lewidi_error"

    def label(self, cell: Inputs, *fields: Any) -> Label:
        return LabelEachPerson(*fields)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ensemble(Labeller):
    """`has_options` if `weigh` reads the `edo` keys."""

    weigh: Callable[[Evidence, Options], Weighting]
    has_options: bool = False

    def label(self, cell: Inputs, *fields: Any) -> Label:
        own = {key: value for key, value in cell.config.edo.items() if key != "members"} | {"seed": cell.config.seed}
        fields += self.weigh, Options(**own) if self.has_options else Options()
        return LabelByEnsemble(*fields)

    def receipt(self, cell: Inputs, store: Store) -> Record:
        unset = dict.fromkeys(["diversity_sign", "diversity_coefficient", "calibration_metric"])
        fitted = super().receipt(cell, store)
        return {"backbone": fitted.pop("backbone"), "ensemble": unset | fitted}


def personal_labels(
    task: Task, items: Sequence[Item], found_NSC: np.ndarray, thresholds_C: np.ndarray
) -> LabelPredictions:
    return {
        item.id: {
            name: LabelPrediction(chosen_labels(task, own_C, thresholds_C), own_C.tolist())
            for name, own_C in zip(annotators_of([item]), found_SC, strict=False)
        }
        for item, found_SC in zip(items, found_NSC, strict=True)
    }


def rival_record(steps: Sequence[Step], store: Store, parameters: Record, flops: int) -> Record:
    done = [store[step] for step in steps]
    paths = {f"{name}s": [own.files[name] for own in done] for name in ("checkpoint", "curve")}
    trainable = sum(own.record["trainable"] for own in done)
    return {"parameters": parameters | {"trainable": trainable}, **paths, "flops": flops}
