"""Potato: a record for each annotation. Each scheme of the form has a key, or a column, for each of its labels."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from capo_jax.data.files.layouts.layout import Layout, Record, Row, split

USER_FILE = "annotated_instances.jsonl"  # In a folder for each person.

_VALUED = re.compile(r"text_box|select-one|slider|scale_\d+")  # For these the value is the answer, and not the key.
_SPANS = re.compile(r"span_annotation:::.*|.*\._\w+")


def _answers(given: Iterable[tuple[str, str, Any]]) -> dict[str, Any]:
    """From (scheme, label, value). A chosen label's value is only its key on the keyboard, which can be 0."""
    answers: dict[str, Any] = {}
    for scheme, label, value in (each for each in given if each[2] not in ("", None)):
        if scheme == "slider":
            answers[label] = value
        elif _VALUED.fullmatch(label):
            answers[scheme] = label.removeprefix("scale_") if label.startswith("scale_") else value
        elif label == "free_response":
            answers[f"{scheme}:::{label}"] = value
        else:
            answers.setdefault(scheme, []).append(label)
    return answers


def _record_rows(record: Record) -> Iterator[Row]:
    schemes = record["label_annotations" if "label_annotations" in record else "labels"]
    about = {key: record[key] for key in ("id", "instance_id", "user_id") if key in record}
    given = ((scheme, label, value) for scheme, own in schemes.items() for label, value in own.items())
    yield Row(about, _answers(given), {"text": record["displayed_text"]} if "displayed_text" in record else {})


def _column_rows(record: Record) -> Iterator[Row]:
    mark = ":::" if "user" in record else "."
    schemes, rest = split(record, lambda key: mark in key)
    about, data = split(rest, lambda key: re.match("user|instance_id|annotator_|engine_", key))
    given = ((*key.partition(mark)[::2], cell) for key, cell in schemes.items() if not _SPANS.fullmatch(key))
    about["user_id"] = about.pop("user", None) or about.get("user_id")
    yield Row(about, _answers(given), data)


def _is_record(record: Record) -> bool:
    return "label_annotations" in record or {"instance_id", "user_id", "labels", "spans"} <= record.keys()


def _has_columns(record: Record) -> bool:
    if {"user", "instance_id"} <= record.keys():
        return any(":::" in key for key in record)
    return list(record)[:2] == ["instance_id", "user_id"] and "." in list(record)[-1]


RECORDS = Layout("Potato", _is_record, _record_rows, {"annotator": "user_id"})
COLUMNS = Layout("Potato", _has_columns, _column_rows, {"annotator": "user_id"})
