"""A few annotations by one person, for a model that exists: which it learns from, and which are held out."""

import contextlib
import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from capo_jax import seeds, storage
from capo_jax.console import log
from capo_jax.data.builders import NAMES, load_corpus
from capo_jax.data.corpus import Annotation, Corpus, Item, annotators_of, text_key
from capo_jax.data.files import reading
from capo_jax.data.files.corrections import MODEL_WRITTEN, REJECTED
from capo_jax.data.files.options import ReadOptions
from capo_jax.data.tasks import Task
from capo_jax.errors import CapoError, unknown

_HELD_OUT_SHARE = 0.2
_MOST_HELD_OUT = 200


class Additions(NamedTuple):
    """`rejected` is by training item."""

    corpus: Corpus
    rejected: dict[str, tuple[Annotation, ...]]


def read(source: str, options: Sequence[ReadOptions], task: Task, annotator: str, earlier: Sequence[Item]) -> Additions:
    """With the first of `options` that can read it. `earlier` are the annotator's items that were held out before."""
    found = _corpus(source, options, task, annotator)
    everyone = [name for name in annotators_of(i for own in found.splits.values() for i in own) if "\0" not in name]
    if annotator not in everyone:
        raise CapoError(f"{source}: {unknown('annotator', annotator, everyone)}")
    train: list[Item] = []
    dev: list[Item] = []
    for split, items in found.splits.items():
        into = train if split == "train" or found.notes.get("split") == "seeded" else dev
        into += [_for_task(item, task, annotator, source) for item in items if item.by(annotator)]

    known = {(_key(item), a[:3]) for item in earlier for a in item.annotations}
    train = [item for item in train if not all((_key(item), a[:3]) in known for a in item.by(annotator))]
    trained = set(map(_key, train))
    dev = list({_key(item): item for item in (*earlier, *dev) if _key(item) not in trained}.values())[:_MOST_HELD_OUT]
    if not dev and len(train) > 1:
        order = sorted(train, key=lambda i: (bool(i.by(annotator + MODEL_WRITTEN)), seeds.derive("held out", _key(i))))
        count = min(max(round(_HELD_OUT_SHARE * len(train)), 1), _MOST_HELD_OUT)
        dev, train = order[:count], order[count:]
    if not (train and dev):
        lack = "one to hold out" if train else "training annotation that is not held out already"
        raise CapoError(f"{source} has too few annotations by {annotator}: it leaves no {lack}.")

    train, dev = _named(train), _named(dev)
    rejected = {item.id: own for item in train if (own := item.by(annotator + REJECTED))}
    splits = {"train": train, "dev": dev, "test": []}
    kept = {split: tuple(i._replace(annotations=i.by(annotator)) for i in own) for split, own in splits.items()}
    return Additions(Corpus(source, task, kept), rejected)


def _corpus(source: str, options: Sequence[ReadOptions], task: Task, annotator: str) -> Corpus:
    if source in NAMES:
        return load_corpus(source)
    if len(options) > 1:
        with contextlib.suppress(CapoError):
            return _corpus(source, options[:1], task, annotator)
        return _corpus(source, options[1:], task, annotator)
    inputs = options[0].input_columns or tuple(task.input_names)
    own = dataclasses.replace(options[0].for_files(), labels=task.labels, input_columns=inputs)
    files = reading.find_files(source, own)
    collection = reading.collect([file._replace(author=file.author or annotator) for file in files], own, task)
    collection.named_after_files = False  # One person's file needs no column of annotators.
    corpus = collection.corpus(source)
    for warning in corpus.notes["warnings"]:
        log.warning("%s", warning)
    return corpus


def _for_task(item: Item, task: Task, annotator: str, source: str) -> Item:
    """With the task's names for its inputs."""
    inputs = {name.casefold(): text for name, text in item.inputs.items()}
    if missing := [name for name in task.input_names if name.casefold() not in inputs]:
        raise CapoError(f"{source} has no input {missing[0]!r}. The model's task has: {', '.join(task.input_names)}.")
    for own in item.by(annotator):
        if own.label not in task.labels:
            raise CapoError(f"{source}, item {item.id}: {unknown('label', own.label, task.labels)}")
        if task.needs_explanation and not own.explanation:
            raise CapoError(f"{source}, item {item.id}: no explanation, which every answer of this model has.")
    return item._replace(inputs={name: inputs[name.casefold()] for name in task.input_names})


def _key(item: Item) -> str:
    return text_key(item.inputs.values())


def _named(items: Iterable[Item]) -> list[Item]:
    """By their text, since ids from several files and splits can clash. Items with one text become one."""
    found: dict[str, Item] = {}
    for item in items:
        item_id = storage.digest(_key(item))
        earlier = found[item_id].annotations if item_id in found else ()
        found[item_id] = Item(item_id, item.inputs, earlier + item.annotations)
    return sorted(found.values(), key=lambda item: item.id)
