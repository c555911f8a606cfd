"""What a column's cells look like."""

import re
from collections.abc import Collection, Sequence

import regex

_SAMPLE = 2000
_STRUCTURE = re.compile(r"""\{\s*["'}].*|\[\s*["'{\[].*\]""", re.S)
_WORDS = regex.compile(r"[\p{L}\p{M}\s'.!?-]+")


def values(cells: Sequence[str]) -> list[str]:
    """Different ones, from all over the column."""
    found = list(filter(None, dict.fromkeys(cells)))
    return found[:: len(found) // _SAMPLE + 1]


def is_structure(cell: str) -> bool:
    """A list or an object, as JSON or Python writes it."""
    return bool(_STRUCTURE.fullmatch(cell))


def hold_no_words(some: Collection[str]) -> bool:
    """Most are numbers, times, flags, lists or objects."""
    numbers = (sum(map(str.isdigit, cell)) >= sum(map(str.isalpha, cell)) for cell in some)
    others = (cell.lower() in ("true", "false") or is_structure(cell) for cell in some)
    return 2 * sum(map(max, numbers, others)) > len(some)


def are_masks(cells: Sequence[str]) -> bool:
    """Lists of numbers, such as highlights given as 0 or 1 for each token."""
    some = values(cells)
    return any(len(re.findall(r"\d+", c)) > 2 for c in some) and not re.search(r'[^\d\s,."\[\]]', "".join(some))


def are_text(cells: Sequence[str], count: int) -> bool:
    """Sentences, or words that are new in most of `count` items or answers, and so not chosen from a list."""
    some = values(cells)
    sentences = sum(len(cell.split()) > 2 or (len(cell.encode()) > 20 and not cell.isascii()) for cell in some)
    words = sum(bool(_WORDS.fullmatch(cell)) and (" " in cell or len(some) > 2) for cell in some)
    is_varied = 2 * len(some) > min(count, _SAMPLE)
    return 2 * max(sentences, words * is_varied) >= len(some) > 0 and not hold_no_words(some)
