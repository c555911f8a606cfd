"""The count of tokens and FLOPs. docs/findings/performance.md defines it."""

from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np

from capo_jax.data import packing
from capo_jax.data.packing import Rows
from capo_jax.models.adapters import Policy
from capo_jax.models.architecture import UNLIMITED
from capo_jax.models.transformer import count_parameters, declare


class Work(NamedTuple):
    """What the loss needs of some rows. Padding, and keys that a token may not see, are not work."""

    tokens: int = 0
    by_position: tuple[int, ...] = ()  # How many of the tokens stand at each.
    scored: int = 0
    pairs: int = 0

    def attended(self, window: int) -> int:
        """(query, key) pairs of one layer."""
        return sum(count * min(position + 1, window) for position, count in enumerate(self.by_position))


def measure(rows: Iterable[Rows]) -> Work:
    by_position, scored, pairs = np.zeros(0, np.int64), 0, 0
    for row in rows:
        own = np.bincount(row.positions[: packing.used_slots(row)], minlength=len(by_position))
        own[: len(by_position)] += by_position
        by_position, scored, pairs = own, scored + (row.scored > 0).sum(), pairs + (row.contrasts >= 0).sum()
    return Work(int(by_position.sum()), tuple(by_position.tolist()), int(scored), int(pairs))


def flops(policy: Policy, work: Work, training: bool = True) -> int:
    """Of matrix products. A frozen weight is charged no weight gradient, and recomputation is not counted."""
    model, arch = policy.model, policy.model.arch
    linear = count_parameters([w for w in jax.tree.leaves(declare(model)[model.STACK]) if w.ndim == 3])
    weights = 2 * (linear * work.tokens + arch.vocab_size * arch.width * work.scored)
    adapters = 2 * count_parameters(policy.declare()) * work.tokens if policy.rank else 0
    attention = 4 * arch.heads * arch.head_width * sum(map(work.attended, arch.windows or [UNLIMITED] * arch.layers))
    if not training:
        return weights + adapters + attention
    return (2 if policy.rank else 3) * weights + 3 * (adapters + attention)
