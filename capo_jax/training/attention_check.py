"""Whether to use a fused attention kernel. It must first match our own attention on the devices at hand.

Shapes: B rows, T tokens, N heads, K key-value heads, H head width.
"""

import functools
import timeit
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from capo_jax.console import log
from capo_jax.errors import CapoError, RunError
from capo_jax.models import axes, fused
from capo_jax.models.architecture import UNLIMITED
from capo_jax.models.attention import KVCache, attend
from capo_jax.models.layers import true_float32
from capo_jax.models.transformer import Transformer, tree_layout
from capo_jax.training import meshes

_TOLERANCES = {"float32": 1e-4, "bfloat16": 0.02}
_TOKENS = 8192
_REPEATS = 10
_PROMPT, _RESPONSE, _RESPONSES = 70, 25, 3
_WINDOW = 40


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    head_width: int
    dtype: str
    length: int

    @classmethod
    def of(cls, model: Transformer, length: int) -> "Shape":
        return cls(model.arch.heads, model.arch.kv_heads, model.arch.head_width, jnp.dtype(model.dtype).name, length)


class Comparison(NamedTuple):
    """The figures are the worst of any host. Seconds are those of both passes."""

    agrees: bool
    detail: str
    error: float
    xla_seconds: float
    fused_seconds: float


def uses_kernel(setting: str, shape: Shape, mesh: Mesh) -> bool:
    """Resolves `model.attention`. All hosts must ask at the same point, and they get the same answer."""
    if (platform := axes.platform(mesh)) not in fused.KERNELS and setting == "fused":
        raise CapoError(
            f"model.attention=fused needs a GPU or a TPU, and this is a {platform.upper()}. Set it to auto."
        )
    if platform not in fused.KERNELS or setting == "xla":
        return False
    found = compare(shape, mesh.local_devices[0])
    if setting == "fused" and not found.agrees:
        raise RunError(f"model.attention is fused, but {found.detail}. Set it to auto.")
    return setting == "fused" or (found.agrees and found.fused_seconds <= found.xla_seconds)


@functools.cache
def compare(shape: Shape, device: Any) -> Comparison:
    """Each host tries a device of its own, so that one on which the kernel fails leaves no other waiting."""
    failure = "on another host"
    try:
        with jax.set_mesh(meshes.make_mesh(devices=[device])):
            own = _measure(shape)
    except Exception as cause:  # Whatever the library, the compiler or the driver raises.
        own, failure = (np.inf,) * 3, str(cause).partition("\n")[0] or type(cause).__name__
    error, xla, kernel = multihost_utils.process_allgather(np.array(own, np.float32)).max(axis=0).tolist()
    if np.isinf(kernel):
        detail = f"the fused kernel does not run ({failure})"
    else:
        detail = f"the fused kernel differs from XLA by {error:.1e}, and takes {kernel / xla:.2f} times as long"
    log.info("Attention: %s", detail)
    return Comparison(error < _TOLERANCES[shape.dtype], detail, error, xla, kernel)


def _measure(shape: Shape) -> tuple[float, float, float]:
    """The worst relative error of a result or a gradient, with a window and without, and each side's seconds."""
    inputs = jax.tree.map(jnp.asarray, _inputs(shape))

    def run(is_fused: bool, window: int = UNLIMITED) -> list[jax.Array]:
        return jax.block_until_ready(_both_passes(is_fused, window, *inputs))

    errors = [
        np.linalg.norm(np.float32(found) - np.float32(expected)) / np.linalg.norm(np.float32(expected))
        for window in (_WINDOW, UNLIMITED)
        for found, expected in zip(run(True, window), run(False, window), strict=True)
    ]
    xla, kernel = (
        min(timeit.repeat(functools.partial(run, each), number=1, repeat=_REPEATS)) for each in (False, True)
    )
    return float(np.max(errors)), xla, kernel


@functools.partial(jax.jit, static_argnames="is_fused")
@true_float32()
def _both_passes(is_fused: bool, window: jax.Array, trees: tuple, qkv: tuple, dy_BTD: jax.Array) -> list[jax.Array]:
    """The backward pass works out again what it would in a layer."""
    mask = tree_layout(trees[0], trees[1], is_fused).within(window)
    kept = jax.checkpoint_policies.save_only_these_names("kept")
    y_BTD, pullback = jax.vjp(jax.checkpoint(lambda q, k, v: attend(q, KVCache(k, v), None, mask), policy=kept), *qkv)
    return [y_BTD, *pullback(dy_BTD)]


def _inputs(shape: Shape) -> tuple:
    """Rows of prompts with a few responses each, which start at another place in each row."""
    rng, rows, size = np.random.default_rng(0), max(_TOKENS // shape.length, 1), _PROMPT + _RESPONSES * _RESPONSE
    offsets_T = np.arange(shape.length)
    in_tree_BT = (offsets_T + rng.integers(size, size=(rows, 1))) % size
    in_response_BT, is_prompt_BT = (in_tree_BT - _PROMPT) % _RESPONSE, in_tree_BT < _PROMPT
    positions_BT = np.where(is_prompt_BT, in_tree_BT, _PROMPT + in_response_BT)
    reach_BT = offsets_T + np.where(is_prompt_BT, size - in_tree_BT, _RESPONSE - in_response_BT)

    def draw(heads: int) -> np.ndarray:
        return rng.standard_normal((rows, heads, shape.length, shape.head_width), np.float32)

    q_BNTH, k_BKTH, v_BKTH = draw(shape.heads) * shape.head_width**-0.5, draw(shape.kv_heads), draw(shape.kv_heads)
    if shape.dtype == "bfloat16":  # As in a trained model, large parts cancel, unless a kernel rounds them.
        k_BKTH += 8 * k_BKTH[:, :, :1]
        q_BNTH, k_BKTH = q_BNTH + 16, k_BKTH - k_BKTH.mean(axis=-1, keepdims=True)
    dy_BTD = draw(shape.heads).reshape(rows, shape.length, -1)
    return (positions_BT, reach_BT), (q_BNTH, k_BKTH, v_BKTH.astype(shape.dtype)), dy_BTD.astype(shape.dtype)
