"""Qwen2.5 from 0.5B to 14B on VariErrNLI."""

from capo_jax.configs.ladders import TUNED
from ml_collections import ConfigDict

from capo_jax import axis, grid, load_config


def get_config() -> ConfigDict:
    return load_config("varierr", TUNED)


def get_sweep() -> list[dict]:
    sizes = ("0.5B", "1.5B", "3B", "7B", "14B")
    return grid(axis("model.name", [f"Qwen/Qwen2.5-{size}" for size in sizes]), axis("seed", range(3)))
