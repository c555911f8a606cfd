"""The preference losses: one number for each target, from it and its contrasts. docs/method.md gives the formulas.

Shapes: B rows, R response slots, C contrasts.
"""

import jax
import jax.numpy as jnp

from capo_jax.training.comparisons import Comparison, PreferenceLoss, mean_over_contrasts


def pairwise(target: Comparison, contrast: Comparison, valid_BRC: jax.Array, beta: float) -> jax.Array:
    return mean_over_contrasts(-jax.nn.log_sigmoid(beta * (target.reward - contrast.reward)), valid_BRC)


def softmax(target: Comparison, contrast: Comparison, valid_BRC: jax.Array, beta: float) -> jax.Array:
    rewards = jnp.concatenate([target.reward, jnp.where(valid_BRC, contrast.reward, -1e30)], axis=-1)
    return -jax.nn.log_softmax(beta * rewards)[..., 0]


def ipo(target: Comparison, contrast: Comparison, valid_BRC: jax.Array, beta: float) -> jax.Array:
    gap_BRC = target.reward / target.length - contrast.reward / contrast.length
    return mean_over_contrasts(jnp.square(gap_BRC - 1 / (2 * beta)), valid_BRC)


LOSSES: dict[str, PreferenceLoss] = {"pairwise": pairwise, "softmax": softmax, "ipo": ipo}
