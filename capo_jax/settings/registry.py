"""Losses, contrast policies and metrics from outside the package. docs/extending.md describes them."""

import functools
import inspect
import linecache
import re
import traceback
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from capo_jax import storage
from capo_jax.data import contrasts
from capo_jax.errors import CapoError, look_up, unknown
from capo_jax.evaluation.item_scores import KEYS
from capo_jax.evaluation.metrics.answers import ItemAnswer
from capo_jax.evaluation.metrics.table import METRICS, Metric
from capo_jax.settings.config import Settings
from capo_jax.training.objectives import LOSSES

Function = TypeVar("Function", bound=Callable)


class _Kind(NamedTuple):
    key: str
    table: dict[str, Any]
    built_in: Collection[str]
    parameters: tuple[str, ...]


_KINDS = {
    "loss": _Kind("capo.loss", LOSSES, tuple(LOSSES), ("target", "contrast", "valid", "beta")),
    "contrast": _Kind("capo.contrast", contrasts.REGISTERED, contrasts.POLICIES, ("target", "other")),
    "metric": _Kind("eval.metrics", {}, METRICS, ("text", "own")),
}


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
        own.table[name] = _Registered(kind, name, function, better)
        return function

    return add


class _Registered:
    """Keeps the text of the function's file as it was run, since the file may be edited during a sweep."""

    def __init__(self, kind: str, name: str, function: Callable, better: str = "higher") -> None:
        self.kind, self.name, self.function, self.better = kind, name, function, better
        # The caller of `register`'s decorator has the code that workers must run.
        frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
        self.file = next(frame.f_code.co_filename for frame in frames if frame.f_code.co_filename != __file__)
        linecache.checkcache()
        self.lines = functools.cache(linecache.getlines)
        self.lines(self.file)
        _ = self.source_hash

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

    @property
    def source_hash(self) -> str:
        return storage.digest(self._describe(self.function, set()))

    def _describe(self, value: Any, seen: set[int]) -> Any:
        """A function's source, with that of the user's functions and the values of the constants that it names."""
        if isinstance(value, functools.partial):
            return self._describe([value.func, value.args, value.keywords], seen)
        if isinstance(value, set | frozenset):
            return sorted(map(repr, value))
        if isinstance(value, dict | list | tuple):
            return [self._describe(part, seen) for part in (value.items() if isinstance(value, dict) else value)]
        if isinstance(value, str | bytes | int | float | re.Pattern | None):
            return repr(value)
        if hasattr(value, "__array__") and not isinstance(value, type):
            return repr(np.asarray(value).tolist())
        function = inspect.unwrap(value) if callable(value) else value
        if not inspect.isfunction(function) or id(function) in seen or _is_library(function):
            return getattr(value, "__name__", type(value).__name__)
        seen.add(id(function))
        code, closure = function.__code__, inspect.getclosurevars(function).nonlocals
        named = {name: function.__globals__[name] for name in sorted(_names(code)) if name in function.__globals__}
        lines = self.lines(code.co_filename)[code.co_firstlineno - 1 :]
        source = inspect.getblock(lines) if lines else list(_instructions(code))  # A prompt keeps no source.
        return self._describe([source, named, closure, function.__defaults__, function.__kwdefaults__], seen)


def _is_library(function: Callable) -> bool:
    return function.__module__.startswith("capo_jax.") or "-packages" in function.__code__.co_filename


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    yield from (inner for part in code.co_consts if inspect.iscode(part) for inner in _nested(part))


def _names(code: types.CodeType) -> set[str]:
    return {name for own in _nested(code) for name in own.co_names}


def _instructions(code: types.CodeType) -> Iterator[list]:
    return ([own.co_code, own.co_names, [c for c in own.co_consts if not inspect.iscode(c)]] for own in _nested(code))


def _find(kind: str, names: Iterable[str]) -> list[_Registered]:
    own = _KINDS[kind]
    found = {name: own.table[name] for name in names if name not in own.built_in}
    return [each if isinstance(each, _Registered) else _Registered(kind, name, each) for name, each in found.items()]


def choices() -> dict[str, Collection[str]]:
    """By config key."""
    return {own.key: dict.fromkeys([*own.built_in, *own.table]) for own in _KINDS.values()}


def hashes(kind: str, names: Iterable[str]) -> dict[str, str]:
    """Of those that are not built in, for the inputs of a stage."""
    return {f"{kind} {each.name}": each.source_hash for each in _find(kind, names)}


def metrics(names: Iterable[str]) -> list[Metric]:
    def entry(own: _Registered) -> Metric:
        return Metric(
            own.name, ItemAnswer, lambda a: [own(text, a.references) for text in a.texts], own.better, "texts"
        )

    return list(map(entry, _find("metric", names)))


def _used(settings: Settings) -> Iterator[_Registered]:
    for kind, own in _KINDS.items():
        yield from _find(kind, settings[own.key] if kind == "metric" else [settings[own.key]])


def describe(settings: Settings) -> dict[str, Any]:
    """For the receipt, from which a report learns a metric's direction."""
    return {
        f"{own.kind} {own.name}": {
            "source": own.source_hash,
            **({"better": own.better} if own.kind == "metric" else {}),
        }
        for own in _used(settings)
    }


def code(cells: Iterable[Settings]) -> list[str]:
    """The text of each file that registers a function which these cells use, for workers to run."""
    return list(dict.fromkeys("".join(own.lines(own.file)) for settings in cells for own in _used(settings)))
