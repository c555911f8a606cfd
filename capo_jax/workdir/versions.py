"""Which cells ran on the same version of the data, weights and functions, and which are stale."""

import functools
from collections.abc import Iterable, Sequence

from capo_jax.workdir import fingerprints
from capo_jax.workdir.cells import Cell
from capo_jax.workdir.fingerprints import Facts


def partition(cells: Iterable[Cell]) -> list[list[Cell]]:
    """Those with results, in parts within which no two are at odds. The part that ran last comes first."""
    parts: list[tuple[Facts, list[Cell]]] = []
    for cell in sorted(cells, key=lambda cell: (cell.turn, cell.number), reverse=True):
        if cell.fingerprints is None:
            continue
        if part := next((part for part in parts if not fingerprints.at_odds(cell.facts, part[0])), None):
            part[0].update(cell.facts)
            part[1].append(cell)
        else:
            parts.append((dict(cell.facts), [cell]))
    return [sorted(own, key=lambda cell: cell.number) for _, own in parts]


def superseded(cells: Iterable[Cell]) -> dict[int, str]:
    """The cells that are at odds with one that ran later, and why."""
    latest, *earlier = partition(cells) or [[]]

    def reason(cell: Cell) -> str:
        other, fact = next((c, fact) for c in latest for fact in fingerprints.at_odds(cell.facts, c.facts))
        hedge = "" if cell.facts[fact] and other.facts[fact] else "what may be "
        return f"Cell {other.number} ran later, with {hedge}{fact[0]}."

    return {cell.number: reason(cell) for part in earlier for cell in part}


def stale(cells: Sequence[Cell]) -> dict[int, str]:
    """The cells whose data file is no longer what it was, and of the others those that are superseded."""
    now, changed = functools.cache(fingerprints.of_source), {}
    for cell in cells:
        for key, (place, then) in fingerprints.sources(cell.fingerprints or {}).items():
            if now(place) not in (None, then):
                changed[cell.number] = f"{cell.settings[key]} has changed since it ran."
    return dict(sorted((changed | superseded(cell for cell in cells if cell.number not in changed)).items()))
