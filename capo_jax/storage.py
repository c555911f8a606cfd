"""Versioned files, written whole or not at all, on a local disk or in a bucket."""

import contextlib
import csv
import errno
import hashlib
import io
import json
import math
import os
import pathlib
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from etils import epath

from capo_jax.errors import CapoError, Damaged, RunError

FORMAT_VERSION = 2

FULL_DISK = "Free some space (`capo clean` lists what can go), and run the same command to continue."

Record = dict[str, Any]


def is_remote(path: epath.PathLike) -> bool:
    return "://" in os.fspath(path)


def absolute(path: epath.PathLike) -> epath.Path:
    return epath.Path(path if is_remote(path) else os.path.abspath(os.path.expanduser(path)))


def cache_folder(name: str) -> pathlib.Path:
    """A local folder for what can be made again: downloads, prepared data, compiled programs."""
    user_cache = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    folder = pathlib.Path(os.environ.get("CAPO_CACHE_DIR") or user_cache / "capo_jax").expanduser() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise unusable_cache(folder, error) from error
    return folder.absolute()


def unusable_cache(folder: pathlib.Path, error: Exception) -> RunError:
    cause = "its disk is full" if is_full_disk(error) else " ".join(str(error).split()).rstrip(".")
    return RunError(f"Cannot write to the cache {folder}: {cause}. Set CAPO_CACHE_DIR to a folder with room to write.")


def digest(value: Any) -> str:
    """A hash of a JSON value that ignores the order of keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def write_bytes(path: epath.PathLike, content: bytes, *, exclusive: bool = False) -> None:
    """Readers see the old file or the new one. With `exclusive`, an old file raises FileExistsError."""
    try:
        if is_remote(path):
            bucket, name = _bucket(path)
            # An upload appears only when complete, and mode "x" is a generation precondition.
            with bucket.open(name, "xb" if exclusive else "wb") as file:
                file.write(content)
        else:
            _write_local(pathlib.Path(path), content, exclusive)
    except OSError as error:
        if exclusive and isinstance(error, FileExistsError):
            raise
        advice = f" {FULL_DISK}" if is_full_disk(error) else ""
        raise RunError(f"Cannot write {path}: {error.strerror or error}.{advice}") from error


def is_full_disk(error: BaseException | None) -> bool:
    """Libraries wrap the system's error, and keep only its text."""
    return any(os.strerror(number) in str(error) for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))


def _bucket(path: epath.PathLike) -> tuple[Any, str]:
    import fsspec

    return fsspec.core.url_to_fs(os.fspath(path))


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


def sizes(folder: epath.Path) -> dict[str, int]:
    """The bytes of each file under `folder`, by its path from there."""
    if is_remote(folder):
        bucket, name = _bucket(folder)
        bucket.invalidate_cache()
        listed = bucket.find(name, detail=True).items()
        bucket.invalidate_cache()  # Or this listing would answer later questions, and hide others' files.
        return {path[len(name) + 1 :]: about["size"] for path, about in listed if not path.endswith("/")}
    found, start = {}, len(os.path.join(folder, ""))
    for parent, _, names in os.walk(folder):
        for path in (os.path.join(parent, name) for name in names):
            with contextlib.suppress(FileNotFoundError):  # A worker may be at work there.
                found[path[start:].replace(os.sep, "/")] = os.lstat(path).st_size
    return found


def copy(source: epath.Path, target: epath.Path) -> None:
    """One file, of any size. Unlike a write, it can be left half done."""
    if not is_remote(target):
        target.parent.mkdir(parents=True, exist_ok=True)
    with source.open("rb") as reading, target.open("wb") as writing:
        shutil.copyfileobj(reading, writing)


def remove(path: epath.Path) -> None:
    """A file or a folder, if it is there."""
    (path.rmtree if path.is_dir() else path.unlink)(missing_ok=True)


def write_text(path: epath.PathLike, text: str) -> None:
    write_bytes(path, text.encode())


def as_json(record: Mapping[str, Any]) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, **record}, indent=1) + "\n"


def write_json(path: epath.PathLike, record: Mapping[str, Any], *, exclusive: bool = False) -> None:
    write_bytes(path, as_json(record).encode(), exclusive=exclusive)


def read_json(path: epath.PathLike, *required: str) -> Record:
    with reading_stored(path):
        content = read_bytes(path)
    return parse_stored(content, path, *required)


def parse_stored(content: bytes, path: epath.PathLike, *required: str) -> Record:
    """What `write_json` wrote, which must have the `required` keys."""
    with reading_stored(path):
        record = parse_json(content, str(path))
    check_version(record.pop("format_version", None), path)
    if missing := [key for key in required if key not in record]:
        raise damaged(path, f"{path} is damaged: it has no {missing[0]!r}.")
    return record


def damaged(path: epath.PathLike, cause: str) -> Damaged:
    """`cause`, and the way out for a file in that place of a work directory."""
    place = re.fullmatch(r"(.*/(stages|cells)/[^/]*[0-9a-f]{16})/.+", os.fspath(path))
    if not place:
        return Damaged(f"{cause} Restore it from a copy.")
    if place[2] == "stages" and epath.Path(place[1]).exists():
        return Damaged(f"{cause} Delete {place[1]} and run `capo run` or `capo sweep` again, which redoes that step.")
    return Damaged(f"{cause} Run `capo run` or `capo sweep` again, which makes it anew.")


@contextlib.contextmanager
def reading_stored(path: epath.PathLike) -> Iterator[None]:
    """Makes a fault in the reading of a work directory's file a `Damaged`."""
    try:
        yield
    except CapoError as error:
        # A file that we may not read, or cannot reach, is not damaged.
        if isinstance(error.__cause__, FileNotFoundError | ValueError | RecursionError) or not error.__cause__:
            raise damaged(path, str(error)) from error
        raise


def write_records(path: epath.PathLike, records: Iterable[Mapping[str, Any]]) -> None:
    """JSON Lines, whose first line holds the format version."""
    lines = [{"format_version": FORMAT_VERSION}, *records]
    write_text(path, "".join(f"{json.dumps(line)}\n" for line in lines))


def read_records(path: epath.PathLike) -> list[Record]:
    with reading_stored(path):
        records = [record for _, record in json_lines(path, "utf-8")]
    check_version(records[0].get("format_version") if records else None, path)
    return records[1:]


def check_version(version: object, path: epath.PathLike) -> None:
    if not isinstance(version, int):
        raise damaged(path, f"{path} has no format version: it is damaged, or capo_jax did not write it.")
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


def read_text(path: epath.PathLike, encoding: str = "", errors: str = "strict") -> str:
    """With no `encoding`, UTF-8, UTF-16 or UTF-32."""
    content = read_bytes(path)
    try:
        return content.decode(encoding or json.detect_encoding(content), errors).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise CapoError(f"{path}, line {line}: not valid {encoding or 'Unicode'} text. Save it as UTF-8.") from error


def json_lines(path: epath.PathLike, encoding: str = "") -> Iterator[tuple[str, Record]]:
    """Each object of a JSON Lines file, after its place ("file, line n") for use in messages."""
    for number, line in enumerate(read_text(path, encoding).split("\n"), start=1):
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
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(as_sheet_text, columns))
    writer.writerows([as_sheet_text(row.get(column)) for column in columns] for row in rows)
    write_bytes(path, text.getvalue().encode("utf-8-sig" if for_excel else "utf-8"))
