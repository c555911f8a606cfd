"""A few annotations by one person, for a model that exists: which it learns from, and which are held out."""

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from capo_jax import seeds, storage
from capo_jax.console import log
from capo_jax.data import given
from capo_jax.data.builders import NAMES, load_corpus
from capo_jax.data.corpus import Annotation, Corpus, Item, annotators_of, text_key
from capo_jax.data.files import reading
from capo_jax.data.files.corrections import MODEL_WRITTEN, REJECTED
from capo_jax.data.files.options import BY_FILE, ReadOptions
from capo_jax.data.tasks import Task
from capo_jax.errors import CapoError, unknown

_HELD_OUT_SHARE = 0.2
_ENOUGH_HELD_OUT, _MOST_HELD_OUT = 10, 200


class Additions(NamedTuple):
    """`rejected` is by training item."""

    corpus: Corpus
    rejected: dict[str, tuple[Annotation, ...]]


class History(NamedTuple):
    """What the model has met of the annotator: the items that were held out, and by `id_of` the others."""

    held_out: Sequence[Item] = ()
    trained: Collection[str] = ()
    test: Collection[str] = ()


def id_of(item: Item) -> str:
    """By its text, since ids from several files and splits can clash."""
    return storage.digest(text_key(item.inputs.values()))


def read(source: str, options: Sequence[ReadOptions], task: Task, annotator: str, history: History) -> Additions:
    """With the first of `options` that can read it."""
    found = _first_reading(source, options, task, annotator)
    train: list[Item] = []
    dev: list[Item] = []
    for split, items in found.splits.items():
        for item in (item for item in items if item.by(annotator)):
            is_given = split != "train" and found.notes.get("split") != "seeded"
            into = dev if is_given and not item.by(annotator + MODEL_WRITTEN) else train
            into.append(_for_task(item, task, annotator, source))

    train, dev = _held_out(train, dev, annotator, history)
    if not (train and dev):
        lack = "new one in their own words to hold out" if train else "training annotation that is not held out already"
        raise CapoError(f"{source} has too few annotations by {annotator}: it leaves no {lack}.")
    if count := sum(id_of(item) in history.test for item in train):
        log.warning("%d of the items to learn from are the first run's test items, so do not test on those.", count)

    train, dev = _named(train), _named(dev)
    rejected = {item.id: own for item in train if (own := item.by(annotator + REJECTED))}
    splits = {"train": train, "dev": dev, "test": []}
    kept = {split: tuple(i._replace(annotations=i.by(annotator)) for i in own) for split, own in splits.items()}
    return Additions(Corpus(source, task, kept), rejected)


def _held_out(train: list[Item], dev: list[Item], annotator: str, history: History) -> tuple[list[Item], list[Item]]:
    """Both anew. What a model has written or learnt from is never held out. What was stays, unless corrected."""
    earlier = {id_of(item): {own[:3] for own in item.annotations} for item in history.held_out}

    def is_news(item: Item) -> bool:
        if (known := earlier.get(id_of(item))) is None:
            return True
        return not item.by(annotator + MODEL_WRITTEN) and any(own[:3] not in known for own in item.by(annotator))

    train = list(filter(is_news, train))
    learnt = {*map(id_of, train), *history.trained}
    dev = list({id_of(i): i for i in (*history.held_out, *filter(is_news, dev)) if id_of(i) not in learnt}.values())
    wanted = max(round(_HELD_OUT_SHARE * (len(train) + len(dev))), 1)
    count = min(wanted, _ENOUGH_HELD_OUT if dev else _MOST_HELD_OUT) - len(dev)
    accepted = {id_of(item) for item in train if item.by(annotator + MODEL_WRITTEN)}
    fresh = [item for item in train if id_of(item) not in history.trained and id_of(item) not in accepted]
    fresh.sort(key=lambda item: seeds.derive("held out", id_of(item)))
    drawn = {id_of(item) for item in fresh[: max(min(count, len(train) - 1), 0)]}
    return [i for i in train if id_of(i) not in drawn], [*dev, *(i for i in train if id_of(i) in drawn)][
        :_MOST_HELD_OUT
    ]


def _first_reading(source: str, options: Sequence[ReadOptions], task: Task, annotator: str) -> Corpus:
    faults = []
    for own in options:
        try:
            corpus = load_corpus(source) if source in NAMES else _of_files(source, own, task, annotator)
        except CapoError as error:
            faults.append(str(error))
            continue
        everyone = annotators_of(item for split in corpus.splits.values() for item in split)
        if annotator in everyone:
            return corpus
        people = [name for name in everyone if not name.endswith((REJECTED, MODEL_WRITTEN))]
        faults.append(f"{source}: {unknown('annotator', annotator, people)}")
    raise CapoError("\nWithout the first run's settings for reading files: ".join(dict.fromkeys(faults)))


def _of_files(source: str, options: ReadOptions, task: Task, annotator: str) -> Corpus:
    inputs = options.input_columns or tuple(task.input_names)
    own = dataclasses.replace(options.for_files(), labels=task.labels, input_columns=inputs)
    files = reading.find_files(given.place(source), own)
    collection = reading.collect([file._replace(author=file.author or annotator) for file in files], own, task)
    corpus = collection.corpus(source)
    for warning in corpus.notes["warnings"]:
        log.warning("%s", warning)
    if any(own.get(BY_FILE) == "annotator" for own in collection.columns.values()) and len(files) == 1:
        log.info("%s has no column of annotators, so all its rows are taken as one person's.", source)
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


def _named(items: Iterable[Item]) -> list[Item]:
    """Items with one text become one."""
    found: dict[str, Item] = {}
    for item in items:
        item_id = id_of(item)
        earlier = found[item_id].annotations if item_id in found else ()
        found[item_id] = Item(item_id, item.inputs, earlier + item.annotations)
    return sorted(found.values(), key=lambda item: item.id)
