"""A column for each label, in which a mark says that it was chosen."""

import collections
import json
import re
from collections.abc import Sequence

from capo_jax.data.files import names
from capo_jax.data.files.formats.tables import Table
from capo_jax.data.files.options import ReadOptions

_ON, _OFF = {"1", "1.0", "true", "x", "on", "yes"}, {"", "0", "0.0", "false", "no"}
_QUESTION_AND_LABEL = re.compile(r"(.+?):::(.+)|(.+)\.([^.]+)|((?i:labels?|class|rating))[\W_]+(.+)")
_SHARE_WITH_ONE_MARK = 0.7


def fold(table: Table, options: ReadOptions) -> dict[str, str]:
    """Adds a column of labels for each question. Returns the question of each column that it has replaced."""
    questions: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for name in (name for name in table.columns if name in table.answers or not table.answers):
        if name not in table.ignored and _holds_marks(name, table.columns[name]):
            match = _QUESTION_AND_LABEL.fullmatch(name)
            question, label = filter(None, match.groups()) if match else ("", name)
            questions[question][name] = label
    bare = questions.pop("", {})  # Such columns could as well be flags, so data.labels must list them.
    if known := {name: name for label in options.labels if (name := names.find(bare, label))}:
        questions["label"] = known
    replaced: dict[str, str] = {}
    for question, labels in questions.items():
        if question not in table.columns and (len(labels) > 1 or ":::" in "".join(labels)):
            ordered = [name for name in table.columns if name in labels]
            chosen = zip(
                *([labels[n] * _is_on(n, cell) for cell in table.columns.pop(n)] for n in ordered), strict=True
            )
            table.columns[question] = [_cell(list(filter(None, row))) for row in chosen]
            table.answers = table.answers - set(labels) | {question}
            replaced |= dict.fromkeys(ordered, question)
    return replaced


def likely_labels(table: Table, columns: Sequence[str]) -> tuple[str, ...]:
    marks = tuple(name for name in columns if _holds_marks("", table.columns[name]))
    return marks if is_one_hot([table.columns[name] for name in marks]) else ()


def is_one_hot(columns: Sequence[Sequence[str]], share: float = _SHARE_WITH_ONE_MARK) -> bool:
    if len(columns) < 2 or not all(_holds_marks("", column) for column in columns):
        return False
    single = sum(sum(cell.casefold() in _ON for cell in row) == 1 for row in zip(*columns, strict=True))
    return single >= share * len(columns[0])


def _holds_marks(name: str, column: Sequence[str]) -> bool:
    values = {value.casefold() for value in set(column)}
    if ":::" in name:  # Potato marks each label in a way of its own.
        return len(values - {""}) <= 1 and not name.endswith(":::free_response")
    return values <= _ON | _OFF and values != {""}


def _is_on(name: str, cell: str) -> bool:
    return bool(cell) if ":::" in name else cell.casefold() in _ON


def _cell(labels: list[str]) -> str:
    return json.dumps(labels, ensure_ascii=False) if len(labels) > 1 else "".join(labels)
