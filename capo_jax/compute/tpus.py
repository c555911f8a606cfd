"""TPU generations, and their devices for compiling without any."""

import dataclasses
import importlib.util
import math
import os
from typing import Any

from capo_jax.errors import CapoError

_GIB = 2**30

_FLAT = ("1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16")
_SOLID = ("2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8", "4x8x8", "8x8x8", "8x8x16")


@dataclasses.dataclass(frozen=True)
class Tpu:
    kind: str  # Part of the name that JAX gives it.
    compiler_name: str
    shapes: tuple[str, ...]
    cores: int  # A slice's name counts cores, and v4 and v5p have two on a chip.
    memory: int  # Bytes on a chip.
    host_memory: float  # Bytes of its machine, for each chip.
    peak_flops: float  # Of a chip, in bfloat16.
    runtime: str  # Cloud TPU's software version.
    gcloud_name: str

    @property
    def float32_flops(self) -> float:
        return self.peak_flops / 6  # A product in float32 takes six passes in bfloat16.

    @property
    def slices(self) -> dict[int, str]:
        """Their shapes, by their chips."""
        return {math.prod(map(int, shape.split("x"))): shape for shape in self.shapes}

    def accelerator_type(self, chips: int) -> str:
        return f"{self.gcloud_name}-{chips * self.cores}"

    def devices(self, chips: int) -> tuple[Any, ...]:
        """Descriptions that the TPU compiler accepts. Nothing can run on them."""
        if importlib.util.find_spec("libtpu") is None:
            raise CapoError(
                "Compiling for a TPU needs its compiler: install the `tpu` extra, on Linux. No TPU is needed."
            )
        # Without these the compiler asks a cloud metadata server where it is.
        os.environ |= {
            "TPU_SKIP_MDS_QUERY": "1",
            "TPU_WORKER_HOSTNAMES": "localhost",
            "TPU_ACCELERATOR_TYPE": self.accelerator_type(chips),
        }
        os.environ["ALLOW_MULTIPLE_LIBTPU_LOAD"] = "1"  # No chip is opened, so two plans can run at once.
        from jax.experimental import topologies

        is_torus = self.cores == 2 and chips >= 64
        description = topologies.get_topology_desc(
            platform="tpu",
            topology_name=f"{self.compiler_name}:{self.slices[chips]}",
            chip_config_name="megacore" if self.cores == 2 else "default",
            chips_per_host_bounds=(2, 2, 1) if chips > 1 else (1, 1, 1),
            num_slices=1,
            wrap=(is_torus,) * 3,
        )
        return tuple(description.devices)


TPUS = {
    "v4": Tpu("TPU v4", "v4", _SOLID, 2, 32 * _GIB, 100e9, 275e12, "tpu-ubuntu2204-base", "v4"),
    "v5e": Tpu("TPU v5 lite", "v5e", _FLAT, 1, 16 * _GIB, 48e9, 197e12, "v2-alpha-tpuv5-lite", "v5litepod"),
    "v5p": Tpu("TPU v5", "v5", _SOLID, 2, 95 * _GIB, 112e9, 459e12, "v2-alpha-tpuv5", "v5p"),
    "v6e": Tpu("TPU v6 lite", "v6e", _FLAT, 1, 32 * _GIB, 176e9, 918e12, "v2-alpha-tpuv6e", "v6e"),
}
