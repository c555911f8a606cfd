"""The CSV files of a work directory, as DataFrames. Text stays text, and numbers keep six digits."""

import csv
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from etils import epath

from capo_jax import storage

TEXTS = {"dataset", "model", "family", "method", "annotator", "split", "metric", "item", "matrix", "row", "column"}
TEXTS |= {"cells", "baseline", "key", "state"}

_VERSION = "format_version"


def of(content: Sequence[Mapping[str, Any]] | Mapping[str, Sequence] | pd.DataFrame) -> pd.DataFrame:
    """From rows, any of which may lack a column, or from columns."""
    frame = pd.DataFrame(content)
    for name in frame.select_dtypes("floating"):
        frame[name] = np.char.mod("%.6g", frame[name].to_numpy()).astype(float) if len(frame) else frame[name]
    return frame


def joined(parts: Sequence[pd.DataFrame], first: Sequence[str]) -> pd.DataFrame:
    """The rows of all parts. Columns other than `first` follow those, by name."""
    frame = pd.concat(parts, ignore_index=True) if parts else pd.DataFrame()
    return frame.reindex(columns=[*first, *sorted(set(frame.columns) - set(first))])


def as_csv(frame: pd.DataFrame) -> bytes:
    texts = {name: frame[name].map(storage.as_sheet_text) for name in frame if name in TEXTS}
    has_return = any("\r" in "".join(map(str, own.unique())) for own in texts.values())  # Python would not quote it.
    frame = frame.assign(**texts, **{_VERSION: storage.FORMAT_VERSION}).rename(columns=storage.as_sheet_text)
    quoting = csv.QUOTE_NONNUMERIC if has_return else csv.QUOTE_MINIMAL
    return frame.to_csv(index=False, lineterminator="\n", quoting=quoting).encode()


def parse(content: bytes, path: epath.Path, required: Sequence[str]) -> pd.DataFrame:
    try:
        as_text = dict.fromkeys(TEXTS, storage.from_sheet_text)
        exact = {"float_precision": "round_trip", "keep_default_na": False, "na_values": [""]}
        frame = pd.read_csv(io.BytesIO(content), converters=as_text, low_memory=False, **exact)
    except ValueError as error:
        raise storage.damaged(path, f"{path} is damaged: {str(error)[:200].strip()}.") from error
    if missing := [name for name in (*required, _VERSION) if name not in frame]:
        raise storage.damaged(path, f"{path} is damaged: it has no column {missing[0]!r}.")
    for name in frame.columns.difference(list(TEXTS)):
        try:
            frame[name] = pd.to_numeric(frame[name])
        except ValueError as error:
            raise storage.damaged(path, f"{path}, column {name}: a number is expected. {error}.") from error
    for version in frame.pop(_VERSION).unique().tolist():
        storage.check_version(version, path)
    return frame.fillna(dict.fromkeys(TEXTS, ""))
