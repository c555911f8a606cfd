"""The axes of a sweep. An axis is a list of settings, one for each of its points."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from capo_jax.errors import CapoError

Axis = Sequence[Mapping[str, Any]]

MOST_CELLS = 10_000


def check_size(cells: int) -> None:
    if cells > MOST_CELLS:
        raise CapoError(
            f"A sweep can have {MOST_CELLS:,} cells, and this has more. Split it, or search with tune.keys."
        )


def axis(key: str, values: Iterable[Any]) -> list[dict[str, Any]]:
    """One config key and its values: `axis("capo.beta", [0.1, 0.3])`."""
    if isinstance(values, str):
        raise CapoError(f"The values of the axis {key} must be a list, not the text {values!r}.")
    return [{key: value} for value in values]


def grid(*axes: Axis) -> list[dict[str, Any]]:
    """Every combination. The last axis varies fastest."""
    check_size(math.prod(map(len, axes)))
    return [_merge(points) for points in itertools.product(*axes)]


def zipped(*axes: Axis) -> list[dict[str, Any]]:
    """The axes in step with one another, as for settings that go with each model size."""
    if len({len(each) for each in axes}) > 1:
        raise CapoError(f"Zipped axes must be equally long, not {', '.join(str(len(each)) for each in axes)}.")
    return [_merge(points) for points in zip(*axes, strict=True)]


def _merge(points: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for point in points:
        if repeated := merged.keys() & point.keys():
            raise CapoError(f"Two axes both set {min(repeated)}.")
        merged |= point
    return merged
