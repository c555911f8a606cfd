"""GPUs as NVIDIA's compiler needs them described, so that it can compile without any."""

import dataclasses
import importlib.util
from typing import Any

from capo_jax.errors import CapoError

JAX_SHARE = 0.75  # Of a GPU's memory, unless XLA_PYTHON_CLIENT_MEM_FRACTION says otherwise.
COMPILER_OPTIONS = {"xla_gpu_enable_triton_gemm": False}  # Triton's kernels are tuned by running them.


@dataclasses.dataclass(frozen=True)
class Gpu:
    """The figures are those of the SXM boards."""

    kind: str  # Part of the name that JAX gives it.
    capability: int
    cores: int
    clock_ghz: float
    shared_kib: int  # Of a core.
    l2_mib: int
    bandwidth: float
    total_memory: int
    peak_flops: float  # In bfloat16, dense.
    float32_flops: float  # Without tensor cores, which would round it to TF32.

    @property
    def memory(self) -> int:
        return int(JAX_SHARE * self.total_memory)

    def devices(self, count: int) -> tuple[Any, ...]:
        """Nothing can run on them."""
        if importlib.util.find_spec("jax_cuda12_plugin") is None:
            raise CapoError(
                "Compiling for a GPU needs its compiler: install the `plan` extra, on Linux. No GPU is needed."
            )
        from jax.experimental import topologies

        found = topologies.get_topology_desc(platform="cuda", topology=f"1x1x{count}", target_config=self._target())
        return tuple(found.devices)

    def _target(self) -> str:
        """A text proto."""
        is_hopper = self.capability >= 9
        device = {
            "core_count": self.cores,
            "fpus_per_core": 128 if is_hopper else 64,
            "clock_rate_ghz": self.clock_ghz,
            "threads_per_block_limit": 1024,
            "threads_per_warp": 32,
            "threads_per_core_limit": 2048,
            "shared_memory_per_block": 48 * 2**10,
            "shared_memory_per_block_optin": (self.shared_kib - 1) * 2**10,
            "shared_memory_per_core": self.shared_kib * 2**10,
            "registers_per_core_limit": 2**16,
            "registers_per_block_limit": 2**16,
            "block_dim_limit_x": 2**31 - 1,
            "block_dim_limit_y": 2**16 - 1,
            "block_dim_limit_z": 2**16 - 1,
            "device_memory_size": self.total_memory,
            "memory_bandwidth": int(self.bandwidth),
            "l2_cache_size": self.l2_mib * 2**20,
        }
        capability = f"major: {self.capability}" + " feature_extension: ACCELERATED_FEATURES" * is_hopper
        fields = " ".join(f"{name}: {value}" for name, value in device.items())
        return (
            'platform_name: "CUDA" dnn_version_info { major: 9 minor: 10 } runtime_version { major: 12 minor: 9 } '
            f"gpu_device_info {{ {fields} cuda_compute_capability {{ {capability} }} }}"
        )


GPUS = {
    "a100": Gpu("A100", 8, 108, 1.41, 164, 40, 2.039e12, 85_000_000_000, 312e12, 19.5e12),
    "a100_40": Gpu("A100", 8, 108, 1.41, 164, 40, 1.555e12, 42_300_000_000, 312e12, 19.5e12),
    "h100": Gpu("H100", 9, 132, 1.98, 228, 50, 3.35232e12, 84_942_979_072, 989e12, 67e12),
    "h200": Gpu("H200", 9, 132, 1.98, 228, 50, 4.8e12, 150_000_000_000, 989e12, 67e12),
}
