"""A cell's receipt: what it was trained on, what to compare it with, and whom it served."""

import collections

import numpy as np

from capo_jax.data.corpus import Item, annotators_of
from capo_jax.evaluation.evaluator import Scores
from capo_jax.evaluation.item_scores import EVERYONE
from capo_jax.evaluation.labels import mean_soft_label
from capo_jax.storage import Record
from capo_jax.study.experiment import Experiment
from capo_jax.study.label_prediction import shared_guesses
from capo_jax.study.methods import EXPLAINERS, LABELLERS, METHODS, Rule

FOUR_SCORES = ("micro_f1", "cross_entropy", "manhattan", "brier")
SIDES = ("majority_accuracy", "minority_accuracy", "majority_probability", "minority_probability")

_SELECTION_RULE = (
    "Each model is its last checkpoint, after a fixed number of epochs. Thresholds and ensemble weights are fitted on "
    "dev. Where a sweep tries several settings, the report chooses on dev. Nothing is chosen on test."
)


def make_receipt(experiment: Experiment, scores: Record) -> Record:
    """`scores` is the content of the score stage's file."""
    config, corpus = experiment.config, experiment.corpus
    task, train = corpus.task, corpus.splits["train"]
    return {
        "dataset": config.data.source,
        "task": {key: getattr(task, key) for key in ("instruction", "labels", "ordinal", "multilabel")},
        "annotators": {
            "count": len(corpus.annotators),
            "targets": experiment.annotators,
            "coverage": {name: count / len(train) for name, count in corpus.items_labelled.items()},
        },
        "splits": {split: _split(experiment, items) for split, items in corpus.splits.items() if items},
        "baselines": {split: _baselines(experiment, split) for split in config.eval.splits},
        "seeds": {"seed": config.seed, "data.split_seed": config.data.split_seed, "data.fold": config.data.fold},
        "selection_rule": _SELECTION_RULE,
        "methods": {method: _method(experiment, method, scores) for method in config.methods},
    }


def _split(experiment: Experiment, items: tuple[Item, ...]) -> Record:
    counts = collections.Counter(annotation.label for item in items for annotation in item.annotations)
    annotators = annotators_of(items)
    return {
        "items": len(items),
        "annotations": counts.total(),
        "annotators": len(annotators),
        "unseen_annotators": len(set(annotators) - set(experiment.corpus.annotators)),
        "label_distribution": {label: counts[label] / counts.total() for label in experiment.corpus.task.labels},
    }


def _baselines(experiment: Experiment, split: str) -> Record:
    """The commonest training label, given with certainty, and the mean of the training soft labels."""
    labelling, scores = experiment.labelling, Scores()
    evaluator = experiment.label_evaluator(split)
    mean_C = mean_soft_label(experiment.corpus.task, experiment.corpus.splits["train"])
    certain_C = np.eye(len(mean_C))[mean_C.argmax()]
    names = {"majority_label": certain_C, "train_mean": mean_C}
    for name, shares_C in names.items():
        evaluator.score(shared_guesses(labelling, split, shares_C), name, scores)
    return {name: _figures(scores.totals, name, split, FOUR_SCORES) for name in names}


def _method(experiment: Experiment, method: str, scores: Record) -> Record:
    config, labelling, kind = experiment.config, experiment.labelling, METHODS[method]
    about: Record = {"backbone": None if isinstance(kind, Rule) or method in LABELLERS else config.model.name}
    if method in EXPLAINERS or (method in LABELLERS and LABELLERS[method].model):
        encoder = f"{labelling.encoder.source.name}, {'fine-tuned' if labelling.fine_tunes else 'frozen'}"
        about["backbone"] = ", with labels from ".join(filter(None, [about["backbone"], encoder]))
    if method in EXPLAINERS:
        about["labels_given"] = "gold (an oracle)" if EXPLAINERS[method].oracle else "predicted"
    if method in LABELLERS and (fitted := labelling.prediction_stages[method].record()["about"]):
        is_ensemble = LABELLERS[method].weigh is not None
        unset = dict.fromkeys(["diversity_sign", "diversity_coefficient", "calibration_metric"])
        about |= {"ensemble": unset | fitted} if is_ensemble else fitted

    def of_split(split: str) -> Record:
        own = (row for row in scores["matrices"] if (row["method"], row["split"]) == (method, split))
        recall = {row["column"]: row["value"] for row in own if row["matrix"] == "recall"}
        return _figures(scores["totals"], method, split, FOUR_SCORES + SIDES) | {"recall": recall}

    return about | {"scores": {split: of_split(split) for split in config.eval.splits}}


def _figures(totals: list[Record], method: str, split: str, metrics: tuple[str, ...]) -> Record:
    """None where no item has the figure, as when all annotators agree."""
    own = (row for row in totals if (row["method"], row["split"], row["annotator"]) == (method, split, EVERYONE))
    values = {row["metric"]: row["value"] for row in own}
    return {metric: values.get(metric) for metric in metrics}
