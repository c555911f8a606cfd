"""Gemma 3 from 270M to 27B on VariErrNLI. The models are gated."""

from capo_jax.configs.ladders import TUNED
from ml_collections import ConfigDict

from capo_jax import axis, grid, load_config


def get_config() -> ConfigDict:
    return load_config("varierr", TUNED)


def get_sweep() -> list[dict]:
    sizes = ("270m", "1b-pt", "4b-pt", "12b-pt", "27b-pt")
    return grid(axis("model.name", [f"google/gemma-3-{size}" for size in sizes]), axis("seed", range(3)))
