"""Sets of accelerators by their usual names: h100-8 is eight GPUs, and v5e-16 a TPU slice."""

import dataclasses
from typing import Any

from capo_jax.compute.gpus import GPUS, Gpu
from capo_jax.compute.tpus import TPUS, Tpu
from capo_jax.errors import unknown

GIB = 2**30
CHIPS: dict[str, Gpu | Tpu] = {**GPUS, **TPUS}

_GPU_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128)


@dataclasses.dataclass(frozen=True)
class Topology:
    prefix: str
    chips: int

    @property
    def chip(self) -> Gpu | Tpu:
        return CHIPS[self.prefix]

    @property
    def is_gpu(self) -> bool:
        return self.prefix in GPUS

    @property
    def name(self) -> str:
        return f"{self.prefix}-{self.chips * (1 if self.is_gpu else TPUS[self.prefix].cores)}"

    def devices(self) -> tuple[Any, ...]:
        return self.chip.devices(self.chips)


def sizes_of(prefix: str) -> list[Topology]:
    """The usual ones, from the smallest."""
    return [Topology(prefix, chips) for chips in (_GPU_COUNTS if prefix in GPUS else TPUS[prefix].slices)]


def find_topologies(name: str) -> list[Topology]:
    """One, or all sizes of a chip that is named without a count."""
    prefix, dash, count = name.lower().replace("v5litepod", "v5e").partition("-")
    if prefix not in CHIPS:
        raise unknown("accelerator", name, CHIPS)
    if prefix in GPUS and count.isdecimal() and int(count):
        return [Topology(prefix, int(count))]
    found = [each for each in sizes_of(prefix) if not dash or each.name == f"{prefix}-{count}"]
    if not found:
        raise unknown(
            "number of GPUs" if prefix in GPUS else "TPU slice", name, [each.name for each in sizes_of(prefix)]
        )
    return found


def chip_of(device_kind: str) -> Gpu | Tpu | None:
    return max((chip for chip in CHIPS.values() if chip.kind in device_kind), key=lambda c: len(c.kind), default=None)


def peak_flops_of(device_kind: str) -> float | None:
    return chip.peak_flops if (chip := chip_of(device_kind)) else None
