"""Nested shares of the training items."""

from ml_collections import ConfigDict

from capo_jax import axis, grid, load_config


def get_config() -> ConfigDict:
    return load_config("varierr")


def get_sweep() -> list[dict]:
    return grid(axis("data.train_fraction", [0.125, 0.25, 0.5, 1.0]), axis("seed", range(3)))
