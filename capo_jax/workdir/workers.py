"""What the live workers of a folder say of their progress."""

import contextlib
from collections.abc import Iterator

from etils import epath

from capo_jax import storage
from capo_jax.errors import Damaged
from capo_jax.steps import leases
from capo_jax.storage import Record

PROGRESS_FILE = "progress.json"


def progress_of_workers(root: epath.Path) -> Iterator[Record]:
    for folder in sorted((root / "lock").glob("worker-*")):
        with contextlib.suppress(Damaged):
            if leases.is_held(folder):
                yield storage.read_json(folder / PROGRESS_FILE, "worker", "cells", "share", "sweep_seconds_left")
