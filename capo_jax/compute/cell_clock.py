"""Where a whole cell's time goes, by kind of step."""

import itertools
import os
import pathlib
import tempfile
from collections.abc import Callable, Iterator

import jax

from capo_jax import storage
from capo_jax.methods import backbone
from capo_jax.storage import Record
from capo_jax.training.activity import Activity


def time_cell(run: Callable[[str], object]) -> Record:
    """`run` runs a cell in the work directory that it is given. It starts with nothing compiled and nothing loaded."""
    jax.clear_caches()
    backbone.unload()
    with tempfile.TemporaryDirectory() as workdir:
        with Activity() as activity:
            run(workdir)
        stages = list(_stages(pathlib.Path(workdir), activity))
    return activity.split() | {"programs": [name for _, name in activity.programs], "stages": stages}


def _stages(workdir: pathlib.Path, activity: Activity) -> Iterator[Record]:
    """A kind of step ends when its last marker is written, and the next then begins. Only the last scoring runs alone."""
    markers, start = sorted(workdir.glob("stages/*/done.json"), key=os.path.getmtime), 0.0
    last = max(place for place, marker in enumerate(markers) if not marker.parent.name.startswith("score-"))
    markers = [own for place, own in enumerate(markers) if place > last or not own.parent.name.startswith("score-")]
    for name, group in itertools.groupby(markers, lambda marker: marker.parent.name.rpartition("-")[0]):
        own = list(group)
        records, end = list(map(storage.read_json, own)), os.path.getmtime(own[-1])
        split = activity.split(start or end - sum(record["seconds"] for record in records), end)
        tokens, start = sum(record.get("tokens", 0) for record in records), end
        rate = {"tokens_per_second": tokens / (split["seconds"] - split["compile_seconds"])} if tokens else {}
        yield {"name": name, **split, **rate}
