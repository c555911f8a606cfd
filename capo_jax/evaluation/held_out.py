"""The human text from which a judge may learn who writes how.

A judge who knew the models' training text would rate a model that repeats it above the person.
"""

from collections.abc import Iterable, Mapping, Sequence

from capo_jax.data.corpus import Item, text_key

Splits = Mapping[str, Sequence[Item]]

_MAY_READ = {"dev": ("dev",), "test": ("dev", "test")}  # Settings are chosen on dev, so scoring it reads no test item.


def as_scored(explanation: str) -> str:
    return " ".join(explanation.split())


def explanations(items: Iterable[Item]) -> list[str]:
    return [as_scored(a.explanation) for item in items for a in item.annotations if a.explanation]


def inputs_key(item: Item) -> str:
    """Items with the same inputs are one item to a judge, whatever their ids and splits."""
    return text_key(item.inputs.values())


def untrained_on(splits: Splits, split: str) -> list[Item]:
    """The items that a judge of `split` may read, less the one that it scores.

    They keep only explanations that stand nowhere in train, and only by authors who explain there: nobody else has
    a model.
    """
    seen = {"", *explanations(splits["train"])}
    authors = {a.annotator for item in splits["train"] for a in item.annotations if a.explanation}
    items = []
    for item in (item for name in _MAY_READ[split] for item in splits.get(name, ())):
        kept = tuple(a for a in item.annotations if a.annotator in authors and as_scored(a.explanation) not in seen)
        if kept:
            items.append(item._replace(annotations=kept))
    return items
