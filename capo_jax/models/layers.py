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


def product(subscripts: str, left: jax.Array, right: jax.Array, **options: Any) -> jax.Array:
    """An einsum that asks for the precision of `true_float32` only if its operands are float32."""
    precision = None if jnp.result_type(left, right) == jnp.float32 else jax.lax.Precision.DEFAULT
    return jnp.einsum(subscripts, left, right, precision=precision, **options)


class Weighted(nn.Module):
    def weight(self, name: str, init: Any, shape: tuple[int, ...], axes: Axes) -> jax.Array:
        """Declares a weight once. Initialisation, sharding and loading all derive from this."""
        declared: Any = nn.with_logical_partitioning(init, tuple(axes))
        return self.param(name, declared, shape)


class Linear(Weighted):
    """x W^T, plus x a^T b where a "lora" collection holds a and b.

    Attributes:
        unrounded: Whether the result is float32 whatever the operands are, as queries and keys must be.
    """

    features: int
    axes: tuple[str, str]  # Of the output and the input.
    use_bias: bool = False
    unrounded: bool = False

    @nn.compact
    def __call__(self, x_BTD: jax.Array) -> jax.Array:
        dtype, inputs = x_BTD.dtype, x_BTD.shape[-1]
        w_FD = self.weight("weight", initializers.normal(inputs**-0.5), (self.features, inputs), self.axes)
        multiply = _unrounded if self.unrounded and dtype != jnp.float32 else _project
        y_BTF = multiply(x_BTD, w_FD.astype(dtype))
        if self.use_bias:
            y_BTF = (y_BTF + self.weight("bias", initializers.zeros, (self.features,), (None,))).astype(y_BTF.dtype)
        if self.has_variable("lora", "a"):
            y_BTF += low_rank(x_BTD, *(self.variables["lora"][name].astype(dtype) for name in "ab"))
        return checkpoint_name(constrain(y_BTF, "batch", None, self.axes[0]), "kept")


def _project(x_BTD: jax.Array, w_FD: jax.Array, result: Any = None) -> jax.Array:
    return product("btd,fd->btf", x_BTD, w_FD, preferred_element_type=result)


@jax.custom_vjp
def _unrounded(x_BTD: jax.Array, w_FD: jax.Array) -> jax.Array:
    return _project(x_BTD, w_FD, jnp.float32)


def _unrounded_forward(x_BTD: jax.Array, w_FD: jax.Array) -> tuple:
    return _project(x_BTD, w_FD, jnp.float32), (x_BTD, w_FD)


def _unrounded_backward(saved: tuple, dy_BTF: jax.Array) -> tuple:
    """Rounds the cotangent, which would otherwise make both products float32."""
    x_BTD, w_FD = saved
    dy_BTF = dy_BTF.astype(x_BTD.dtype)
    return product("btf,fd->btd", dy_BTF, w_FD), product("btf,btd->fd", dy_BTF, x_BTD)


_unrounded.defvjp(_unrounded_forward, _unrounded_backward)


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
    low_AMR = checkpoint_name(product("amd,ard->amr", x_AMD, a_ARD), "kept")
    return _matmul(low_AMR, b_ARF), (x_AMD, a_ARD, b_ARF, low_AMR)


def _backward(saved: tuple, dy_AMF: jax.Array) -> tuple:
    x_AMD, a_ARD, b_ARF, low_AMR = saved
    dlow_AMR = product("amf,arf->amr", dy_AMF, b_ARF)
    # Left to itself, a CPU's compiler transposes the wide operands, which takes longer than the products.
    dlow_ARM, low_ARM = jax.lax.optimization_barrier((dlow_AMR.mT, low_AMR.mT))
    return _matmul(dlow_AMR, a_ARD), _matmul(dlow_ARM, x_AMD), _matmul(low_ARM, dy_AMF)


def _matmul(left_AIJ: jax.Array, right_AJK: jax.Array) -> jax.Array:
    return product("aij,ajk->aik", left_AIJ, right_AJK)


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
    """RMSNorm, or LayerNorm if `centred`. Statistics are float32. The gain is `offset` plus the weight."""

    epsilon: float
    centred: bool = False
    offset: float = 0.0

    @nn.compact
    def __call__(self, x_BTD: jax.Array) -> jax.Array:
        y_BTD, shape = x_BTD.astype(jnp.float32), x_BTD.shape[-1:]
        if self.centred:
            y_BTD -= y_BTD.mean(-1, keepdims=True)
        y_BTD *= jax.lax.rsqrt(jnp.square(y_BTD).mean(-1, keepdims=True) + self.epsilon)
        y_BTD *= self.offset + self.weight("weight", initializers.constant(1 - self.offset), shape, (None,))
        if self.centred:
            y_BTD += self.weight("bias", initializers.zeros, shape, (None,))
        return y_BTD.astype(x_BTD.dtype)
