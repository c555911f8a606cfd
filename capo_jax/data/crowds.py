"""Keeps the work on a crowd in proportion to its annotations: each annotator meets a bounded number of others."""

import collections
import math
from collections.abc import Iterable, Sequence

from capo_jax import seeds
from capo_jax.data.corpus import Item, annotators_of

CROWD = 12  # More annotators than this are summarised, and not shown one by one.
CIRCLE = 32  # The most annotators of one item whose responses are set against one another.
LINEUP = 64  # The most whom one classifier tells apart, and the most for a table with rows for each pair.


def dealt(names: Sequence[str], most: int, *key: str) -> list[list[str]]:
    """The fewest groups of at most `most`, drawn at random and equal in size. Each is sorted."""
    count = math.ceil(len(names) / most)
    order = sorted(names, key=lambda name: seeds.derive(*key, name)) if count > 1 else names
    return [sorted(order[start::count]) for start in range(count)]


def circles(item: Item) -> list[Item]:
    """The item once for each circle of its annotators, with their annotations alone. Most items have one circle."""
    if len(item.annotations) <= CIRCLE:
        return [item]
    groups = dealt(annotators_of([item]), CIRCLE, "circle", item.id)
    circle_of = {name: index for index, names in enumerate(groups) for name in names}
    annotations: list[list] = [[] for _ in groups]
    for annotation in item.annotations:
        annotations[circle_of[annotation.annotator]].append(annotation)
    return [item._replace(annotations=tuple(own)) for own in annotations]


def by_annotator(items: Iterable[Item]) -> dict[str, list[Item]]:
    """Each annotator's items, in their order, as that annotator's circle has them."""
    found = collections.defaultdict(list)
    for circle in (circle for item in items for circle in circles(item)):
        for name in annotators_of([circle]):
            found[name].append(circle)
    return dict(found)


def rejoined(parts: Iterable[Item]) -> dict[str, Item]:
    """By id, the items that these are circles of. A circle may be given many times."""
    found: dict[str, dict[str, Item]] = collections.defaultdict(dict)
    for part in parts:
        found[part.id][part.annotations[0].annotator] = part
    return {
        item_id: next(iter(own.values()))._replace(annotations=tuple(a for c in own.values() for a in c.annotations))
        for item_id, own in found.items()
    }
