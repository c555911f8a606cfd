"""The settings of an experiment: configs, their files, and overrides."""

import ast
import dataclasses
import importlib.resources
import itertools
import math
import pathlib
import traceback
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from ml_collections import ConfigDict, FieldReference

from capo_jax import storage
from capo_jax.data import given
from capo_jax.errors import CapoError, unknown
from capo_jax.settings import user_files
from capo_jax.settings.axes import MOST_CELLS, check_size
from capo_jax.settings.keys import KEYS

Settings = dict[str, Any]  # From a dotted key, such as "capo.beta", to its value.

DEFAULTS: Settings = {key: default for key, (default, _) in KEYS.items()}

# Keys that say how a result is reached, and never what it is.
EXECUTION = (
    *("mesh.", "hardware.", "report.", "wandb.", "model.remat", "batch.microbatches", "batch.adapters"),
    *("train.checkpoint_", "train.eval_every", "eval.rows_per_device", "eval.prompts_per_device"),
    "model.attention",
)
_SOURCES = ("data.source", "eval.source")  # They also take the annotations themselves.
_NUMBER_LISTS = ("eval.temperatures",)
_SWITCHES = ("model.chat_template", "model.remat")  # Each is True, False or "auto".


class Key(NamedTuple):
    """One that a user's file has added."""

    default: Any
    choices: Collection[Any] = ()
    at_least: float = -math.inf
    at_most: float = math.inf


ADDED: dict[str, Key] = {}


def default_config() -> ConfigDict:
    """A locked config with every key at its default. Config files start from this."""
    return make_config({key: own.default for key, own in ADDED.items()})


def make_config(settings: Mapping[str, Any], is_stored: bool = False) -> ConfigDict:
    """Stored settings keep the keys that a user's file added, whether or not that file has been run."""
    config = ConfigDict()
    typed = {key: own if is_stored and key not in DEFAULTS else _typed(key, own) for key, own in settings.items()}
    for key, value in (DEFAULTS | typed).items():
        section, _, name = key.rpartition(".")
        if section and section not in config:
            config[section] = ConfigDict()
        is_of_any_type = key in _SWITCHES or key in _SOURCES
        (config[section] if section else config)[name] = FieldReference(value, object) if is_of_any_type else value
    if config.eval.source and "test" not in config.eval.splits:  # Its items are the test split.
        config.eval.splits += ("test",)
    return config.lock()


def flatten(config: ConfigDict | Mapping[str, Any], prefix: str = "") -> Settings:
    settings: Settings = {}
    for key, value in config.items():
        is_section = isinstance(value, ConfigDict | Mapping) and f"{prefix}{key}" not in _SOURCES
        settings |= flatten(value, f"{prefix}{key}.") if is_section else {f"{prefix}{key}": value}
    return settings


def result_settings(settings: Settings) -> Settings:
    also = ("train.eval_every",) if settings.get("train.keep") == "best" else ()  # The best is one of those measured.
    return {key: value for key, value in settings.items() if key in also or not key.startswith(EXECUTION)}


def shown(value: Any) -> str:
    """A value as an override would give it."""
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)


def parse_overrides(overrides: Iterable[str]) -> Settings:
    """Each is "key=text". The last for a key wins."""
    return {key: parse_override(key, text) for key, _, text in (each.partition("=") for each in overrides)}


def parse_override(key: str, text: str) -> Any:
    """The value of `--config.key=text`. A list is written `a,b`, or as in Python."""
    default = _default(key)
    try:
        literal = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError):
        literal = {"true": True, "false": False}.get(text.lower(), text)
    if isinstance(default, tuple):
        is_bracketed = text[:1] + text[-1:] in ("()", "[]")
        if is_bracketed and literal is not text:
            return _typed(key, literal)
        parts = (text[1:-1] if is_bracketed else text).split(",")
        return _typed(key, [part.strip() for part in parts if part.strip()])
    return _typed(key, text if isinstance(default, str) and not isinstance(literal, str) else literal)


