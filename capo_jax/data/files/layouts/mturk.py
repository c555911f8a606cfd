"""A batch of Mechanical Turk: a row for each assignment, with `Input.` and `Answer.` columns among its own."""

import json
from collections.abc import Iterator

from capo_jax.data.files.layouts.layout import Layout, Record, Row, leaves, split


def _rows(record: Record) -> Iterator[Row]:
    data, rest = split(record, lambda key: key.lower().startswith("input."))
    answers, about = split(rest, lambda key: key.lower().startswith("answer."))
    if form := answers.pop("Answer.taskAnswers", ""):  # A crowd form's answers are JSON in one cell.
        answers |= leaves("Answer", json.loads(form)[0])
    if "Input.split" in data:
        data["split"] = data.pop("Input.split")
    if record.get("Reject"):  # Marked by the requester, and not uploaded yet.
        about["AssignmentStatus"] = "Rejected"
    # A check box is called "name.on", and a field left empty can be "{}".
    yield Row(about, {key.removesuffix(".on"): value for key, value in answers.items() if value != "{}"}, data)


def _is_batch(record: Record) -> bool:
    keys = set(map(str.lower, record))
    return {"hitid", "workerid"} <= keys and any(key.startswith("answer.") for key in keys)


LAYOUT = Layout("MTurk", _is_batch, _rows, {"item": "HITId", "annotator": "WorkerId"})
