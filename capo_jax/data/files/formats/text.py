"""From a file's bytes to text and JSON, within limits that real data does not reach."""

import ast
import collections
import contextlib
import json
import re
import warnings
from typing import Any

from etils import epath

from capo_jax import storage
from capo_jax.data.files.refusals import Unclear
from capo_jax.errors import CapoError

MAX_FILE_BYTES = 2**30  # Also once a workbook or a Parquet file is unpacked.
MAX_FIELD_CHARACTERS = 1_000_000
MAX_NESTING = 32
MAX_COLUMNS = 20_000

_STRING_OR_TRAILING_COMMA = re.compile(r'("(?:[^"\\]++|\\.)*+"?)|,(?=\s*+[}\]])', re.S)
_MEMBER = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|[-+]?\d[\d.]*+|None|null|nan|true|false""")
_LIST = re.compile(rf"\[\s*+(?:(?:{_MEMBER.pattern})[\s,]*+)*+\]")
_CODE_PAGES = ("cp1252", "cp1250", "cp1251", "cp1256", "gbk", "shift_jis")
_GAPS = ("None", "null", "nan")


class _RepeatedKey(Exception):
    pass


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Of two entries with one key, JSON readers silently keep the last."""
    found = dict(pairs)
    if len(found) < len(pairs):
        raise _RepeatedKey(collections.Counter(key for key, _ in pairs).most_common(1)[0][0])
    return found


# Numbers stay as typed, and NaN, which is how pandas writes a gap, is a gap.
_DECODER = json.JSONDecoder(
    object_pairs_hook=_object, parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False
)


def check_size(path: epath.PathLike, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise CapoError(f"{path} holds {size:,} bytes, and the limit is {MAX_FILE_BYTES:,}. Split it into a folder.")


def read_text(path: epath.PathLike, encoding: str = "", errors: str = "strict") -> str:
    """With every line break as a line feed."""
    try:
        text = storage.read_text(path, encoding, errors)
    except CapoError as error:
        if not isinstance(cause := error.__cause__, UnicodeDecodeError):
            raise
        part = cause.object[max(cause.start - 20, 0) : cause.start + 40]
        samples = "".join(f"\n  {page}: {part.decode(page, 'replace')!r}" for page in _CODE_PAGES)
        # Western text has an accent here and there, and other scripts have whole words of such bytes.
        guess = {} if encoding or re.search(rb"[\x80-\xff]{4}", cause.object) else {"encoding": _CODE_PAGES[0]}
        raise Unclear(f"{error} Or set data.encoding to the code page that reads rightly:{samples}", **guess) from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise CapoError(f"{path}, line {line}: a NUL character, so this is not a text file.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_json(text: str, path: epath.PathLike, first_line: int = 1) -> Any:
    """Forgives trailing commas."""
    try:
        try:
            return _DECODER.decode(text)
        except json.JSONDecodeError:
            return _DECODER.decode(_STRING_OR_TRAILING_COMMA.sub(lambda match: match[1] or " ", text))
    except json.JSONDecodeError as error:
        place = f"{path}, line {first_line + error.lineno - 1}, column {error.colno}"
        raise CapoError(f"{place}: not valid JSON ({error.msg}).") from error
    except _RepeatedKey as error:
        raise CapoError(f"{path}, from line {first_line}: an object has the key {error.args[0]!r} twice.") from error
    except RecursionError as error:
        raise too_deep(f"{path}, line {first_line}") from error


def listed(cell: str) -> list[str] | None:
    """The members of a list as JSON, Python or NumPy writes it into a cell, or None if it is no list."""
    if not cell.startswith("["):
        return None
    with contextlib.suppress(ValueError, RecursionError, _RepeatedKey):
        return [as_cell(member) for member in _DECODER.decode(cell)]
    # Python warns of escapes that it does not know.
    with contextlib.suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):
        if _LIST.fullmatch(cell):
            return [ast.literal_eval(m) if m[0] in "'\"" else "" if m in _GAPS else m for m in _MEMBER.findall(cell)]
    return None


def as_cell(value: Any) -> str:
    """What `listed` reads back."""
    return value or "" if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False, default=str)


def is_json_lines(text: str) -> bool:
    """Whether the first line is a whole object, with another after it."""
    return bool(re.match(r"\s*+\{[^\n]*\}[ \t]*+,?[ \t]*+\n\s*+\{", text))


def too_deep(place: str) -> CapoError:
    return CapoError(f"{place}: JSON is nested more than {MAX_NESTING} deep, which is the limit.")
