"""Argilla: a record for each item, with each question's responses either nested or in lists side by side."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from capo_jax.data.files.formats.text import listed
from capo_jax.data.files.layouts.layout import Layout, Record, Row, split

_NOT_DATA = re.compile(r"id|_server_id|status|(inserted|updated)_at|.*\.(responses|suggestion)(\.\w+)?")
_ROLES = {"annotator": "user_id", "status": "status"}


def _by_user(record: Record, data: Record, responses: Iterable[tuple[str, Any, Any, Any]]) -> Iterator[Row]:
    """`responses` are (question, user, value, status). Someone who skips a question is missing from its list."""
    answers: dict[str, dict[str, Any]] = {}
    statuses: dict[str, Any] = {}
    for question, user, value, status in responses:
        answers.setdefault(user, {})[question] = value
        statuses[user] = status or statuses.get(user)
    for user, own in answers.items():
        yield Row({"user_id": user, "status": statuses[user]} | split(record, "id".__eq__)[0], own, data)


def _nested_rows(record: Record) -> Iterator[Row]:
    responses = (
        (question, each["user_id"], each["value"], each.get("status"))
        for question, given in record["responses"].items()
        for each in given or []
    )
    metadata = {key: value for key, value in (record.get("metadata") or {}).items() if key not in record["fields"]}
    for row in _by_user(record, record["fields"], responses):
        yield row._replace(about={**metadata, **row.about})


def _flat_rows(record: Record) -> Iterator[Row]:
    def members(key: str) -> Any:
        cell = record.get(key) or []
        return listed(cell) if isinstance(cell, str) else cell

    responses = []
    for question in (key.removesuffix(".responses") for key in record if key.endswith(".responses")):
        values, users, statuses = (members(f"{question}.responses{part}") for part in ("", ".users", ".status"))
        responses += [(question, *each) for each in zip(users, values, statuses or [""] * len(users), strict=True)]
    return _by_user(record, {key: value for key, value in record.items() if not _NOT_DATA.fullmatch(key)}, responses)


def _first_rows(record: Record) -> Iterator[Row]:
    """Version 1 has a list of responses under each question's name."""
    questions = _questions(record)
    responses = ((key, r["user_id"], r["value"], r.get("status")) for key in questions for r in record[key] or [])
    own = (*questions, "id", "external_id", "metadata", "vectors")
    return _by_user(record, split(record, lambda key: key in own or "-suggestion" in key)[1], responses)


def _questions(record: Record) -> list[str]:
    return [key for key in record if f"{key}-suggestion" in record]


def _is_nested(record: Record) -> bool:
    return isinstance(record.get("fields"), dict) and isinstance(record.get("responses"), dict)


NESTED = Layout("Argilla", _is_nested, _nested_rows, _ROLES, shown=True)
FIRST = Layout("Argilla", lambda record: bool(_questions(record)), _first_rows, _ROLES, shown=True)
FLAT = Layout("Argilla", lambda record: any(key.endswith(".responses.users") for key in record), _flat_rows, _ROLES)
