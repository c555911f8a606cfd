"""`eval.source`: another file by the same annotators, as the test split."""

import dataclasses

from capo_jax.data.builders import NAMES, load_corpus
from capo_jax.data.corpus import Annotation, Corpus, annotators_of
from capo_jax.data.files.names import person_key
from capo_jax.data.files.options import ReadOptions
from capo_jax.errors import CapoError


def tested_on(corpus: Corpus, source: str, options: ReadOptions) -> Corpus:
    """With the test split that `source` gives, or else with all of its items. A file is read as `options` say."""
    other = load_corpus(source, ReadOptions() if source in NAMES else options.for_files(), needs_contrasts=False)
    other = other.without(set(options.exclude) & set(annotators_of(i for own in other.splits.values() for i in own)))
    has_own = other.notes.get("split") != "seeded" and other.splits["test"]
    splits = {"test": other.splits["test"]} if has_own else {split: own for split, own in other.splits.items() if own}
    items = [item for own in splits.values() for item in own]
    spelt = {person_key(name): name for name in corpus.annotators}

    def respelt(own: Annotation) -> Annotation:
        return own._replace(annotator=spelt.get(person_key(own.annotator), own.annotator))

    if len({item.id for item in items}) < len(items):
        items = [item._replace(id=f"{split}/{item.id}") for split, own in splits.items() for item in own]
    items = [item._replace(annotations=tuple(map(respelt, item.annotations))) for item in items]

    task, place = corpus.task, f"eval.source={source}"
    if missing := [name for name in task.input_names if name not in items[0].inputs]:
        raise CapoError(
            f"{place} has no input {missing[0]!r}, which {corpus.name} has. It has: {', '.join(items[0].inputs)}."
        )
    if strange := sorted({a.label for item in items for a in item.annotations} - set(task.labels)):
        raise CapoError(f"{place} has the label {strange[0]!r}. Those of {corpus.name} are: {', '.join(task.labels)}.")
    known, everyone = set(corpus.annotators), annotators_of(items)
    if known.isdisjoint(everyone):
        raise CapoError(f"{place} has none of the annotators of {corpus.name}. Its first is {everyone[0]!r}.")

    items = [item._replace(inputs={name: item.inputs[name] for name in task.input_names}) for item in items]
    warnings = [*other.notes.get("warnings", [])]
    if unseen := len(set(everyone) - known):
        warnings.append(f"{unseen} annotators are unseen in training, so they have no model.")
    notes = {**corpus.notes, "warnings": [*corpus.notes.get("warnings", []), *(f"{place}: {w}" for w in warnings)]}
    return dataclasses.replace(corpus, splits={**corpus.splits, "test": tuple(items)}, notes=notes)
