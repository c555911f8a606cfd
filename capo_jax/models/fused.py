"""The libraries' attention kernels, with our mask: splash attention on a TPU, and tokamax's Triton kernel on a GPU.

A kernel multiplies in the model's dtype, which queries and keys do not survive if that is bfloat16. So the keys lose
their mean, which a softmax ignores, and the logits are summed from the high and low halves of both.

Shapes: B rows, T queries, S keys, N heads, K key-value heads, H head width.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from capo_jax.models import axes

_MULTIPLE = 128  # Of a row's length.
_SPLASH_BLOCK = 256


def attend(q_BNTH: jax.Array, k_BKSH: jax.Array, v_BKSH: jax.Array, mask_BTS: jax.Array) -> jax.Array:
    """Of already scaled queries, on the current mesh. The mask hides from each query the keys after its own."""
    mesh, (rows, heads, *_) = jax.sharding.get_abstract_mesh(), k_BKSH.shape
    kernel = functools.partial(_on_a_device, axes.platform(mesh))
    of_heads = axes.partition((rows, heads), ("batch", "heads"), mesh)
    of_rows = axes.partition((rows,), ("batch",), mesh)
    sharded = jax.shard_map(kernel, in_specs=(*[of_heads] * 3, of_rows), out_specs=of_heads, check_vma=False)
    return sharded(q_BNTH, _centred(k_BKSH, mask_BTS), v_BKSH, mask_BTS)


def _centred(k_BKSH: jax.Array, mask_BTS: jax.Array) -> jax.Array:
    """The mean leaves out padding and first tokens, which see only themselves, and whose keys are unlike the rest."""
    counts_B1S1 = (mask_BTS.sum(axis=2) > 1)[:, None, :, None]
    total_BK1H = jnp.where(counts_B1S1, k_BKSH, 0).sum(axis=2, keepdims=True)
    return k_BKSH - jax.lax.stop_gradient(total_BK1H / jnp.maximum(counts_B1S1.sum(axis=2, keepdims=True), 1))


def _on_a_device(
    platform: str, q_BNTH: jax.Array, k_BKSH: jax.Array, v_BKSH: jax.Array, mask_BTS: jax.Array
) -> jax.Array:
    length = q_BNTH.shape[2]
    spare = -length % _MULTIPLE
    padded = (jnp.pad(x, [(0, 0), (0, 0), (0, spare), (0, 0)]) for x in (q_BNTH, k_BKSH, v_BKSH))
    mask_BTS = jnp.pad(mask_BTS, [(0, 0), (0, spare), (0, spare)]) | jnp.eye(length + spare, dtype=bool)
    return _kernel(platform, mask_BTS, *padded)[:, :, :length]


def splash(mask_BTS: jax.Array, q_BNTH: jax.Array, k_BKSH: jax.Array, v_BKSH: jax.Array) -> jax.Array:
    from jax.experimental.pallas.ops.tpu import splash_attention

    if v_BKSH.dtype != jnp.float32:
        (q_high, q_low), (k_high, k_low) = _halves(q_BNTH), _halves(k_BKSH)
        q_BNTH, k_BKSH = jnp.concatenate([q_high, q_high, q_low], -1), jnp.concatenate([k_high, k_low, k_high], -1)
    names = "block_q", "block_kv", "block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq"
    sizes: dict[str, Any] = dict.fromkeys(names, math.gcd(q_BNTH.shape[2], _SPLASH_BLOCK))

    @jax.vmap
    def of_row(mask_TS: jax.Array, *own: jax.Array) -> jax.Array:
        make = splash_attention.make_splash_mha_single_device
        kernel = make(mask_TS[None], block_sizes=splash_attention.BlockSizes(**sizes), residual_checkpoint_name="kept")
        kernel.fwd_mask_info = kernel.fwd_mask_info._replace(is_dynamic_mask=True)  # JAX made it an array.
        return kernel(*own)

    return of_row(mask_BTS, q_BNTH, k_BKSH, v_BKSH)


def _halves(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Two bfloat16 arrays whose sum is nearly `x`. The gradient goes through the first."""
    high = jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)  # XLA may drop a cast there and back.
    return high.astype(jnp.bfloat16), jax.lax.stop_gradient(x - high).astype(jnp.bfloat16)


def triton(mask_BTS: jax.Array, q_BNTH: jax.Array, k_BKSH: jax.Array, v_BKSH: jax.Array) -> jax.Array:
    """It splits float32 into halves by itself. tokamax's public function takes no sizes for the blocks."""
    from tokamax._src.ops.attention import pallas_triton, pallas_triton_vjp

    block = 64 if q_BNTH.shape[-1] <= 128 else 32  # So that a block of wide heads fits in shared memory.
    launch = {"num_warps": 4, "num_stages": 2}
    backward = pallas_triton_vjp.Config(block_m1=32, block_n1=block, block_m2=block, block_n2=32, **launch)
    kernel = pallas_triton.PallasTritonFlashAttention(
        config=pallas_triton.Config(block_q=block, block_k=block, **launch),
        vjp=pallas_triton_vjp.PallasTritonFlashAttentionVjp(config=backward),
    )
    presets = jax.lax.DotAlgorithmPreset
    halved = presets.BF16_BF16_F32_X3, presets.BF16_BF16_F32  # For the logits, and for the values.
    return kernel(
        *(x.swapaxes(1, 2) for x in (q_BNTH, k_BKSH, v_BKSH)),
        mask=mask_BTS[:, None],
        is_causal=True,
        logits_scale=1.0,
        precision=presets.F32_F32_F32 if v_BKSH.dtype == jnp.float32 else halved,
    ).swapaxes(1, 2)


KERNELS = {"tpu": splash, "gpu": triton}


@contextlib.contextmanager
def _settings(platform: str, dtype: jnp.dtype) -> Iterator[None]:
    """For the tracing of both passes. A TPU's compiler refuses the highest precision for bfloat16."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.default_matmul_precision("highest" if dtype == jnp.float32 else None))
        if KERNELS[platform] is triton:
            import tokamax
            from absl import flags

            flags.FLAGS.mark_as_parsed()  # Or tokamax would read our command line, and refuse it.
            stack.enter_context(tokamax.config.cross_compile(True))  # A plan has no GPU.
        yield


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _kernel(platform: str, mask_BTS: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    with _settings(platform, v.dtype):
        return KERNELS[platform](mask_BTS, q, k, v).astype(v.dtype)


def _forward(platform: str, mask_BTS: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array) -> tuple:
    with _settings(platform, v.dtype):
        return jax.vjp(lambda *own: KERNELS[platform](mask_BTS, *own).astype(v.dtype), q, k, v)


def _backward(platform: str, pullback: jax.tree_util.Partial, dy_BNTH: jax.Array) -> tuple:
    with _settings(platform, dy_BNTH.dtype):
        return None, *pullback(dy_BNTH)


_kernel.defvjp(_forward, _backward)
