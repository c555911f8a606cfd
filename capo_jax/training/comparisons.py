"""What a preference loss is given.

Shapes: B rows, R response slots, C contrasts.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp


class Comparison(NamedTuple):
    """One side of each pair: the targets [B, R, 1] or their contrasts [B, R, C]."""

    reward: jax.Array  # r(y) = log p(y|x) - log p_ref(y|x)
    length: jax.Array


PreferenceLoss = Callable[[Comparison, Comparison, jax.Array, float], jax.Array]


def mean_over_contrasts(values_BRC: jax.Array, valid_BRC: jax.Array) -> jax.Array:
    return jnp.where(valid_BRC, values_BRC, 0.0).sum(axis=-1) / jnp.maximum(valid_BRC.sum(axis=-1), 1)
