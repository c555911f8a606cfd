"""What a preference loss is given.

Shapes: B rows, R response slots, C contrasts, T tokens of a response.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Comparison(NamedTuple):
    """One side of each pair: the targets [B, R, 1] or their contrasts [B, R, C].

    The fields of tokens have a last axis T, and are 0 past a response's end.
    """

    logprob: jax.Array  # log p(y|x)
    reference: jax.Array  # log p_ref(y|x)
    length: jax.Array
    token_logprobs: Any = None
    token_reference: Any = None
    token_mask: Any = None

    @property
    def reward(self) -> jax.Array:
        return self.logprob - self.reference


PreferenceLoss = Callable[..., jax.Array]  # Of (target, contrast, valid, beta), and its own keywords.


def mean_over_contrasts(values_BRC: jax.Array, valid_BRC: jax.Array) -> jax.Array:
    return jnp.where(valid_BRC, values_BRC, 0.0).sum(axis=-1) / jnp.maximum(valid_BRC.sum(axis=-1), 1)


@functools.lru_cache(64)
def fields_read(loss: PreferenceLoss, contrasts: int, tokens: int) -> set[str]:
    """Those of `Comparison` that the loss reads, as its trace shows."""

    def side(count: int) -> Comparison:
        sums, each = (1, 2, count), (1, 2, count, tokens)
        types = (sums, "f"), (sums, "f"), (sums, "i"), (each, "f"), (each, "f"), (each, bool)
        return Comparison._make(jax.ShapeDtypeStruct(*own) for own in types)

    traced = jax.make_jaxpr(loss)(side(1), side(contrasts), jax.ShapeDtypeStruct((1, 2, contrasts), bool), 0.1).jaxpr
    read = {id(variable) for equation in traced.eqns for variable in equation.invars}
    return {name for name, own in zip(2 * Comparison._fields, traced.invars, strict=False) if id(own) in read}
