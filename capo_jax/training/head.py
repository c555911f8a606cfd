"""The vocabulary head, run only on scored tokens and a chunk at a time.

No [tokens, vocabulary] array outlives its chunk. The gradient of a token's log-probability with
respect to its hidden state is W[token] - E_p[W], which the forward pass works out while it has the
chunk's probabilities. So a frozen head costs two matrix products, with nothing recomputed.

Shapes: B rows, S scored tokens, C tokens in a chunk, D width, V vocabulary, G shards of the batch.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from capo_jax.models.axes import Tree, constrain, pieces, platform
from capo_jax.models.layers import product

# Reading the head takes a device as long as multiplying it by about this many tokens, so fewer would leave it waiting.
_TOKENS_A_DEVICE = {"tpu": 512, "gpu": 256}
_CPU_CHUNK, _LEAST_CHUNK = 128, 64  # Of each row.


@jax.custom_vjp
def token_logprobs(
    hidden_BSD: jax.Array, head_VD: jax.Array, tokens_BS: jax.Array, count: jax.Array, temperature_B: jax.Array
) -> jax.Array:
    """log softmax(hidden W^T / temperature)[token] in float32. Only the first `count` of each row are meaningful."""

    def chunk(hidden_BCD: jax.Array, tokens_BC: jax.Array) -> jax.Array:
        return _log_softmax(hidden_BCD, head_VD, tokens_BC, temperature_B)[0]

    return _map_chunks(chunk, count, hidden_BSD, tokens_BS)


def _forward(
    hidden_BSD: jax.Array, head_VD: jax.Array, tokens_BS: jax.Array, count: jax.Array, temperature_B: jax.Array
) -> tuple:
    def chunk(hidden_BCD: jax.Array, tokens_BC: jax.Array) -> tuple[jax.Array, jax.Array]:
        logprobs_BC, masses_BCV, total_BC1 = _log_softmax(hidden_BCD, head_VD, tokens_BC, temperature_B)
        # Normalised after the product, where it is narrow. Each pass over the vocabulary costs a small model dear.
        mixed_BCD = product(
            "bcv,vd->bcd", masses_BCV.astype(head_VD.dtype), head_VD, preferred_element_type=jnp.float32
        )
        return logprobs_BC, (head_VD[tokens_BC] - mixed_BCD / total_BC1).astype(head_VD.dtype)

    logprobs_BS, slope_BSD = _map_chunks(chunk, count, hidden_BSD, tokens_BS)
    return logprobs_BS, (slope_BSD, hidden_BSD, head_VD, tokens_BS, count, temperature_B)


def _backward(saved: tuple, cotangent_BS: jax.Array) -> tuple:
    slope_BSD, hidden_BSD, head_VD, tokens_BS, count, temperature_B = saved
    cotangent_BS /= temperature_B[:, None]

    # When the head is frozen nothing reads this loop's result, and the compiler removes it.
    def add(total_GVD: jax.Array, _: jax.Array, hidden_BCD: jax.Array, tokens_BC: jax.Array, g_BC: jax.Array) -> Any:
        _, masses_BCV, total_BC1 = _log_softmax(hidden_BCD, head_VD, tokens_BC, temperature_B)
        is_chosen_BCV = jnp.arange(len(head_VD)) == tokens_BC[..., None]
        slope_BCV = (g_BC[..., None] * (is_chosen_BCV - masses_BCV / total_BC1)).astype(head_VD.dtype)
        parts = (x.reshape(len(total_GVD), -1, x.shape[-1]) for x in (slope_BCV, hidden_BCD))
        return total_GVD + product("gcv,gcd->gvd", *parts, preferred_element_type=jnp.float32)

    # Each shard of the batch keeps a sum of its own, so devices exchange the table once and not for each chunk.
    zeros_GVD = jnp.zeros((pieces(len(hidden_BSD), "batch"), *head_VD.shape), jnp.float32)
    total_GVD = _fold_chunks(
        add, constrain(zeros_GVD, "batch", "vocab", None), count, hidden_BSD, tokens_BS, cotangent_BS
    )
    head_grad_VD = constrain(total_GVD.sum(axis=0), "vocab", "embed")
    hidden_grad_BSD = cotangent_BS[..., None] * slope_BSD
    return hidden_grad_BSD.astype(hidden_BSD.dtype), head_grad_VD.astype(head_VD.dtype), None, None, None


token_logprobs.defvjp(_forward, _backward)


def _log_softmax(
    hidden_BCD: jax.Array, head_VD: jax.Array, tokens_BC: jax.Array, temperature_B: jax.Array
) -> tuple[jax.Array, ...]:
    """The tokens' log-probabilities, and the softmax as its masses and their total."""
    logits_BCV = product("bcd,vd->bcv", hidden_BCD, head_VD, preferred_element_type=jnp.float32)
    logits_BCV = constrain(logits_BCV / temperature_B[:, None, None], "batch", None, "vocab")
    peak_BC1 = logits_BCV.max(axis=-1, keepdims=True)
    masses_BCV = jnp.exp(logits_BCV - peak_BC1)
    total_BC1, chosen_BC1 = (
        masses_BCV.sum(axis=-1, keepdims=True),
        jnp.take_along_axis(logits_BCV, tokens_BC[..., None], axis=-1),
    )
    return (chosen_BC1 - peak_BC1 - jnp.log(total_BC1))[..., 0], masses_BCV, total_BC1


def chunk_size(platform: str, rows_per_device: int, slots: int) -> int:
    """Tokens of each row. It divides the row's `slots`."""
    if platform == "cpu":
        return math.gcd(_CPU_CHUNK, slots)
    tokens = _TOKENS_A_DEVICE.get(platform, _TOKENS_A_DEVICE["gpu"]) >> (rows_per_device.bit_length() - 1)
    return math.gcd(max(tokens, _LEAST_CHUNK), slots)


def _fold_chunks(update: Callable, initial: Tree, count: jax.Array, *arrays_BS: jax.Array) -> Tree:
    """Visits only the chunks that hold scored tokens. Shapes stay static, whatever the data."""
    rows, slots = arrays_BS[0].shape[:2]
    size = chunk_size(platform(jax.sharding.get_abstract_mesh()), rows // pieces(rows, "batch"), slots)

    def visit(index: jax.Array, carry: Tree) -> Tree:
        chunks = (jax.lax.dynamic_slice_in_dim(array, index * size, size, axis=1) for array in arrays_BS)
        return update(carry, index * size, *chunks)

    return jax.lax.fori_loop(0, (count + size - 1) // size, visit, initial)


def _map_chunks(function: Callable, count: jax.Array, *arrays_BS: jax.Array) -> Tree:
    def write(outputs: Tree, start: jax.Array, *chunks: jax.Array) -> Tree:
        parts = function(*chunks)
        return jax.tree.map(lambda out, part: jax.lax.dynamic_update_slice_in_dim(out, part, start, 1), outputs, parts)

    return _fold_chunks(write, jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *arrays_BS)), count, *arrays_BS)
