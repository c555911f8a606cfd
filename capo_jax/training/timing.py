"""Clocks for the compiled programs. It needs no Grain, TFDS, ml_collections or W&B, so a bare JAX host runs it."""

import itertools
import resource
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax

from capo_jax.data.packing import Rows
from capo_jax.models.layers import true_float32
from capo_jax.training.loop import Hyperparameters, Trainer
from capo_jax.training.step import State

_LEARNING_RATE = 1e-5


class Timing(NamedTuple):
    seconds: float
    rounds: int


def time_steps(trainer: Trainer, state: State, batches: Iterable[Rows], totals: list[int], seconds: float) -> Timing:
    """Steps as training takes them, one ahead of the host, until `batches` or `seconds` run out.

    An extra step on the first batch compiles the program, and is not timed.
    """
    batches, steps = iter(batches), [Hyperparameters(total, _LEARNING_RATE) for total in totals]
    first = next(batches)
    [(state, _)] = jax.block_until_ready(list(trainer.steps(state, [first], steps)))
    start, taken, pending = time.perf_counter(), 0, None
    for _, metrics in trainer.steps(state, itertools.chain([first], batches), steps):
        jax.block_until_ready(pending)
        taken, pending = taken + 1, metrics
        if time.perf_counter() - start > seconds:
            break
    jax.block_until_ready(pending)
    return Timing(time.perf_counter() - start, taken)


def clock(action: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(action())
    return time.perf_counter() - start


def matmul_rate(dtype: Any) -> float:
    """FLOP/s of one device: the best of several large square matrix products."""
    size = 2048 if jax.default_backend() == "cpu" else 8192
    matrix = jax.random.normal(jax.random.key(0), (size, size), dtype)
    product = jax.jit(true_float32()(lambda left, right: left @ right))
    return 2 * size**3 / min(clock(lambda: product(matrix, matrix)) for _ in range(8))


def peak_memory() -> int:
    """Bytes, so far in this process: of an accelerator, or on a CPU the resident set with libraries and compiler."""
    if on_device := (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use"):
        return on_device
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
