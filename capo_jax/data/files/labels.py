"""The label set, from labels as they were typed."""

import collections
import decimal
import re
import unicodedata
from collections.abc import Mapping
from typing import NamedTuple

from capo_jax.data.files.formats.text import listed
from capo_jax.data.files.options import ReadOptions
from capo_jax.data.files.refusals import Unclear
from capo_jax.data.files.roles.cells import is_structure
from capo_jax.errors import CapoError

MAX_LABELS = 1000

_NUMBER = re.compile(r"[-+]?\d{1,15}([.,]\d{1,20})?", re.A)
_CHECK = "Is data.label_column right?"
_SEPARATORS = "|;\n#,"


class LabelSet(NamedTuple):
    labels: tuple[str, ...]
    ordinal: bool
    spelling: dict[str, tuple[str, ...]]  # The labels in each cell as typed.
    warnings: list[str]


def infer_labels(cells: Mapping[str, str], options: ReadOptions) -> LabelSet:
    """`cells` has each cell as typed, with where it first stands."""
    members, warnings = _members(cells, options)
    places = {typed: cells[cell] for cell in reversed(members) for typed in members[cell]}
    variants: dict[str | decimal.Decimal, list[str]] = collections.defaultdict(list)
    for typed in dict.fromkeys(typed for own in members.values() for typed in own):
        variants[_key(typed)].append(typed)
        if len(variants) > MAX_LABELS:
            raise CapoError(f"{places[typed]}: more than {MAX_LABELS} different labels. {_CHECK}")
        if not options.labels and ("\n" in typed or is_structure(typed)):
            raise CapoError(f"{places[typed]}: the label {typed[:60]!r} holds JSON or a line break. {_CHECK}")
    if options.labels:
        known = {_key(label): " ".join(label.split()) for label in options.labels}
        for key, (typed, *_) in variants.items():
            if key not in known:
                raise CapoError(
                    f"{places[typed]}: the label {typed!r} is not in data.labels: {', '.join(known.values())}."
                )
    else:
        known = {key: _spelling(key, typed) for key, typed in variants.items()}
    numbers = [key for key in known if isinstance(key, decimal.Decimal)]
    is_numeric = len(numbers) == len(known)
    ordinal = options.scale == "ordinal" or (options.scale == "auto" and is_numeric and len(known) > 2)
    if not options.labels:
        if ordinal and not is_numeric:
            raise CapoError("data.scale is ordinal, but the labels are not numbers. Give their order in data.labels.")
        if ordinal and all(n == int(n) for n in numbers) and max(numbers) - min(numbers) < 2 * len(numbers):
            # A point of the scale that nobody chose still lies between its neighbours.
            known = {decimal.Decimal(n): str(n) for n in range(int(min(numbers)), int(max(numbers)) + 1)} | known
        known = dict(sorted(known.items(), key=lambda pair: (isinstance(pair[0], str), pair[0])))
    spelling = {cell: tuple(dict.fromkeys(known[_key(typed)] for typed in own)) for cell, own in members.items()}
    return LabelSet(tuple(known.values()), ordinal, spelling, warnings)


def _members(cells: Mapping[str, str], options: ReadOptions) -> tuple[dict[str, list[str]], list[str]]:
    """A cell holds several labels if it is a list, or if its parts are labels: "yes, but" is one beside "yes"."""
    members = {cell: [each for each in listed(cell) or [] if each.strip()] for cell in cells}
    given = set(map(_key, options.labels))
    alone = given or {_key(typed) for cell, own in members.items() for typed in own or [cell]}
    guessed = []
    for cell in (cell for cell, own in members.items() if not own and listed(cell) is None):
        mark = next((mark for mark in _SEPARATORS if mark in cell), ",")
        parts = [part.strip() for part in cell.split(mark)]
        is_sentence = cell.endswith(".") and _key(cell) not in given and _key(cell[:-1]) in alone
        members[cell] = [cell[:-1] if is_sentence else cell]
        if len(parts) == 1 or not all(parts) or _key(cell) in given:
            continue
        is_label = [_key(part) in alone for part in parts]
        if _NUMBER.fullmatch(cell) and not given:  # As 2,5 is.
            if all(is_label) and parts[1] not in ("0", "5"):
                labels = sorted((typed for typed in cells if typed.lstrip("-").isdecimal()), key=int)
                raise Unclear(f"{cells[cell]}: {cell!r} could be one number or two labels.", labels=tuple(labels))
        elif all(is_label) or (any(is_label) and mark != ",") or mark == "|":
            members[cell] = parts
            guessed.append(cell)
    advice = "If that is wrong, list the labels in data.labels."
    warnings = [f"{cells[c]}: {c!r} and cells like it were read as several labels. {advice}" for c in guessed[:1]]
    return members, [] if given else warnings


def _key(typed: str) -> str | decimal.Decimal:
    """The same for "Neutral" and "neutral", and for "3" and "3.0"."""
    text = " ".join(unicodedata.normalize("NFKC", typed).replace("\N{MINUS SIGN}", "-").split()).casefold()
    return decimal.Decimal(text.replace(",", ".")) if _NUMBER.fullmatch(text) else text


def _spelling(key: str | decimal.Decimal, typed: list[str]) -> str:
    if isinstance(key, decimal.Decimal):
        is_code = len(typed) == 1 and typed[0].isdecimal()  # Such as 007.
        return typed[0] if is_code else format(key.normalize() + 0, "f")
    return " ".join(max(typed).split())  # Lower case sorts last, and capitals first.
