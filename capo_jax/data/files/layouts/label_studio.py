"""Label Studio: JSON has a record for each task, and JSON-MIN and CSV have one for each annotation."""

import json
import re
from collections.abc import Iterator
from typing import Any

from capo_jax.data.files.layouts.layout import Layout, Record, Row, split

_OWN = ("id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time", "agreement", "history")
_KINDS = ("choices", "rating", "number", "taxonomy", "text", "selected")
_RESULT_IN_CELL = re.compile(rf'\[?\{{"({"|".join(_KINDS)}|start)":')


def _is_task(record: Record) -> bool:
    annotations = record.get("annotations")
    if not (isinstance(record.get("data"), dict) and isinstance(annotations, list)):
        return False
    has_results = all(isinstance(each, dict) and "result" in each for each in annotations)
    return has_results and bool(annotations or {"predictions", "project"} & record.keys())


def _task_rows(task: Record) -> Iterator[Row]:
    for annotation in task["annotations"]:
        who, results = annotation["completed_by"], annotation["result"] or []
        about = {
            "id": task["id"],
            "completed_by": who.get("email") or who["id"] if isinstance(who, dict) else who,
            "created_at": annotation.get("created_at"),
            "status": "cancelled" if annotation.get("was_cancelled") else "submitted",
        }
        answers: dict[str, list[Any]] = {}
        for result in (each for each in results if "from_name" in each):  # A relation has no name.
            answers.setdefault(result["from_name"], []).extend(_values(result["value"]))
        yield Row(about, answers, task["data"])


def _values(result: Record) -> list[Any]:
    """None for a result that is about a span of the text."""
    kind = next((kind for kind in _KINDS if kind in result and "start" not in result), "")
    if kind == "taxonomy":
        return [" > ".join(path) for path in result[kind]]
    if kind == "text":
        return ["\n".join(result[kind])]
    return result[kind] if kind == "choices" else [result[kind]] if kind else []


def _flat_rows(record: Record) -> Iterator[Row]:
    """A single choice or text is a plain cell, like the task's data. Any other result is JSON."""
    about, data = split(record, _OWN.__contains__)
    answers = {}
    for key, cell in list(data.items()):
        written = cell if isinstance(cell, str) else json.dumps(cell)
        if _RESULT_IN_CELL.match(written):
            results = json.loads(written if written.startswith("[") else f"[{written}]")
            if all(len(result) == 1 or "start" in result for result in results):
                answers[key] = [value for result in results for value in _values(result)]
                del data[key]
    yield Row(about, answers, data)


JSON = Layout("Label Studio", _is_task, _task_rows, {"annotator": "completed_by", "status": "status"})
FLAT = Layout(
    "Label Studio", lambda record: {"id", "annotator", "annotation_id"} <= record.keys(), _flat_rows, mixed=True
)
