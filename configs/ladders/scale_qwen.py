"""Qwen2.5 from 0.5B to 14B on VariErrNLI."""

from capo_jax.configs.ladders import TUNED
from ml_collections import ConfigDict

from capo_jax import axis, grid, load_config


def get_config() -> ConfigDict:
    return load_config("varierr", TUNED)


def get_sweep() -> list[dict]:
    small = axis("model.name", ["Qwen/Qwen2.5-0.5B"])
    large = axis("model.name", [f"Qwen/Qwen2.5-{size}" for size in ("1.5B", "3B", "7B", "14B")])
    return grid(small + grid(large, [{"model.remat": True}]), axis("seed", range(3)))
