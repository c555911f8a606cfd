"""Losses, contrast policies and metrics from outside the package. docs/extending.md describes them."""

import dataclasses
import inspect
import linecache
import re
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from capo_jax.data import contrasts
from capo_jax.errors import CapoError, look_up, unknown
from capo_jax.evaluation.item_scores import KEYS
from capo_jax.evaluation.metrics.table import METRICS
from capo_jax.settings.config import Settings
from capo_jax.steps.step import Value
from capo_jax.training.losses import LOSSES

Function = TypeVar("Function", bound=Callable)


class Registered(Value):
    """A user's function. `text` is that of the `file` which registered it, as it was run, for workers to run too."""

    kind: str
    name: str
    function: Callable
    better: str = dataclasses.field(compare=False)
    file: str = dataclasses.field(compare=False)
    text: str = dataclasses.field(compare=False)

    def __call__(self, *arguments: Any) -> Any:
        try:
            result = self.function(*arguments)
            if self.kind != "loss":
                return float(result) if self.kind == "metric" else bool(result)
            if result.shape != arguments[2].shape[:-1]:
                raise ValueError("it must give one loss for each target, so sum or average over the last axis")
            return result
        except Exception as error:
            lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == self.file]
            place = f"{self.file}, line {lines[-1]}" if lines else self.file
            cause = f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}"
            raise CapoError(f"{place}: the {self.kind} {self.name} failed. {cause}") from error


class _Kind(NamedTuple):
    key: str
    built_in: Collection[str]
    parameters: tuple[str, ...]


_KINDS = {
    "loss": _Kind("capo.loss", LOSSES, ("target", "contrast", "valid", "beta")),
    "contrast": _Kind("capo.contrast", contrasts.POLICIES, ("target", "other")),
    "metric": _Kind("eval.metrics", METRICS, ("text", "own")),
}
_registered: dict[tuple[str, str], Registered] = {}


def register(kind: str, name: str, *, better: str = "higher") -> Callable[[Function], Function]:
    """A decorator that makes a function a "loss", a "contrast" or a "metric", for a config to name."""
    own = look_up(_KINDS, kind, "kind of function")
    if better not in ("higher", "lower", "zero"):
        raise unknown("value of better", better, ("higher", "lower", "zero"))
    if name in own.built_in or name in (*KEYS, "cell", "format_version") or not re.fullmatch(r"[^\W\d][\w-]*", name):
        raise CapoError(f"A {kind} cannot be called {name!r}. Choose a new name of letters, digits and underscores.")

    def add(function: Function) -> Function:
        try:
            inspect.signature(function).bind(*own.parameters)
        except TypeError as error:
            raise CapoError(f"The {kind} {name} must take ({', '.join(own.parameters)}): {error}.") from error
        frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
        file = next(frame.f_code.co_filename for frame in frames if frame.f_code.co_filename != __file__)
        linecache.checkcache(file)
        _registered[kind, name] = Registered(kind, name, function, better, file, "".join(linecache.getlines(file)))
        return function

    return add


def find(kind: str, name: str) -> Registered | None:
    """None for a built-in one. Each call describes the function anew, since what it names may have changed."""
    return dataclasses.replace(_registered[kind, name]) if (kind, name) in _registered else None


def choices() -> dict[str, Collection[str]]:
    """By config key."""
    return {
        own.key: [*own.built_in, *(name for its_kind, name in _registered if its_kind == kind)]
        for kind, own in _KINDS.items()
    }


def used(settings: Settings) -> Iterator[Registered]:
    for kind, own in _KINDS.items():
        names = settings[own.key] if kind == "metric" else [settings[own.key]]
        yield from filter(None, (find(kind, name) for name in names))


def describe(functions: Iterable[Registered]) -> dict[str, Any]:
    """For the receipt, from which a report learns a metric's direction."""
    return {
        f"{own.kind} {own.name}": {"source": own.digest, **({"better": own.better} if own.kind == "metric" else {})}
        for own in functions
    }


def code(cells: Iterable[Settings]) -> list[str]:
    """The text of each file that registers a function which these cells use, for workers to run."""
    return list(dict.fromkeys(own.text for settings in cells for own in used(settings)))
