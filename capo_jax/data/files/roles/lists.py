"""Cells that list an item's annotators, beside cells that list their labels."""

import array
import re
from collections.abc import Mapping

from capo_jax.data.files.formats.tables import Table
from capo_jax.data.files.formats.text import listed
from capo_jax.errors import CapoError


def unzip(table: Table, single: Mapping[str, str]) -> None:
    """Gives each listed annotator a row. A name such as "Kim, J." is no list."""
    annotator, label, explanation = (single.get(role, "") for role in ("annotator", "label", "explanation"))
    people = table.columns[annotator]
    several = {cell: own for cell in set(people) if (own := _members(cell)) != [cell]}
    if all(listed(cell) is None for cell in several):
        are_names = not annotator.endswith("s") and all(re.fullmatch(r"[^,]+, [^,]+", cell) for cell in several)
        pairs = zip(people, table.columns.get(label, ()), strict=False)
        fits = [len(several[cell]) == len(_members(labels)) for cell, labels in pairs if cell in several]
        if are_names or 2 * sum(fits) <= len(fits):
            return
    counts = [len(several.get(cell, [cell])) for cell in people]
    for name, column in table.columns.items():
        if name in (annotator, label):
            parts = [_members(cell) if n > 1 else listed(cell) for cell, n in zip(column, counts, strict=True)]
        elif name == explanation:
            parts = [listed(c) or (c.split("|") if c and n > 1 else None) for c, n in zip(column, counts, strict=True)]
        else:
            parts = list(map(listed, column))
        if wrong := [row for row, own in enumerate(parts) if own and len(own) != counts[row]]:
            if name in (label, explanation):
                place, own = table.place(wrong[0]), parts[wrong[0]] or []
                raise CapoError(f"{place}: {counts[wrong[0]]} annotators, but {name!r} lists {len(own)}.")
            parts = [None] * len(parts)
        rows = zip(parts, column, counts, strict=True)
        table.columns[name] = [member.strip() for own, cell, count in rows for member in own or [cell] * count]
    table.numbers = array.array("q", (n for n, count in zip(table.numbers, counts, strict=True) for _ in range(count)))


def _members(cell: str) -> list[str]:
    return listed(cell) or re.split(r"[,;|]", cell)
