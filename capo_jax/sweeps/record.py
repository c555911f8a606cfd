"""The content of cell.json: what a cell ran, what that cost, where its files are, and its receipt."""

import collections
import dataclasses

import jax
import numpy as np

from capo_jax.data.corpus import Corpus, Item, annotators_of
from capo_jax.evaluation.evaluator import Scores
from capo_jax.evaluation.item_scores import EVERYONE
from capo_jax.evaluation.metrics import table as metrics
from capo_jax.evaluation.metrics.labels import mean_soft_label
from capo_jax.methods.backbone import family_of
from capo_jax.methods.decoder.training_data import CUTS
from capo_jax.methods.rivals.labellers import shared_labels
from capo_jax.settings import registry
from capo_jax.settings.config import flatten
from capo_jax.storage import Record
from capo_jax.sweeps.experiment import SCORES_FILE, Experiment
from capo_jax.workdir import provenance

_KEPT = {
    "last": "Each model is its last checkpoint, after a fixed number of epochs.",
    "best": "An SFT model is its checkpoint with the best dev NLL, and any other model its last.",
}
_SELECTION_RULE = (
    "Thresholds and ensemble weights are fitted on dev. Where a sweep tries several settings, the report chooses on "
    "dev. Nothing is chosen on test."
)


def family(experiment: Experiment) -> str:
    return experiment.config.model.family or family_of(experiment.subject.source.name)


def make_record(experiment: Experiment, scores: Record) -> Record:
    """Paths are stored, not worked out again, so a release with other stage keys still finds the files."""
    backbone, source = experiment.subject, experiment.subject.source
    done = {stage.key: stage.record() for stage in experiment.stages()}
    parts: Record = {"models": {}, "rivals": {}, "guesses": {}, "predictions": []}
    for name, part in (entry for method in experiment.methods for entry in method.record(experiment).items()):
        parts[name] = parts.get(name, []) + part if isinstance(part, list) else parts.get(name, {}) | part
    return {
        "settings": flatten(experiment.config),
        "commit": provenance.commit(),
        "versions": provenance.versions(),
        "devices": {
            "kind": jax.devices()[0].device_kind,
            "mesh": dict(backbone.mesh.shape),
            "processes": jax.process_count(),
        },
        "model": {
            "name": source.name,
            **({"revision": source.revision, "commit": source.commit} if source.revision else {}),
            "is_encoder": backbone.is_encoder,
            "preset": source.preset,
            "weights": source.fingerprint if experiment.needs and not source.preset else None,
            "family": family(experiment),
            "dtype": backbone.dtype,
            **(
                {"mends": mends}
                if "decoder" in experiment.needs and (mends := backbone.mends(experiment.codec))
                else {}
            ),
        },
        "task": dataclasses.asdict(experiment.corpus.task),
        "data": experiment.corpus.digests,
        "parameters": backbone.parameters,
        **{total: sum(record.get(total, 0) for record in done.values()) for total in ("tokens", "flops", "seconds")},
        "stages": list(done),
        **parts,
        "scores": experiment.score_stage.relative(SCORES_FILE),
        "receipt": _receipt(experiment, scores),
    }


def _receipt(experiment: Experiment, scores: Record) -> Record:
    """What it was trained on, what to compare it with, and whom it served."""
    config, corpus, registered = experiment.config, experiment.corpus, registry.describe(flatten(experiment.config))
    skipped = {lack: {"by": methods, "names": names} for lack, (methods, names) in experiment.skipped.items()}

    def served(method: str, split: str) -> Record:
        own = (row for row in scores["matrices"] if (row["method"], row["split"]) == (method, split))
        recall = {row["column"]: row["value"] for row in own if row["matrix"] == "recall"}
        return _figures(scores["totals"], method, split, "receipt") | {"recall": recall}

    return {
        "dataset": config.data.source,
        "task": {key: getattr(corpus.task, key) for key in ("instruction", "labels", "ordinal", "multilabel")},
        "annotators": {
            "count": len(corpus.annotators),
            "targets": experiment.annotators,
            "coverage": {name: count / len(corpus.splits["train"]) for name, count in corpus.items_labelled.items()},
            **({"skipped": skipped} if skipped else {}),
        },
        "splits": {split: _split(corpus, items) for split, items in corpus.splits.items() if items},
        "baselines": {split: _baselines(experiment, split) for split in config.eval.splits},
        "seeds": {"seed": config.seed, "data.split_seed": config.data.split_seed, "data.fold": config.data.fold},
        "selection_rule": f"{_KEPT[config.train.keep]} {_SELECTION_RULE}",
        "cuts": _cuts(experiment),
        "warnings": list(dict.fromkeys(text for method in experiment.methods for text in method.warnings(experiment)))
        + experiment.style_notes,
        **({"registered": registered} if registered else {}),
        "methods": {
            method.name: method.receipt(experiment)
            | {"scores": {s: served(method.name, s) for s in config.eval.splits}}
            for method in experiment.methods
        },
    }


def _cuts(experiment: Experiment) -> Record:
    """By method and split, what was cut or dropped to fit, summed over annotators."""
    cuts: dict[str, collections.Counter] = collections.defaultdict(collections.Counter)
    for stage in (stage for stage in experiment.stages() if "temperature" not in stage.inputs):
        place = f"{stage.inputs.get('method', stage.name)} on {stage.inputs.get('split', 'train')}"
        for name, count in stage.record().get("counts", {}).items():
            if name in CUTS and count:
                cuts[place][name] += count
    return cuts


def _split(corpus: Corpus, items: tuple[Item, ...]) -> Record:
    counts = collections.Counter(annotation.label for item in items for annotation in item.annotations)
    return {
        "items": len(items),
        "annotations": counts.total(),
        "annotators": len(annotators_of(items)),
        "unseen_annotators": len(set(annotators_of(items)) - set(corpus.annotators)),
        "label_distribution": {label: counts[label] / counts.total() for label in corpus.task.labels},
    }


def _baselines(experiment: Experiment, split: str) -> Record:
    """The commonest training label, given with certainty, and the mean of the training soft labels."""
    corpus, scores = experiment.corpus, Scores()
    mean_C = mean_soft_label(corpus.task, corpus.splits["train"])
    names = {"majority_label": np.eye(len(mean_C))[mean_C.argmax()], "train_mean": mean_C}
    for name, shares_C in names.items():
        experiment.label_evaluator(split).score(shared_labels(corpus, split, shares_C), name, scores)
    return {name: _figures(scores.totals, name, split, "baselines") for name in names}


def _figures(totals: list[Record], method: str, split: str, place: str) -> Record:
    """None where no item has the figure, as when all annotators agree."""
    own = (row for row in totals if (row["method"], row["split"], row["annotator"]) == (method, split, EVERYONE))
    values = {row["metric"]: row["value"] for row in own}
    return {metric: values.get(metric) for metric in metrics.shown_in(place)}
