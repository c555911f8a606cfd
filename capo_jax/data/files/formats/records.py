"""Tables from records: JSON, JSON Lines and Parquet."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from etils import epath

from capo_jax.data.files.formats import text
from capo_jax.data.files.formats.tables import Table, as_text, check_width
from capo_jax.data.files.names import is_usual_input, normal, usual, words
from capo_jax.data.files.options import ReadOptions
from capo_jax.errors import CapoError

Numbered = Iterable[tuple[int, Any]]
Tabulate = Callable[[str, Numbered, str], Table]  # From a name, records, and what their numbers count.

_BY_ANNOTATOR = ("annotations", "annotators", "raters", "workers", "coders")
_OF_INPUTS = ("inputs", "input", "text")
_WRAPPERS = ("data", *_BY_ANNOTATOR)  # Their keys are columns by their own names.
_TURNS = (("role", "content"), ("from", "value"))


def json_lines(content: str, path: epath.Path) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(re.finditer(r"([^\n]*)\n?", content), start=1):
        if stripped := line[1].strip().removesuffix(","):
            yield number, text.parse_json(stripped, path, number)


def tables_of_json(value: Any, path: epath.Path, read: Tabulate) -> list[Table]:
    """Of a list of records, or an object of such lists (as by split), of records by id, or of columns."""
    if isinstance(value, list):
        return [read(str(path), _handed_over(value), "record")]
    if not isinstance(value, dict) or not value:
        raise CapoError(f"{path}: expected a list of annotations, or of items with their annotations.")
    if all(isinstance(each, list) and not _holds_records(each) for each in value.values()):
        value = {key: dict(enumerate(each)) for key, each in value.items()}
    if all(isinstance(each, dict) for each in value.values()):
        if usual(value, "label") or any(map(is_usual_input, value)):  # As pandas writes a table.
            rows = dict.fromkeys(row for each in value.values() for row in each)
            return [read(str(path), _handed_over([{k: v.get(row) for k, v in value.items()} for row in rows]), "row")]
        return [read(str(path), _handed_over([{"id": key} | each for key, each in value.items()]), "record")]
    lists = {key: each for key, each in value.items() if _holds_records(each)}
    if not lists:
        return [read(str(path), [(1, value)], "record")]
    found = [read(f"{path}, {key}", _handed_over(each), "record") for key, each in lists.items()]
    for key, table in zip(lists, found, strict=True):
        table.hint = key
    return found


def read_parquet(path: epath.Path, read: Tabulate) -> Table:
    import pyarrow
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            parquet = pyarrow.parquet.ParquetFile(file)
            groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
            text.check_size(path, sum(group.total_byte_size for group in groups))
            records = (record for batch in parquet.iter_batches(8192) for record in batch.to_pylist())
            return read(str(path), enumerate(records, start=1), "row")
    except (pyarrow.ArrowException, OSError) as error:
        raise CapoError(f"{path} is not a whole Parquet file: {str(error).splitlines()[0]}") from error


def table_of(name: str, records: Numbered, unit: str, options: ReadOptions) -> Table:
    """A nested object gives columns such as "Ann1.label", and a list of annotations gives a row for each."""
    flattener = _Flattener(options)

    def rows() -> Iterator[tuple[int, dict[str, str]]]:
        for number, record in records:
            if not isinstance(record, dict):
                raise CapoError(f"{name}, {unit} {number}: expected an object, found {as_text(record)[:40]!r}.")
            for flat in flattener.rows(record, "", f"{name}, {unit} {number}"):
                yield number, flat

    table = tabulate(name, rows(), unit)
    table.inputs = flattener.inputs
    return table


def tabulate(name: str, flat_records: Iterable[tuple[int, dict[str, str]]], unit: str) -> Table:
    slots: dict[str, int] = {}
    shared: dict[str, str] = {}
    rows = []
    for number, flat in flat_records:
        for column in flat:
            slots.setdefault(column, len(slots))
        check_width(name, len(slots))
        rows.append((number, tuple([shared.setdefault(cell := flat.get(key, ""), cell) for key in slots])))
    shared.clear()
    return Table.of_rows(name, list(slots), (row for _, row in _handed_over(rows)), unit)


class _Flattener:
    """`inputs` gathers the columns that are conversations, or that stand in an object such as "inputs"."""

    def __init__(self, options: ReadOptions) -> None:
        self.inputs: set[str] = set()
        self._named = set(map(normal, options.input_columns))
        self._keys = functools.lru_cache(maxsize=256)(options.columns)

    def rows(self, record: Mapping[str, Any], prefix: str, place: str, depth: int = 1) -> list[dict[str, str]]:
        if depth > text.MAX_NESTING:
            raise text.too_deep(place)
        own: dict[str, str] = {}
        rows: list[dict[str, str]] = [{}]
        for key, value in record.items():
            if key in _BY_ANNOTATOR and isinstance(value, dict) and not self._keys(tuple(value), "label"):
                value = [{"annotator": k} | (v if isinstance(v, dict) else {"label": v}) for k, v in value.items()]
            if isinstance(value, dict) and key in _OF_INPUTS and not prefix:
                parts = [self._as_inputs(value, record, place)]
            elif isinstance(value, dict):
                parts = self.rows(value, prefix if key in _WRAPPERS else f"{prefix}{key}.", place, depth + 1)
            elif _holds_records(value) and (key in _BY_ANNOTATOR or self._are_annotations(value, record, depth)):
                parts = [row for each in value for row in self.rows(each, prefix, place, depth + 1)]
            else:
                own[prefix + key] = self._cell(prefix + key, value, place)
                continue
            if len(parts) > 1 and len(rows) > 1:
                raise CapoError(f"{place}: two lists of annotations, of which {key!r} is the second. Keep one.")
            rows = [part | row for row in rows for part in parts or [{}]]
        # The item's own label must not replace its annotations', nor an annotation's "id" its item's.
        for key in own.keys() & rows[0].keys():
            if any(self._keys((key,), role) for role in ("annotator", "label", "explanation")):
                own[f"item.{key}"] = own.pop(key)
        return [row | own for row in rows]

    def _are_annotations(self, records: list[Any], parent: Mapping[str, Any], depth: int) -> bool:
        """They name annotators, or hold the labels that their parent lacks, or hold such lists."""
        first = records[0]
        if self._keys(tuple(first), "label") and self._keys(tuple(first), "annotator"):
            return True
        if self._keys(tuple(first), "annotator"):
            return not self._keys(tuple(parent), "annotator")
        if self._keys(tuple(first), "label"):
            return bool(self._keys(tuple(parent), "annotator")) and not self._keys(tuple(parent), "label")
        inner = (each for each in first.values() if _holds_records(each) and depth < text.MAX_NESTING)
        return any(self._are_annotations(each, first, depth + 1) for each in inner)

    def _as_inputs(self, given: Mapping[str, Any], record: Mapping[str, Any], place: str) -> dict[str, str]:
        """One that shares a name with a column is kept."""
        found = {f"inputs.{k}" if not isinstance(record.get(k, {}), dict) else k: v for k, v in given.items()}
        self.inputs.update(found)
        return {key: joined(key, value, place) for key, value in found.items()}

    def _cell(self, name: str, value: Any, place: str) -> str:
        if not isinstance(value, list):
            return as_text(value)
        if _turns(value):
            self.inputs.add(name)
        whole = joined(name, value, place)
        is_text = name in self.inputs or is_usual_input(name) or _is_tokens(name) or normal(name) in self._named
        return whole if is_text or not value else text.as_cell(value)


def _is_tokens(key: str) -> bool:
    return words(key)[-1] in ("tokens", "words")


def _turns(value: Any) -> tuple[str, ...]:
    """If it is a conversation, the keys of a turn's speaker and of its text."""
    return next((keys for keys in _TURNS if _holds_records(value) and all({*keys} <= t.keys() for t in value)), ())


def joined(key: str, value: Any, place: str, depth: int = 1) -> str:
    """A value as text, with a line for each of its parts. Tokens are joined by spaces."""
    if not isinstance(value, dict | list):
        return as_text(value)
    if depth > text.MAX_NESTING:
        raise text.too_deep(place)
    if keys := _turns(value):
        return "\n".join(": ".join(joined(key, turn[part], place, depth + 1) for part in keys) for turn in value)
    parts = value.values() if isinstance(value, dict) else value
    return (" " if _is_tokens(key) else "\n").join(joined(key, each, place, depth + 1) for each in parts)


def _holds_records(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(each, dict) for each in value)


def _handed_over(values: list[Any]) -> Iterator[tuple[int, Any]]:
    """Numbers `values` from 1, and empties the list on the way, so that two copies are never in memory."""
    values.reverse()
    for number in range(1, len(values) + 1):
        yield number, values.pop()
