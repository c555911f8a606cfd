"""Items, their annotations, and the subsets that a study takes of them."""

import collections
import dataclasses
import functools
import math
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple, Self

from capo_jax import seeds, storage
from capo_jax.data.tasks import Task
from capo_jax.errors import CapoError, unknown

SPLITS = ("train", "dev", "test")
NEW = "new"  # The split of items that a user asks about after a run.
SAFE_REMOVAL = 0.05


class Annotation(NamedTuple):
    """One label with its explanation. An annotator who gives two labels has two annotations."""

    annotator: str
    label: str
    explanation: str
    round: str = ""  # Or a time. It tells a repeat from a second label.
    intensity: str = ""  # A number, if the annotator said how strongly the label applies.


class Item(NamedTuple):
    """`id` is unique within a split. The same id in another split is another item."""

    id: str
    inputs: Mapping[str, str]
    annotations: tuple[Annotation, ...]

    def by(self, annotator: str) -> tuple[Annotation, ...]:
        return tuple(annotation for annotation in self.annotations if annotation.annotator == annotator)


def annotators_of(items: Iterable[Item]) -> tuple[str, ...]:
    return tuple(sorted({annotation.annotator for item in items for annotation in item.annotations}))


def content(items: Iterable[Item]) -> list:
    """What the hash of a split covers. Intensities are hashed apart."""
    return [(item.id, item.inputs, [annotation[:4] for annotation in item.annotations]) for item in items]


def keeping(items: Iterable[Item], is_kept: Callable[[Item, str], bool]) -> tuple[Item, ...]:
    """`is_kept` is asked of each item and annotator. An item with no annotation left goes too."""
    kept = ((item, tuple(a for a in item.annotations if is_kept(item, a.annotator))) for item in items)
    return tuple(item._replace(annotations=own) for item, own in kept if own)


def covering(items: Iterable[Item], annotators: Iterable[str], count: int, seed: int) -> set[str]:
    """The ids of a seeded draw in which each annotator has at least `count` items, or all that they have."""
    left, drawn = collections.Counter(dict.fromkeys(annotators, count)), set()
    for item in sorted(items, key=lambda item: seeds.derive(seed, "covering", item.id)):
        if any(left[name] > 0 for name in annotators_of([item])):
            drawn.add(item.id)
            left.subtract(annotators_of([item]))
    return drawn


def removal_warning(removed: int, annotators: int) -> list[str]:
    warning = (
        f"Removing {removed} of {annotators} annotators is more than {SAFE_REMOVAL:.0%}, "
        "and is likely to remove real disagreement with the noise."
    )
    return [warning] if removed > SAFE_REMOVAL * annotators else []


def text_key(texts: Iterable[str]) -> str:
    """Equal for texts that differ only in letter case, spacing and whether accents are part of their letters."""
    return unicodedata.normalize("NFC", "\n".join(" ".join(text.split()) for text in texts)).casefold()


