"""What a tool's reader provides, and how its rows become a table."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from capo_jax.data.files import names
from capo_jax.data.files.formats import records
from capo_jax.data.files.formats.tables import Table, as_answer, as_text
from capo_jax.errors import CapoError

Record = Mapping[str, Any]


class Malformed(Exception):
    """A record of a layout is wrong in the way that this says."""


class Row(NamedTuple):
    """One person's work on one item. Keys become columns, and where two share a name the earlier part keeps it.

    Attributes:
        about: The tool's own fields, such as who, when, and whether the work was rejected.
        answers: By question. A list is several labels.
        data: What was put into the tool. The inputs are among these.
    """

    about: Record
    answers: Record
    data: Record


@dataclasses.dataclass(frozen=True)
class Layout:
    """
    Attributes:
        recognises: Gets a file's first record, or its header with empty cells.
        roles: By role, the tool's name for its column. The others go by their usual names.
        mixed: Whether answers can stand among the data, where only their differing within items tells them.
        shown: Whether all of the data was shown to annotators, so that each field is an input.
    """

    name: str
    recognises: Callable[[Record], bool]
    rows: Callable[[Record], Iterable[Row]]
    roles: Mapping[str, str] = dataclasses.field(default_factory=dict)
    mixed: bool = False
    shown: bool = False

    def table(self, name: str, numbered: records.Numbered, unit: str) -> Table:
        table = records.tabulate(name, self._cells(name, numbered, unit), unit)
        columns, table.columns, table.layout, table.mixed = table.columns, {}, self.name, self.mixed
        for part in Row._fields:
            for key in (key for key in columns if key.startswith(f"{part}.")):
                column = key if (short := key.partition(".")[2]) in table.columns else short
                if self.mixed and column != short and short in table.answers:  # The tool writes it in either form.
                    table.columns[short] = [a or b for a, b in zip(table.columns[short], columns[key], strict=True)]
                    continue
                table.columns[column] = columns[key]
                if part == "answers":
                    table.answers.add(column)
                elif part == "about":
                    table.ignored[column] = f"a field of {self.name}"
                elif self.shown:
                    table.inputs.add(column)
        table.roles = {role: own for role, column in self.roles.items() if (own := names.find(table.columns, column))}
        return table

    def _cells(self, name: str, numbered: records.Numbered, unit: str) -> Iterator[tuple[int, dict[str, str]]]:
        for number, record in numbered:
            place = f"{name}, {unit} {number}"
            try:
                for about, answers, data in self.rows(record):
                    flat = {f"about.{key}": as_text(v) for key, v in about.items() if not isinstance(v, dict | list)}
                    flat |= {f"answers.{key}": as_answer(value) for key, value in answers.items()}
                    yield number, flat | {f"data.{key}": records.joined(key, v, place) for key, v in data.items()}
            except Malformed as error:
                raise CapoError(f"{place}: {error}.") from error
            except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
                cause = f"it has no {error}" if isinstance(error, KeyError) else "a field has the wrong form"
                raise CapoError(f"{place}: not a record of {self.name}: {cause}.") from error


def leaves(name: str, value: Any) -> dict[str, Any]:
    """The answers in a form's nested JSON, by their paths."""
    if not isinstance(value, dict):
        return {name: value}
    return {path: leaf for key, each in value.items() for path, leaf in leaves(f"{name}.{key}", each).items()}


def split(record: Record, is_picked: Callable[[str], object]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields whose keys are picked, and the others."""
    picked = {key: value for key, value in record.items() if is_picked(key)}
    return picked, {key: value for key, value in record.items() if key not in picked}
