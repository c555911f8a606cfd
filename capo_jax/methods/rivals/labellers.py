"""Methods that give labels and no text, after fitting on dev what they have to."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import ClassVar

import numpy as np

from capo_jax import storage
from capo_jax.console import log
from capo_jax.data.corpus import NEW, Corpus, annotators_of, content
from capo_jax.errors import CapoError
from capo_jax.evaluation.evaluator import LabelPredictions
from capo_jax.evaluation.item_scores import EVERYONE
from capo_jax.evaluation.metrics.labels import mean_soft_label
from capo_jax.evaluation.metrics.soft_labels import LabelPrediction
from capo_jax.evaluation.predictions import Output
from capo_jax.methods import adapter_runs
from capo_jax.methods.backbone import family_of
from capo_jax.methods.method import Method
from capo_jax.methods.rivals.inputs import LabelInputs
from capo_jax.methods.rivals.label_models import LabelModel
from capo_jax.methods.setup import Setup
from capo_jax.models.transformer import count_parameters
from capo_jax.rivals.ensembles import Evidence, Options, Weighting
from capo_jax.rivals.passport import chosen_labels
from capo_jax.storage import Record
from capo_jax.training import hosts
from capo_jax.workdir.stages import Attempt, Job, Stage

_LABELS_FILE = "guesses.jsonl"

BySplit = dict[str, np.ndarray]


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

    def decide(self, data: LabelInputs, found: BySplit) -> tuple[dict[str, LabelPredictions], Record]:
        """From probabilities [members, items, slots, labels] to labels by split, and what was fitted."""
        mean_C = mean_soft_label(data.corpus.task, data.corpus.splits["train"])
        shares = {split: found[split][0, :, 0] if found else mean_C for split in data.config.eval.splits}
        return {split: shared_labels(data.corpus, split, own) for split, own in shares.items()}, {}

    def check(self, setup: Setup) -> None:
        if self.model:
            self.model.check(setup.label_inputs)

    def training(self, setup: Setup) -> Iterable[Job]:
        return self.model.jobs(setup.label_inputs) if self.model else ()

    def stage(self, data: LabelInputs) -> Stage:
        """One serves all splits, so that what is fitted on dev is fitted once."""
        inputs = {
            "method": self.name,
            "items": {split: storage.digest(content(data.corpus.splits[split])) for split in data.splits},
            "labels": data.corpus.digests["train"],
            "splits": sorted(data.config.eval.splits),
            "models": [stage.key for stage in self.model.stages(data)] if self.model else None,
            "options": None,
        }
        return Stage(data.workdir, "label", "label", inputs | self.reads(data.config))

    def prediction(self, setup: Setup) -> Iterable[Job]:
        return [Job.of(self.stage(setup.label_inputs), functools.partial(self._predict, setup.label_inputs))]

    def labels(self, setup: Setup, split: str) -> LabelPredictions:
        records = storage.read_records(self.stage(setup.label_inputs).output(_LABELS_FILE))
        stored = {record["item"]: record["guesses"] for record in records if record["split"] == split}
        return {item: {name: LabelPrediction(**each) for name, each in own.items()} for item, own in stored.items()}

    def answer(self, setup: Setup, annotator: str, greedy: bool) -> list[Record]:
        if not greedy:
            raise CapoError(f"{self.name} takes no temperature. It gives the probability of each label.")
        data, task, answers = setup.label_inputs, setup.corpus.task, []
        for own in self.decide(data, self.model.held_out(data) if self.model else {})[0][NEW].values():
            labels, probabilities = own.get(annotator) or own[EVERYONE]
            shares = dict(zip(task.labels, probabilities, strict=True))
            output = Output(task.label_line(labels[0]), labels[0], "")
            answers.append(output._asdict() | {"labels": list(labels), "probabilities": shares})
        return answers

    def record(self, setup: Setup) -> Record:
        data = setup.label_inputs
        record: Record = {"guesses": {self.name: self.stage(data).relative(_LABELS_FILE)}}
        if self.model:
            stages, name = self.model.stages(data), data.encoder.source.name
            trainable = count_parameters(self.model.classifier(data).declare(len(stages)))
            about = rival_record(stages, data.encoder.parameters, trainable, self.model.flops(data))
            record["rivals"] = {self.name: {"model": name, "family": family_of(name), **about}}
        return record

    def receipt(self, setup: Setup) -> Record:
        data = setup.label_inputs
        return {"backbone": data.description if self.model else None, **self.stage(data).record()["about"]}

    def _predict(self, data: LabelInputs, attempt: Attempt) -> Record:
        log.info("Predicting with %s", self.name)
        predicted, about = self.decide(data, self.model.held_out(data) if self.model else {})
        records = [
            {"split": split, "item": item, "guesses": {name: each._asdict() for name, each in own.items()}}
            for split, items in predicted.items()
            for item, own in items.items()
        ]
        hosts.on_leader(lambda: storage.write_records(attempt.folder / _LABELS_FILE, records))
        return {"about": about}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Personal(Labeller):
    """Gives each annotator labels of their own."""

    metric: str = "lewidi_error"

    def decide(self, data: LabelInputs, found: BySplit) -> tuple[dict[str, LabelPredictions], Record]:
        thresholds_C = data.passport.thresholds(found["dev"][0], data.table("dev").given)
        named = {"thresholds": dict(zip(data.corpus.task.labels, thresholds_C.tolist(), strict=True))}
        predicted = {s: personal_labels(data.corpus, s, found[s][0], thresholds_C) for s in data.config.eval.splits}
        return predicted, {} if data.passport.ordinal else named


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ensemble(Labeller):
    weigh: Callable[[Evidence, Options], Weighting]

    def decide(self, data: LabelInputs, found: BySplit) -> tuple[dict[str, LabelPredictions], Record]:
        assert self.model
        options = Options(**{k: v for k, v in data.config.edo.items() if k != "members"}, seed=data.config.seed)
        weights_K, about = self.weigh(Evidence.of(found["dev"][:, :, 0], data.table("dev").shares), options)
        if not np.isfinite(weights_K).all():
            raise CapoError(f"The weights of {self.name} are not finite. Lower edo.l2 or edo.coefficient.")
        about |= {
            "members": dict(zip(self.model.members(data), weights_K.tolist(), strict=True)),
            "size": int(np.count_nonzero(weights_K)),
            "effective_size": float(1 / np.square(weights_K).sum()),
        }
        mixed = {split: np.tensordot(weights_K, found[split][:, :, 0], 1) for split in data.config.eval.splits}
        return {split: shared_labels(data.corpus, split, shares_NC) for split, shares_NC in mixed.items()}, about

    def receipt(self, setup: Setup) -> Record:
        unset = dict.fromkeys(["diversity_sign", "diversity_coefficient", "calibration_metric"])
        fitted = super().receipt(setup)
        return {"backbone": fitted.pop("backbone"), "ensemble": unset | fitted}


def personal_labels(corpus: Corpus, split: str, found_NSC: np.ndarray, thresholds_C: np.ndarray) -> LabelPredictions:
    return {
        item.id: {
            name: LabelPrediction(chosen_labels(corpus.task, own_C, thresholds_C), own_C.tolist())
            for name, own_C in zip(annotators_of([item]), found_SC, strict=False)
        }
        for item, found_SC in zip(corpus.splits[split], found_NSC, strict=True)
    }


def shared_labels(corpus: Corpus, split: str, shares_NC: np.ndarray) -> LabelPredictions:
    """`shares_NC` may be one row for all items."""
    task, items = corpus.task, corpus.splits[split]
    pairs = zip(items, np.broadcast_to(shares_NC, (len(items), len(task.labels))), strict=True)
    return {item.id: {EVERYONE: LabelPrediction(chosen_labels(task, p_C, 0.5), p_C.tolist())} for item, p_C in pairs}


def rival_record(stages: list[Stage], parameters: Record, trainable: int, flops: int) -> Record:
    files = list(map(adapter_runs.files, stages))
    paths = {f"{name}s": [own[name] for own in files] for name in ("checkpoint", "curve")}
    return {"parameters": parameters | {"trainable": trainable}, **paths, "flops": flops}