@dataclasses.dataclass(frozen=True)
class Corpus:
    """
    Attributes:
        traits: By annotator, what is known of them.
        notes: How it was read, for `capo data check`.
    """

    name: str
    task: Task
    splits: Mapping[str, tuple[Item, ...]]
    traits: Mapping[str, Mapping[str, str]] = dataclasses.field(default_factory=dict)
    notes: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def annotators(self) -> tuple[str, ...]:
        """Everyone who has training annotations."""
        return annotators_of(self.splits["train"])

    @functools.cached_property
    def items_labelled(self) -> dict[str, int]:
        """How many training items each of `annotators` labelled, in their order."""
        counts = collections.Counter(name for item in self.splits["train"] for name in annotators_of([item]))
        return {name: counts[name] for name in self.annotators}

    @functools.cached_property
    def annotations_written(self) -> collections.Counter[str]:
        """How many training annotations each annotator has."""
        return collections.Counter(a.annotator for item in self.splits["train"] for a in item.annotations)

    @functools.cached_property
    def digests(self) -> dict[str, str]:
        """For each split, a hash of its content and of the task."""
        task = {name: value for name, value in vars(self.task).items() if name != "explains_first"}  # A setting.
        return {split: storage.digest([task, content(items)]) for split, items in self.splits.items()}

    def example(self) -> str:
        """One whole prompt and response, as a model gets them."""
        item = next(item for items in self.splits.values() for item in items)
        annotation = max(item.annotations, key=lambda annotation: bool(annotation.explanation))
        return self.task.prompt(item.inputs) + self.task.response(annotation.label, annotation.explanation).rstrip()

    def prompted(self, instruction: str, template: str) -> Self:
        """With another instruction and template, where they are not empty."""
        task = dataclasses.replace(
            self.task, instruction=instruction or self.task.instruction, template=template or self.task.template
        )
        known = list(next(item for items in self.splits.values() for item in items).inputs)
        if not task.input_names:
            raise CapoError(f"data.template shows no input. Write one as in {{{known[0]}}}.")
        if missing := [name for name in task.input_names if name not in known]:
            raise unknown("input in data.template", missing[0], known)
        return dataclasses.replace(self, task=task)

    def without(self, annotators: Collection[str]) -> Self:
        """Items that only they labelled go too."""
        if not annotators:
            return self
        everyone, gone = annotators_of(item for items in self.splits.values() for item in items), set(annotators)
        if missing := gone - set(everyone):
            raise unknown("annotator in data.exclude", min(missing), everyone)
        if len(gone) == len(everyone):
            raise CapoError("data.exclude leaves no annotator.")
        splits = {split: keeping(items, lambda _, name: name not in gone) for split, items in self.splits.items()}
        warnings = [*self.notes.get("warnings", []), *removal_warning(len(gone), len(everyone))]
        return dataclasses.replace(self, splits=splits, notes={**self.notes, "warnings": warnings})

    def without_leaks(self) -> Self:
        """Without the dev and test items whose inputs stand in train too. The note "leaks" counts them by split."""
        names = self.task.input_names

        def shown(item: Item) -> str:
            return text_key(item.inputs[name] for name in names)

        seen = set(map(shown, self.splits["train"]))
        splits = {
            split: items if split == "train" else tuple(item for item in items if shown(item) not in seen)
            for split, items in self.splits.items()
        }
        leaks = {split: count for split, own in splits.items() if (count := len(self.splits[split]) - len(own))}
        if not leaks:
            return self
        said = [
            f"{n} {split} item(s) have the inputs of a train item, and are not scored." for split, n in leaks.items()
        ]
        notes = {**self.notes, "leaks": leaks, "warnings": [*self.notes.get("warnings", []), *said]}
        return dataclasses.replace(self, splits=splits, notes=notes)

    def first(self, count: int) -> Self:
        splits = {split: items[:count] for split, items in self.splits.items()}
        return dataclasses.replace(self, splits=splits)

    def train_fraction(self, fraction: float, seed: int) -> Self:
        """For one seed, a smaller fraction is a subset of a larger one."""
        train = self.splits["train"]
        count = math.ceil(round(fraction * len(train), 9))
        kept = sorted(seeds.generator(seed, "fraction").permutation(len(train))[:count])
        return dataclasses.replace(self, splits={**self.splits, "train": tuple(train[i] for i in kept)})

    def per_annotator(self, count: int, seed: int, annotators: Collection[str] = ()) -> Self:
        """`annotators`, or else all, keep `count` training annotations. For one seed, fewer are a subset of more.

        Everyone takes the items in one order, so those who share items keep the same ones, and with them their
        contrasts. A count of 0 keeps everything.
        """
        if not count:
            return self
        train, left = self.splits["train"], dict.fromkeys(annotators or self.annotators, count)
        kept: dict[str, list[Annotation]] = collections.defaultdict(list)
        for item in sorted(train, key=lambda item: seeds.derive(seed, "per_annotator", item.id)):
            for annotation in item.annotations:
                if left.get(annotation.annotator) != 0:
                    kept[item.id].append(annotation)
                if left.get(annotation.annotator):
                    left[annotation.annotator] -= 1
        train = tuple(item._replace(annotations=tuple(kept[item.id])) for item in train if item.id in kept)
        return dataclasses.replace(self, splits={**self.splits, "train": train})

    def limited(self, annotators: Collection[str], count: int, seed: int) -> Self:
        """These annotators keep `count` of their training items. For one seed, fewer are a subset of more."""
        train, kept = self.splits["train"], {}
        for name in annotators:
            own = (item.id for item in train if item.by(name))
            kept[name] = set(sorted(own, key=functools.partial(seeds.derive, seed, "limited", name))[:count])
        train = keeping(train, lambda item, name: name not in kept or item.id in kept[name])
        return dataclasses.replace(self, splits={**self.splits, "train": train})

    def fold(self, index: int, folds: int) -> Self:
        """All items split anew: fold `index` is test, the next is dev and the rest are train.

        Items with the same first input (for NLI, the context) share a fold. Ids become "split/id".
        """
        contexts: dict[str, list[Item]] = {}
        for split, items in self.splits.items():
            for item in items:
                context = next(iter(item.inputs.values()))
                contexts.setdefault(context, []).append(item._replace(id=f"{split}/{item.id}"))
        if len(contexts) < folds:
            raise CapoError(f"data.folds is {folds}, but {self.name} has only {len(contexts)} contexts.")
        parts: list[list[Item]] = [[] for _ in range(folds)]
        for context in sorted(contexts, key=lambda text: seeds.derive("fold", text)):
            min(parts, key=len).extend(contexts[context])
        test, dev, *train = parts[index:] + parts[:index]
        splits = {"train": tuple(i for part in train for i in part), "dev": tuple(dev), "test": tuple(test)}
        return dataclasses.replace(self, splits=splits)
