"""Which settings to try next. A point has, for each key, its distance from the config's value in half steps."""

import itertools
from collections.abc import Iterator, Mapping

Point = tuple[int, ...]

_STEP = 2


def best(losses: Mapping[Point, float]) -> Point:
    """Of equals the lowest, so that a search in which everything diverges moves down."""
    return min(losses, key=lambda point: (losses[point], sum(point), point))


def next_points(losses: Mapping[Point, float], start: Point, least: int, most: int) -> list[Point]:
    """None once the best has a worse point on either side of it along each key, and there have been `least` trials."""
    if not losses:
        return [start, *_around(start, _STEP)][:most]
    centre, near, far = best(losses), [], []
    for axis, sign in itertools.product(range(len(start)), (-1, 1)):
        beyond = [point for point in losses if sign * (point[axis] - centre[axis]) > 0]
        if not any(_moved(point, axis, centre[axis] - point[axis]) == centre for point in beyond):
            near.append(_moved(centre, axis, sign * _STEP))
            far += [] if beyond else [_moved(centre, axis, sign * 2 * _STEP)]
    if near:
        return (near + far)[: most - len(losses)]
    finer = (point for distance in itertools.count(1) for point in _around(centre, distance) if point not in losses)
    return list(itertools.islice(finer, max(least - len(losses), 0)))


def _around(point: Point, distance: int) -> Iterator[Point]:
    return (_moved(point, axis, sign * distance) for axis in range(len(point)) for sign in (-1, 1))


def _moved(point: Point, axis: int, distance: int) -> Point:
    return (*point[:axis], point[axis] + distance, *point[axis + 1 :])
