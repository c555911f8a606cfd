"""Gathers annotations from any reader, and makes a corpus of them."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping

from capo_jax import storage
from capo_jax.console import listed
from capo_jax.data.corpus import SPLITS, Annotation, Corpus, Item, text_key
from capo_jax.data.files.labels import LabelSet, infer_labels
from capo_jax.data.files.names import person_key, plain, spaced
from capo_jax.data.files.options import BY_FILE, BY_INPUTS, ReadOptions
from capo_jax.data.files.refusals import Unclear, with_command
from capo_jax.data.files.roles.cells import is_structure
from capo_jax.data.files.splits import SPLIT_NAMES, seeded_split
from capo_jax.data.tasks import Task
from capo_jax.errors import CapoError

Place = Callable[[], str]  # Put into words only when there is something to say.

_PLACES_SHOWN = 3
_CHARACTERS_SHOWN = 30  # On each side of where two texts part.


@dataclasses.dataclass(slots=True)
class _Draft:
    id: str
    inputs: dict[str, str]
    annotations: list[Annotation]


class Collection:
    """
    Attributes:
        columns: By file, what each column was taken for.
        layouts: By file, the tool that wrote it.
        input_names: By column, its name in the prompt.
        left_out: Columns that could have been inputs, with the reason why they are not.
        textless: The files whose annotations came without their items' text.
        traits: By annotator.
        task: Set by a reader that knows it. Otherwise it is inferred.
        corrected_task: That of the model whose rejected answers are to be read too.
    """

    def __init__(self, options: ReadOptions, corrected_task: Task | None = None) -> None:
        self.options, self.corrected_task = options, corrected_task
        self.columns: dict[str, dict[str, str]] = {}
        self.layouts: dict[str, str] = {}
        self.input_names: dict[str, str] = {}
        self.left_out: dict[str, str] = {}
        self.textless: list[str] = []
        self.traits: dict[str, dict[str, str]] = collections.defaultdict(dict)
        self.task: Task | None = None
        self._drafts: dict[str, dict[str, _Draft]] = {split: {} for split in (*SPLITS, "")}
        self._labels: dict[str, str] = {}  # As typed, with where each first stands.
        self._people: dict[str, set[str]] = collections.defaultdict(set)  # Each one's spellings.
        self._ids: dict[tuple[str, ...], str] = {}
        self._first_unsplit = ""
        self._skipped: collections.Counter[str] = collections.Counter()
        self._skipped_places: dict[str, list[str]] = collections.defaultdict(list)

    def id_of(self, inputs: dict[str, str]) -> str:
        """For an item that is known by its text."""
        key = (*inputs, *inputs.values())
        return self._ids.get(key) or self._ids.setdefault(key, storage.digest(inputs))

    def item(self, place: Place, split: str, item_id: str, inputs: dict[str, str]) -> list[Annotation]:
        """The item's list of annotations, for `add`. A blank input is filled in from the item's other rows."""
        if split and split.casefold() not in SPLIT_NAMES:
            raise CapoError(f"{place()}: the split {split!r} is not train, dev (or validation) or test.")
        drafts = self._drafts[split and SPLIT_NAMES[split.casefold()]]
        if not split and not self._first_unsplit:
            self._first_unsplit = place()
        draft = drafts.get(key := plain(item_id))
        if draft is None:
            draft = drafts[key] = _Draft(item_id, inputs, [])
        elif draft.inputs != inputs:
            for name, text in inputs.items():
                if not draft.inputs.get(name):
                    draft.inputs[name] = text
                elif text and spaced(text) != spaced(draft.inputs[name]):
                    raise Unclear(
                        f"{place()}: item {item_id!r} has two texts in {name!r}, which "
                        f"{_difference(spaced(text), spaced(draft.inputs[name]))}. Mend one, or choose the inputs "
                        "with data.input_columns. If ids are not shared, items can be paired by their text.",
                        item_column=BY_INPUTS,
                    )
        return draft.annotations

    def add(self, place: Place, annotations: list[Annotation], annotation: Annotation) -> None:
        if not (annotation.annotator and annotation.label):
            self.skip(place, "with no label" if annotation.annotator else "with no annotator")
            return
        if annotation.label not in self._labels:
            self._labels[annotation.label] = place()
        if (name := annotation.annotator) not in (spellings := self._people[person_key(name)]):
            spellings.add(name)
            if "\n" in name or is_structure(name):
                raise CapoError(f"{place()}: the name {name[:60]!r} holds JSON or a line break. Is it an annotator?")
        annotations.append(annotation)

    def skip(self, place: Place, reason: str, count: int = 1) -> None:
        self._skipped[reason] += count
        if count and len(self._skipped_places[reason]) < _PLACES_SHOWN:
            self._skipped_places[reason].append(place())

    def corpus(self, name: str, needs_contrasts: bool = True) -> Corpus:
        with with_command("" if self.corrected_task else name, self.options):
            return self._corpus(name, needs_contrasts)

    def _corpus(self, name: str, needs_contrasts: bool) -> Corpus:
        if not self._labels:
            raise CapoError(f"{name} holds no annotation. {' '.join(self._notes())}".strip())
        found = infer_labels(self._labels, self.options)
        names = list(dict.fromkeys(key for own in self._drafts.values() for d in own.values() for key in d.inputs))
        splits = {split: self._items(name, split, names, found) for split in self._drafts}
        if splits[""] and any(splits[split] for split in SPLITS):
            raise CapoError(f"{self._first_unsplit}: no split, though other items have one. Give all a split, or none.")
        if not any(splits.values()):
            raise CapoError(f"{name}: no item has both a text and a label.")
        self._check_labels(name, found.labels)
        if not (self.task or self.corrected_task or self.options.item_column):
            self._check_items(name, splits, needs_contrasts)
        unsplit = splits.pop("")
        splits = seeded_split(unsplit, self.options.split_seed) if unsplit else splits
        items = [item for own in splits.values() for item in own]
        task = self.task or _inferred_task(items, items[0].inputs, found.labels)
        if not self.task or self.options.labels or self.options.scale != "auto":
            task = dataclasses.replace(task, labels=found.labels, ordinal=found.ordinal)
        notes = {
            "columns": self.columns,
            "layouts": self.layouts,
            "split": "seeded" if unsplit else "given",
            "skipped": +self._skipped,
            "warnings": [*found.warnings, *self._notes()],
        }
        return Corpus(name, task, splits, {self._spelling(person): own for person, own in self.traits.items()}, notes)

    def _spelling(self, name: str) -> str:
        own = self._people.get(person_key(name), {name})
        return min(map(plain, own) if len(own) > 1 else own)

    def _check_labels(self, source: str, labels: tuple[str, ...]) -> None:
        """Numbers can stand for people and for labels alike."""
        named = [label for label in labels if person_key(label) in self._people and any(map(str.isalpha, label))]
        if 2 * len(named) > len(labels) and not self.options.labels:
            raise CapoError(
                f"{source}: the labels are the annotators' names, such as {named[0]!r}. Name the columns with "
                "data.label_column and data.annotator_column, or confirm the labels with data.labels."
            )

    def _check_items(self, source: str, splits: Mapping[str, tuple[Item, ...]], needs_contrasts: bool) -> None:
        """That no item has two annotators makes sense for one person's work, or if the user says so."""
        items, named = [item for own in splits.values() for item in own], self.options.annotator_column
        shared = sum(any(a.annotator != item.annotations[0].annotator for a in item.annotations) for item in items)
        is_alone = len(self._people) == 1
        if 2 * shared < len(items) and not is_alone:
            texts = sum(len({text_key(item.inputs.values()) for item in own}) for own in splits.values())
            if 3 * texts <= 2 * len(items):  # As when each annotator's copy of an item has an id of its own.
                raise Unclear(f"{source}: {len(items)} ids have only {texts} texts.", item_column=BY_INPUTS)
        is_alone &= bool(named) or sum(len(item.annotations) > 1 for item in items) <= max(len(items) / 2, 1)
        if needs_contrasts and not (shared or is_alone or named == BY_FILE):
            raise Unclear(
                f"{source}: no item has two annotators. Name the columns with data.annotator_column and "
                f"data.input_columns. If each file is one annotator's, set data.annotator_column={BY_FILE}. "
                f"If people did label different items, set data.item_column, to a column or to {BY_INPUTS}. "
                "If each item truly has one annotator, set capo.contrast_source=samples.",
                **({"annotator_column": BY_FILE} if len(self.columns) > 1 == len(self._people) else {}),
            )

    def _items(self, source: str, split: str, names: list[str], labels: LabelSet) -> tuple[Item, ...]:
        drafts = self._drafts[split]
        people = {name: self._spelling(name) for own in self._people.values() if len(own) > 1 for name in own}
        items = []
        for draft in drafts.values():
            if people:
                _check_spellings(source, draft, people)
            respelt = tuple(
                a
                if label == a.label and a.annotator not in people
                else a._replace(annotator=people.get(a.annotator, a.annotator), label=label)
                for a in draft.annotations
                for label in labels.spelling[a.label]
            )
            if not any(draft.inputs.values()):
                self.skip(f"{source}, item {draft.id}".__str__, "of an item with no text", len(draft.annotations))
            elif respelt:
                inputs = draft.inputs if list(draft.inputs) == names else {n: draft.inputs.get(n, "") for n in names}
                items.append(Item(draft.id, inputs, respelt))
        drafts.clear()
        return tuple(items)

    def _notes(self) -> list[str]:
        notes = [
            f"Skipped {count} row(s) {reason}: {'; '.join(self._skipped_places[reason])}"
            + ("; and more." if count > _PLACES_SHOWN else ".")
            for reason, count in (+self._skipped).items()
        ]
        if self.left_out and not self.options.input_columns:
            shown = listed([f"{name!r} ({reason})" for name, reason in self.left_out.items()])
            notes.append(f"Left out of the prompt: {shown}. data.input_columns chooses the inputs.")
        return notes


