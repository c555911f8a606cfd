"""The preference losses: one number for each target, from it and its contrasts. See docs/reference/method.md.

Shapes: B rows, R response slots, C contrasts, T tokens of a response.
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


def simpo(
    target: Comparison, contrast: Comparison, valid_BRC: jax.Array, beta: float, *, margin: float = 0.5
) -> jax.Array:
    gap_BRC = target.logprob / target.length - contrast.logprob / contrast.length
    return mean_over_contrasts(-jax.nn.log_sigmoid(beta * gap_BRC - margin), valid_BRC)


def token_dpo(
    target: Comparison, contrast: Comparison, valid_BRC: jax.Array, beta: float, *, decay: float = 0.98
) -> jax.Array:
    def reward(side: Comparison) -> jax.Array:
        weights_T = decay ** jnp.arange(side.token_logprobs.shape[-1])
        return (weights_T * (side.token_logprobs - side.token_reference)).sum(axis=-1)

    return mean_over_contrasts(-jax.nn.log_sigmoid(beta * (reward(target) - reward(contrast))), valid_BRC)


LOSSES: dict[str, PreferenceLoss] = {loss.__name__: loss for loss in (pairwise, softmax, ipo, simpo, token_dpo)}
