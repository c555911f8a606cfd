"""Masked attention with grouped key-value heads, for any mask.

Queries go in blocks, and a causal block skips the keys after it. The backward pass makes a block's
weights again from their log-sum-exp, so no [queries, keys] array is kept between the passes. In a
long row a block's queries take turns, so memory grows with the row's length and not with its square.

Queries and keys are float32 in any model. A trained model's logits can be far larger than the differences between
them, which bfloat16 would round away. Values and the result have the model's dtype.

Shapes: B rows, T queries, S keys, N heads, K key-value heads, G heads in a group, H head width.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from capo_jax.models import fused
from capo_jax.models.axes import constrain
from capo_jax.models.layers import product

_MIN_BLOCK = 128
_MAX_BLOCKS = 4  # Each is compiled on its own.
_TURN = 256


class KVCache(NamedTuple):
    """Keys and values of one layer [B, K, S, H], or of all layers under a leading axis."""

    keys: jax.Array
    values: jax.Array


class Past(NamedTuple):
    """What decoding has cached. Each of a row's T queries continues one of its prompts, in a text of its own."""

    layer: Any
    prompts: Any  # A `KVCache` of this layer, with keys transposed to [B, K, H, S].
    texts: Any  # One of all layers, in blocks of S steps: [layers, blocks, B, T, K, S, H].
    steps: Any  # How many of those are filled.


class TreeMask(NamedTuple):
    """The mask of prefix trees in depth-first order: query q sees key k when k <= q < reach[k]."""

    positions_BS: jax.Array
    reach_BS: jax.Array
    window: Any = None  # A key must be fewer positions back than this.
    first: Any = 0  # The offset of the first query.

    def for_queries(self, count: int) -> jax.Array:
        queries_T1 = self.first + jnp.arange(count)[:, None]
        mask_BTS = (jnp.arange(self.reach_BS.shape[1]) <= queries_T1) & (queries_T1 < self.reach_BS[:, None])
        if self.window is None:
            return mask_BTS
        positions_BT1 = self.positions_BS.take(queries_T1, axis=1, mode="clip")
        return mask_BTS & (positions_BT1 - self.positions_BS[:, None] < self.window)


class FusedMask(TreeMask):
    """One that asks for a library's kernel."""


Mask = jax.Array | TreeMask


def split_heads(x_BTD: jax.Array, heads: int) -> jax.Array:
    x_BNTH = x_BTD.reshape(*x_BTD.shape[:2], heads, -1).swapaxes(1, 2)
    return constrain(x_BNTH, "batch", "heads", None, None)


