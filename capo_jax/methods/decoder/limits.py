"""How far training may take a model: not to collapse, and at no more than a given cost."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import scipy

from capo_jax.models.axes import Tree


class Collapse(NamedTuple):
    """The test for one. A model that has only overfitted still predicts its training text, so that is where it looks.

    Attributes:
        uniform: The NLL of a uniform guess.
        reach: The run's learning rate times its steps.
    """

    uniform: float
    reach: float

    def is_possible(self, first: float, last: float) -> bool:
        """By the ends of its curve, which cost nothing to read."""
        return last >= self.uniform / 3 and (last >= first + 0.25 or self._has_moved_far)

    def has_happened(self, before: float, after: float) -> bool:
        has_risen = after >= before + np.clip((self.uniform - before) / 2, 0.5, 2)
        return bool(has_risen or (self._has_moved_far and after > 0.95 * self.uniform))

    @property
    def _has_moved_far(self) -> bool:
        return self.reach > 10


def capped(weights: Tree, control: Tree, nll_of: Callable[[Tree], float], max_cost: float) -> Tree | None:
    """If `weights` cost more: the point on the line from the `control` to them that costs `max_cost`, or just under."""

    def at(share: float) -> Tree:
        return jax.tree.map(lambda theirs, ours: theirs + share * (ours - theirs), control, weights)

    nll, tolerance = functools.cache(lambda share: nll_of(at(share))), min(1e-3, max_cost / 4)
    if nll(1.0) <= (most := nll(0.0) + max_cost):
        return None
    return at(scipy.optimize.brentq(lambda x: 0 if -tolerance < nll(x) - most <= 0 else nll(x) - most, 0.0, 1.0))
