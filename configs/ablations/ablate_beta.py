"""The strength of the preference term."""

from ml_collections import ConfigDict

from capo_jax import axis, load_config


def get_config() -> ConfigDict:
    return load_config("varierr")


def get_sweep() -> list[dict]:
    return axis("capo.beta", [0.01, 0.03, 0.1, 0.3, 1.0])