def _check_spellings(source: str, draft: _Draft, people: Mapping[str, str]) -> None:
    seen: dict[tuple[str, str], str] = {}
    for own in (own for own in draft.annotations if own.annotator in people):
        if (first := seen.setdefault((people[own.annotator], own.round), plain(own.annotator))) != plain(own.annotator):
            raise CapoError(
                f"{source}: {first!r} and {own.annotator!r} both labelled item {draft.id!r}, and such names count as "
                "one person. If they are two, give one another name. If not, spell them alike."
            )


def _difference(here: str, above: str) -> str:
    at = next(index for index, (ours, theirs) in enumerate(itertools.zip_longest(here, above)) if ours != theirs)
    start, end = max(at - _CHARACTERS_SHOWN, 0), at + _CHARACTERS_SHOWN
    first, second = ("…" * (start > 0) + text[start:end] + "…" * (len(text) > end) for text in (here, above))
    return f"differ from character {at + 1}: {first!r} here, and {second!r} above"


def _inferred_task(items: list[Item], inputs: Iterable[str], labels: tuple[str, ...]) -> Task:
    explained = {bool(a.explanation) for item in items for a in item.annotations}
    choices = f" ({', '.join(labels)})" if len(labels) <= 20 else ""

    def has_two_labels(item: Item) -> bool:
        given = {(a.annotator, a.round, a.label) for a in item.annotations}
        return len({each[:2] for each in given}) < len(given)

    return Task(
        instruction=f"Give a label{choices}{' and explain it' if True in explained else ''}.",
        template="\n".join(f"{name[:1].upper()}{name[1:]}: {{{name}}}" for name in inputs),
        labels=labels,
        multilabel=any(map(has_two_labels, items)),
        needs_explanation=explained == {True},
    )
