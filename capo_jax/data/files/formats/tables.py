"""A table of text cells, which is what every format is read into."""

import array
import collections
import dataclasses
import datetime
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

from capo_jax.data.files.formats.text import MAX_COLUMNS, MAX_FIELD_CHARACTERS, as_cell
from capo_jax.data.files.names import composed, spaced
from capo_jax.errors import CapoError

_COLUMNS_SHOWN, _CHARACTERS_SHOWN = 40, 40


@dataclasses.dataclass
class Table:
    """Cells are stripped and in Unicode's usual form, NFC, and rows with nothing in them are left out.

    Attributes:
        name: The file, with its sheet if it has several.
        numbers: Each row's number, as the user's editor shows it.
        unit: What those numbers count.
        hint: A name that may tell the rows' split, such as a sheet's.
        empty_rows: How many were left out.
        layout: The tool that wrote it, if that is known.
        roles: By role, the column that has it, where the layout says so.
        answers: The columns that annotators filled in, where the layout says so. They are never inputs.
        mixed: Whether other answers can stand among the data, where only their differing within items tells them.
        inputs: The columns that the layout declares as inputs.
        ignored: Columns that the layout rules out as inputs, with the reason.
    """

    name: str
    columns: dict[str, list[str]]
    numbers: Sequence[int]
    unit: str = "row"
    hint: str = ""
    empty_rows: int = 0
    layout: str = ""
    roles: dict[str, str] = dataclasses.field(default_factory=dict)
    answers: set[str] = dataclasses.field(default_factory=set)
    mixed: bool = False
    inputs: set[str] = dataclasses.field(default_factory=set)
    ignored: dict[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def of_rows(
        cls, name: str, header: Sequence[str], rows: Iterable[tuple[int, Sequence[str]]], unit: str = "row"
    ) -> Self:
        """`rows` are (number, cells)."""
        check_width(name, len(header))
        names = list(map(spaced, header))
        columns: list[list[str]] = [[] for _ in names]
        numbers, empty_rows, width = array.array("q"), 0, len(names)
        cleaned: dict[str, str] = {}  # An item's text is on many rows, and is kept once.
        for number, cells in rows:
            if not any(map(str.strip, cells)):
                empty_rows += 1
                continue
            if cells[1:] == header[1:] and cells[0].lstrip("\ufeff") == header[0]:  # As when files were joined.
                continue
            if len(cells) != width:
                if any(map(str.strip, cells[width:])):
                    raise CapoError(
                        f"{name}, {unit} {number}: {len(cells)} cells under a header of {width}. "
                        "A cell that holds the separator needs quotes."
                    )
                cells = [*cells[:width], *[""] * (width - len(cells))]
            for column, cell in zip(columns, cells, strict=True):
                if (text := cleaned.get(cell)) is None:
                    text = cleaned[cell] = _clean(cell, name, unit, number)
                column.append(text)
            numbers.append(number)
        titled = [(title, column) for title, column in zip(names, columns, strict=True) if title]
        if len(dict(titled)) < len(titled):
            ((twice, _),) = collections.Counter(filter(None, names)).most_common(1)
            raise CapoError(f"{name}: the header has two columns called {twice!r}.")
        return cls(name, dict(titled), numbers, unit, empty_rows=empty_rows)

    def records(self) -> Iterator[tuple[int, dict[str, str]]]:
        """Each row after its number."""
        for number, *cells in zip(self.numbers, *self.columns.values(), strict=True):
            yield number, dict(zip(self.columns, cells, strict=True))

    def samples(self) -> str:
        lines = ["The columns are:"]
        for name, column in itertools.islice(self.columns.items(), _COLUMNS_SHOWN):
            some = itertools.islice(filter(None, dict.fromkeys(column)), 2)
            lines.append(f"  {name[:80]!r}: {', '.join(repr(cell[:_CHARACTERS_SHOWN]) for cell in some) or 'empty'}")
        return "\n".join(lines + ["  and more"] * (len(self.columns) > _COLUMNS_SHOWN))

    def place(self, row: int) -> str:
        return f"{self.name}, {self.unit} {self.numbers[row]}"


def _clean(cell: str, name: str, unit: str, number: int) -> str:
    if len(cell) > MAX_FIELD_CHARACTERS:
        raise too_long(f"{name}, {unit} {number}")
    if not cell.isascii() and re.search(r"[\ud800-\udfff]", cell):
        raise CapoError(f"{name}, {unit} {number}: half of a surrogate pair, which is not text.")
    return composed(cell.strip().replace("\r\n", "\n"))


def check_width(name: str, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise CapoError(f"{name}: more than {MAX_COLUMNS:,} columns, which is the limit.")


def too_long(place: str) -> CapoError:
    return CapoError(f"{place}: a field has more than {MAX_FIELD_CHARACTERS:,} characters, which is the limit.")


def as_answer(value: Any) -> str:
    """Several labels are a list. Spans, rankings and the like are neither labels nor explanations, and give nothing."""
    members = value if isinstance(value, list) else [value]
    texts = [as_text(each) for each in members if not isinstance(each, dict | list)]
    return as_cell(texts) if len(texts) > 1 else "".join(texts)


def as_text(value: Any) -> str:
    """A typed cell as a person would have typed it."""
    if isinstance(value, str):
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)
