"""Tables from what spreadsheets write: CSV, TSV and xlsx."""

import csv
import itertools
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from etils import epath

from capo_jax.data.files.formats import tables, text
from capo_jax.data.files.formats.tables import Table
from capo_jax.errors import CapoError

IsHeader = Callable[[Sequence[str]], int]  # The surer, the higher.

_ROWS_ABOVE_HEADER = 50
_SEPARATORS = ",;\t|"
_CHARACTERS_SNIFFED = 1000


def read_delimited(content: str, path: epath.PathLike, is_header: IsHeader) -> Table:
    """`content` has line feeds for line breaks."""
    csv.field_size_limit(max(csv.field_size_limit(), text.MAX_FIELD_CHARACTERS))
    # Each line is tried alone, so that a quote in a title swallows nothing.
    top = [line[: text.MAX_FIELD_CHARACTERS // 2] for line in itertools.islice(_lines(content), _ROWS_ABOVE_HEADER)]
    if not top:
        raise CapoError(f"{path} is empty.")
    candidates = [next(csv.reader([line], delimiter=_separator(line), skipinitialspace=True), []) for line in top]
    skipped = max(range(len(top)), key=lambda index: _rank(candidates[index], is_header))
    separator = _separator(top[skipped])

    def parse(content: str, **dialect: Any) -> Table:
        lines = itertools.islice(_lines(content), skipped, None)
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True, **dialect)
        rows = _numbered(reader, path, skipped + 1)
        return Table.of_rows(str(path), next(rows)[1], rows)

    try:
        return parse(content)
    except _BadQuotes:
        pass
    gap = re.escape(separator)
    quoted_and_padded = re.compile(rf'((?:^|(?<={gap})) *+"(?:[^"]++|"")*+"?) *+', re.M)
    try:
        return parse(quoted_and_padded.sub(r"\1", content))
    except _BadQuotes:
        if separator != "\t":
            raise
    return parse(content, quoting=csv.QUOTE_NONE)  # Many tools write TSV with no quoting at all.


class _BadQuotes(CapoError):
    pass


def _separator(line: str) -> str:
    sniffer = csv.Sniffer()
    sniffer.preferred = []  # The commonest wins, and not a comma inside a column's name.
    try:
        return sniffer.sniff(line[:_CHARACTERS_SNIFFED], _SEPARATORS).delimiter
    except csv.Error:  # A line of one cell.
        return ","


def _lines(content: str) -> Iterator[str]:
    return (match[0] for match in re.finditer(r"[^\n]*\n|[^\n]+", content))


def _numbered(reader: Iterable[list[str]], path: epath.PathLike, first: int) -> Iterator[tuple[int, list[str]]]:
    number = first - 1
    try:
        for number, cells in enumerate(reader, start=first):
            yield number, cells
    except csv.Error as error:
        place = f"{path}, row {number + 1}"
        if "field limit" in str(error):
            raise tables.too_long(place) from error
        raise _BadQuotes(f'{place}: a quoted cell is not closed. A quote inside one is written twice ("").') from error


def _rank(cells: Sequence[str], is_header: IsHeader) -> tuple[int, int]:
    """The first row that names most columns is the header. Failing that, the first with several cells."""
    return len(cells) <= text.MAX_COLUMNS and is_header(list(dict.fromkeys(cells))), min(
        3, sum(bool(cell.strip()) for cell in cells)
    )


def read_workbook(path: epath.Path, is_header: IsHeader) -> list[Table]:
    """A table for each visible sheet that holds anything."""
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            text.check_size(path, sum(member.file_size for member in archive.infolist()))
        sheets, has_formulas = _cells(path, saved_results=False)
        if has_formulas:  # One that no spreadsheet has worked out has no result, and stays as typed.
            for title, results in _cells(path, saved_results=True)[0].items():
                sheets[title] = [
                    [result or typed for result, typed in zip(*pair, strict=True)]
                    for pair in zip(results, sheets[title], strict=True)
                ]
    except CapoError:
        raise
    except Exception as error:  # openpyxl lets through whatever its zip and XML readers raise.
        raise CapoError(f"{path} is not a whole xlsx workbook: {error}.") from error

    found = []
    for title, rows in sheets.items():
        if any(map(any, rows)):
            top = max(range(min(len(rows), _ROWS_ABOVE_HEADER)), key=lambda index: _rank(rows[index], is_header))
            width = max(map(len, rows))  # A note beside the table is in a column with no name.
            name = f"{path}, sheet {title}" if len(sheets) > 1 else str(path)
            header = rows[top] + [""] * (width - len(rows[top]))
            found.append(Table.of_rows(name, header, enumerate(rows[top + 1 :], start=top + 2)))
            found[-1].hint = title
    if not found:
        raise CapoError(f"{path} is empty.")
    return found


def _cells(path: epath.Path, saved_results: bool) -> tuple[dict[str, list[list[str]]], bool]:
    import openpyxl

    sheets: dict[str, list[list[str]]] = {}
    has_formulas = False
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        for sheet in openpyxl.load_workbook(file, read_only=True, data_only=saved_results).worksheets:
            if sheet.sheet_state == "visible":
                sheet.reset_dimensions()  # Writers often state them wrongly.
                sheets[sheet.title] = []
                for row in sheet.iter_rows():
                    has_formulas = has_formulas or any(cell.data_type == "f" for cell in row)
                    sheets[sheet.title].append(list(map(_shown, row)))
    return sheets, has_formulas


def _shown(cell: Any) -> str:
    """With the leading zeros of a number format such as 000, which is how Excel keeps the id 007."""
    typed = tables.as_text(cell.value)
    is_padded = cell.data_type == "n" and typed.isdecimal() and re.fullmatch("0+", cell.number_format)
    return typed.zfill(len(cell.number_format)) if is_padded else typed
