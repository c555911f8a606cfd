"""Functions, methods and config keys from outside the package. docs/guides/extending.md describes them."""

import dataclasses
import inspect
import linecache
import re
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from ml_collections import ConfigDict

from capo_jax.data import contrasts
from capo_jax.errors import CapoError, look_up, unknown
from capo_jax.evaluation.item_scores import KEYS
from capo_jax.evaluation.metrics.table import METRICS
from capo_jax.settings.config import ADDED, DEFAULTS, EXECUTION, Key, Settings
from capo_jax.steps.step import Value
from capo_jax.storage import Record
from capo_jax.training.losses import LOSSES

Function = TypeVar("Function", bound=Callable)

_NAME = r"[^\W\d][\w-]*"
_KEY_TYPES = (bool, int, float, str)


class Registered(Value):
    """A user's function, or a method.

    Attributes:
        about: What a report must know of it.
        text: That of the `file` which registered it, as it was run, for workers to run too.
        keywords: The values of its own config keys.
    """

    kind: str
    name: str
    function: Any
    about: Record = dataclasses.field(compare=False)
    file: str = dataclasses.field(compare=False)
    text: str = dataclasses.field(compare=False)
    keywords: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            result = self.function(*arguments, **{**self.keywords, **keywords})
            if self.kind == "loss" and result.shape != arguments[2].shape[:-1]:
                raise ValueError("it must give one loss for each target, so sum or average over the last axis")
            if self.kind == "optimizer" and not (hasattr(result, "init") and hasattr(result, "update")):
                raise ValueError("it must give an Optax transformation")
            return float(result) if self.kind == "metric" else bool(result) if self.kind == "contrast" else result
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
    "optimizer": _Kind("optimizer.name", ("adamw",), ("learning_rate",)),
}
_registered: dict[tuple[str, str], Registered] = {}
RECALLED: dict[str, Record] = {}  # What stored runs say of their methods, so that a report needs no user's file.


def register(kind: str, name: str, *, better: str = "higher") -> Callable[[Function], Function]:
    """A decorator that makes a function a "loss", "contrast", "metric" or "optimizer", for a config to name.

    Each keyword-only parameter with a default becomes the config key "name.parameter".
    """
    own = look_up(_KINDS, kind, "kind of function")
    if better not in ("higher", "lower", "zero"):
        raise unknown("value of better", better, ("higher", "lower", "zero"))
    check_name(kind, name, own.built_in)

    def decorate(function: Function) -> Function:
        try:
            inspect.signature(function).bind(*own.parameters)
        except TypeError as error:
            raise CapoError(f"The {kind} {name} must take ({', '.join(own.parameters)}): {error}.") from error
        for parameter, default in _keywords(function).items():
            add_key(f"{name}.{parameter}", default)
        add(kind, name, function, {"better": better} if kind == "metric" else {})
        return function

    return decorate


def add_key(key: str, default: bool | float | str, **limits: Any) -> None:
    """A config key, such as "mine.margin". Its limits can be `choices`, `at_least` and `at_most`."""
    if key in DEFAULTS or key.startswith(EXECUTION) or key.partition(".")[0] in (*DEFAULTS, *dir(ConfigDict)):
        raise CapoError(f"The config key {key} is taken, or is in a section that no result depends on.")
    if not re.fullmatch(rf"{_NAME}\.{_NAME}", key):
        raise CapoError(f"A config key cannot be called {key!r}. Give a section and a name, such as mine.margin.")
    if type(default) not in _KEY_TYPES:
        raise CapoError(f"The default of {key} must be a number, text, True or False, not {default!r}.")
    for name in limits.keys() - Key._fields[1:]:
        raise unknown(f"limit of {key}", name, Key._fields[1:])
    ADDED[key] = Key(default, **limits)
    add("key", key, None, {})


def check_name(kind: str, name: str, taken: Collection[str]) -> None:
    if name in taken or name in (*KEYS, "cell", "format_version") or not re.fullmatch(_NAME, name):
        raise CapoError(f"A {kind} cannot be called {name!r}. Choose a new name of letters, digits and underscores.")


def add(kind: str, name: str, function: Any, about: Record) -> None:
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    file = next(
        own.f_code.co_filename for own in frames if not own.f_globals.get("__name__", "").startswith("capo_jax.")
    )
    linecache.checkcache(file)
    _registered[kind, name] = Registered(kind, name, function, about, file, "".join(linecache.getlines(file)))


def find(kind: str, name: str) -> Registered | None:
    """None for a built-in one. Each call describes the function anew, since what it names may have changed."""
    return dataclasses.replace(_registered[kind, name]) if (kind, name) in _registered else None


def bound(kind: str, name: str, config: ConfigDict) -> Registered | None:
    """`find`, with the config's values of its keys."""
    own = find(kind, name)
    return own and dataclasses.replace(own, keywords=keywords(own.function, name, config))


def keywords(function: Callable, name: str, config: ConfigDict) -> Record:
    section = config.get(name, {})
    return {key: section.get(key, default) for key, default in _keywords(function).items()}


def _keywords(function: Callable) -> Record:
    own = inspect.signature(function).parameters.values()
    return {
        each.name: each.default for each in own if each.kind == each.KEYWORD_ONLY and type(each.default) in _KEY_TYPES
    }


def names(kind: str) -> list[str]:
    return [name for its_kind, name in _registered if its_kind == kind]


def choices() -> dict[str, Collection[str]]:
    """By config key."""
    return {own.key: [*own.built_in, *names(kind)] for kind, own in _KINDS.items()}


def used(settings: Settings) -> Iterator[Registered]:
    for kind, key in ({kind: own.key for kind, own in _KINDS.items()} | {"method": "methods"}).items():
        named = [settings[key]] if isinstance(settings[key], str) else settings[key]
        yield from filter(None, (find(kind, name) for name in named))


def describe(functions: Iterable[Registered]) -> dict[str, Any]:
    """For the receipt, from which a report learns a metric's direction and a method's controls."""
    return {f"{own.kind} {own.name}": {"source": own.digest, **own.about} for own in functions}


def recall(receipt: Record) -> None:
    for title, about in receipt.get("registered", {}).items():
        if title.startswith("method "):
            RECALLED[title.removeprefix("method ")] = {key: about[key] for key in about if key != "source"}


def code(cells: Iterable[Settings]) -> list[str]:
    """The text of each file that registers something which these cells use, for workers to run."""
    found = (own for settings in cells for own in (*(find("key", key) for key in settings), *used(settings)))
    return list(dict.fromkeys(own.text for own in found if own))
