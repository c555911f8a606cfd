"""How far a worker is through its cells, for its bar and for `capo status`."""

import collections
import contextlib
import os
import re
import socket
import statistics
import time
from collections.abc import Collection, Iterable, Sequence

import jax
from etils import epath

from capo_jax import storage
from capo_jax.errors import CapoError
from capo_jax.evaluation.item_scores import EVERYONE
from capo_jax.methods.decoder.speakers import Voice
from capo_jax.methods.decoder.train import Train
from capo_jax.methods.tuning.search import is_tried
from capo_jax.progress import Sweep, Task
from capo_jax.steps.step import Step
from capo_jax.storage import Record
from capo_jax.sweeps.cells import OpenCell
from capo_jax.workdir.cells import Cell
from capo_jax.workdir.workers import PROGRESS_FILE

_SECONDS_BETWEEN_FILES = 3
_LOSING_TRIALS = 3  # As many as a method's search is taken to have.
# Below so many parameters, a cell's time goes to compiling and to the host.
_OVERHEAD = {"cpu": 1e7, "accelerator": 5e8}


class Meter:
    """A cell's time is taken to grow with the size in its model's name, since later models are not fetched yet."""

    def __init__(self, cells: Sequence[Cell]) -> None:
        overhead = _OVERHEAD["cpu" if jax.default_backend() == "cpu" else "accelerator"]
        self.task = Sweep("All cells" if len(cells) > 1 else "The run", 1)
        self.folder: epath.Path | None = None  # The worker's own, once it has one.
        self._weights = {cell.settings_id: overhead + _size_in(cell.settings["model.name"]) for cell in cells}
        self._seeds = len({cell.settings["seed"] for cell in cells})
        self._shares: dict[str, float] = {}
        self._start, self._written, self._made = time.monotonic(), 0.0, 0.0

    def update(self, running: Sequence[OpenCell], ended: Sequence[Cell], done: Collection[str]) -> None:
        """What a cell had done when it was first seen does not count toward the pace."""
        shares = {own.cell.settings_id: _share(own, done, self._seeds) for own in running}
        for key, share in (shares | {cell.settings_id: 1.0 for cell in ended}).items():
            before = self._shares.get(key, share)
            self._made += self._weights[key] * max(share - before, 0)
            self._shares[key] = max(share, before)
        left = sum(weight * (1 - self._shares.get(key, 0)) for key, weight in self._weights.items())
        self.task.done, now = 1 - left / (sum(self._weights.values()) or 1), time.monotonic()
        self.task.end = now + (now - self._start) * left / self._made if self._made else None

    def write(self, shown: list[Task]) -> None:
        group, now = shown[-1], time.monotonic()
        if self.task.end and group.end:
            self.task.end = max(self.task.end, group.end)
        if not self.folder or now - self._written < _SECONDS_BETWEEN_FILES:
            return
        self._written = now
        about: Record = {"worker": f"{socket.gethostname()}:{os.getpid()}", "cells": list(self._weights)}
        about |= {"share": self.task.done, "sweep_seconds_left": self.task.seconds_left}
        if group is not self.task:
            about |= {"group": group.title, "step": group.done, "steps": group.total}
            about |= group.figures | {"seconds_left": group.seconds_left}
        with contextlib.suppress(CapoError):
            storage.write_json(self.folder / PROGRESS_FILE, about)


def _size_in(name: str) -> float:
    found = re.search(r"(\d+(?:\.\d+)?)([mb])\b", name.rpartition("/")[2].lower())
    return float(found[1]) * (1e6 if found[2] == "m" else 1e9) if found else 0.0


def _share(own: OpenCell, done: Collection[str], seeds: int) -> float:
    """Training counts by the annotations that it sees, and any other kind of step like the shortest training.

    Scoring is left out, as it runs beside. A search serves all `seeds`.
    """
    by_role = collections.defaultdict(list)
    for step in (step for step in own.experiment.steps if not step.is_on_host):
        by_role[step.role].append(step)
    work = list(map(_annotations_seen, by_role.values()))
    least = min(filter(None, work), default=1)
    weights = [count or least for count in work]
    shares = [statistics.fmean(step.name in done for step in steps) for steps in by_role.values()]
    searched = own.search.shares if own.search else {choice.owner: 1.0 for choice in own.experiment.choices}
    for method, share in searched.items():
        tried = (step for step in by_role[method] if is_tried(step, own.experiment.inputs))
        weights.append(_LOSING_TRIALS * _annotations_seen(tried) / seeds)
        shares.append(share)
    return statistics.fmean(shares, weights) if shares else 0.0


def _annotations_seen(steps: Iterable[Step]) -> float:
    """An annotator is taken to have one for each of their items."""

    def count(voice: Voice) -> int:
        return sum(len(item.annotations) for item in voice.items) if voice.annotator == EVERYONE else len(voice.items)

    trained = (step for step in steps if isinstance(step, Train))
    return sum(step.optimizer.epochs * count(voice) for step in trained for voice in step.examples.voices)
