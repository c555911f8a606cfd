"""Versioned files, written whole or not at all, on a local disk or in a bucket."""

import csv
import hashlib
import io
import json
import math
import os
import pathlib
import re
import types
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from etils import epath

from capo_jax.errors import CapoError, RunError

FORMAT_VERSION = 1

Record = dict[str, Any]


def is_remote(path: epath.PathLike) -> bool:
    return "://" in os.fspath(path)


def absolute(path: epath.PathLike) -> epath.Path:
    return epath.Path(path if is_remote(path) else os.path.abspath(os.path.expanduser(path)))


def cache_folder(name: str) -> pathlib.Path:
    """A local folder for what can be made again: downloads, prepared data, compiled programs."""
    user_cache = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    folder = pathlib.Path(os.environ.get("CAPO_CACHE_DIR") or user_cache / "capo_jax").expanduser() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder.absolute()


def digest(value: Any) -> str:
    """A hash of a JSON value that ignores the order of keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def write_bytes(path: epath.PathLike, content: bytes, *, exclusive: bool = False) -> None:
    """Readers see the old file or the new one. With `exclusive`, an old file raises FileExistsError."""
    try:
        if is_remote(path):
            import fsspec

            # An upload appears only when complete, and mode "x" is a generation precondition.
            with fsspec.open(os.fspath(path), "xb" if exclusive else "wb") as file:
                file.write(content)
        else:
            _write_local(pathlib.Path(path), content, exclusive)
    except OSError as error:
        if exclusive and isinstance(error, FileExistsError):
            raise
        raise RunError(f"Cannot write {path}: {error.strerror or error}.") from error


def _write_local(path: pathlib.Path, content: bytes, exclusive: bool) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        (os.link if exclusive else os.replace)(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: epath.PathLike, text: str) -> None:
    write_bytes(path, text.encode())


def as_json(record: Mapping[str, Any]) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, **record}, indent=1) + "\n"


def write_json(path: epath.PathLike, record: Mapping[str, Any], *, exclusive: bool = False) -> None:
    write_bytes(path, as_json(record).encode(), exclusive=exclusive)


def read_json(path: epath.PathLike) -> Record:
    record = parse_json(read_bytes(path), str(path))
    check_version(record.pop("format_version", None), path)
    return record


def write_records(path: epath.PathLike, records: Iterable[Mapping[str, Any]]) -> None:
    """JSON Lines, whose first line holds the format version."""
    lines = [{"format_version": FORMAT_VERSION}, *records]
    write_text(path, "".join(f"{json.dumps(line)}\n" for line in lines))


def read_records(path: epath.PathLike) -> list[Record]:
    records = [record for _, record in json_lines(path)]
    check_version(records[0].get("format_version") if records else None, path)
    return records[1:]


def check_version(version: object, path: epath.PathLike) -> None:
    if not isinstance(version, int):
        raise CapoError(f"{path} has no format version: it is damaged, or capo_jax did not write it.")
    if version > FORMAT_VERSION:
        raise CapoError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. Upgrade capo_jax."
        )


def parse_json(content: str | bytes, place: str) -> Record:
    try:
        record = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise CapoError(f"{place}: not valid JSON ({error}).") from error
    if not isinstance(record, dict):
        raise CapoError(f"{place}: expected a JSON object, found {type(record).__name__}.")
    return record


def read_bytes(path: epath.PathLike) -> bytes:
    try:
        return epath.Path(path).read_bytes()
    except OSError as error:
        raise CapoError(f"Cannot read {path}: {error.strerror or error}.") from error


def read_text(path: epath.PathLike, fallback: str | None = None) -> str:
    """A file in UTF-8, in UTF-16 with a byte-order mark as Windows shells write it, or else in `fallback`."""
    content = read_bytes(path)
    try:
        return content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        if fallback:
            return content.decode(fallback, errors="replace")
        line = error.object.count(b"\n", 0, error.start) + 1
        raise CapoError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from error


def json_lines(path: epath.PathLike) -> Iterator[tuple[str, Record]]:
    """Each object of a JSON Lines file, after its place ("file, line n") for use in messages."""
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if line.strip():
            place = f"{path}, line {number}"
            yield place, parse_json(line, place)


_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_NUMBER = re.compile(r"-\d+(\.\d+)?")


def as_sheet_text(value: Any) -> Any:
    """Puts an apostrophe before text that a spreadsheet would run as a formula, and leaves NaN blank."""
    if isinstance(value, float) and math.isnan(value):
        return ""
    is_formula = isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value)
    return f"'{value}" if is_formula else value


def from_sheet_text(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def write_sheet(
    path: epath.PathLike, columns: Sequence[str], rows: Iterable[Mapping[str, Any]], for_excel: bool = False
) -> None:
    """A CSV file in which text stays text. Excel needs a byte-order mark to read it as UTF-8."""
    lines = ["\ufeff"] if for_excel else []
    # The writer quotes only the line breaks that it ends lines with, so it gets both and we keep one.
    writer = csv.writer(types.SimpleNamespace(write=lambda line: lines.append(f"{line[:-2]}\n")))
    writer.writerow(map(as_sheet_text, columns))
    writer.writerows([as_sheet_text(row.get(column)) for column in columns] for row in rows)
    write_text(path, "".join(lines))


def write_table(path: epath.PathLike, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    """A sheet that the product reads back, so its last column is the format version."""
    versioned = ({**row, "format_version": FORMAT_VERSION} for row in rows)
    write_sheet(path, [*columns, "format_version"], versioned)


def read_table(path: epath.PathLike) -> list[dict[str, str]]:
    rows = []
    for row in csv.DictReader(io.StringIO(read_text(path), newline=""), restval=""):
        version = row.pop("format_version", "")
        check_version(int(version) if version.isdecimal() else None, path)
        rows.append({column: from_sheet_text(cell) for column, cell in row.items()})
    return rows
