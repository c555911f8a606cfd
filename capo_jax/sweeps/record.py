"""The content of cell.json: what a cell ran, what that cost, where its files are, and its receipt."""

import collections
import dataclasses

import jax
import numpy as np

from capo_jax import storage
from capo_jax.data.builders import NAMES
from capo_jax.data.corpus import Corpus, Item, annotators_of, content
from capo_jax.evaluation.evaluator import Scores, shared_labels
from capo_jax.evaluation.item_scores import EVERYONE
from capo_jax.evaluation.metrics import table as metrics
from capo_jax.evaluation.metrics.labels import mean_soft_label
from capo_jax.methods.backbone import family_of
from capo_jax.methods.decoder.examples import CUTS
from capo_jax.methods.experiment import Experiment
from capo_jax.methods.scoring import SCORES_FILE, Predict
from capo_jax.models import tokenizer
from capo_jax.settings import registry
from capo_jax.settings.config import flatten
from capo_jax.steps.store import Store
from capo_jax.storage import Record
from capo_jax.workdir import fingerprints, provenance
from capo_jax.workdir.cells import read_scores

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


def fingerprints_of(experiment: Experiment) -> dict[str, str]:
    cell, needs, settings = experiment.inputs, experiment.needs, flatten(experiment.config)
    items = [item for split in cell.whole_corpus.splits.values() for item in split]
    if settings["data.folds"]:  # The same in every fold.
        items.sort(key=lambda item: item.id)
    intensities = [annotation.intensity for item in items for annotation in item.annotations]
    held = content(items) if settings["data.folds"] else cell.whole_corpus.digests
    found = {"release": f"format {storage.FORMAT_VERSION}"}
    found |= {f"{split} data": digest for split, digest in cell.corpus.digests.items()}
    found["corpus"] = storage.digest([held, intensities, cell.whole_corpus.traits])
    found |= {name: about["source"] for name, about in registry.describe(registry.used(settings)).items()}
    if needs:
        found["dtype"] = experiment.subject.model.dtype
    if "decoder" in needs and not (source := cell.model.source).preset:
        found |= {
            "weights": source.fingerprint,
            "tokenizer": tokenizer.fingerprint(cell.language_model.codec.tokenizer),
        }
        found["architecture"] = storage.digest(dataclasses.asdict(source.build().arch))
    if "encoder" in needs:
        found["encoder"] = cell.encoder.source.fingerprint
    if experiment.text_encoder:
        found["eval.encoder"] = experiment.text_encoder.source.fingerprint
    if cell.swaps:
        found["swaps"] = cell.swaps.digest
    files = [key for key in fingerprints.SOURCE_KEYS if settings[key] not in ("", *NAMES)]
    code = {f"{fingerprints.CODE}{step.title} {step.code.kind}": step.code.digest for step in experiment.steps}
    return found | fingerprints.of_sources(settings, files) | code


def make_record(experiment: Experiment, store: Store) -> tuple[Record, Record]:
    """And its scores. Paths are stored, not worked out again, so that the files are found whatever the code becomes."""
    cell, backbone, source = experiment.inputs, experiment.subject, experiment.subject.source
    done = {step.name: store[step].record for step in experiment.steps}
    parts: Record = {"models": {}, "rivals": {}, "guesses": {}, "predictions": []}
    for name, part in (entry for method in experiment.methods for entry in method.record(cell, store).items()):
        parts[name] = parts.get(name, []) + part if isinstance(part, list) else parts.get(name, {}) | part
    parts["scores"] = [store[step].relative(SCORES_FILE) for step in experiment.scores]
    scores = read_scores(store.root, parts)
    trials = {choice.owner: store[choice].record["trials"] for choice in experiment.choices}  # A method's last.
    mends = backbone.mends(cell.language_model.codec) if "decoder" in experiment.needs else []
    return {
        "settings": flatten(experiment.config),
        "tuned": cell.tuned,
        "tuning": [row for rows in trials.values() for row in rows],
        "commit": provenance.commit(),
        "versions": provenance.versions(),
        "devices": {
            "kind": jax.devices()[0].device_kind,
            "mesh": dict(backbone.mesh.shape),
            "processes": jax.process_count(),
        },
        "model": {
            "name": source.name,
            **({"revision": source.revision, "commit": source.commit} if source.is_on_hub else {}),
            "is_encoder": backbone.model.is_encoder,
            "preset": source.preset,
            "config": None if source.preset else source.config,
            "weights": source.fingerprint if experiment.needs and not source.preset else None,
            "family": family(experiment),
            "dtype": backbone.model.dtype,
            **({"mends": mends} if mends else {}),
        },
        "task": dataclasses.asdict(experiment.inputs.corpus.task),
        "data": experiment.inputs.corpus.digests,
        "parameters": backbone.parameters,
        **{total: sum(record.get(total, 0) for record in done.values()) for total in ("tokens", "flops", "seconds")},
        "stages": list(done),
        **parts,
        "receipt": _receipt(experiment, store, scores),
    }, scores


def _receipt(experiment: Experiment, store: Store, scores: Record) -> Record:
    """What it was trained on, what to compare it with, and whom it served."""
    cell, config, corpus = experiment.inputs, experiment.config, experiment.inputs.corpus
    registered = registry.describe(registry.used(flatten(config)))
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
            "targets": cell.annotators,
            "coverage": {name: count / len(corpus.splits["train"]) for name, count in corpus.items_labelled.items()},
            **({"skipped": skipped} if skipped else {}),
        },
        "splits": {split: _split(corpus, items) for split, items in corpus.splits.items() if items},
        **({"leaks": leaks} if (leaks := corpus.notes.get("leaks")) else {}),
        "baselines": {split: _baselines(experiment, split) for split in config.eval.splits},
        "seeds": {"seed": config.seed, "data.split_seed": config.data.split_seed, "data.fold": config.data.fold},
        "selection_rule": f"{_KEPT[config.train.keep]} {_SELECTION_RULE}",
        "cuts": _cuts(experiment, store),
        "warnings": list(dict.fromkeys(text for method in experiment.methods for text in method.warnings(cell, store)))
        + experiment.style_notes,
        **({"registered": registered} if registered else {}),
        "methods": {
            method.name: method.receipt(cell, store)
            | {"scores": {s: served(method.name, s) for s in config.eval.splits}}
            for method in experiment.methods
        },
    }


def _cuts(experiment: Experiment, store: Store) -> Record:
    """By method and split, what was cut or dropped to fit, summed over annotators."""
    cuts: dict[str, collections.Counter] = collections.defaultdict(collections.Counter)
    for step in experiment.own_steps:
        place = step.role if isinstance(step, Predict) else f"{step.title} on train"
        for name, count in store[step].record.get("counts", {}).items():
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
    corpus, scores = experiment.inputs.corpus, Scores()
    mean_C = mean_soft_label(corpus.task, corpus.splits["train"])
    names = {"majority_label": np.eye(len(mean_C))[mean_C.argmax()], "train_mean": mean_C}
    for name, shares_C in names.items():
        labels = shared_labels(corpus.task, corpus.splits[split], shares_C)
        experiment.label_items(split).evaluator(split).score(labels, name, scores)
    return {name: _figures(scores.totals, name, split, "baselines") for name in names}


def _figures(totals: list[Record], method: str, split: str, place: str) -> Record:
    """None where no item has the figure, as when all annotators agree."""
    own = (row for row in totals if (row["method"], row["split"], row["annotator"]) == (method, split, EVERYONE))
    values = {row["metric"]: row["value"] for row in own}
    return {metric: values.get(metric) for metric in metrics.shown_in(place)}
