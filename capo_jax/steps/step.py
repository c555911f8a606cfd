"""A step is a frozen record of all that it reads, and its name is a hash of that record and of its code."""

import dataclasses
import functools
import typing
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from capo_jax import storage
from capo_jax.console import listed
from capo_jax.errors import CapoError
from capo_jax.steps import code
from capo_jax.steps.description import Describer
from capo_jax.storage import Record

if TYPE_CHECKING:
    from capo_jax.steps.store import Attempt, Context


@typing.dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(dataclasses.field,))
class Value:
    """A subclass is a frozen dataclass that is hashed by its content, once."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, eq=False)(cls)

    @functools.cached_property
    def description(self) -> tuple[Record, Describer]:
        """Its fields as JSON, and what was met in them."""
        met = Describer()
        return met.fields(self), met

    @functools.cached_property
    def digest(self) -> str:
        return storage.digest(self.description[0])

    def describe_to(self, other: Describer) -> Any:
        fields, met = self.description
        other.roots |= met.roots
        other.steps |= met.steps
        return fields

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Value) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)


class Step(Value):
    """It is never given a config, so it can read nothing that its name leaves out.

    Attributes:
        title: Starts the name of its folder.
        owner: The annotator, member or split that it works for.
        is_on_host: It hardly needs the device, so it can run while other steps have that.
    """

    title: str
    owner: str
    is_on_host: ClassVar[bool] = False

    @classmethod
    def run(cls, attempts: Sequence["Attempt"], context: "Context") -> Iterable[Record | CapoError]:
        """Does the steps of one group. Gives the record of each, or the error that it alone has met."""
        return (attempt.step.run_alone(attempt, context) for attempt in attempts)

    def run_alone(self, attempt: "Attempt", context: "Context") -> Record:
        raise NotImplementedError

    @property
    def group(self) -> Hashable:
        """Equal for the steps of one class that can run as one program."""
        return None

    def group_size(self, context: "Context") -> int:
        return 1

    def cost(self, context: "Context") -> Record | None:
        """Its steps, tokens and FLOPs of training, counted with no weights. None if they cannot be counted so."""
        return {}

    @property
    def role(self) -> str:
        """With `owner`, it tells the steps of a cell apart."""
        return self.title

    @functools.cached_property
    def name(self) -> str:
        return f"{self.title}-{storage.digest([self.digest, self.code.digest])}"

    @functools.cached_property
    def roots(self) -> frozenset[code.Root]:
        """The classes and functions among its fields and those of earlier steps, whose methods it may call."""
        return frozenset({*self.description[1].roots, ("", "run_alone")})

    @property
    def code(self) -> code.Code:
        return code.reached(self.roots)

    @property
    def needs(self) -> list["Step"]:
        return list(self.description[1].steps.values())

    def describe_to(self, other: Describer) -> str:
        other.roots |= self.roots
        other.steps[self.name] = self
        return self.name

    def about(self) -> Record:
        """What its marker says of it."""
        own = {"role": self.role, "owner": self.owner, "needs": [step.name for step in self.needs]}
        return own | {"fields": self.description[0], "code": self.code.files}

    def change_from(self, earlier: Record) -> str:
        """Why it is not the step that has the marker `earlier`."""
        if "fields" not in earlier:
            return "an earlier release stored it"
        if followed := {step.role: None for step in self.needs if step.name not in earlier["needs"]}:
            return f"it follows {listed(list(followed))}"
        if fields := list(dict.fromkeys(_differences(self.description[0], earlier["fields"], ""))):
            return f"its {listed(fields)} changed"
        return f"the code in {listed(list(_differences(self.code.files, earlier['code'], '')))} changed"


def with_needs(steps: Iterable[Step]) -> list[Step]:
    """Each once, and after all that it needs."""
    found: dict[str, Step] = {}

    def visit(step: Step) -> None:
        if step.name not in found:
            for earlier in step.needs:
                visit(earlier)
            found[step.name] = step

    for step in steps:
        visit(step)
    return list(found.values())


def title_of(steps: Sequence[Step]) -> str:
    """Of a group, for its progress."""
    roles, owners = (list(dict.fromkeys(getattr(step, name) for step in steps)) for name in ("role", "owner"))
    together = f" ({len(steps)} together)" * (len(steps) > len(owners))
    return f"{listed(roles, 2)} {listed(owners, 4)}".strip() + together


def _differences(ours: Any, theirs: Any, path: str) -> Iterator[str]:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for key in {**ours, **theirs}:
            yield from _differences(ours.get(key), theirs.get(key), f"{path}.{key}".lstrip("."))
    elif ours != theirs:
        yield path
