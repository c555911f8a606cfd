"""From work to seconds. docs/findings/performance.md gives the model, and how far it has been checked."""

import contextlib
from typing import NamedTuple, Self

import jax
from etils import epath

from capo_jax import storage
from capo_jax.compute.topologies import chip_of
from capo_jax.errors import Damaged
from capo_jax.models.adapters import Policy
from capo_jax.models.transformer import count_parameters, declare
from capo_jax.training import costs

ASSUMED = "assumed"

_MATMUL_SHARE = 0.8  # Of the rate of a large square product, which a model's products reach.
_MEASURED = "those that `capo doctor` measured"
_SEEN = 0.6  # Of a row's keys, by blocks that skip the upper triangle.


class Load(NamedTuple):
    """The FLOPs of matrix products, and the array elements that all other operations touch."""

    flops: float = 0.0
    elements: float = 0.0

    def plus(self, other: "Load") -> "Load":
        return Load(self.flops + other.flops, self.elements + other.elements)


def load_of(policy: Policy, slots: float, length: int, scored: float, passes: float, updates: float = 0) -> Load:
    """Of `slots` token slots in rows of `length`, padding included, in so many `passes` over the weights.

    It trains if it has `updates`, which count each adapter's.
    """
    arch, weights = policy.model.arch, declare(policy.model)
    work = costs.Work(tokens=int(slots), by_position=(*[0] * int(length * _SEEN), int(slots)), scored=int(scored))
    outputs = sum(w.shape[1] for w in jax.tree.leaves(weights[policy.model.STACK]) if w.ndim == 3)
    forward = slots * arch.layers * (outputs + arch.heads * length * _SEEN) + scored * arch.vocab_size
    elements = (3 if updates else 1) * forward + (2 if updates else 1) * passes * count_parameters(weights)
    return Load(costs.flops(policy, work, bool(updates)), elements + 4 * updates * count_parameters(policy.declare()))


class Rates(NamedTuple):
    """Of one device, a second. `compile_seconds` is for one training step, and stands for the host's speed too."""

    flops: float
    elements: float
    compile_seconds: float
    source: str

    @classmethod
    def of(cls, kind: str, dtype: str) -> Self:
        """`kind` is JAX's name for the device, or the part of it that a topology has."""
        with contextlib.suppress(Damaged):
            stored = storage.read_json(_path(kind, dtype), *cls._fields[:3])
            return cls(stored["flops"], stored["elements"], stored["compile_seconds"], _MEASURED)
        if chip := chip_of(kind):
            return cls(0.5 * (chip.float32_flops if dtype == "float32" else chip.peak_flops), 1e11, 30.0, ASSUMED)
        return cls(1.2e11, 4e8, 8.0, ASSUMED)

    @classmethod
    def fitted(cls, load: Load, seconds: float, matmul_rate: float, compile_seconds: float) -> Self:
        """From one training step. The time that its products do not explain goes to its elements."""
        flops = _MATMUL_SHARE * matmul_rate
        return cls(flops, load.elements / max(seconds - load.flops / flops, seconds / 10), compile_seconds, _MEASURED)

    def store(self, kind: str, dtype: str) -> None:
        storage.write_json(_path(kind, dtype), self._asdict())

    def seconds(self, load: Load) -> float:
        return load.flops / self.flops + load.elements / self.elements


def _path(kind: str, dtype: str) -> epath.Path:
    chip = chip_of(kind)
    return epath.Path(storage.cache_folder("rates")) / f"{chip.kind if chip else kind} {dtype}.json".replace(" ", "-")
