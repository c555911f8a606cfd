"""A column for each label, in which a mark says that it was chosen."""

import collections
import re
from collections.abc import Sequence

from capo_jax.data.files import names
from capo_jax.data.files.formats.tables import Table, as_answer
from capo_jax.data.files.options import ReadOptions

_ON, _OFF = {"1", "1.0", "true", "x", "on", "yes"}, {"", "0", "0.0", "false", "no"}
_QUESTION_AND_LABEL = re.compile(r"(.+)\.([^.]+)|((?i:labels?|class|rating))[\W_]+(.+)")


def fold(table: Table, options: ReadOptions) -> None:
    """A column of labels takes the place of each question's."""
    questions: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for name in (name for name in table.columns if name in table.answers or not table.answers):
        if name not in table.ignored and _holds_marks(table.columns[name]):
            if match := _QUESTION_AND_LABEL.fullmatch(name):
                questions[match[1] or match[3]][name] = match[2] or match[4]
            elif names.find(options.labels, name):  # Without data.labels it could as well be a flag.
                questions["label"][name] = name
    for question, labels in questions.items():
        if question not in table.columns and len(labels) > 1:
            marks = ([own * (cell.casefold() in _ON) for cell in table.columns.pop(n)] for n, own in labels.items())
            table.columns[question] = [as_answer(list(filter(None, row))) for row in zip(*marks, strict=True)]
            table.answers = table.answers - set(labels) | {question}


def likely_labels(table: Table, columns: Sequence[str]) -> tuple[str, ...]:
    marks = tuple(name for name in columns if _holds_marks(table.columns[name]))
    return marks if is_one_hot([table.columns[name] for name in marks], share=0.7) else ()


def is_one_hot(columns: Sequence[Sequence[str]], share: float) -> bool:
    """Whether that share of the rows has just one mark."""
    if len(columns) < 2 or not all(_holds_marks(column) for column in columns):
        return False
    single = sum(sum(cell.casefold() in _ON for cell in row) == 1 for row in zip(*columns, strict=True))
    return single >= share * len(columns[0])


def _holds_marks(column: Sequence[str]) -> bool:
    return any(column) and {value.casefold() for value in set(column)} <= _ON | _OFF
