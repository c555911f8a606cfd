"""What a finished cell's steps hold besides its scores: training curves, and generated text."""

import collections
from collections.abc import Iterator

from capo_jax import storage
from capo_jax.evaluation.item_scores import EVERYONE
from capo_jax.steps.store import CURVE_FILE
from capo_jax.storage import Record
from capo_jax.workdir import migration
from capo_jax.workdir.cells import Cell, read_scores

_OF_THE_ITEM = ("inputs", "human_label", "human_explanation")


def curves(cell: Cell, most: int | None = None) -> Iterator[Record]:
    """A row for each step of each model that it trained, or of the first `most` models of each method."""
    counts = collections.Counter[str]()
    for name, marker in migration.markers(cell.root, _record(cell).get("stages", ())).items():
        method, path = name.rpartition("-")[0], cell.root / "stages" / name / marker["attempt"] / CURVE_FILE
        if counts[method] != most and path.exists():
            counts[method] += 1
            steps = collections.defaultdict[int, Record](dict)
            for point in storage.read_records(path):
                steps[point["step"]] |= point
            place = {"cell": cell.number, "method": method, "annotator": marker["owner"] or EVERYONE}
            yield from (place | point for point in steps.values())


def generations(cell: Cell) -> Iterator[Record]:
    """A row for each text, beside the annotator's own answer. Sample 0 is the greedy text."""
    if not (record := _record(cell)):
        return
    items = {(r["split"], r["annotator"], r["item"]): r for r in read_scores(cell.root, record)["generations"]}
    for entry in record.get("predictions", ()):
        place = {"cell": cell.number, **{key: entry[key] for key in ("method", "split", "annotator")}}
        for prediction in storage.read_records(cell.root / entry["path"]):
            item = items.get((entry["split"], entry["annotator"], prediction["item"]), {})
            of_item = {key: item.get(key, "") for key in _OF_THE_ITEM}
            for sample, output in enumerate([prediction["greedy"], *prediction["samples"]]):
                if output:
                    parsed = {"parsed": output["label"] is not None}
                    yield place | {"item": prediction["item"], "sample": sample} | output | parsed | of_item


def _record(cell: Cell) -> Record:
    """Empty if the folder has only its results."""
    record = cell.record()
    return record if record and cell.has_scores(record) else {}
