"""Runs an accelerator's attention kernel on the CPU, in Pallas's interpreter."""

import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from capo_jax.models import fused

_pallas_call = pl.pallas_call


@contextlib.contextmanager
def kernel_of(platform):
    with (
        mock.patch.dict(fused.KERNELS, cpu=fused.KERNELS[platform]),
        mock.patch.dict(vars(pl), pallas_call=_interpreted, dot=_dot),
    ):
        try:
            yield
        finally:
            jax.clear_caches()  # No key of a trace says which kernel the CPU had.


def _interpreted(kernel, *arguments, **options):
    """The interpreter knows a program's ids only outside loops and branches, so they are read first."""

    @functools.wraps(kernel)
    def with_ids(*refs):
        ids = [pl.program_id(axis) for axis in range(len(options["grid_spec"].grid))]

        def program_id(axis):
            if axis >= len(ids):
                raise ValueError(axis)
            return ids[axis]

        with mock.patch.object(pl, "program_id", program_id):
            kernel(*refs)

    return _pallas_call(with_ids, *arguments, **options | {"interpret": True})


def _dot(left, right, precision):
    """Rounds the operands as a GPU does for each algorithm."""

    def halves(x):
        high = jax.lax.reduce_precision(x.astype(jnp.float32), 8, 7)
        return high, jax.lax.reduce_precision(x - high, 8, 7)

    (left_high, left_low), (right_high, right_low) = halves(left), halves(right)
    return {
        "F32_F32_F32": left @ right,
        "BF16_BF16_F32": left_high @ right_high,
        "BF16_BF16_F32_X3": left_high @ right_low + left_low @ right_high + left_high @ right_high,
    }[precision.name]
