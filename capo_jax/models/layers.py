"""Layers that all families share. Weights keep the names and layouts of Hugging Face's files.

Shapes: B rows, T tokens, D width, F outputs, R LoRA rank, A adapters of M tokens each, V table entries.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.linen import initializers
from jax.ad_checkpoint import checkpoint_name

from capo_jax.models.axes import Axes, constrain, platform


@contextlib.contextmanager
def true_float32() -> Iterator[None]:
    """Wraps each compiled program. Otherwise an accelerator multiplies float32 as TF32 or in bfloat16 passes."""
    is_cpu = (platform(jax.sharding.get_abstract_mesh()) or jax.default_backend()) == "cpu"
    with jax.default_matmul_precision(None if is_cpu else "highest"):  # A CPU is exact anyway, and faster untold.
        yield


class Weighted(nn.Module):
    def weight(self, name: str, init: Any, shape: tuple[int, ...], axes: Axes) -> jax.Array:
        """Declares a weight once. Initialisation, sharding and loading all derive from this."""
        declared: Any = nn.with_logical_partitioning(init, tuple(axes))
        return self.param(name, declared, shape)


class Linear(Weighted):
    """x W^T, plus x a^T b where a "lora" collection holds a and b."""

    features: int
    axes: tuple[str, str]  # Of the output and the input.
    use_bias: bool = False

    @nn.compact
    def __call__(self, x_BTD: jax.Array) -> jax.Array:
        dtype, inputs = x_BTD.dtype, x_BTD.shape[-1]
        w_FD = self.weight("weight", initializers.normal(inputs**-0.5), (self.features, inputs), self.axes)
        y_BTF = jnp.einsum("btd,fd->btf", x_BTD, w_FD.astype(dtype))
        if self.use_bias:
            y_BTF += self.weight("bias", initializers.zeros, (self.features,), (None,)).astype(dtype)
        if self.has_variable("lora", "a"):
            y_BTF += low_rank(x_BTD, *(self.variables["lora"][name].astype(dtype) for name in "ab"))
        return checkpoint_name(constrain(y_BTF, "batch", None, self.axes[0]), "kept")


def low_rank(x_BTD: jax.Array, a_ARD: jax.Array, b_ARF: jax.Array) -> jax.Array:
    """x a^T b, where row i has the factors of adapter i mod A."""
    rows, length, _ = x_BTD.shape
    x_AMD = x_BTD.reshape(-1, len(a_ARD), *x_BTD.shape[1:]).swapaxes(0, 1).reshape(len(a_ARD), -1, x_BTD.shape[-1])
    y_AMF = _low_rank(x_AMD, a_ARD, b_ARF)
    return y_AMF.reshape(len(a_ARD), -1, length, y_AMF.shape[-1]).swapaxes(0, 1).reshape(rows, length, -1)


@jax.custom_vjp
def _low_rank(x_AMD: jax.Array, a_ARD: jax.Array, b_ARF: jax.Array) -> jax.Array:
    return _forward(x_AMD, a_ARD, b_ARF)[0]


def _forward(x_AMD: jax.Array, a_ARD: jax.Array, b_ARF: jax.Array) -> tuple:
    low_AMR = checkpoint_name(jnp.einsum("amd,ard->amr", x_AMD, a_ARD), "kept")
    return low_AMR @ b_ARF, (x_AMD, a_ARD, b_ARF, low_AMR)


def _backward(saved: tuple, dy_AMF: jax.Array) -> tuple:
    x_AMD, a_ARD, b_ARF, low_AMR = saved
    dlow_AMR = jnp.einsum("amf,arf->amr", dy_AMF, b_ARF)
    # Left to itself, a CPU's compiler transposes the wide operands, which takes longer than the products.
    dlow_ARM, low_ARM = jax.lax.optimization_barrier((dlow_AMR.mT, low_AMR.mT))
    return dlow_AMR @ a_ARD, dlow_ARM @ x_AMD, low_ARM @ dy_AMF


_low_rank.defvjp(_forward, _backward)


class Embedding(Weighted):
    """An embedding table, or the vocabulary head."""

    entries: int
    width: int
    axis: str | None = None

    @nn.compact
    def __call__(self) -> jax.Array:
        # Wide enough that an adapter on frozen random weights can still reach confident logits.
        init = initializers.normal(2 * self.width**-0.5)
        return self.weight("weight", init, (self.entries, self.width), (self.axis, "embed"))


def embed(table_VD: jax.Array, ids_BT: jax.Array, dtype: Any, soft_BTD: jax.Array | None = None) -> jax.Array:
    """`soft_BTD` stands in wherever an id is negative."""
    x_BTD = constrain(table_VD, "vocab", None)[ids_BT]
    if soft_BTD is not None:
        x_BTD = jnp.where(ids_BT[..., None] < 0, soft_BTD, x_BTD)
    return constrain(x_BTD.astype(dtype), "batch", None, None)


class Norm(Weighted):
    """RMSNorm, or LayerNorm if `centred`. Statistics are float32."""

    epsilon: float
    centred: bool = False

    @nn.compact
    def __call__(self, x_BTD: jax.Array) -> jax.Array:
        y_BTD, shape = x_BTD.astype(jnp.float32), x_BTD.shape[-1:]
        if self.centred:
            y_BTD -= y_BTD.mean(-1, keepdims=True)
        y_BTD *= jax.lax.rsqrt(jnp.square(y_BTD).mean(-1, keepdims=True) + self.epsilon)
        y_BTD *= self.weight("weight", initializers.ones, shape, (None,))
        if self.centred:
            y_BTD += self.weight("bias", initializers.zeros, shape, (None,))
        return y_BTD.astype(x_BTD.dtype)
