"""Which other annotations of an item a target is preferred to."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator

from capo_jax import seeds
from capo_jax.data import crowds
from capo_jax.data.corpus import Annotation, Item, annotators_of
from capo_jax.data.tasks import Task
from capo_jax.errors import CapoError

SAMPLED = ""  # The annotator of a model's sample. No person has this name.

# (task, the target's label, the contrast's label, tolerance) -> admitted
POLICIES: dict[str, Callable[[Task, str, str, int], bool]] = {
    "any": lambda task, ours, theirs, tolerance: True,
    "same_label": lambda task, ours, theirs, tolerance: ours == theirs,
    "different_label": lambda task, ours, theirs, tolerance: ours != theirs,
    "near": lambda task, ours, theirs, tolerance: task.distance(ours, theirs) <= tolerance,
}


@dataclasses.dataclass(frozen=True)
class ContrastPolicy:
    """`rule` is a registered function, from (target, other) to whether it is admitted. Else `name` is in POLICIES."""

    task: Task
    name: str = "any"
    tolerance: int = 1
    max_contrasts: int = 8
    seed: int = 0
    rule: Callable[[Annotation, Annotation], bool] | None = None
    source: str = "people"  # Or "samples", or "both".

    def __post_init__(self) -> None:
        if self.name == "near" and not self.task.ordinal:
            raise CapoError("capo.contrast=near needs ordinal labels, and this data set's are nominal.")

    def admits(self, target: Annotation, other: Annotation) -> bool:
        """Whether the two are by different people and suit the policy."""
        if other.annotator == target.annotator or (self.source == "samples" and other.annotator != SAMPLED):
            return False
        if self.rule:
            return self.rule(target, other)
        return POLICIES[self.name](self.task, target.label, other.label, self.tolerance)

    def candidates(self, item: Item, target: Annotation) -> list[int]:
        """Indices of the admitted annotations that differ from all that the target's author wrote."""
        own = {self.task.response(a.label, a.explanation) for a in item.by(target.annotator)}
        return [
            index
            for index, other in enumerate(item.annotations)
            if self.admits(target, other) and self.task.response(other.label, other.explanation) not in own
        ]

    def equals(self, item: Item, target: Annotation) -> int:
        """How many admitted annotations give the target's very response."""
        admitted = (other for other in item.annotations if self.admits(target, other))
        return sum(self.task.response(*other[1:3]) == self.task.response(*target[1:3]) for other in admitted)

    def contrasts(self, item: Item, target: Annotation) -> list[int]:
        """At most `max_contrasts` of the candidates, in a seeded order, so any prefix is a fair draw."""
        candidates = self.candidates(item, target)
        order = seeds.generator(self.seed, "contrasts", item.id, target.annotator).permutation(len(candidates))
        return [candidates[index] for index in order[: self.max_contrasts]]


def shuffle_authors(items: Iterable[Item], seed: int) -> Iterator[Item]:
    """Deals each item's annotations to its annotators at random, which destroys any personal signal."""
    for item in items:
        rng, author = seeds.generator(seed, "authors", item.id), dict[str, str]()
        for names in (annotators_of([circle]) for circle in crowds.circles(item)):
            author |= {name: names[index] for name, index in zip(names, rng.permutation(len(names)), strict=True)}
        yield item._replace(annotations=tuple(a._replace(annotator=author[a.annotator]) for a in item.annotations))
