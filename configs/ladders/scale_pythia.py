"""`pythia`, carried on to 12B for accelerators, with three seeds at every size.

The learning rates above 160M are those of 160M. Dev is scored too, so the report can choose among any that you add.
"""

from capo_jax.configs.studies.pythia import CURVES, LARGE_RATES, SMALL
from ml_collections import ConfigDict

from capo_jax import axis, grid, load_config


def get_config() -> ConfigDict:
    return load_config("pythia", CURVES | {"eval.splits": ("dev", "test")})


def get_sweep() -> list[dict]:
    middle = axis("model.name", [f"EleutherAI/pythia-{size}" for size in ("160m", "410m")])
    large = axis("model.name", [f"EleutherAI/pythia-{size}" for size in ("1b", "1.4b", "2.8b", "6.9b", "12b")])
    return grid(SMALL + grid(middle + grid(large, [{"model.remat": True}]), [LARGE_RATES]), axis("seed", range(3)))
