"""Hashes of what a cell's settings only name: its data, its models, its registered functions and our code.

A cell has those that were known when it ran, so two cells are compared on the ones that both have.
"""

import hashlib
from collections.abc import Iterator, Mapping

from capo_jax import storage
from capo_jax.data.corpus import SPLITS
from capo_jax.data.files.options import ReadOptions
from capo_jax.errors import CapoError
from capo_jax.settings.config import Settings, result_settings

Fingerprints = Mapping[str, str]
Facts = dict[tuple, str]  # Each hash under (how a difference is worded, the settings that select what it is of).

SOURCE_KEYS = ("data.source", "eval.source")
_READING = (*SOURCE_KEYS, *(f"data.{key}" for key in ("folds", *vars(ReadOptions()))))
CODE = "code of "  # Starts the name of the hash of the package's code for one kind of step.
_NAMED_BY = {
    "weights": ("model.name", "model.revision"),
    "architecture": ("model.name", "model.revision"),
    "encoder": ("model.name", "model.revision", "encoder.name"),
    "eval.encoder": ("eval.encoder",),
}


def of_source(source: str) -> str | None:
    """Of the bytes of a file or a folder, if it is within reach."""
    from capo_jax.data.files.reading import find_files

    try:
        files = find_files(source, ReadOptions())
        return storage.digest([hashlib.sha256(storage.read_bytes(file.path)).hexdigest() for file in files])
    except (CapoError, OSError, ImportError):
        return None


def of_sources(settings: Settings, keys: list[str]) -> dict[str, str]:
    """They tell that a file was edited, and no more: other bytes can hold the same annotations."""
    places = {key: str(storage.absolute(settings[key])) for key in keys}
    return {key: f"{own} {place}" for key, place in places.items() if (own := of_source(place))}


def sources(own: Fingerprints) -> dict[str, tuple[str, str]]:
    """By config key, where its file was and the hash of its bytes."""
    parts = {key: own[key].partition(" ") for key in SOURCE_KEYS if key in own}
    return {key: (place, digest) for key, (digest, _, place) in parts.items()}


def identity(own: Fingerprints) -> dict[str, str]:
    """Those that tell two cells with the same settings apart. An edit to the package redoes a cell in place."""
    return {name: value for name, value in own.items() if name not in SOURCE_KEYS and not name.startswith(CODE)}


def at_odds(one: Mapping, other: Mapping) -> list:
    return [name for name, value in one.items() if other.get(name, value) != value]


def facts(settings: Settings, own: Fingerprints) -> Facts:
    """Cells that differ on one are never pooled."""
    return dict(_facts(settings, {name: value for name, value in own.items() if name not in SOURCE_KEYS}))


def _facts(settings: Settings, own: Fingerprints) -> Iterator[tuple[tuple, str]]:
    def values(*keys: str) -> tuple:
        return tuple(settings[key] for key in keys)

    if settings["data.folds"]:  # Folds share no split, so one with no hash of the whole is not known to be of it.
        own = {"corpus": "", **own}
    for name, value in own.items():
        if name == "corpus":
            yield ("other data", name, values(*_READING)), value
        elif name.partition(" ")[0] in SPLITS:
            subset = ["data.fold", "data.max_items"]
            if name.startswith("train") and settings["data.train_fraction"] < 1:
                subset += ["data.train_fraction", "seed"]
            if name.startswith("train") and settings["data.per_annotator"]:
                subset += ["data.per_annotator", "data.annotators", "seed"]
            if name.startswith("train") and settings["adapt.annotations"]:
                subset += ["adapt.annotations", "data.annotators", "seed"]
            yield ("other data", name, values(*_READING, *subset)), value
        elif name == "swaps":
            yield ("other terms to swap", values("fairness.swaps")), value
        elif name in _NAMED_BY:
            yield (
                ("another config.json" if name == "architecture" else "other weights", name, values(*_NAMED_BY[name])),
                value,
            )
        elif name in ("dtype", "tokenizer"):  # They can differ by machine, which must not part a cell from its seeds.
            yield (f"another {name}", values(*result_settings(settings))), value
        elif name == "release":
            yield ("another release",), value
        elif name.startswith(CODE):
            yield (f"other {name.rpartition(' ')[0]}", name), value
        else:
            yield (f"other code for the {name}",), value
