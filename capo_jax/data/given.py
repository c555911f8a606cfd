"""Annotations that a program hands over in place of a file. They become JSON Lines, named by their content.

The name is the source, and is the same on every machine. The file lies in the cache, and in each work directory that
ran on it.
"""

import contextlib
import datetime
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from etils import epath

from capo_jax import storage
from capo_jax.errors import CapoError

_NAME = re.compile(r"given-[0-9a-f]{16}\.jsonl")


def source_of(value: Any) -> str:
    """A path or a data set's name stays as it is."""
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if not (content := "".join(json.dumps(record, default=_plain) + "\n" for record in records(value))):
        raise CapoError(f"The {type(value).__name__} that was given holds no annotation.")
    return _cached(content.encode())


def place(source: str) -> str:
    """Where any source is read from."""
    is_given = _NAME.fullmatch(source) and not os.path.exists(source)
    return str(storage.cache_folder("given") / source) if is_given else source


def keep(sources: Iterable[str], folder: epath.Path) -> None:
    """Copies those that were given into `folder`."""
    for name in filter(_NAME.fullmatch, sources):
        if not (folder / name).exists() and os.path.exists(place(name)):
            storage.write_bytes(folder / name, storage.read_bytes(place(name)))


def recall(sources: Iterable[str], folder: epath.Path) -> None:
    """Puts back what the cache has lost, or never had on this machine."""
    for name in filter(_NAME.fullmatch, sources):
        with contextlib.suppress(CapoError):  # Whatever needs the data says that it is missing.
            if not os.path.exists(place(name)):
                _cached(storage.read_bytes(folder / name))


def _cached(content: bytes) -> str:
    name = f"given-{hashlib.sha256(content).hexdigest()[:16]}.jsonl"
    if not os.path.exists(place(name)):
        storage.write_bytes(place(name), content)
    return name


def records(value: Any) -> Iterator[dict[str, Any]]:
    """Of a DataFrame, a `datasets.Dataset`, dicts, a function that gives any of these, or a dict of them by split."""
    if callable(value):
        value = value()
    if isinstance(value, Mapping):
        for split, own in value.items():
            yield from ({"split": str(split)} | record for record in records(own))
    elif hasattr(value, "convert_dtypes"):
        yield from _of_frame(value)
    elif hasattr(value, "with_format"):
        yield from (_with_names(record, value.features) for record in value.with_format(None))
    elif isinstance(value, Iterable) and not isinstance(value, str | bytes):
        for number, record in enumerate(value, start=1):
            if not isinstance(record, Mapping):
                raise CapoError(f"Record {number} of those given is a {type(record).__name__}. Each must be a dict.")
            yield dict(record)
    else:
        raise CapoError(f"Expected a path, a DataFrame, a Dataset or a function that yields dicts, not {value!r:.60}.")


def _of_frame(frame: Any) -> list[dict[str, Any]]:
    """An index that has a name is a column. Whole numbers stay whole, though gaps made them floats."""
    if named := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(named)
    if frame.columns.nlevels > 1:  # As after a pivot.
        frame = frame.set_axis([".".join(str(part) for part in parts if part != "") for parts in frame.columns], axis=1)
    if frame.columns.has_duplicates:
        raise CapoError(f"The DataFrame has two columns called {frame.columns[frame.columns.duplicated()][0]!r}.")
    return json.loads(frame.convert_dtypes().to_json(orient="records", date_format="iso", default_handler=str))


def _with_names(value: Any, feature: Any) -> Any:
    """A Dataset stores a ClassLabel as its number, and a missing one as -1."""
    if isinstance(value, dict) and isinstance(feature, Mapping):
        return {key: _with_names(each, feature.get(key)) for key, each in value.items()}
    if isinstance(value, list):
        return [_with_names(each, getattr(feature, "feature", feature)) for each in value]
    if isinstance(value, int) and hasattr(feature, "int2str"):
        return feature.int2str(value) if value >= 0 else None
    return value


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)