def attend(q_BNTH: jax.Array, own: KVCache, past: Past | None, mask_BTS: Mask, causal: bool = True) -> jax.Array:
    """Attention of already scaled queries over the past keys and then their own. Returns [B, T, N H].

    `causal` promises that the mask hides from each query the keys after its own.
    """
    rows, heads, length, width = q_BNTH.shape
    q_BKGTH = q_BNTH.reshape(rows, own.keys.shape[1], -1, length, width)
    if isinstance(mask_BTS, FusedMask):
        y_BKGTH = fused.attend(q_BNTH, *own, mask_BTS.for_queries(length))
    elif isinstance(mask_BTS, TreeMask):
        y_BKGTH = _attend_in_turns(q_BKGTH, own, mask_BTS)
    elif past is not None:
        y_BKGTH = _attend_with_past(q_BKGTH, own, past, mask_BTS)
    else:
        size = max(_MIN_BLOCK, -(-length // _MAX_BLOCKS)) if causal else length
        blocks = [(slice(start, start + size), slice(start + size)) for start in range(0, length, size)]
        parts = [
            _attend_block(q_BKGTH[..., t, :], own.keys[..., s, :], own.values[..., s, :], mask_BTS[:, t, s])
            for t, s in blocks
        ]
        y_BKGTH = jnp.concatenate(parts, axis=3)
    return y_BKGTH.reshape(q_BNTH.shape).swapaxes(1, 2).reshape(rows, length, heads * width)


def _attend_in_turns(q_BKGTH: jax.Array, own: KVCache, mask: TreeMask) -> jax.Array:
    *groups, length, width = q_BKGTH.shape
    turns = -(-length // _TURN)
    padded_BKGTH = jnp.pad(q_BKGTH, [(0, 0)] * 3 + [(0, turns * _TURN - length), (0, 0)])
    queries_nBKGTH = jnp.moveaxis(padded_BKGTH.reshape(*groups, turns, _TURN, width), 3, 0)

    def of_block(start: int, end: int) -> jax.Array:
        s = slice(end * _TURN)
        k_BKSH, v_BKSH = own.keys[..., s, :], own.values[..., s, :]
        seen = TreeMask(mask.positions_BS[:, s], mask.reach_BS[:, s], mask.window)
        each = queries_nBKGTH[start:end], _TURN * jnp.arange(start, end)
        return jax.lax.map(lambda turn: _attend_block(turn[0], k_BKSH, v_BKSH, seen._replace(first=turn[1])), each)

    size = -(-turns // _MAX_BLOCKS)
    y_nBKGTH = jnp.concatenate([of_block(start, min(start + size, turns)) for start in range(0, turns, size)])
    return jnp.moveaxis(y_nBKGTH, 0, 3).reshape(padded_BKGTH.shape)[..., :length, :]


def _logits(q_BKGTH: jax.Array, k_BKSH: jax.Array, mask: Mask) -> jax.Array:
    if isinstance(mask, TreeMask):
        # Tied to the queries. Otherwise the masks of all turns are made once for all layers, and kept.
        q_BKGTH, mask = jax.lax.optimization_barrier((q_BKGTH, mask))
    mask_BTS = mask.for_queries(q_BKGTH.shape[3]) if isinstance(mask, TreeMask) else mask
    logits_BKGTS = product("bkgth,bksh->bkgts", q_BKGTH, k_BKSH, preferred_element_type=jnp.float32)
    return jnp.where(mask_BTS[:, None, None], logits_BKGTS, -1e30)


def _mix(weights_BKGTS: jax.Array, v_BKSH: jax.Array) -> jax.Array:
    return product("bkgts,bksh->bkgth", weights_BKGTS.astype(v_BKSH.dtype), v_BKSH)


class _Partial(NamedTuple):
    """Attention over some of the keys, before it is normalised."""

    peak: jax.Array
    total: jax.Array
    mixed: jax.Array

    def merge(self, other: "_Partial") -> "_Partial":
        peak = jnp.maximum(self.peak, other.peak)
        own, their = jnp.exp(self.peak - peak), jnp.exp(other.peak - peak)
        return _Partial(peak, own * self.total + their * other.total, own * self.mixed + their * other.mixed)


def _attend_with_past(q_BKGTH: jax.Array, new: KVCache, past: Past, mask_BTS: jax.Array) -> jax.Array:
    """Joins the parts' results and not their keys, which would copy the cache at every step of decoding."""
    q_BTKGH, split = q_BKGTH.transpose(0, 3, 1, 2, 4), past.prompts.values.shape[2]
    _, blocks, *_, size, _ = past.texts.keys.shape
    multiply = functools.partial(product, preferred_element_type=jnp.float32)

    def partial(logits: jax.Array, mask: jax.Array, mixing: str, values: jax.Array) -> _Partial:
        logits = jnp.where(mask, logits, -1e30)
        peak = logits.max(axis=-1, keepdims=True)
        weights = jnp.exp(logits - peak)
        return _Partial(
            peak, weights.sum(axis=-1, keepdims=True), multiply(mixing, weights.astype(values.dtype), values)
        )

    def add_block(index: jax.Array | int, so_far: _Partial) -> _Partial:
        k_BTKSH, v_BTKSH = (x[past.layer, index] for x in past.texts)
        mask = jax.lax.dynamic_slice_in_dim(mask_BTS, split + index * size, size, axis=2)[:, :, None, None]
        return so_far.merge(
            partial(multiply("btkgh,btksh->btkgs", q_BTKGH, k_BTKSH), mask, "btkgs,btksh->btkgh", v_BTKSH)
        )

    logits_BKGTS = multiply("bkgth,bkhs->bkgts", q_BKGTH, past.prompts.keys)
    of_prompts = partial(logits_BKGTS, mask_BTS[:, None, None, :, :split], "bkgts,bksh->bkgth", past.prompts.values)
    k_BTK1H, v_BTK1H = (x.swapaxes(1, 2)[:, :, :, None].astype(jnp.float32) for x in new)
    of_itself = _Partial((q_BTKGH * k_BTK1H).sum(axis=-1, keepdims=True), jnp.float32(1), v_BTK1H)
    found = of_itself.merge(_Partial._make(x.transpose(0, 3, 1, 2, 4) for x in of_prompts))
    found = add_block(0, found) if blocks == 1 else jax.lax.fori_loop(0, -(-past.steps // size), add_block, found)
    return (found.mixed / found.total).transpose(0, 2, 3, 1, 4).astype(new.values.dtype)


@jax.custom_vjp
def _attend_block(q_BKGTH: jax.Array, k_BKSH: jax.Array, v_BKSH: jax.Array, mask_BTS: Mask) -> jax.Array:
    return _forward(q_BKGTH, k_BKSH, v_BKSH, mask_BTS)[0]


def _forward(q_BKGTH: jax.Array, k_BKSH: jax.Array, v_BKSH: jax.Array, mask_BTS: Mask) -> tuple:
    logits_BKGTS = _logits(q_BKGTH, k_BKSH, mask_BTS)
    peak_BKGT1 = logits_BKGTS.max(axis=-1, keepdims=True)
    weights_BKGTS = jnp.exp(logits_BKGTS - peak_BKGT1)
    total_BKGT1 = weights_BKGTS.sum(axis=-1, keepdims=True)
    y_BKGTH = checkpoint_name((_mix(weights_BKGTS, v_BKSH) / total_BKGT1).astype(v_BKSH.dtype), "kept")
    normalizer_BKGT1 = checkpoint_name(peak_BKGT1 + jnp.log(total_BKGT1), "kept")
    return y_BKGTH, (q_BKGTH, k_BKSH, v_BKSH, mask_BTS, y_BKGTH, normalizer_BKGT1)


def _backward(saved: tuple, dy_BKGTH: jax.Array) -> tuple:
    q_BKGTH, k_BKSH, v_BKSH, mask_BTS, y_BKGTH, normalizer_BKGT1 = saved
    weights_BKGTS = jnp.exp(_logits(q_BKGTH, k_BKSH, mask_BTS) - normalizer_BKGT1)
    dweights_BKGTS = product("bkgth,bksh->bkgts", dy_BKGTH, v_BKSH, preferred_element_type=jnp.float32)
    if y_BKGTH.dtype == jnp.float32:
        mean_BKGT1 = (dy_BKGTH * y_BKGTH).sum(axis=-1, keepdims=True)
    else:  # From a rounded `y`, a query's `dlogits` would not add up to zero, nor cancel what all keys share.
        mean_BKGT1 = (weights_BKGTS * dweights_BKGTS).sum(axis=-1, keepdims=True)
        mean_BKGT1 /= weights_BKGTS.sum(axis=-1, keepdims=True)
    dlogits_BKGTS = weights_BKGTS * (dweights_BKGTS - mean_BKGT1)

    def over_queries(x_BKGTH: jax.Array, weights_BKGTS: jax.Array) -> jax.Array:
        # In this order the small operand is the one that gets transposed.
        return product("bkgth,bkgts->bkhs", x_BKGTH, weights_BKGTS.astype(x_BKGTH.dtype)).swapaxes(2, 3)

    return (
        _mix(dlogits_BKGTS, k_BKSH),
        over_queries(q_BKGTH, dlogits_BKGTS),
        over_queries(dy_BKGTH, weights_BKGTS),
        None,
    )


_attend_block.defvjp(_forward, _backward)
