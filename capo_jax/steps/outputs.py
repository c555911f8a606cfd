"""Which files of a finished step count. It imports no JAX, so that `capo status` can ask."""

import re
from collections.abc import Iterator
from typing import Any

from etils import epath

from capo_jax import storage
from capo_jax.storage import Record

MARKER = "done.json"
KEY = r"[^/]*[0-9a-f]{16}"  # The name of the folder of a step, or of a cell.


def marker(folder: epath.Path) -> Record:
    return storage.read_json(folder / MARKER, "attempt")


def files(folder: epath.Path, done: Record) -> dict[str, int]:
    """The size of each file that later steps may read: its attempt's own, and its checkpoint but for the optimizer."""
    checkpoint = f"{done.get('checkpoint')}/"

    def counts(path: str) -> bool:
        parent, _, name = path.rpartition("/")
        is_kept = path.startswith(checkpoint) and not path.startswith(f"{checkpoint}optimizer/")
        return (parent == done["attempt"] or is_kept) and not name.startswith(".")

    return {path: size for path, size in sorted(storage.sizes(folder).items()) if counts(path)}


def faults(folder: epath.Path) -> list[epath.Path]:
    """What is missing, or has another size than when it was written."""
    done = storage.read_json(folder / MARKER, "attempt", "files")
    found = files(folder, done)
    return [folder / path for path, size in done["files"].items() if found.get(path) != size]


def containing(path: str) -> str:
    """The file or the checkpoint, in an attempt's folder, that `path` is or lies in."""
    return "/".join(path.split("/")[:2])


def named_in(record: Any) -> Iterator[str]:
    """The files and checkpoints that a cell's record names, by their paths from the work directory."""
    if isinstance(record, str) and re.fullmatch(rf"stages/{KEY}/attempt-\d+/[^/.][^/]*", record):
        yield record
    if isinstance(record, dict):  # The keys of a blend are checkpoints.
        record = [*record, *record.values()]
    for part in record if isinstance(record, list) else ():
        yield from named_in(part)
