"""Pythia from 14M to 12B on VariErrNLI."""

from capo_jax.configs.ladders import TUNED, pythias
from ml_collections import ConfigDict

from capo_jax import axis, grid, load_config


def get_config() -> ConfigDict:
    return load_config("varierr", TUNED)


def get_sweep() -> list[dict]:
    sizes = ("14m", "31m", "70m", "160m", "410m", "1b", "1.4b", "2.8b", "6.9b", "12b")
    return grid(pythias(*sizes), axis("seed", range(3)))
