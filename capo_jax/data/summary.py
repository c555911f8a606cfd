"""Counts and warnings about a corpus, for `capo data check`."""

import collections
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from capo_jax.data.contrasts import POLICIES
from capo_jax.data.corpus import Corpus, Item, annotators_of, text_key
from capo_jax.data.tasks import Task
from capo_jax.data.words import words

_NAMES_SHOWN = 5


def summarize(corpus: Corpus) -> dict[str, Any]:
    splits = {}
    for split, items in corpus.splits.items():
        labels = collections.Counter(annotation.label for item in items for annotation in item.annotations)
        splits[split] = {
            "items": len(items),
            "annotations": labels.total(),
            "annotators": len(annotators_of(items)),
            "pairs": count_pairs(corpus.task, items),
            "labels": {label: labels[label] for label in corpus.task.labels},
        }
    return {
        "source": corpus.name,
        "splits": splits,
        "written": _written(corpus),
        "scale": "ordinal" if corpus.task.ordinal else "nominal",
        "prompt": corpus.task.prompt({}),
        "example": corpus.example(),
        "traits": sorted({name for own in corpus.traits.values() for name in own}),
        "columns": {},
        "layouts": {},
        "split": "given",
        "skipped": {},
        **corpus.notes,
        "warnings": [*corpus.notes.get("warnings", []), *_item_warnings(corpus), *_annotator_warnings(corpus)],
    }


def _written(corpus: Corpus) -> dict[str, dict[str, int]]:
    """By annotator, their annotations in each split and their words in train. Who has the most in train is first."""
    counts: dict[str, dict[str, int]] = collections.defaultdict(lambda: dict.fromkeys([*corpus.splits, "words"], 0))
    for split, items in corpus.splits.items():
        for annotation in (annotation for item in items for annotation in item.annotations):
            counts[annotation.annotator][split] += 1
            if split == "train" and annotation.explanation:
                counts[annotation.annotator]["words"] += len(words(annotation.explanation))
    return dict(sorted(counts.items(), key=lambda entry: (-entry[1]["train"], entry[0])))


def count_pairs(task: Task, items: Sequence[Item]) -> dict[str, int]:
    """By policy, ordered pairs of annotations by two people. It counts labels, so a crowd's item is not quadratic."""
    groups: collections.Counter[tuple[str, ...]] = collections.Counter()
    for item in items:
        groups[tuple(sorted(a.label for a in item.annotations))] += 1
        if len({a.annotator for a in item.annotations}) < len(item.annotations):
            own = collections.defaultdict(list)
            for annotation in item.annotations:
                own[annotation.annotator].append(annotation.label)
            groups.subtract(tuple(sorted(labels)) for labels in own.values() if len(labels) > 1)
    pairs: collections.Counter[tuple[str, str]] = collections.Counter()
    for labels, times in groups.items():
        for (ours, m), (theirs, n) in itertools.product(collections.Counter(labels).items(), repeat=2):
            pairs[ours, theirs] += times * m * (n - (ours == theirs))
    policies = {name: admits for name, admits in POLICIES.items() if name != "near" or task.ordinal}
    return {name: sum(n for pair, n in pairs.items() if admits(task, *pair, 1)) for name, admits in policies.items()}


def _item_warnings(corpus: Corpus) -> Iterator[str]:
    train = corpus.splits["train"]
    yield from (f"There are no {split} items." for split, items in corpus.splits.items() if not items)
    counts = {"train items have one annotator, and so no contrast": sum(len(annotators_of([i])) < 2 for i in train)}
    texts = {split: [text_key(item.inputs.values()) for item in items] for split, items in corpus.splits.items()}
    for first, second in itertools.combinations(texts, 2):
        shared = sum(map(set(texts[first]).__contains__, texts[second]))
        outcome = "a run does not score them" if first == "train" else "they are shared between splits"
        counts[f"{second} items have the same text as a {first} item, so {outcome}"] = shared
    written = {(a.annotator, a.explanation) for item in train for a in item.annotations if a.explanation}
    for split in ("dev", "test"):
        copies = sum((a.annotator, a.explanation) in written for i in corpus.splits[split] for a in i.annotations)
        counts[f"{split} explanations stand verbatim in their annotator's train data"] = copies
    everything = [item.annotations for items in corpus.splits.values() for item in items]
    counts["annotations repeat another of their item exactly, and are kept"] = sum(
        len(own) - len(set(own)) for own in everything
    )
    if written:
        blank = sum(not a.explanation for own in everything for a in own)
        counts["annotations have no explanation, and train on their label alone"] = blank
    yield from (f"{count} {what}." for what, count in counts.items() if count)


def _annotator_warnings(corpus: Corpus) -> Iterator[str]:
    everyone = annotators_of(item for items in corpus.splits.values() for item in items)
    contrasted: set[str] = set()
    for item in corpus.splits["train"]:
        if waiting := {a.annotator for a in item.annotations} - contrasted:
            responses = {(a.label, a.explanation) for a in item.annotations}
            contrasted |= {name for name in waiting if responses - {(a.label, a.explanation) for a in item.by(name)}}
    groups = {
        "are unseen in training, so they get no model": set(everyone) - set(corpus.annotators),
        "have no contrast in training, so CAPO cannot train them": set(corpus.annotators) - contrasted,
    }
    yield from (f"{len(names)} annotator(s) {what}: {_some(names)}." for what, names in groups.items() if names)


def _some(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:_NAMES_SHOWN]) + (" and more" if len(names) > _NAMES_SHOWN else "")
