"""Large CSV files, handled by the column. Values are held as the text that the file has, so a copy is exact."""

import io
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from etils import epath

from capo_jax import storage
from capo_jax.storage import Record

_VERSION = "format_version"
_SPECIAL = '",\r\n'


def of_rows(rows: Sequence[Record]) -> pa.Table:
    """A row may lack any column. Numbers keep six digits."""
    return _as_text(pa.Table.from_struct_array(pa.array(rows))) if rows else pa.table({})


def of_frame(frame: pd.DataFrame) -> pa.Table:
    return _as_text(pa.Table.from_pandas(frame, preserve_index=False))


def constant(value: Any, count: int) -> pa.Array:
    return pa.repeat(pa.scalar(text(value), pa.string()), count)


def joined(parts: Sequence[pa.Table], first: Sequence[str]) -> pa.Table:
    """The rows of all parts. Columns other than `first` follow those, by name."""
    header = pa.table({name: pa.array([], pa.string()) for name in first})
    table = pa.concat_tables([header, *parts], promote_options="default").combine_chunks()
    return table.select([*first, *sorted(set(table.column_names) - set(first))])


def split(table: pa.Table, column: str) -> dict[str, pa.Table]:
    """The rows that have each value of `column`, in their order."""
    table, parts, start = table.sort_by(column), {}, 0
    for own in pc.value_counts(table[column]).to_pylist():
        parts[own["values"]] = table.slice(start, own["counts"])
        start += own["counts"]
    return parts


def as_csv(table: pa.Table) -> bytes:
    def field(column: pa.ChunkedArray) -> pa.ChunkedArray:
        content = b"".join(chunk.buffers()[2] or b"" for chunk in column.chunks)  # Quicker than a search of each value.
        return _each(column, _quoted) if any(sign.encode() in content for sign in _SPECIAL) else column

    fields = [*map(field, table.columns), f"{storage.FORMAT_VERSION}\n"]
    lines = pc.binary_join_element_wise(*fields, ",", null_handling="replace")
    header = ",".join(_quoted(storage.as_sheet_text(name)) for name in [*table.column_names, _VERSION])
    return "".join([header, "\n", *lines.to_pylist()]).encode()


def parse(content: bytes, path: epath.Path, required: Collection[str]) -> pa.Table:
    try:
        names = pyarrow.csv.read_csv(io.BytesIO(content.partition(b"\n")[0] + b"\n")).column_names
        as_text = pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()), null_values=[""], strings_can_be_null=True
        )
        table = pyarrow.csv.read_csv(
            io.BytesIO(content),
            parse_options=pyarrow.csv.ParseOptions(newlines_in_values=True),
            convert_options=as_text,
        )
    except ValueError as error:
        raise storage.damaged(path, f"{path} is damaged: {str(error)[:200]}.") from error
    if missing := [name for name in (*required, _VERSION) if name not in names]:
        raise storage.damaged(path, f"{path} is damaged: it has no column {missing[0]!r}.")
    for version in pc.unique(table[_VERSION]).to_pylist():
        storage.check_version(int(version) if version and version.isdecimal() else None, path)
    return table.drop_columns(_VERSION)


def as_frame(table: pa.Table, texts: Collection[str], path: epath.Path) -> pd.DataFrame:
    """Columns other than `texts` are numbers."""

    def typed(name: str, column: pa.ChunkedArray) -> pa.ChunkedArray:
        if name in texts:
            return _each(column, storage.from_sheet_text).fill_null("")
        try:
            is_whole = not column.null_count and pc.all(pc.ascii_is_decimal(column), min_count=0).as_py()
            return column.cast(pa.int64() if is_whole else pa.float64())
        except pa.ArrowInvalid:
            try:
                return column.cast(pa.float64())  # FLOPs can pass 2**63.
            except pa.ArrowInvalid as error:
                raise storage.damaged(path, f"{path}, column {name}: a number is expected. {error}.") from error

    return pa.table({name: typed(name, table[name]) for name in table.column_names}).to_pandas()


def _as_text(table: pa.Table) -> pa.Table:
    floats = [field.name for field in table.schema if field.type == pa.float64()]
    written = _numbers(np.concatenate([table[name].to_numpy() for name in floats] or [[]]))
    columns = {name: written.slice(index * len(table), len(table)) for index, name in enumerate(floats)}
    return pa.table({name: columns.get(name) or _each(table[name], text) for name in table.column_names})


def _numbers(values: np.ndarray) -> pa.Array:
    """As `text` gives them. Arrow writes the plain ones, which are millions in a large sweep."""
    with np.errstate(all="ignore"):
        scale = 10 ** (5 - np.floor(np.log10(np.abs(values))))
        digits = np.rint(values * scale)
        rounded, is_tie = digits / scale, np.abs(values * scale - digits) > 0.499999
        is_plain = (scale > 1) & (scale <= 1e9) & (rounded != np.rint(rounded)) & ~is_tie
    others = _each(pa.chunked_array([pa.array(values, mask=is_plain | np.isnan(values))]), text)
    return pc.if_else(is_plain, pa.array(rounded, mask=~is_plain).cast(pa.string()), others)


def _each(column: pa.ChunkedArray, change: Callable[[Any], str | None]) -> pa.Array:
    """Calls `change` once for each distinct value."""
    if column.null_count == len(column):
        return pa.nulls(len(column), pa.string())
    coded = column.combine_chunks().dictionary_encode()
    return pa.array(map(change, coded.dictionary.to_pylist()), pa.string()).take(coded.indices)


def text(value: Any) -> str | None:
    if isinstance(value, float):
        return None if math.isnan(value) else repr(float(f"{value:.6g}"))
    return str(storage.as_sheet_text(value)) or None


def _quoted(field: str) -> str:
    return '"' + field.replace('"', '""') + '"' if any(sign in field for sign in _SPECIAL) else field