def _default(key: str) -> Any:
    if key not in DEFAULTS and key not in ADDED:
        raise unknown("config key", key, [*DEFAULTS, *ADDED])
    return DEFAULTS[key] if key in DEFAULTS else ADDED[key].default


def _typed(key: str, value: Any) -> Any:
    default = _default(key)
    if value is None:
        return default
    if key in _SWITCHES:
        if (found := {"auto": "auto", "true": True, "false": False}.get(str(value).lower())) is None:
            raise CapoError(f"{key} must be auto, true or false, not {value!r}.")
        return found
    if key in _SOURCES:
        return given.source_of(value)
    if key in _NUMBER_LISTS:
        try:
            return tuple(map(float, value if isinstance(value, list | tuple) else [value]))
        except (TypeError, ValueError) as error:
            raise CapoError(f"{key} must be a list of numbers, not {value!r}.") from error
    if isinstance(default, tuple) and isinstance(value, str | list | tuple):
        return (value,) if isinstance(value, str) else tuple(map(str, value))
    if type(default) is float and type(value) is not bool and isinstance(value, int | float):
        return float(value)
    if type(value) is not type(default):
        wanted = {bool: "true or false", int: "a whole number", float: "a number", str: "text", tuple: "a list"}
        raise CapoError(f"{key} must be {wanted[type(default)]}, not {value!r}.")
    return value


@dataclasses.dataclass(frozen=True)
class ConfigFile:
    """A Python file with `get_config()` and, for a sweep, `get_sweep()`."""

    name: str
    settings: Settings
    cells: list[Settings]  # What each cell changes. An experiment has one cell that changes nothing.


def shipped_configs() -> dict[str, pathlib.Path]:
    folder = pathlib.Path(str(importlib.resources.files("capo_jax.configs")))
    return {path.stem: path for path in sorted(folder.glob("*/*.py")) if path.stem != "__init__"}


def config_path(name: str) -> pathlib.Path:
    """`name` is a shipped config's name or a file's path."""
    return shipped_configs().get(name) or pathlib.Path(name).expanduser()


def read_config_file(name: str) -> ConfigFile:
    path = config_path(name)
    if not path.is_file():
        if path.suffix or len(path.parts) > 1:
            raise CapoError(f"The config file {name} does not exist.")
        raise unknown("config", name, shipped_configs())
    if path.suffix == ".json":
        return _read_stored_sweep(path)
    try:
        module = user_files.run(path)
        get_config: Callable[[], ConfigDict] = module.get("get_config") or _missing
        own = flatten(get_config())
        settings = flatten(make_config(flatten(default_config()) | own))
        listed = list(itertools.islice(module.get("get_sweep", lambda: [{}])(), MOST_CELLS + 1))
        check_size(len(listed))
        cells = [{key: _typed(key, value) for key, value in cell.items()} for cell in listed]
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        cause = " ".join(str(error.args[0] if isinstance(error, KeyError) else error).split())
        place = f"{path}, line {lines[-1]}" if lines else path
        raise CapoError(f"{place}: {cause}") from error
    if not cells:
        raise CapoError(f"{path}: get_sweep() gave no cells.")
    return ConfigFile(path.stem, settings, cells)


def _read_stored_sweep(path: pathlib.Path) -> ConfigFile:
    """A work directory's sweep.json, which is how a launcher hands a sweep to its jobs."""
    stored = storage.read_json(path)
    if not stored.get("cells"):
        raise CapoError(f"{path} is not the sweep.json of a work directory. A config is a Python file.")
    user_files.unpack(stored)
    cells = [flatten(make_config(cell["settings"])) for cell in stored["cells"]]
    return ConfigFile(stored["name"], cells[0], cells)


def _missing() -> ConfigDict:
    raise CapoError("a config file must define get_config().")


def load_config(name: str, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """A shipped config by name, or a config file by path, with `overrides` such as {"capo.beta": 0.3}."""
    return make_config(read_config_file(name).settings | dict(overrides or {}))
